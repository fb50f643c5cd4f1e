"""A dataset's rows for `keep_encoded`: its images and compressed arrays come with the cells that hold them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from imgparquet._build.chunk import Chunk
from imgparquet._interop.image_codecs import HuggingFaceImageCodec
from imgparquet._read.dataset import Dataset, view_of
from imgparquet._read.io.columns import rows_of
from imgparquet._schema.codecs import (
    CompressedImageCodec,
    CompressedNdarrayCodec,
    ImageFileCodec,
    options_of,
)
from imgparquet._schema.decoding import decode_cell
from imgparquet._schema.original import EncodedCell, remember_cell, remember_file
from imgparquet._schema.unischema import UnischemaField
from imgparquet.errors import DamagedDatasetError, ImageError

_BLOCK_BYTES = 16 * 2**20
_MAX_BLOCK_ROWS = 1024


def has_encoded_cells(field: UnischemaField) -> bool:
    encodes = isinstance(field.codec, CompressedImageCodec | CompressedNdarrayCodec | ImageFileCodec)
    return encodes and bool(field.shape)


def embeds_files(field: UnischemaField) -> bool:
    """Whether another tool's column holds image files that `ImageFileCodec()` reads alike."""
    is_rgb = field.numpy_dtype is np.uint8 and field.shape == (None, None, 3)
    return is_rgb and field.codec == HuggingFaceImageCodec()


def read_with_cells(ds: Dataset, positions: range, *, decode: bool) -> Iterator[Chunk]:
    """With `decode`, values are arrays that remember their cells. Without, they are the cells."""
    fields = ds.schema.fields
    kept = [name for name, field in fields.items() if has_encoded_cells(field) or embeds_files(field)]
    others = [name for name in fields if name not in kept]
    step = min(_MAX_BLOCK_ROWS, _BLOCK_BYTES // view_of(ds).row_bytes + 1)
    for start in range(0, len(positions), step):
        block = positions[start : start + step]
        rows = rows_of(ds.select(others)[block]) if others else [{}] * len(block)
        cells = zip(*(view_of(ds).stored_cells(name, block) for name in kept), strict=True)
        for position, values, stored in zip(block, rows, cells, strict=True):
            try:
                values = values | {
                    name: _value_of(fields[name], cell, decode)
                    for name, cell in zip(kept, stored, strict=True)
                }
            except (DamagedDatasetError, ImageError):
                values = ds[position]  # the reader names the row and the file, or knows better
            yield Chunk.of_row(f"row {position}", {name: values[name] for name in fields})


def _value_of(field: UnischemaField, cell: Any, decode: bool) -> Any:
    if cell is None:
        return None
    if not has_encoded_cells(field):
        return _embedded_pixels(cell["bytes"] or b"")
    encoded = EncodedCell(cell, field)
    return remember_cell(decode_cell(field, cell), encoded) if decode else encoded


def _embedded_pixels(data: bytes) -> np.ndarray:
    from imgparquet._images.decode import decode

    options = replace(options_of(ImageFileCodec()), first_layout=False)
    decoded = decode(data, options)
    return remember_file(decoded.pixels, data, options, decoded.revised)
