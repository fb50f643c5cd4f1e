"""Other tools' ways to store images. These codecs are only ever read."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from imgparquet._images.options import decode_options
from imgparquet._interop.data_files import warn
from imgparquet._schema.decoding import Column, ForeignCodec, cell_failure, stack
from imgparquet._schema.unischema import UnischemaField
from imgparquet.errors import DamagedDatasetError, ImageError, UnsupportedError

# By number of channels: OpenCV's code for uint8 pixels, and the order that turns BGR into RGB and back.
SPARK_MODES = {1: 0, 3: 16, 4: 24}
SPARK_CHANNEL_ORDER = {1: [0], 3: [2, 1, 0], 4: [2, 1, 0, 3]}


@dataclass(frozen=True)
class SparkImageCodec(ForeignCodec):
    """A cell is Spark's image struct. A file that Spark could not decode reads as None."""

    def _decode_column(self, field: UnischemaField, cells: pa.Array) -> Column:
        return stack(field, [_spark_pixels(field, cell) for cell in cells.to_pylist()])


@dataclass(frozen=True)
class HuggingFaceImageCodec(ForeignCodec):
    """A cell is a struct of an image file's `bytes` and its `path`."""

    color: str = "rgb"
    # "picture"; "mask", whose palette is not looked up; or "converted", where the dataset declares the colour.
    role: str = dataclasses.field(default="picture", compare=False)

    def _decode_column(self, field: UnischemaField, cells: pa.Array) -> Column:
        return stack(field, [_hugging_face_pixels(self, field, cell) for cell in cells.to_pylist()])


def one_channel(data: bytes, role: str) -> np.ndarray | None:
    """Return an image file's upright values, if it has one for each pixel."""
    from imgparquet._images.formats.dispatch import read_raster
    from imgparquet._images.geometry import turn_upright

    raster = read_raster(data, decode_options(color="native"), as_mask=role == "mask")
    if raster.pixels.ndim != 2 or (role != "mask" and raster.pixels.dtype == bool):
        return None
    return np.array(turn_upright(raster.pixels, raster.orientation), order="C")


def shows_colours(data: bytes) -> bool:
    from imgparquet._images.formats.dispatch import read_raster

    return read_raster(data, decode_options(color="native")).pixels.ndim == 3


def _spark_pixels(field: UnischemaField, cell: dict) -> np.ndarray | None:
    height, width, channels, data = cell["height"], cell["width"], cell["nChannels"], cell["data"]
    if not data and (height or -1) < 0:
        return None
    if (
        channels not in SPARK_MODES
        or min(height or 0, width or 0) < 1
        or len(data or b"") != height * width * channels
    ):
        raise DamagedDatasetError(
            f"The image {cell['origin']!r} in {field.name!r} has {len(data or b''):,} bytes, which cannot be "
            f"{height} × {width} pixels of {channels} uint8 channels."
        )
    pixels = np.frombuffer(data, np.uint8).reshape(height, width, channels)
    pixels = pixels.take(SPARK_CHANNEL_ORDER[channels], axis=2)
    return pixels if len(field.shape) == 3 else pixels[..., 0]


def _hugging_face_pixels(
    codec: HuggingFaceImageCodec, field: UnischemaField, cell: dict
) -> np.ndarray | None:
    from imgparquet._images.decode import decode

    data, path = cell["bytes"], cell["path"]
    if data is None:
        if path is None:
            return None
        raise UnsupportedError(
            f"Column {field.name!r} only points to the image {path!r}, and files outside a dataset are never "
            "opened. Write the dataset with its images embedded, or give those files to from_images."
        )
    try:
        if codec.color == "gray" and codec.role != "converted":
            pixels = one_channel(data, codec.role)
            # A picture's 8 and 16 bits both span black to white, where a mask's or a depth map's are numbers.
            is_light = codec.role == "picture" and field.numpy_dtype in (np.uint8, np.uint16)
            if pixels is not None and (pixels.dtype == field.numpy_dtype or not is_light):
                return _same_numbers(field, pixels, path)
            warn(f"Column {field.name!r} begins with grey images, so its other images are made grey as well.")
        pixels = decode(data, decode_options(color=codec.color)).pixels
    except ImageError as error:
        raise cell_failure(error, f"The image {path!r} in {field.name!r}") from None
    if codec.role == "picture" and field.numpy_dtype is np.uint16:
        return pixels.astype(np.uint16) * 257
    return pixels.astype(field.numpy_dtype, copy=False)


def _same_numbers(field: UnischemaField, pixels: np.ndarray, path: str | None) -> np.ndarray:
    cast = pixels.astype(field.numpy_dtype, copy=False)
    if cast is not pixels and not np.array_equal(cast, pixels, equal_nan=True):
        raise UnsupportedError(
            f"The image {path!r} in {field.name!r} has {pixels.dtype} values that do not fit the {cast.dtype} "
            "of the column's first images. Leave the column out with select(), or save its images alike."
        )
    return cast
