"""What follows an image through a crop: its masks, its boxes and their labels, and `affine`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from imgparquet._read.crops import Crop, may_pad
from imgparquet._read.io.cells import is_stackable
from imgparquet._read.io.columns import Batch, DecodedRow, Loaded, Places, rows_of
from imgparquet._read.views import View
from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.roles import (
    annotation_fields,
    channels_come_first,
    image_shape,
    may_be_corners,
    resized_field,
)
from imgparquet._schema.unischema import UnischemaField, describe_field
from imgparquet.errors import OptionError, SchemaError

_ONE_PER_BOX = ("labels", "masks", "crowd", "difficult")
_IGNORED_CLASS = 255


class Annotations:
    """`fields` are the columns that the crop changes, as it leaves them."""

    def __init__(self, view: View, image: UnischemaField, crop: Crop) -> None:
        self._size = crop.size
        arrays = {field.name: field for field in view.fields if field.shape and field.name != image.name}
        annotations = annotation_fields(arrays.values())
        self.fields: dict[str, UnischemaField] = {}
        self._row_axes: dict[str, int] = {}  # of the masks

        if mask := annotations.get("mask"):
            is_padded = may_pad(crop, *image_shape(image)[:2])
            dtype = np.promote_types(mask.numpy_dtype, np.uint8) if is_padded else mask.numpy_dtype
            self.fields["mask"] = UnischemaField("mask", dtype, resized_field(mask, crop.size).shape)
            self._row_axes["mask"] = int(channels_come_first(mask))
        if masks := annotations.get("masks"):
            axis = self._row_axes["masks"] = int(len(masks.shape) > 2)
            shape = (*masks.shape[:axis], *crop.size, *masks.shape[axis + 2 :])
            self.fields["masks"] = UnischemaField("masks", masks.numpy_dtype, shape)
        if affine := annotations.get("affine"):
            _require(affine.shape == (2, 3) and kind_of(affine.numpy_dtype) == "f", affine, "floats (2, 3)")
            self.fields["affine"] = affine
        if boxes := annotations.get("boxes"):
            _require(may_be_corners(boxes), boxes, "numbers (N, 4), as x1, y1, x2, y2")
            for field in (self.fields.get(name, arrays[name]) for name in _ONE_PER_BOX if name in arrays):
                self.fields[field.name] = UnischemaField(
                    field.name, field.numpy_dtype, (None, *field.shape[1:])
                )
            self.fields["boxes"] = UnischemaField("boxes", np.float32, (None, 4))
        self._unchanged = [name for name in view.columns if name != image.name and name not in self.fields]

    def take(
        self, loaded: Loaded, indices: np.ndarray, sizes: np.ndarray, boxes: np.ndarray, places: Places
    ) -> Batch:
        """Return every column but the image. The annotations of a null image stay as they are."""
        batch = loaded.take(indices, places, self._unchanged)
        if not self.fields:
            return batch
        rows = rows_of(loaded.take(indices, names=self.fields))
        for index in np.flatnonzero(~np.isnan(sizes[:, 0])):
            try:
                self._follow(rows[index], tuple(sizes[index].astype(int).tolist()), boxes[index].tolist())
            except SchemaError as error:
                row = loaded.name_row(indices[index])
                raise SchemaError(
                    f"The crop cannot be applied to {row}: {error}. Mend it, or leave the column out with select."
                ) from None
        for name, field in self.fields.items():
            values = [row[name] for row in rows]
            if is_stackable(field, values) and all(value.shape == field.shape for value in values):
                allocate: Any = places(name) or np.empty
                batch[name] = np.stack(
                    values, out=allocate((len(rows), *field.shape), np.dtype(field.numpy_dtype))
                )
            else:
                batch[name] = values
        return batch

    def _follow(self, row: DecodedRow, image_size: tuple[int, ...], box: Sequence[float]) -> None:
        matrix = _matrix(box, self._size)
        if (affine := row.get("affine")) is not None:
            row["affine"] = (matrix @ np.vstack([affine, (0, 0, 1)])).astype(affine.dtype)
        if row.get("boxes") is not None:
            self._follow_boxes(row, matrix)
        for name, axis in self._row_axes.items():
            if (mask := row[name]) is None:
                continue
            if mask.size and mask.shape[axis : axis + 2] != image_size:
                raise SchemaError(f"{name!r} has the shape {mask.shape}, but its image is {image_size}")
            mask = mask.astype(self.fields[name].numpy_dtype, copy=False)
            row[name] = _crop_mask(mask, axis, box, self._size, _IGNORED_CLASS if name == "mask" else 0)

    def _follow_boxes(self, row: DecodedRow, matrix: np.ndarray) -> None:
        boxes = row["boxes"]
        if boxes.size and boxes.shape[1] != 4:
            raise SchemaError(f"'boxes' has the shape {boxes.shape}, not (N, 4)")
        corners = boxes.reshape(-1, 2, 2) * matrix.diagonal() + matrix[:, 2]
        if matrix[0, 0] < 0:
            corners[:, :, 0] = corners[:, ::-1, 0]
        corners = corners.clip(0, self._size[::-1]).astype(np.float32)
        is_left = (corners[:, 1] > corners[:, 0]).all(axis=1)
        row["boxes"] = corners[is_left].reshape(-1, 4)
        for name in _ONE_PER_BOX:
            if (values := row.get(name)) is not None:
                if len(values) != len(is_left):
                    raise SchemaError(f"'boxes' has {len(is_left)} entries, but {name!r} has {len(values)}")
                row[name] = values[is_left]


def _require(holds: bool, field: UnischemaField, expected: str) -> None:
    if not holds:
        raise OptionError(
            f"A crop moves the column {field.name!r} with the image, so it must hold {expected}, "
            f"but it is {describe_field(field)}. Leave it out with select, or store it under another name."
        )


def _matrix(box: Sequence[float], size: tuple[int, int]) -> np.ndarray:
    """Return the 2×3 matrix that takes a point (x, y, 1) of the image to the crop."""
    top, left, height, width, flip = box
    scale_y, scale_x = size[0] / height, size[1] / width
    across = (-scale_x, 0, size[1] + left * scale_x) if flip else (scale_x, 0, -left * scale_x)
    return np.array([across, (0, scale_y, -top * scale_y)])


def _crop_mask(
    mask: np.ndarray, axis: int, box: Sequence[float], size: tuple[int, int], fill: int
) -> np.ndarray:
    """Take the value under the centre of each output pixel. `axis` is that of the mask's rows."""
    if not mask.size:
        return np.zeros((*mask.shape[:axis], *size, *mask.shape[axis + 2 :]), mask.dtype)
    top, left, height, width, flip = box
    rows = np.floor(top + (np.arange(size[0]) + 0.5) * height / size[0]).astype(np.intp)
    columns = np.floor(left + (np.arange(size[1]) + 0.5) * width / size[1]).astype(np.intp)
    for along, sources in ((axis, rows), (axis + 1, columns[::-1] if flip else columns)):
        is_outside = (sources < 0) | (sources >= mask.shape[along])
        mask = mask.take(sources, along, mode="clip")
        if is_outside.any():
            mask.swapaxes(0, along)[is_outside] = fill
    return mask
