"""What is drawn over a thumbnail: a mask of classes, a mask for each object, and boxes with their class names."""

import colorsys
from collections.abc import Iterable, Sequence
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from PIL.ImageFont import FreeTypeFont

from imgparquet._schema.roles import channels_last
from imgparquet._schema.unischema import UnischemaField
from imgparquet._text import composed, printable
from imgparquet.errors import OptionError

# Latin, Greek and Cyrillic. Pillow's own font has no letters beyond ASCII.
_FONT = str(Path(__file__).parent / "font" / "SourceSansPro-Regular.ttf")
_LONGEST_TEXT = 400
_REGION_OPACITY = 0.5
_INSTANCE_OPACITY = 0.35  # they have outlines too
_GOLDEN_RATIO = 0.618034
_MOST_BOXES_DRAWN = 1000

Ink = tuple[int, ...]  # red, green and blue
Rectangle = tuple[int, int, int, int]


def color_of(value: int) -> Ink:
    """Return a class's colour. Steps of the golden ratio keep neighbouring values far apart in hue."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((value - 1) * _GOLDEN_RATIO % 1, 0.9, 1))


def load_font(file: str | None, size: int) -> FreeTypeFont:
    try:
        return ImageFont.truetype(file or _FONT, size)
    except OSError as error:
        raise OptionError(f"{file!r} is not a TrueType or OpenType font ({error}).") from None


def fitted(text: str, font: FreeTypeFont, width: int, *, keep_end: bool = False) -> str:
    """Shorten a text to this many pixels."""
    text = printable(composed(text))
    shown = text = text[-_LONGEST_TEXT:] if keep_end else text[:_LONGEST_TEXT]
    while text and font.getlength(shown) > width:
        text = text[1:] if keep_end else text[:-1]
        shown = f"…{text}" if keep_end else f"{text}…"
    return shown


def holds_instances(field: UnischemaField, cell: Any, image_size: tuple[int, int]) -> bool:
    """Whether the cell is (N, H, W), with a layer for each object. Its field's shape may not tell."""
    if len(field.shape) != 3 or field.classes:
        return False
    if not isinstance(cell, np.ndarray):  # another tool's list of images
        return True
    fits_after, fits_before = cell.shape[1:] == image_size, cell.shape[:2] == image_size
    if field.name == "masks":
        return fits_after or not fits_before
    return field.shape[0] is None and fits_after and not fits_before


def mask_values(field: UnischemaField, cell: np.ndarray, picture: Image.Image) -> np.ndarray:
    """Return the mask's value under each of the picture's pixels."""
    layers = _under(picture, channels_last(field, cell))
    is_one_hot = layers.shape[2] > 1
    return (layers.argmax(axis=2) + 1) * layers.any(axis=2) if is_one_hot else layers[..., 0].astype(np.int64)


def with_regions(picture: Image.Image, values: np.ndarray, shown: Iterable[int]) -> Image.Image:
    pixels = np.array(picture)
    for value in shown:
        _tint(pixels, values == value, color_of(value), _REGION_OPACITY)
    return Image.fromarray(pixels)


def with_instances(picture: Image.Image, layers: Any, colors: Sequence[Ink]) -> Image.Image:
    """Tint each object, and outline it, so that neighbours of one class can be told apart."""
    pixels = np.array(picture)
    for layer, color in zip(layers, colors, strict=True):
        if np.size(layer):
            inside = _under(picture, layer) != 0
            around = np.pad(inside, 1, mode="edge")
            is_deep = around[:-2, 1:-1] & around[2:, 1:-1] & around[1:-1, :-2] & around[1:-1, 2:]
            _tint(pixels, inside, color, _INSTANCE_OPACITY)
            pixels[inside & ~is_deep] = color
    return Image.fromarray(pixels)


def draw_boxes(
    picture: Image.Image,
    corners: np.ndarray,
    colors: Sequence[Ink],
    names: Sequence[str | None],
    font: FreeTypeFont,
) -> None:
    """Draw (N, 4) boxes in the picture's pixels. Large ones get their names first, and no name hides another."""
    draw, (width, height) = ImageDraw.Draw(picture), picture.size
    drawable = np.flatnonzero(np.isfinite(corners).all(axis=1))
    ends = np.sort(corners[drawable].reshape(-1, 2, 2), axis=1)
    ends[:, 1] -= 1  # Pillow's rectangles include their last pixel
    ends = np.rint(ends.clip(0, (width - 1, height - 1))).astype(int)
    ends[:, 1] = np.maximum(ends[:, 0], ends[:, 1])
    largest = np.argsort(-(ends[:, 1] - ends[:, 0]).prod(axis=1), kind="stable")[:_MOST_BOXES_DRAWN]
    boxes = list(zip(drawable[largest].tolist(), ends[largest].reshape(-1, 4).tolist(), strict=True))
    for index, box in boxes:
        draw.rectangle(box, outline=colors[index], width=1 if max(width, height) < 200 else 2)
    taken: list[Rectangle] = []
    for index, box in boxes:
        if (name := names[index]) is None:
            continue
        text = fitted(name, font, width - 4)
        tag = _place_tag(box, (ceil(font.getlength(text)) + 4, int(font.size) + 3), picture.size, taken)
        if tag is not None:
            taken.append(tag)
            is_light = np.dot(colors[index], (0.299, 0.587, 0.114)) > 130
            draw.rectangle((tag[0], tag[1], tag[2] - 1, tag[3] - 1), colors[index])
            draw.text((tag[0] + 2, tag[1]), text, "black" if is_light else "white", font)


def _place_tag(
    box: list[int], size: tuple[int, int], bounds: tuple[int, int], taken: list[Rectangle]
) -> Rectangle | None:
    """Return a free place above the box, or else just inside it or below it."""
    left = max(0, min(box[0], bounds[0] - size[0]))
    for top in (box[1] - size[1], box[1], box[3] + 1):
        top = max(0, min(top, bounds[1] - size[1]))
        right, bottom = left + size[0], top + size[1]
        if not any(left < x2 and x1 < right and top < y2 and y1 < bottom for x1, y1, x2, y2 in taken):
            return left, top, right, bottom
    return None


def _under(picture: Image.Image, mask: np.ndarray) -> np.ndarray:
    rows, columns = (
        ((np.arange(shown) + 0.5) * stored / shown).astype(np.intp)
        for shown, stored in zip(picture.size[::-1], mask.shape, strict=False)
    )
    values = mask[rows[:, np.newaxis], columns]
    if values.dtype.kind == "f":
        values = np.rint(np.where(np.abs(values) < np.float64(2**31), values, 0))  # NaN is background
    return values


def _tint(pixels: np.ndarray, inside: np.ndarray, color: Ink, opacity: float) -> None:
    pixels[inside] = pixels[inside] * (1 - opacity) + np.multiply(color, opacity)
