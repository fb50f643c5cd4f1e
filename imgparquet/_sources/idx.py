"""Rows from IDX files, the format of MNIST."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from imgparquet._build.chunk import Chunk, RowNames
from imgparquet._build.source import Listing, Origin, Request, Source
from imgparquet._digests.fingerprint import digest
from imgparquet._fs.folder import Folder, StorageOptions, Url
from imgparquet._fs.urls import open_folder
from imgparquet._sources.pieces import (
    FilePiece,
    InputFiles,
    contents,
    copying_seconds,
    entry_of,
    suits_threads,
)
from imgparquet._text import counted
from imgparquet.errors import SourceError

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_DIMENSIONS = 32
_MAX_ROW_BYTES = 2**29
_PIECE_BYTES = 8 * 2**20


def from_idx(images: Url, labels: Url | None = None, *, storage_options: StorageOptions = None) -> Source:
    """Make rows of `image` and `label` from IDX files, plain or compressed. Integer labels become int64."""
    urls = [images] if labels is None else [images, labels]
    return Source(_Idx([open_folder(url, storage_options) for url in urls]))


def starts_like_idx(head: bytes) -> bool:
    return len(head) >= 4 and head[:2] == b"\0\0" and head[2] in _DTYPES and 0 < head[3] <= _MAX_DIMENSIONS


class _IdxHeader(NamedTuple):
    dtype: np.dtype
    rows: int
    shape: tuple[int, ...]  # of one row

    @property
    def row_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def offset(self, row: int) -> int:
        return 8 + 4 * len(self.shape) + row * self.row_bytes


@dataclass(frozen=True)
class _Idx(Origin):
    places: Sequence[Folder]

    def list(self, request: Request) -> Listing:
        files = [(place, entry_of(place)) for place in self.places]
        for place, entry in files:
            if entry.is_folder:
                raise SourceError(f"{place.url_of()!r} is a folder. Name an IDX file in it.")
        inputs = InputFiles(files)
        headers = [_checked_header(inputs, file) for file in range(len(files))]
        if len(headers) == 2:
            self._check_pair(*headers)

        count, row_bytes = headers[0].rows, sum(header.row_bytes for header in headers)
        seconds = copying_seconds(count, count * row_bytes)
        cuts = request.cut(count, seconds=seconds, output_bytes=count * row_bytes)
        step = max(1, _PIECE_BYTES // row_bytes)
        slices = [
            [
                FilePiece(file, header.offset(first), header.offset(min(first + step, cut.stop)), first)
                for first in cut[::step]
                for file, header in enumerate(headers)
            ]
            for cut in cuts
        ]
        packed, in_turn = inputs.pack(slices, request)
        return Listing(
            slices=packed,
            read=partial(_read, self.places, headers),
            fingerprint={"inputs": digest(inputs.identity)},
            sizes=[len(cut) for cut in cuts],
            needs=inputs.needed_by_workers(),
            in_turn=in_turn,
            in_memory=suits_threads(request, seconds),
        )

    def _check_pair(self, images: _IdxHeader, labels: _IdxHeader) -> None:
        image_url, label_url = (place.url_of() for place in self.places)
        if len(labels.shape) > len(images.shape):
            raise SourceError(
                f"The images in {image_url!r} have shape {images.shape}, and the labels in {label_url!r} "
                f"have shape {labels.shape}. Give the image file first."
            )
        if images.rows != labels.rows:
            raise SourceError(
                f"{image_url!r} holds {counted(images.rows, 'image')}, but {label_url!r} holds "
                f"{counted(labels.rows, 'label')}. Give two files of the same split."
            )


def _checked_header(inputs: InputFiles, file: int) -> _IdxHeader:
    """Return a file's header, once its true size agrees. Nothing is allocated on the header's word."""
    url, blocks = inputs.places[file].url_of(), inputs.blocks(file)
    head = next(blocks, b"")
    header = _parse_header(url, head)
    expected, size = header.offset(header.rows), inputs.sizes[file]
    if inputs.is_compressed(file):
        size = len(head)
        while size <= expected and (block := next(blocks, b"")):
            size += len(block)
    promise = f"{counted(header.rows, 'row')} of {header.dtype.name} {header.shape}"
    if size < expected:
        raise SourceError(
            f"{url!r} ends at offset {size:,}, but its header promises {promise}, "
            f"which end at offset {expected:,}. It is cut short or damaged; download it again."
        )
    if size > expected:
        raise SourceError(
            f"{url!r} goes on past offset {expected:,}, where the {promise} in its header end. "
            "Correct the header, or download the file again."
        )
    if header.row_bytes > _MAX_ROW_BYTES:
        raise SourceError(
            f"The header of {url!r} gives rows of {header.row_bytes:,} bytes at offset 8, "
            "and the limit is 512 MiB. Cut the images into tiles."
        )
    return header


def _parse_header(url: str, head: bytes) -> _IdxHeader:
    if not starts_like_idx(head):
        found = f"starts with {head[:8]!r}" if head else "is empty"
        raise SourceError(
            f"{url!r} is not an IDX file: it {found}. At offset 0, IDX has two zero bytes, a type code, "
            f"and a number of dimensions from 1 to {_MAX_DIMENSIONS}. "
            "Give such a file, plain or compressed once with gzip, bzip2 or xz."
        )
    if len(head) < 4 + 4 * head[3]:
        raise SourceError(f"{url!r} ends at offset {len(head)}, inside its header. Download it again.")
    sizes = np.frombuffer(head, ">u4", head[3], offset=4).tolist()
    if 0 in sizes:
        raise SourceError(
            f"{url!r} holds no values: its header has a size of 0 at offset {4 + 4 * sizes.index(0)}. "
            "Give a file with data."
        )
    return _IdxHeader(np.dtype(_DTYPES[head[2]]), sizes[0], tuple(sizes[1:]))


def _read(places: Sequence[Folder], headers: Sequence[_IdxHeader], part: Any) -> Iterator[Chunk]:
    names = ("image", "label")[: len(headers)]
    columns: list[Any] = []
    for piece, data in contents(places, part):
        header = headers[piece.file]
        widen = names[piece.file] == "label" and header.dtype.kind in "iu"
        values = np.frombuffer(data, header.dtype).reshape(-1, *header.shape)
        columns.append(values.astype(np.int64 if widen else header.dtype.newbyteorder("=")))
        if len(columns) == len(names):
            numbers = range(piece.first, piece.first + len(values))
            yield Chunk(dict(zip(names, columns, strict=True)), RowNames(numbers))
            columns = []
