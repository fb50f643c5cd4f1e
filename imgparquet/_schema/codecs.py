"""What each codec accepts, and how it turns one array into a cell and back.

The methods are private because the classes are public. `encoding` and `decoding` call them for whole columns.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from numbers import Integral
from typing import Any, ClassVar

import numpy as np

from imgparquet._images.options import DEFAULT_MAX_PIXELS, DecodeOptions, decode_options
from imgparquet._schema.dtypes import dtype_name, kind_of
from imgparquet._schema.npy import load_npy, load_npz, save_npz
from imgparquet.errors import SchemaError

Shape = tuple[int | None, ...]

# Those of format version 2 that a codec may need. A release refuses a dataset with one that it lacks.
CODEC_FEATURES = frozenset({"fit-cover", "revised-image-file"})


@dataclass(frozen=True)
class Codec:
    """The base of all codecs."""

    _holds_files: ClassVar[bool] = False  # a cell is the bytes of an image file
    _holds_lists: ClassVar[bool] = False  # a cell is a list of arrays, which may differ in shape

    def _check(self, dtype: Any, shape: Shape) -> None:
        """Refuse a field that this codec cannot hold."""

    def _features(self) -> set[str]:
        return set()

    def _encode(self, array: np.ndarray) -> bytes:
        """Return the cell for an array that fits its field."""
        raise TypeError(f"{self} makes no single cells")

    def _decode(self, cell: memoryview, shape: Shape) -> np.ndarray:
        """Return a cell's array, in fresh and writable memory."""
        raise TypeError(f"{self} has no binary cells")


@dataclass(frozen=True)
class ScalarCodec(Codec):
    """A cell is a Parquet scalar. `spark_type` is accepted for Petastorm's sake, and not used."""

    spark_type: object = field(default=None, compare=False, repr=False)

    def _check(self, dtype: Any, shape: Shape) -> None:
        if shape or kind_of(dtype) == "c" or dtype_name(dtype) == "float128":
            raise _cannot_hold("ScalarCodec", dtype, shape)


@dataclass(frozen=True)
class NdarrayCodec(Codec):
    """A cell holds the bytes of `np.save`."""

    def _check(self, dtype: Any, shape: Shape) -> None:
        _refuse_decimals(dtype)

    def _decode(self, cell: memoryview, shape: Shape) -> np.ndarray:
        return load_npy(cell)


@dataclass(frozen=True)
class CompressedNdarrayCodec(Codec):
    """A cell holds the bytes of `np.savez_compressed`."""

    def _check(self, dtype: Any, shape: Shape) -> None:
        _refuse_decimals(dtype)

    def _encode(self, array: np.ndarray) -> bytes:
        return save_npz(array)

    def _decode(self, cell: memoryview, shape: Shape) -> np.ndarray:
        return load_npz(cell)


@dataclass(frozen=True)
class CompressedImageCodec(Codec):
    """A cell holds a PNG or a JPEG. JPEG loses detail; `quality` applies to it alone."""

    image_codec: str = "png"
    quality: int = 80

    _holds_files = True

    def __post_init__(self) -> None:
        name = str(self.image_codec).lower().lstrip(".").replace("jpg", "jpeg")
        if name not in ("png", "jpeg"):
            raise SchemaError(f"image_codec must be 'png' or 'jpeg', not {self.image_codec!r}.")
        if not isinstance(self.quality, Integral) or not 0 <= self.quality <= 100:
            raise SchemaError(f"quality must be a whole number from 0 to 100, not {self.quality!r}.")
        object.__setattr__(self, "image_codec", name)
        object.__setattr__(self, "quality", int(self.quality))

    def _check(self, dtype: Any, shape: Shape) -> None:
        _check_image(dtype, shape)
        is_png = self.image_codec == "png"
        dtypes, channels = ((np.uint8, np.uint16), (1, 2, 3, 4)) if is_png else ((np.uint8,), (1, 3))
        if dtype not in dtypes or (shape[2:] and shape[2] not in (None, *channels)):
            raise _cannot_hold(f"A {self.image_codec.upper()}", dtype, shape)

    def _encode(self, array: np.ndarray) -> bytes:
        from imgparquet._images.encode import encode_image

        return encode_image(array, self.image_codec, self.quality)  # type: ignore[arg-type]

    def _decode(self, cell: memoryview, shape: Shape) -> np.ndarray:
        from imgparquet._images.decode import decode_stored

        pixels = decode_stored(bytes(cell))
        return pixels[..., np.newaxis] if pixels.ndim < len(shape) else pixels


