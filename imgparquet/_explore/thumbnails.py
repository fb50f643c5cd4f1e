"""Small pictures of chosen rows, with their masks, boxes and captions."""

import base64
import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from PIL.ImageFont import FreeTypeFont

from imgparquet._explore import overlays
from imgparquet._explore.overlays import Ink, color_of
from imgparquet._explore.previews import classes_in, paths_at
from imgparquet._read.crops import Crop
from imgparquet._read.dataset import Dataset
from imgparquet._read.io.columns import rows_of
from imgparquet._schema.roles import (
    annotation_fields,
    boxes_field,
    caption_field,
    channels_last,
    class_names,
    fields_of_kind,
    image_fields,
    label_field,
    object_labels_field,
)
from imgparquet._schema.unischema import Unischema, UnischemaField

_ROWS_AT_ONCE = 8
_WINDOW_MB = 32
# Background, and the usual values for pixels to ignore.
_CLEAR_MASK_VALUES = (0, 255, -1)
_LONGEST_LEGEND = 40
_LONGEST_CAPTION = 400
_NO_VALUES = np.empty((0, 0), np.int64)

Legend = dict[tuple[int, str], Ink]  # by the class's number and name


class Thumbnail(NamedTuple):
    name: str
    label: str | None
    caption: str | None
    picture: Image.Image | None  # None for a null or empty cell
    legend: Legend  # of what is drawn over it

    def data_url(self) -> str:
        """Return the picture for an <img> tag. Small ones stay exact, since a page enlarges them."""
        picture = self.picture or Image.new("RGB", (1, 1), "lightgray")
        kind, buffer = "png" if max(picture.size) <= 64 else "jpeg", io.BytesIO()
        # Thin coloured lines do not survive JPEG's halving of colour.
        picture.save(buffer, kind, quality=82, subsampling=0 if self.legend else 2)
        return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def thumbnails(
    ds: Dataset,
    rows: Sequence[int],
    side: int,
    *,
    column: str | None = None,
    masks: bool = True,
    boxes: bool = True,
    crop: Crop | None = None,
    seed: int = 0,
    font: str | None = None,
    text_size: int = 12,
) -> list[Thumbnail]:
    """Read only these rows, and shrink each image to fit `side`. Without images, there are no thumbnails."""
    image = ds.schema.fields[column] if column else next(iter(image_fields(ds.schema)), None)
    if image is None or not len(rows):
        return []
    painter = _Painter(ds.schema, image, side, masks, boxes, overlays.load_font(font, text_size))
    crop = crop and replace(crop, column=image.name)  # type: ignore[type-var]
    read = _read_rows(ds.select(painter.columns), rows, crop, seed)
    drafts = [painter.draft(name, row) for name, row in zip(paths_at(ds, rows), read, strict=True)]
    found = {value for draft in drafts for value in np.unique(draft.mask_values).tolist()}
    # In black and white masks, 255 is the object itself.
    colored = {255} if found <= {0, 255} else found.difference(_CLEAR_MASK_VALUES)
    return [painter.finish(draft, colored) for draft in drafts]


def needs_room(schema: Unischema) -> bool:
    """Whether its thumbnails have words on or under them, and so should be larger."""
    return bool(boxes_field(schema) or caption_field(schema) or "masks" in schema.fields)


def legend_of(tiles: Iterable[Thumbnail]) -> list[tuple[str, Ink]]:
    """Return the name and colour of the commonest classes that are drawn on these thumbnails."""
    uses = Counter(entry for tile in tiles for entry in sorted(tile.legend.items()))
    return [(name, color) for ((_, name), color), _ in sorted(uses.most_common(_LONGEST_LEGEND))]


def _read_rows(ds: Dataset, rows: Sequence[int], crop: Crop | None, seed: int) -> Iterator[dict[str, Any]]:
    if crop is None:
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            yield from rows_of(ds[np.asarray(rows[start : start + _ROWS_AT_ONCE])])
        return
    with ds.subset(rows).reader(crop=crop, seed=seed, threads=0, window_mb=_WINDOW_MB) as reader:
        yield from reader


class _Draft(NamedTuple):
    """What is kept of a row until all masks have been seen, which settles the values to colour."""

    tile: Thumbnail
    mask_values: np.ndarray = _NO_VALUES
    mask_names: Sequence[str] = ()
    boxes: tuple[np.ndarray, Sequence[Ink], Sequence[str | None]] | None = None


