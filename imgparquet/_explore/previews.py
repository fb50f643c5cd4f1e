"""Chosen rows as people see them: their paths, their class names, and thumbnails with masks laid over them."""

import base64
import colorsys
import io
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from imgparquet._read.dataset import Dataset, view_of
from imgparquet._schema.decoding import Column
from imgparquet._schema.roles import (
    channels_last,
    class_name,
    class_names,
    fields_of_kind,
    image_fields,
    label_field,
    path_field,
)
from imgparquet._schema.unischema import UnischemaField

_ROWS_AT_ONCE = 8
_MASK_OPACITY = 0.5
# Background, and the usual values for pixels to ignore.
_CLEAR_MASK_VALUES = (0, 255, -1)
_LONGEST_LEGEND = 40
_GOLDEN_RATIO = 0.618034


class Thumbnail(NamedTuple):
    name: str
    label: str | None
    picture: Image.Image | None  # None for a null or empty cell
    regions: dict[int, str]  # the mask's values that were coloured, with their names

    def data_url(self) -> str:
        """Return the picture for an <img> tag. Small ones stay exact, since a page enlarges them."""
        picture = self.picture or Image.new("RGB", (1, 1), "lightgray")
        kind, buffer = "png" if max(picture.size) <= 64 else "jpeg", io.BytesIO()
        picture.save(buffer, kind, quality=82)
        return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def thumbnails(
    ds: Dataset, rows: Sequence[int], side: int, *, column: str | None = None, masks: bool = True
) -> list[Thumbnail]:
    """Read only these rows, and shrink each image to fit `side`. Without images, there are no thumbnails."""
    image = ds.schema.fields[column] if column else next(iter(image_fields(ds.schema)), None)
    if image is None:
        return []
    pictures = [_picture(image, cell, side) for cell in _cells(ds, image, rows)]
    tiles = [
        Thumbnail(*parts, {}) for parts in zip(paths_at(ds, rows), labels_at(ds, rows), pictures, strict=True)
    ]
    mask = next(iter(fields_of_kind(ds.schema, "mask")), None)
    if mask is None or not masks:
        return tiles
    maps = [_mask_values(mask, *pair) for pair in zip(_cells(ds, mask, rows), pictures, strict=True)]
    found = {value for values in maps for value in np.unique(values).tolist()}
    # In black and white masks, 255 is the object itself.
    colored = {255} if found <= {0, 255} else found.difference(_CLEAR_MASK_VALUES)
    return [
        _overlay(tile, values, colored, class_names(mask)) for tile, values in zip(tiles, maps, strict=True)
    ]


def legend_of(tiles: Iterable[Thumbnail]) -> list[tuple[str, tuple[int, ...]]]:
    """Return the name and colour of the first mask values on these thumbnails."""
    regions = {value: name for tile in tiles for value, name in tile.regions.items()}
    return [(regions[value], _color_of(value)) for value in sorted(regions)[:_LONGEST_LEGEND]]


def sample_rows(ds: Dataset, count: int, seed: int) -> list[int]:
    """Return up to `count` random rows, in order."""
    return sorted(np.random.default_rng(seed).choice(len(ds), min(count, len(ds)), replace=False).tolist())


def _cells(ds: Dataset, field: UnischemaField, rows: Sequence[int]) -> Iterator[Any]:
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        yield from values_at(ds, field, rows[start : start + _ROWS_AT_ONCE])


def _color_of(value: int) -> tuple[int, ...]:
    """Return a mask value's colour. Steps of the golden ratio keep neighbouring values far apart in hue."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((value - 1) * _GOLDEN_RATIO % 1, 0.9, 1))


def _picture(field: UnischemaField, cell: Any, side: int) -> Image.Image | None:
    if cell is None or not cell.size:
        return None
    pixels = channels_last(field, cell)
    has_alpha = pixels.shape[2] in (2, 4) and pixels.dtype == np.uint8
    if not has_alpha:
        pixels = _as_bytes(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])
    picture = Image.fromarray(pixels)
    picture.thumbnail((side, side), Image.Resampling.LANCZOS)
    if has_alpha:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _as_bytes(pixels: np.ndarray) -> np.ndarray:
    """Show 0 to 1 as black to white, and stretch any other range: such data seldom fills its type."""
    if pixels.dtype == np.uint8:
        return pixels
    values = pixels.astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    if low == high or (low >= 0 and high <= 1):
        low, high = min(low, 0), max(high, 1)
    return np.rint(np.nan_to_num((values - low) / (high - low)).clip(0, 1) * 255).astype(np.uint8)


def _mask_values(field: UnischemaField, cell: Any, picture: Image.Image | None) -> np.ndarray:
    """Return the mask's value under each of the picture's pixels."""
    if picture is None or cell is None or not cell.size:
        return np.empty((0, 0), np.int64)
    layers = channels_last(field, cell)
    rows, columns = (
        ((np.arange(shown) + 0.5) * stored / shown).astype(np.intp)
        for shown, stored in zip(picture.size[::-1], layers.shape, strict=False)
    )
    layers = layers[rows[:, np.newaxis], columns]
    if layers.dtype.kind == "f":
        layers = np.rint(np.where(np.abs(layers) < np.float64(2**31), layers, 0))  # NaN is background
    is_one_hot = layers.shape[2] > 1
    return (layers.argmax(axis=2) + 1) * layers.any(axis=2) if is_one_hot else layers[..., 0].astype(np.int64)


def _overlay(tile: Thumbnail, values: np.ndarray, colored: set[int], names: list[str]) -> Thumbnail:
    shown = colored.intersection(np.unique(values).tolist())
    if not shown:
        return tile
    pixels = np.array(tile.picture)
    for value in shown:
        inside = values == value
        pixels[inside] = pixels[inside] * (1 - _MASK_OPACITY) + np.multiply(_color_of(value), _MASK_OPACITY)
    regions = {value: names[value] if 0 <= value < len(names) else f"mask {value}" for value in shown}
    return tile._replace(picture=Image.fromarray(pixels), regions=regions)


def label_names(field: UnischemaField, labels: Column) -> list[str | None]:
    name_of = partial(class_name, class_names(field))
    return [None if cell is None else ", ".join(map(name_of, np.ravel(cell).tolist())) for cell in labels]


def values_at(ds: Dataset, field: UnischemaField, rows: Sequence[int] | np.ndarray) -> Column:
    return ds.select([field.name])[np.asarray(rows)][field.name] if len(rows) else []


def paths_at(ds: Dataset, rows: Sequence[int] | np.ndarray) -> list[str]:
    """Return each row's path. Without one it is "row 12", counted in the whole dataset and not in a view."""
    field = path_field(ds.schema)
    paths = values_at(ds, field, rows) if field else [None] * len(rows)
    stored = view_of(ds).rows.at(np.asarray(rows, np.int64))
    return [f"row {row}" if path is None else str(path) for row, path in zip(stored, paths, strict=True)]


def labels_at(ds: Dataset, rows: Sequence[int] | np.ndarray) -> list[str | None]:
    """Return each row's class name, or None."""
    field = label_field(ds.schema)
    return label_names(field, values_at(ds, field, rows)) if field else [None] * len(rows)


def present(column: Column) -> Iterator[tuple[int, Any]]:
    """Yield each value that is not null, with its position."""
    return ((position, value) for position, value in enumerate(column) if value is not None)
