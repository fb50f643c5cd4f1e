"""Which columns are images, labels, masks, boxes or paths. A schema does not say, so shapes and names must."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.unischema import Unischema, UnischemaField

_IMAGE_NAME = re.compile(r"(image|img|photo|picture|pixel)s?_?\d*$", re.IGNORECASE)
_MASK_NAME = re.compile(r"mask(?!ed)|segmentation", re.IGNORECASE)
_LABEL_NAMES = ("label", "class", "target", "category")
_PATH_NAMES = ("path", "file", "filename", "file_name")
_CAPTION_NAMES = ("caption", "captions", "text", "txt", "prompt", "description")
# Below this, an array is more likely boxes or a matrix than a picture.
_SMALLEST_SIDE = 8
_MOST_LEADING_CHANNELS = 16


def column_kind(field: UnischemaField) -> str:
    """Return "image", "mask", "array", "number", "text", "time" or "other"."""
    kind = kind_of(field.numpy_dtype)
    if kind not in "biufO":
        return {"U": "text", "M": "time"}.get(kind, "other")
    if may_be_ragged(field):
        return "other"
    if not field.shape:
        return "number"
    if len(field.shape) not in (2, 3) or kind == "O":
        return "array"
    holds_labels = field.classes or (field.name.lower() in _LABEL_NAMES and kind in "iu")
    if _MASK_NAME.search(field.name) or (holds_labels and len(field.shape) == 2 and _is_image(field)):
        return "mask"
    return "image" if _is_image(field) else "array"


def fields_of_kind(schema: Unischema, *kinds: str) -> list[UnischemaField]:
    return [field for field in schema.fields.values() if column_kind(field) in kinds]


def image_fields(schema: Unischema) -> list[UnischemaField]:
    """Return the image columns, the one named "image" first."""
    return sorted(fields_of_kind(schema, "image"), key=lambda field: field.name != "image")


def image_candidates(fields: Collection[UnischemaField], preferred: str = "image") -> list[str]:
    """Return the columns that "the image" may mean: the one of that name, or else all that hold images."""
    named = [field.name for field in fields if field.name == preferred]
    return named or [field.name for field in fields if column_kind(field) == "image"]


def annotation_fields(fields: Iterable[UnischemaField]) -> dict[str, UnischemaField]:
    """Return those of "mask", "masks", "affine" and "boxes" that describe places in the image."""

    def is_annotation(field: UnischemaField) -> bool:
        if field.name in ("mask", "masks"):
            # Another tool's list of images counts, though its type would let them differ in size.
            return may_be_image(field) or (field.name == "masks" and field.codec._holds_lists)
        return field.name in ("affine", "boxes")

    return {field.name: field for field in fields if field.shape and is_annotation(field)}


def classes_field(fields: Iterable[UnischemaField]) -> UnischemaField | None:
    """Return the field behind `Dataset.classes`: `label` if it has classes, else the only one that has."""
    named = {field.name: field for field in fields if field.classes is not None}
    return named.get("label") or (next(iter(named.values())) if len(named) == 1 else None)


def is_label(field: UnischemaField) -> bool:
    if field.classes is not None:
        return column_kind(field) != "mask"
    return field.name.lower() in _LABEL_NAMES and not field.shape and kind_of(field.numpy_dtype) in "biuU"


def label_field(schema: Unischema) -> UnischemaField | None:
    """Return the likeliest label, to show or to export. Unlike `classes_field`, it needs no classes."""
    labels = filter(is_label, schema.fields.values())
    return min(labels, key=lambda field: (field.name != "label", field.classes is None), default=None)


def path_field(schema: Unischema) -> UnischemaField | None:
    texts = {field.name.lower(): field for field in fields_of_kind(schema, "text") if not field.shape}
    return next((texts[name] for name in _PATH_NAMES if name in texts), None)


def caption_field(schema: Unischema) -> UnischemaField | None:
    """Return the column of text, or of lists of text, that says what each image shows."""
    texts = {field.name.lower(): field for field in fields_of_kind(schema, "text") if len(field.shape) < 2}
    return next((texts[name] for name in _CAPTION_NAMES if name in texts), None)


def boxes_field(schema: Unischema) -> UnischemaField | None:
    field = schema.fields.get("boxes")
    return field if field and may_be_corners(field) else None


def may_be_corners(field: UnischemaField) -> bool:
    return field.shape[1:] in [(4,), (None,)] and kind_of(field.numpy_dtype) in "iuf"


def object_labels_field(schema: Unischema) -> UnischemaField | None:
    """Return the column that can give the class of each box or instance mask."""
    field = schema.fields.get("labels")
    return field if field and len(field.shape) == 1 and kind_of(field.numpy_dtype) in "iuU" else None


def class_names(field: UnischemaField) -> list[str]:
    """Return a name of its own for each label: ImageNet, for one, has two classes named "crane"."""
    uses = Counter(field.classes or [])
    return [name if uses[name] == 1 else f"{name} ({n})" for n, name in enumerate(field.classes or [])]


def class_name(names: list[str], label: Any) -> str:
    if not names:
        return str(label)
    return names[label] if 0 <= label < len(names) else f"{label} (no name)"


def may_be_ragged(field: UnischemaField) -> bool:
    """Whether one value can hold arrays that differ in shape."""
    return field.codec._holds_lists and None in field.shape[1:]


def may_be_image(field: UnischemaField) -> bool:
    return len(field.shape) in (2, 3) and kind_of(field.numpy_dtype) in "biuf" and not may_be_ragged(field)


def resized_field(field: UnischemaField, size: tuple[int, int]) -> UnischemaField:
    """Return a field of images with another height and width, and its channels where they were."""
    shape = (field.shape[0], *size) if channels_come_first(field) else (*size, *field.shape[2:])
    return UnischemaField(field.name, field.numpy_dtype, shape, nullable=field.nullable)


def image_shape(field: UnischemaField) -> tuple[int | None, ...]:
    """Return the declared (height, width, channels)."""
    if len(field.shape) == 2:
        return (*field.shape, 1)
    return (*field.shape[1:], field.shape[0]) if channels_come_first(field) else field.shape


def channels_last(field: UnischemaField, pixels: Any) -> Any:
    """Return a view of an image or a stack, as an array or a tensor, that ends in (height, width, channels)."""
    if len(field.shape) == 2:
        return pixels[..., np.newaxis]
    return pixels.swapaxes(-3, -2).swapaxes(-2, -1) if channels_come_first(field) else pixels


def _is_image(field: UnischemaField) -> bool:
    if field.codec._holds_files or _IMAGE_NAME.search(field.name):
        return True
    height, width, _ = image_shape(field)
    if any(side is not None and side < _SMALLEST_SIDE for side in (height, width)):
        return False
    # Floats of shape (None, 128) are a sequence of vectors.
    return (height is None) == (width is None) or field.numpy_dtype in (np.uint8, np.uint16)


def channels_come_first(field: UnischemaField) -> bool:
    if len(field.shape) != 3:
        return False
    first, middle, last = field.shape
    if first is None or first > _MOST_LEADING_CHANNELS or field.codec._holds_files:
        return False
    if last is None:
        return middle is None or first <= 4 < middle
    return first < last and first != middle and (last > 4 or middle == last)
