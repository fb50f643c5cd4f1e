"""A contact sheet: one picture of many images, each with its class, caption and file name."""

import os
import reprlib
from bisect import bisect_right
from collections.abc import Sequence
from math import ceil, floor, sqrt
from typing import Any

from PIL import Image, ImageDraw
from PIL.ImageFont import FreeTypeFont

from imgparquet._check import column_name, text, whole_number
from imgparquet._explore.overlays import fitted, load_font
from imgparquet._explore.previews import sample_rows, short_name_of
from imgparquet._explore.thumbnails import Thumbnail, enlarged, legend_of, needs_room, thumbnails
from imgparquet._read.cropping import checked_crop
from imgparquet._read.dataset import Dataset, name_of
from imgparquet._schema.roles import fields_of_kind, image_fields
from imgparquet._text import counted, some_of
from imgparquet.errors import ColumnError, OptionError, SchemaError

_MOST_ROWS = 2000
_MOST_PIXELS = 100_000_000
_SIDE, _ROOMY_SIDE = 128, 256
_GAP = 10
_LINE = 17
_CAPTION_LINES = 3
_INK, _FAINT_INK, _BACKING = "#1c2330", "#667085", "#eef0f4"


def contact_sheet(
    ds: Dataset,
    n: int,
    *,
    crop: Any,
    seed: int,
    size: int | None,
    column: str | None,
    font: Any,
    first: bool = False,
    masks: bool = True,
    filters: Sequence[str] = (),
) -> Image.Image:
    """What `Dataset.show` returns, and the command `show` saves."""
    count, seed = min(whole_number("n", n, 1, _MOST_ROWS), len(ds)), whole_number("seed", seed, 0)
    if font is not None:
        font = os.fspath(font) if isinstance(font, os.PathLike) else text("font", font, "a font file's path")
    if crop is not None:
        named = checked_crop(crop).column
        if None not in (column, named) and column != named:
            raise OptionError(
                f"column is {reprlib.repr(column)}, but the crop's is {named!r}. Give only one."
            )
        column = column or named
    _check_showable(ds, column)
    if not count:
        raise OptionError(
            f"No row of {ds.url!r} matches {some_of(filters)}, so nothing is shown."
            if filters
            else "This dataset or view has no rows, so nothing is shown."
        )
    if size is None:
        is_roomy = needs_room(ds.schema) and count * _ROOMY_SIDE**2 <= _MOST_PIXELS
        size = _ROOMY_SIDE if is_roomy else _SIDE
    side = whole_number("size", size, 16, 1024)
    if count * side**2 > _MOST_PIXELS:
        raise OptionError(f"A sheet holds up to {_MOST_PIXELS:,} pixels. Show fewer rows, or lower the size.")
    rows = range(count) if first else sample_rows(ds, count, seed)
    tiles = thumbnails(ds, rows, side, column=column, masks=masks, crop=crop, seed=seed, font=font)
    cropped = crop and f"{type(crop).__name__} to {crop.size[0]}×{crop.size[1]}"
    title = [short_name_of(ds), *filters, cropped, f"{count:,} of {counted(len(ds), 'row')}"]
    return _lay_out(tiles, side, " · ".join(filter(None, title)), font)


def _check_showable(ds: Dataset, column: str | None) -> None:
    drawable = [
        field.name
        for field in fields_of_kind(ds.schema, "image", "mask", "array")
        if len(field.shape) in (2, 3)
    ]
    name = repr(name_of(ds))
    if column is not None and column_name("column", column) not in drawable:
        raise ColumnError(
            f"{name} has no column of images named {column!r}. It has {some_of(drawable) or 'none'}."
        )
    if column is None and not image_fields(ds.schema):
        advice = (
            f"To show {some_of(drawable)}, name it in column= or --column."
            if drawable
            else "`imgparquet head` shows its rows."
        )
        raise SchemaError(f"{name} has no column of images. {advice}")


def _lay_out(tiles: Sequence[Thumbnail], side: int, title: str, font: str | None) -> Image.Image:
    large, small = load_font(font, 15), load_font(font, 12)
    across = _across(len(tiles))
    has_labels = any(tile.label is not None for tile in tiles)
    captions = [_wrapped(tile.caption or "", small, side) for tile in tiles]
    lines = has_labels + max(map(len, captions)) + 1
    cell_width, cell_height = side + _GAP, side + lines * _LINE + _GAP + 3
    width, top = across * cell_width + _GAP, _LINE + 2 * _GAP
    bottom = top + ceil(len(tiles) / across) * cell_height
    legend = _lay_out_legend(tiles, small, width)
    sheet = Image.new("RGB", (width, bottom + (legend[-1][1] + _LINE + _GAP if legend else 0)), "white")
    draw = ImageDraw.Draw(sheet)

    draw.text((_GAP, _GAP), fitted(title, large, width - 2 * _GAP, keep_end=True), _INK, large)
    for index, (tile, caption) in enumerate(zip(tiles, captions, strict=True)):
        x, y = _GAP + index % across * cell_width, top + index // across * cell_height
        draw.rectangle((x, y, x + side - 1, y + side - 1), _BACKING)
        if tile.picture:
            picture = enlarged(tile.picture, side)
            sheet.paste(picture, (x + (side - picture.width) // 2, y + (side - picture.height) // 2))
        name = fitted(tile.name.rpartition("/")[2] if has_labels else tile.name, small, side, keep_end=True)
        texts = [(fitted(tile.label or "", large, side), _INK, large)] if has_labels else []
        texts += [*((line, _INK, small) for line in caption), (name, _FAINT_INK, small)]
        for number, line in enumerate(texts):
            draw.text((x, y + side + 3 + number * _LINE), *line)
    for x, y, color, name in legend:
        draw.rectangle((x, bottom + y + 1, x + 11, bottom + y + 12), color)
        draw.text((x + _LINE, bottom + y), name, _INK, small)
    return sheet


def _wrapped(caption: str, font: FreeTypeFont, width: int) -> list[str]:
    """Break between words, or inside one that is longer than a line, as a Chinese sentence is."""
    lines: list[str] = []
    while caption and len(lines) < _CAPTION_LINES - 1:
        ends = range(1, len(caption) + 1)
        end = max(1, bisect_right(ends, float(width), key=lambda end: font.getlength(caption[:end])))
        if end < len(caption) and " " in caption[: end + 1]:
            end = caption.rindex(" ", 0, end + 1)
        lines.append(caption[:end])
        caption = caption[end:].lstrip()
    # No letter is narrower than two pixels, and `fitted` takes them off one by one.
    return [fitted(line, font, width) for line in (*lines, caption[: width // 2]) if line]


def _across(count: int) -> int:
    """Return how many tiles go in a line: enough for a landscape sheet, and if possible with no gap at its end."""
    ideal = sqrt(count * 1.6)
    full = [across for across in range(ceil(sqrt(count)), floor(sqrt(count * 3)) + 1) if count % across == 0]
    return min(full, key=lambda across: abs(across - ideal), default=round(ideal))


def _lay_out_legend(
    tiles: Sequence[Thumbnail], font: FreeTypeFont, width: int
) -> list[tuple[int, int, Any, str]]:
    """Return (x, y, colour, text) for each class that is drawn, wrapped to the sheet's width."""
    entries, x, y = [], _GAP, 0
    for name, color in legend_of(tiles):
        name = fitted(name, font, width - 2 * _GAP - _LINE)
        length = _LINE + ceil(font.getlength(name))
        if x + length > width - _GAP:
            x, y = _GAP, y + _LINE
        entries.append((x, y, color, name))
        x += length + _LINE
    return entries