@dataclass(frozen=True, kw_only=True)
class ImageFileCodec(Codec):
    """A cell holds an image file's own bytes. Reading calls `decode_image` with these options."""

    size: int | tuple[int, int] | None = None
    fit: str = "crop"
    color: str = "rgb"
    exif: bool = True
    max_pixels: int = field(default=DEFAULT_MAX_PIXELS, repr=False)

    _holds_files = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", decode_options(**vars(self)).size)

    def _check(self, dtype: Any, shape: Shape) -> None:
        _check_image(dtype, shape)

    def _features(self) -> set[str]:
        return {"fit-cover"} if self.fit == "cover" else set()

    def _encode(self, array: np.ndarray) -> bytes:
        """Pixels that have no file of their own become a PNG, which keeps them exactly."""
        from imgparquet._images.encode import encode_image

        return encode_image(array, "png")

    def _decode(self, cell: memoryview, shape: Shape) -> np.ndarray:
        from imgparquet._images.decode import decode

        return decode(bytes(cell), options_of(self)).pixels


@dataclass(frozen=True, kw_only=True)
class RevisedImageFileCodec(ImageFileCodec):
    """An `ImageFileCodec` with a file that the first release would misread; see `revision`."""

    def _features(self) -> set[str]:
        return {*super()._features(), "revised-image-file"}


@dataclass(frozen=True)
class MixedCodec(Codec):
    """Stands for the codecs of a concatenation's members, each of which decodes its own cells."""

    codecs: tuple[Codec, ...]

    def __post_init__(self) -> None:
        vars(self).update(
            _holds_files=all(codec._holds_files for codec in self.codecs),
            _holds_lists=any(codec._holds_lists for codec in self.codecs),
        )


_BY_NAME: dict[str, type[Codec]] = {
    "scalar": ScalarCodec,
    "ndarray": NdarrayCodec,
    "compressed_ndarray": CompressedNdarrayCodec,
    "compressed_image": CompressedImageCodec,
    "image_file": ImageFileCodec,
    "revised_image_file": RevisedImageFileCodec,
}
WRITABLE_CODECS = tuple(_BY_NAME.values())


def codec_to_dict(codec: Codec) -> dict[str, Any]:
    # Codecs of other tools' layouts are only ever read, and show their class name.
    name = next((name for name, kind in _BY_NAME.items() if type(codec) is kind), type(codec).__name__)
    options = {option.name: getattr(codec, option.name) for option in fields(codec) if option.compare}
    if isinstance(codec, MixedCodec):
        options["codecs"] = list(map(codec_to_dict, codec.codecs))
    return {"name": name, **options}


def codecs_in(codec: Codec) -> tuple[Codec, ...]:
    return codec.codecs if isinstance(codec, MixedCodec) else (codec,)


def codec_from_dict(stored: Mapping[str, Any]) -> Codec:
    options = dict(stored)
    return _BY_NAME[options.pop("name")](**options)


@lru_cache  # Readers ask for every cell.
def options_of(codec: ImageFileCodec) -> DecodeOptions:
    return replace(decode_options(**vars(codec)), first_layout=not isinstance(codec, RevisedImageFileCodec))


def image_file_codec(options: DecodeOptions) -> ImageFileCodec:
    return ImageFileCodec(**{option.name: getattr(options, option.name) for option in fields(ImageFileCodec)})


def _refuse_decimals(dtype: Any) -> None:
    if kind_of(dtype) == "O":
        raise SchemaError("A Decimal must be a scalar with ScalarCodec.")


def _check_image(dtype: Any, shape: Shape) -> None:
    _refuse_decimals(dtype)
    if len(shape) not in (2, 3):
        raise SchemaError(f"An image has shape (height, width) or (height, width, channels), not {shape}.")


def _cannot_hold(holder: str, dtype: Any, shape: Shape) -> SchemaError:
    return SchemaError(f"{holder} cannot hold {dtype_name(dtype)} {shape}. Use NdarrayCodec.")