class _Painter:
    def __init__(
        self,
        schema: Unischema,
        image: UnischemaField,
        side: int,
        masks: bool,
        boxes: bool,
        font: FreeTypeFont,
    ) -> None:
        self._image, self._side, self._font = image, side, font
        listed = annotation_fields(schema.fields.values()).get("masks")
        self._masks = [*fields_of_kind(schema, "mask")] if masks else []
        self._masks += [listed] if masks and listed and listed not in self._masks else []
        self._boxes = boxes_field(schema) if boxes else None
        self._labels, self._label = object_labels_field(schema), label_field(schema)
        self._caption = caption_field(schema)
        self._names = {f.name: class_names(f) for f in (self._labels, self._label, *self._masks) if f}
        fields = (image, *self._masks, self._boxes, self._labels, self._label, self._caption)
        self.columns = [field.name for field in fields if field]

    def draft(self, name: str, row: dict[str, Any]) -> _Draft:
        tile = Thumbnail(name, self._label_of(row), self._caption_of(row), None, {})
        cell = row[self._image.name]
        if cell is None or not cell.size:
            return _Draft(tile)
        pixels = channels_last(self._image, cell)
        picture, size = _picture(pixels, self._side), pixels.shape[:2]
        instances, regions = self._masks_of(row, size)
        boxes = self._boxes_of(row)
        if len(boxes) or instances is not None:  # lines and letters need the pixels of the final size
            picture = enlarged(picture, self._side)
        if instances is not None:
            colors, _ = self._objects(row, len(instances), tile.legend)
            picture = overlays.with_instances(picture, instances, colors)
        draft = _Draft(tile._replace(picture=picture))
        if regions:
            values = overlays.mask_values(regions, row[regions.name], picture)
            draft = draft._replace(mask_values=values, mask_names=self._names[regions.name])
        if len(boxes):
            scale = np.tile(np.divide(picture.size, size[::-1]), 2)
            draft = draft._replace(boxes=(boxes * scale, *self._objects(row, len(boxes), tile.legend)))
        return draft

    def finish(self, draft: _Draft, colored: set[int]) -> Thumbnail:
        picture, names = draft.tile.picture, draft.mask_names
        if picture is None:
            return draft.tile
        if shown := colored.intersection(np.unique(draft.mask_values).tolist()):
            picture = overlays.with_regions(picture, draft.mask_values, shown)
        for value in shown:
            name = names[value] if 0 <= value < len(names) else f"mask {value}"
            draft.tile.legend[value, name] = color_of(value)
        if draft.boxes:
            overlays.draw_boxes(picture, *draft.boxes, self._font)
        return draft.tile._replace(picture=picture)

    def _masks_of(self, row: dict[str, Any], size: tuple[int, int]) -> tuple[Any, UnischemaField | None]:
        """Return the row's first stack of instance masks, and the field of its first mask of classes."""
        filled = [field for field in self._masks if row[field.name] is not None and len(row[field.name])]
        stacked = [field for field in filled if overlays.holds_instances(field, row[field.name], size)]
        regions = next((field for field in filled if field not in stacked and row[field.name].size), None)
        return row[stacked[0].name] if stacked else None, regions

    def _boxes_of(self, row: dict[str, Any]) -> np.ndarray:
        boxes = row[self._boxes.name] if self._boxes else None
        return np.asarray(boxes) if boxes is not None and np.shape(boxes)[1:] == (4,) else np.empty((0, 4))

    def _objects(
        self, row: dict[str, Any], count: int, legend: Legend
    ) -> tuple[list[Ink], Sequence[str | None]]:
        """Return each object's colour and class name. Without a label for each, they just differ in colour."""
        labels = row[self._labels.name] if self._labels else None
        if not self._labels or labels is None or len(labels) != count:
            return [color_of(index) for index in range(count)], [None] * count
        values = np.asarray(labels).tolist()
        names = classes_in(labels, self._names[self._labels.name])
        numbers = [value if isinstance(value, int) else sum(value.encode()) for value in values]
        colors = [color_of(number) for number in numbers]
        legend.update(zip(zip(numbers, names, strict=True), colors, strict=True))
        return colors, names

    def _label_of(self, row: dict[str, Any]) -> str | None:
        if not self._label or (cell := row[self._label.name]) is None:
            return None
        uses = Counter(classes_in(cell, self._names[self._label.name]))
        return ", ".join(name if count == 1 else f"{name} ×{count}" for name, count in uses.most_common())

    def _caption_of(self, row: dict[str, Any]) -> str | None:
        cell = row[self._caption.name] if self._caption else None
        first = cell if cell is None or isinstance(cell, str) else next(iter(cell), None)
        text = " ".join(str(first or "")[: 2 * _LONGEST_CAPTION].split())
        return f"{text[:_LONGEST_CAPTION]}…" if text[_LONGEST_CAPTION:] else text or None


def enlarged(picture: Image.Image, side: int) -> Image.Image:
    """Return the picture with its longer side at `side`, and its pixels as squares."""
    scale = side / max(picture.size)
    wide, high = (max(1, round(length * scale)) for length in picture.size)
    return picture.resize((wide, high), Image.Resampling.NEAREST)


def _picture(pixels: np.ndarray, side: int) -> Image.Image:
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
