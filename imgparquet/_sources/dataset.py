"""Rows from another dataset: decoded, or with `keep_encoded` in the cells that hold them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from imgparquet._build.chunk import CHUNK_BYTES, CHUNK_ROWS, Chunk, RowNames
from imgparquet._build.source import Listing, Origin, Request, Source
from imgparquet._check import flag
from imgparquet._digests.captured import contents_digest
from imgparquet._digests.fingerprint import digest
from imgparquet._interop.image_codecs import HuggingFaceImageCodec
from imgparquet._read.dataset import Dataset, checked_dataset, view_of
from imgparquet._read.io.columns import rows_of
from imgparquet._schema.codecs import (
    CompressedImageCodec,
    CompressedNdarrayCodec,
    ImageFileCodec,
    NdarrayCodec,
    ScalarCodec,
    options_of,
)
from imgparquet._schema.decoding import decode_cell
from imgparquet._schema.original import EncodedCell, remember_cell, remember_file
from imgparquet._schema.roles import may_be_ragged
from imgparquet._schema.unischema import Hint, UnischemaField
from imgparquet._sources.pieces import copying_seconds, suits_threads
from imgparquet.errors import DamagedDatasetError, ImageError

_DECODING_SECONDS_PER_BYTE = 2e-8
_SAMPLED_ROWS = 8
_SAMPLED_LISTS = 64
_UNEVEN_BATCH_ROWS = 8
_WINDOW_MB = 64

_BLOCK_BYTES = 16 * 2**20
_MAX_BLOCK_ROWS = 1024


def from_dataset(ds: Dataset, *, keep_encoded: bool = False) -> Source:
    """Make a source of a dataset's or view's rows, in order. Fields carry over.

    By default JPEGs, image files and other tools' layouts become arrays of their decoded pixels.
    With `keep_encoded`, each cell that no function changes is copied as it is stored.
    """
    keep_encoded = flag("keep_encoded", keep_encoded, takes_numbers=False)
    return Source(_DatasetOrigin(checked_dataset(ds, "from_dataset"), keep_encoded))


@dataclass(frozen=True)
class _DatasetOrigin(Origin):
    dataset: Dataset
    keep_encoded: bool

    def list(self, request: Request) -> Listing:
        # A function may take such lists apart. Without one, nothing could store them.
        ragged = [] if request.has_functions else _ragged_columns(self.dataset)
        storable = [name for name in self.dataset.schema.fields if name not in ragged]
        ds = self.dataset.select(storable) if ragged and storable else self.dataset
        fields = ds.schema.fields.values()
        keeps = self.keep_encoded and any(map(_can_keep, fields))
        decodes = not keeps or request.has_functions or any(map(_embeds_files, fields))
        decoded = len(ds) * sum(map(_mean_bytes, ds[:_SAMPLED_ROWS].values())) if decodes else 0
        size = len(ds) * _stored_row_bytes(ds) if keeps else decoded
        seconds = copying_seconds(len(ds), size)
        if any(map(_has_encoded_cells, fields)):
            seconds += decoded * _DECODING_SECONDS_PER_BYTE
        cuts = request.cut(len(ds), seconds=seconds, output_bytes=size)
        if not request.num_slices and len(cuts) > 1:
            cuts = _at_row_groups(cuts, view_of(ds).cut_by_row_group())
        # The first rows say nothing of the others' sizes, if those vary.
        is_even = all(None not in field.shape for field in fields)
        batch_size = min(
            CHUNK_ROWS if is_even else _UNEVEN_BATCH_ROWS, CHUNK_BYTES * len(ds) // max(1, decoded) + 1
        )
        return Listing(
            slices=cuts,
            read=partial(_read_with_cells, ds, decode=request.has_functions)
            if keeps
            else partial(_read, ds, batch_size),
            fingerprint={
                "inputs": digest(view_of(ds).snapshot_id, view_of(ds).digest),
                **({"keep_encoded": "True"} if keeps else {}),
            },
            sizes=[len(cut) for cut in cuts],
            details={} if ds.snapshot else {"the dataset's files": contents_digest(ds)},
            hints={field.name: _hint(field, keeps) for field in fields},
            notes=[
                f"Column {name!r} is left out, since the images in one of its lists differ in size. "
                "To keep them, make a row of each with flat_map()."
                for name in ragged
            ],
            needs=[source.folder for source in view_of(ds).sources],
            in_memory=suits_threads(request, seconds),
        )


def _ragged_columns(ds: Dataset) -> list[str]:
    names = [name for name, field in ds.schema.fields.items() if may_be_ragged(field)]
    first = ds.select(names)[:_SAMPLED_LISTS] if names else {}
    return [name for name in names if any(v is not None and v.dtype == object for v in first[name])]


def _stored_row_bytes(ds: Dataset) -> int:
    snapshots = [source.snapshot for source in view_of(ds).sources]
    return sum(one.files.bytes for one in snapshots) // max(1, sum(one.rows for one in snapshots))


def _mean_bytes(column: Any) -> int:
    sizes = [
        len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 8) for value in column
    ]
    return sum(sizes) // max(1, len(sizes))


def _at_row_groups(cuts: Sequence[range], runs: Sequence[range]) -> list[range]:
    """Move each cut to the end of a row group, if one is near, so that two tasks need not both fetch it."""
    edges = np.array([0, *(run.stop for run in runs)])
    ends = {0, cuts[-1].stop}
    for cut in cuts:
        nearest = int(edges[np.abs(edges - cut.stop).argmin()])
        ends.add(nearest if abs(nearest - cut.stop) <= len(cut) // 2 else cut.stop)
    return [range(*pair) for pair in pairwise(sorted(ends))]


def _hint(field: UnischemaField, keep_encoded: bool) -> Hint:
    # Encoding a JPEG again would change its pixels, and other tools' layouts are only ever read.
    codec = field.codec
    is_png = type(codec) is CompressedImageCodec and codec.image_codec == "png"
    if is_png or type(codec) in (NdarrayCodec, CompressedNdarrayCodec, ScalarCodec):
        return Hint(codec, field.classes, field)
    if keep_encoded and _embeds_files(field):
        return Hint(ImageFileCodec(), field.classes, replace(field, codec=ImageFileCodec()))
    if keep_encoded and _has_encoded_cells(field):
        return Hint(None, field.classes, field)  # after a map, cells that come through bring their codec
    return Hint(None, field.classes, replace(field, codec=None))  # type: ignore[arg-type]


def _read(ds: Dataset, batch_size: int, positions: range) -> Iterator[Chunk]:
    # Tasks already fill the cores, so the reader starts no threads to decode.
    rows = ds.subset(slice(positions.start, positions.stop))
    with rows.reader(batch_size=batch_size, threads=0, window_mb=_WINDOW_MB) as reader:
        for start, batch in zip(range(0, len(positions), batch_size), reader, strict=True):
            yield Chunk.of_columns(batch, RowNames(positions[start : start + batch_size]))


def _can_keep(field: UnischemaField) -> bool:
    return _has_encoded_cells(field) or _embeds_files(field)


def _has_encoded_cells(field: UnischemaField) -> bool:
    encodes = isinstance(field.codec, CompressedImageCodec | CompressedNdarrayCodec | ImageFileCodec)
    return encodes and bool(field.shape)


def _embeds_files(field: UnischemaField) -> bool:
    """Whether another tool's column holds image files that `ImageFileCodec()` reads alike."""
    is_rgb = field.numpy_dtype is np.uint8 and field.shape == (None, None, 3)
    return is_rgb and field.codec == HuggingFaceImageCodec()


def _read_with_cells(ds: Dataset, positions: range, *, decode: bool) -> Iterator[Chunk]:
    """With `decode`, values are arrays that remember their cells. Without, they are the cells."""
    fields = ds.schema.fields
    kept = [name for name, field in fields.items() if _can_keep(field)]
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
    if not _has_encoded_cells(field):
        return _embedded_pixels(cell["bytes"] or b"")
    encoded = EncodedCell(cell, field)
    return remember_cell(decode_cell(field, cell), encoded) if decode else encoded


def _embedded_pixels(data: bytes) -> np.ndarray:
    from imgparquet._images.decode import decode

    options = replace(options_of(ImageFileCodec()), first_layout=False)
    decoded = decode(data, options)
    return remember_file(decoded.pixels, data, options, decoded.revised)
