"""Applying a crop to a view: which column it cuts, and how a batch of that column is made."""

import reprlib
from dataclasses import replace
from typing import Any

import numpy as np

from imgparquet._images.crop import PlainJpeg, crop_bytes, crop_pixels, plain_jpeg
from imgparquet._images.options import DecodeOptions, decode_options
from imgparquet._read.annotations import Annotations
from imgparquet._read.crops import Crop, choose_boxes
from imgparquet._read.io.cells import Allocate, Cells, is_stackable
from imgparquet._read.io.columns import Batch, Loaded, Places
from imgparquet._read.io.members import Mixed, scattered
from imgparquet._read.order.hashing import Visits
from imgparquet._read.views import View
from imgparquet._schema.codecs import CompressedImageCodec, ImageFileCodec, MixedCodec, options_of
from imgparquet._schema.decoding import Column
from imgparquet._schema.roles import (
    channels_come_first,
    channels_last,
    image_candidates,
    image_shape,
    may_be_image,
    resized_field,
)
from imgparquet._schema.unischema import UnischemaField, describe_field
from imgparquet._text import some_of
from imgparquet.errors import OptionError, SchemaError

# What a row's image is before the crop: still encoded, (height, width, channels), or null.
Uncropped = PlainJpeg | np.ndarray | None


def checked_crop(crop: Any) -> Crop:
    if not isinstance(crop, Crop):
        raise OptionError(
            "crop must be one of imgparquet's, such as ip.RandomResizedCrop(224), ip.RandomCrop(32) or "
            f"ip.CenterCrop(224), not {reprlib.repr(crop)}. A function goes in transform."
        )
    return crop


class Cropping:
    def __init__(self, view: View, crop: Any) -> None:
        self.crop = checked_crop(crop)
        self.image = image_field(view, crop.column, "crop")
        self.size: tuple[int, int] = crop.size
        self.annotations = Annotations(view, self.image, crop)
        self._cropped = resized_field(self.image, crop.size)
        changed = {self.image.name: self._cropped} | self.annotations.fields
        self.fields = [changed.get(field.name, field) for field in view.fields]
        self._is_bytes = _is_bytes(self.image)
        options = jpeg_options(self.image)
        # A codec's own resize comes first, so that the crop is of the image that a reader would give.
        self._jpeg_options = options if options and options.size is None else None

    def take(self, loaded: Loaded, indices: np.ndarray, visits: Visits, places: Places) -> Batch:
        name = self.image.name
        images = uncropped(loaded, indices, self.image, self._jpeg_options)
        sizes = sizes_of(loaded, indices, images)
        boxes = choose_boxes(self.crop, sizes, visits)
        batch = self.annotations.take(loaded, indices, sizes, boxes, places)
        batch[name] = self._crop_all(loaded, indices, images, boxes, places(name))
        return {field.name: batch[field.name] for field in self.fields}

    def _crop_all(
        self,
        loaded: Loaded,
        indices: np.ndarray,
        images: list[Any],
        boxes: np.ndarray,
        allocate: Allocate | None,
    ) -> Column:
        field, dtype = self._cropped, np.dtype(self._cropped.numpy_dtype)
        if not is_stackable(field, images):
            crops: list[Any] = [
                self._crop_one(loaded, indices[n : n + 1], image, boxes[n : n + 1])
                for n, image in enumerate(images)
            ]
            are_alike = all(crop is not None and crop.shape == crops[0].shape for crop in crops)
            return np.stack(crops) if are_alike else crops
        column = (allocate or np.empty)((len(images), *field.shape), dtype)  # type: ignore[arg-type]
        self._fill(loaded, indices, images, boxes, column)
        return column

    def _crop_one(
        self, loaded: Loaded, indices: np.ndarray, image: Any, boxes: np.ndarray
    ) -> np.ndarray | None:
        if image is None:
            return None
        # Only the number of channels can still vary, and only among decoded images.
        shape = [image.shape[-1] if size is None else size for size in self._cropped.shape]
        column = np.empty((1, *shape), self._cropped.numpy_dtype)
        self._fill(loaded, indices, [image], boxes, column)
        return column[0]

    def _fill(
        self, loaded: Loaded, indices: np.ndarray, images: list[Any], boxes: np.ndarray, column: np.ndarray
    ) -> None:
        targets: Any = channels_last(self.image, column)
        listed = boxes.tolist()
        if self._is_bytes:
            if not (refused := crop_bytes(images, listed, targets)):
                return
            decoded = uncropped(loaded, indices[refused], self.image, None)
            images, listed, targets = decoded, boxes[refused].tolist(), [targets[index] for index in refused]
        for image, box, out in zip(images, listed, targets, strict=True):
            crop_pixels(image, box, out)


