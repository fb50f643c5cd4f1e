"""A contact sheet: one picture of many images, each with its class and file name."""

import unicodedata
from collections.abc import Sequence
from math import ceil, sqrt
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont
from PIL.ImageFont import FreeTypeFont

from imgparquet._explore.previews import Thumbnail, legend_of
from imgparquet._text import printable
from imgparquet.errors import OptionError

# Latin, Greek and Cyrillic. Pillow's own font has no letters beyond ASCII.
_FONT = str(Path(__file__).parent / "font" / "SourceSansPro-Regular.ttf")
_GAP = 10
_LINE = 17
_LONGEST_TEXT = 400
_INK, _FAINT_INK, _BACKING = "#1c2330", "#667085", "#eef0f4"


def contact_sheet(
    tiles: Sequence[Thumbnail], side: int, title: str, *, font: str | None = None
) -> Image.Image:
    across = _across(len(tiles))
    has_labels = any(tile.label is not None for tile in tiles)
    cell_width, cell_height = side + _GAP, side + (1 + has_labels) * _LINE + _GAP + 3
    width, top = across * cell_width + _GAP, _LINE + 2 * _GAP
    bottom = top + ceil(len(tiles) / across) * cell_height
    try:
        large, small = (ImageFont.truetype(font or _FONT, size) for size in (15, 12))
    except OSError as error:
        raise OptionError(f"{font!r} is not a TrueType or OpenType font ({error}).") from None
    legend = _lay_out_legend(tiles, small, width)
    sheet = Image.new("RGB", (width, bottom + (legend[-1][1] + _LINE + _GAP if legend else 0)), "white")
    draw = ImageDraw.Draw(sheet)

    draw.text((_GAP, _GAP), _fitted(title, large, width - 2 * _GAP, keep_end=True), _INK, large)
    for index, tile in enumerate(tiles):
        x, y = _GAP + index % across * cell_width, top + index // across * cell_height
        draw.rectangle((x, y, x + side - 1, y + side - 1), _BACKING)
        if tile.picture:
            scale = side / max(tile.picture.size)
            wide, high = (max(1, round(length * scale)) for length in tile.picture.size)
            enlarged = tile.picture.resize((wide, high), Image.Resampling.NEAREST)
            sheet.paste(enlarged, (x + (side - wide) // 2, y + (side - high) // 2))
        if tile.label is not None:
            draw.text((x, y + side + 3), _fitted(tile.label, large, side), _INK, large)
        name = _fitted(tile.name.rpartition("/")[2] if has_labels else tile.name, small, side, keep_end=True)
        draw.text((x, y + side + 3 + has_labels * _LINE), name, _FAINT_INK, small)
    for x, y, color, text in legend:
        draw.rectangle((x, bottom + y + 1, x + 11, bottom + y + 12), color)
        draw.text((x + _LINE, bottom + y), text, _INK, small)
    return sheet


def _across(count: int) -> int:
    """Return how many tiles go in a line: enough for a landscape sheet, and if possible with no gap at its end."""
    wanted = min(ceil(sqrt(count * 1.6)), count)
    return next((across for across in (wanted, wanted + 1, wanted - 1) if count % across == 0), wanted)


def _lay_out_legend(
    tiles: Sequence[Thumbnail], font: FreeTypeFont, width: int
) -> list[tuple[int, int, Any, str]]:
    """Return (x, y, colour, text) for each mask value, wrapped to the sheet's width."""
    entries, x, y = [], _GAP, 0
    for name, color in legend_of(tiles):
        text = _fitted(name, font, width - 2 * _GAP - _LINE)
        length = _LINE + ceil(font.getlength(text))
        if x + length > width - _GAP:
            x, y = _GAP, y + _LINE
        entries.append((x, y, color, text))
        x += length + _LINE
    return entries


def _fitted(text: str, font: FreeTypeFont, width: int, *, keep_end: bool = False) -> str:
    # macOS stores "é" in a file name as two characters.
    text = printable(unicodedata.normalize("NFC", text))
    shown = text = text[-_LONGEST_TEXT:] if keep_end else text[:_LONGEST_TEXT]
    while text and font.getlength(shown) > width:
        text = text[1:] if keep_end else text[:-1]
        shown = f"…{text}" if keep_end else f"{text}…"
    return shown
