"""Arrays that remember the bytes they came from, so that functions see arrays while those bytes are stored."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from imgparquet._images.options import DecodeOptions
from imgparquet._images.raster import Revised
from imgparquet._schema.codecs import RevisedImageFileCodec, options_of
from imgparquet._schema.decoding import decode_cell
from imgparquet._schema.revision import file_for
from imgparquet._schema.unischema import UnischemaField

_UNCHANGING = (str, np.generic, int, float, PurePath)


@dataclass(frozen=True, repr=False)
class EncodedCell:
    """A cell of another dataset. It stands in a row, undecoded, for as long as no function needs its value."""

    data: bytes
    field: UnischemaField

    @property
    def nbytes(self) -> int:
        return len(self.data)

    @cached_property
    def revised(self) -> Revised:
        from imgparquet._images.formats.dispatch import read_raster

        if not isinstance(self.field.codec, RevisedImageFileCodec):
            return Revised.NOTHING
        return read_raster(self.data, options_of(self.field.codec)).revised

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return decode_cell(self.field, self.data)


class _OriginalFile(NamedTuple):
    data: bytes
    decoded_with: DecodeOptions
    revised: Revised | None


class _Remembering(np.ndarray):
    # NumPy copies no attributes, so any array derived from this one has no origin.
    origin: _OriginalFile | EncodedCell | None = None
    mark: tuple[Any, ...] = ()  # of its value when it was decoded

    @property
    def revised(self) -> Revised | None:
        known = self.origin.revised if self.origin else None
        return known if known and self.mark == _mark_of(self) else None


def remember_file(
    pixels: np.ndarray, data: bytes, options: DecodeOptions, revised: Revised | None = None
) -> np.ndarray:
    return _with_origin(pixels, _OriginalFile(data, options, revised), _mark_of(pixels))


def remember_cell(array: np.ndarray, cell: EncodedCell) -> np.ndarray:
    return _with_origin(array, cell, _mark_of(array))


def original_bytes(value: object, options: DecodeOptions) -> bytes | None:
    """Return the file that decodes to exactly these pixels under these options, if it is known."""
    if not isinstance(value, _Remembering) or not isinstance(value.origin, _OriginalFile):
        return None
    data, decoded_with, revised = value.origin
    if decoded_with != replace(options, first_layout=decoded_with.first_layout):
        return None
    return file_for(options, data, decoded_with, revised) if value.mark == _mark_of(value) else None


def untouched_cell(value: object) -> EncodedCell | None:
    """Return the cell of another dataset that holds exactly this value, if it is known."""
    if isinstance(value, _Remembering) and isinstance(value.origin, EncodedCell):
        return value.origin if value.mark == _mark_of(value) else None
    return value if isinstance(value, EncodedCell) else None


def remembered_bytes(value: object) -> int:
    """Return how much a value holds beside its array."""
    return len(value.origin.data) if isinstance(value, _Remembering) and value.origin else 0


def own_copy(value: Any, *, replaces: Any = None) -> Any:
    """Copy a value, so that work in place on either leaves the other alone. An array keeps its origin.

    One with none takes that of the value it `replaces`, of which it may be a plain copy.
    """
    if not isinstance(value, np.ndarray):
        if isinstance(value, _UNCHANGING):
            return value
        # A tensor, a list, or a PIL image, which may be closed or moved to its next frame.
        make_copy = getattr(value, "clone", None) or getattr(value, "copy", None)
        return make_copy() if make_copy else value
    copy = value.copy()
    for known in (value, replaces):
        if isinstance(known, _Remembering) and known.origin and type(copy) in (np.ndarray, _Remembering):
            return _with_origin(copy, known.origin, known.mark)
    return copy


def _with_origin(array: np.ndarray, origin: _OriginalFile | EncodedCell, mark: tuple[Any, ...]) -> np.ndarray:
    tagged = array.view(_Remembering)
    tagged.origin, tagged.mark = origin, mark
    return tagged


def _mark_of(array: np.ndarray) -> tuple[Any, ...]:
    is_buffer = array.flags.c_contiguous and array.dtype.kind in "biuf"
    return array.dtype, array.shape, xxh3_64_intdigest(array.data if is_buffer else array.tobytes())