def image_field(view: View, name: str | None, option: str) -> UnischemaField:
    """Return the column of that name, else "image", else the only one that holds images."""
    if name is None:
        names = image_candidates(view.fields)
        if not names:
            raise OptionError(
                f"{option} needs a column of images, and none of {some_of(view.columns, 20)} looks like one. "
                "Keep the images in select, or name their column in the crop's column=."
            )
        if len(names) > 1:
            raise OptionError(
                f"{option} needs one column of images, but there are {some_of(names)}. "
                "Name one in the crop's column=, or select only one."
            )
        name = names[0]
    field = view.field(name)
    if not may_be_image(field):
        raise OptionError(
            f"{option} needs a column of images, which are numbers in two or three dimensions, "
            f"but {field.name!r} is {describe_field(field)}."
        )
    return field


def jpeg_options(field: UnischemaField) -> DecodeOptions | None:
    """Return how the field decodes JPEG cells, or None if it holds none that are worth a quicker way."""
    if not _is_bytes(field):
        return None
    if isinstance(field.codec, MixedCodec):
        own = (jpeg_options(replace(field, codec=codec)) for codec in field.codec.codecs)
        return next((options for options in own if options and options.size is None), None)
    if isinstance(field.codec, ImageFileCodec):
        return options_of(field.codec)
    is_jpeg = isinstance(field.codec, CompressedImageCodec) and field.codec.image_codec == "jpeg"
    return decode_options(color="native", exif=False) if is_jpeg else None


def _is_bytes(field: UnischemaField) -> bool:
    """Whether `crop_bytes` takes the field's images."""
    has_bytes = field.numpy_dtype is np.uint8 and image_shape(field)[2] in (1, 3, 4)
    return has_bytes and not channels_come_first(field)


def uncropped(
    loaded: Loaded, indices: np.ndarray, field: UnischemaField, options: DecodeOptions | None
) -> list[Uncropped]:
    """Decode the images, except for plain JPEGs if there are `options` for those.

    Large stored arrays are not even copied: they are read-only, and valid only as long as `loaded` lives.
    """
    images: list[Uncropped] = [None] * len(indices)
    cells = loaded.columns[field.name]
    if options:
        images = _plain_jpegs(cells, indices, field, options)
    elif isinstance(cells, Cells):
        images = [None if one is None else channels_last(field, one) for one in cells.in_place(indices)]
    if others := [index for index, image in enumerate(images) if image is None]:
        decoded = loaded.take(indices[others], names=[field.name])[field.name]
        for index, pixels in zip(others, decoded, strict=True):
            images[index] = None if pixels is None else channels_last(field, pixels)
    return images


def _plain_jpegs(cells: Any, indices: np.ndarray, field: UnischemaField, options: DecodeOptions) -> list[Any]:
    """Return each cell that is a plain JPEG of the field's size, and None for any other."""
    jpegs: list[PlainJpeg | None] = [None] * len(indices)
    if isinstance(cells, Mixed):
        parts = []
        for part, places, own_indices in cells.by_part(indices):
            own = jpeg_options(part.field)
            if own and own.size == options.size:
                parts.append((places, _plain_jpegs(part.cells, own_indices, part.field, own)))
            else:
                parts.append((places, [None] * len(places)))
        return scattered(parts)
    if isinstance(cells, Cells):
        height, width, channels = image_shape(field)
        for index, cell in enumerate(cells.stored(indices)):
            if not cell:
                continue
            # A crop edits the header. NumPy copies without the GIL, so waiting for the disk holds up no other thread.
            jpeg = plain_jpeg(np.frombuffer(cell, np.uint8).copy().data, options, channels or 1)
            if jpeg and (options.size or jpeg.size == (height or jpeg.size[0], width or jpeg.size[1])):
                jpegs[index] = jpeg
    return jpegs


def sizes_of(loaded: Loaded, indices: np.ndarray, images: list[Uncropped]) -> np.ndarray:
    """Return each (height, width), as floats. A null's is NaN."""
    unknown = (np.nan, np.nan)
    sizes = np.array(
        [
            unknown if one is None else one.size if isinstance(one, PlainJpeg) else one.shape[:2]
            for one in images
        ],
        float,
    )
    if not sizes.all():
        row = loaded.name_row(indices[sizes.min(axis=1) == 0][0])
        raise SchemaError(f"The image of {row} has no pixels to crop. Leave the row out with subset.")
    return sizes
