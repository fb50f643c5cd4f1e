"""The way into the decode stage for images that no inventory lists, since only their task finds them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from imgparquet._build.chunk import CHUNK_BYTES, Chunk
from imgparquet._digests.fingerprint import digest
from imgparquet._schema.buffers import number_column
from imgparquet._sources.fetching import Fetched, File, FileFetcher, file_columns, order_hashes
from imgparquet._sources.image_chunks import KEPT, ImageChunks, ImageSettings

T = TypeVar("T")

# An image's name, its file or why it has none, and its values of the other columns.
StreamedImage = tuple[str, Fetched, Sequence[Any]]

_FILES_AT_ONCE = 1024
_FIRST_BYTES = 2**21  # fewer than later, so that decoding starts with the first downloads
_POSITION = "position"


def decode_stream(
    settings: ImageSettings, images: Iterable[StreamedImage], columns: Sequence[str]
) -> Iterator[Chunk]:
    held: list[StreamedImage] = []
    files, size, enough = [], 0, _FIRST_BYTES
    for image in images:
        name, data, _ = image
        length = len(data) if isinstance(data, bytes) else 0
        held.append(image)
        files.append(File(name, length))
        size += length
        if size >= enough or len(held) == _FILES_AT_ONCE:
            yield from _decode(settings, held, files, columns)
            held, files, size, enough = [], [], 0, CHUNK_BYTES
    if held:
        yield from _decode(settings, held, files, columns)


def shuffled(items: Iterable[T], name_of: Callable[[T], str], seed: int | None) -> list[T]:
    """Order by a hash of the seed and each name, as an inventory does. With no seed, keep the order."""
    listed = list(items)
    if seed is None:
        return listed
    order = np.argsort(order_hashes([name_of(item) for item in listed], seed), kind="stable")
    return [listed[position] for position in order.tolist()]


def own_columns(settings: ImageSettings) -> list[str]:
    """Return the columns that the decode stage makes."""
    return ["image", "path", *["original_size", "affine"] * settings.geometry]


def settings_digest(settings: ImageSettings) -> str:
    return digest(settings.decoding, settings.codec, settings.geometry, settings.seed)


@dataclass(frozen=True)
class _Arrived(FileFetcher):
    contents: Sequence[Fetched]

    def fetch(self, files: Sequence[File]) -> Iterator[Fetched]:
        return iter(self.contents)


def _decode(
    settings: ImageSettings, images: list[StreamedImage], files: list[File], columns: Sequence[str]
) -> Iterator[Chunk]:
    _, contents, rows = zip(*images, strict=True)
    fetcher = _Arrived(None, contents)  # type: ignore[arg-type]  # they are in no folder
    part = file_columns("image", files, fetcher.fields) | {
        KEPT + _POSITION: number_column(np.arange(len(files)))
    }
    table = pa.Table.from_arrays(list(part.values()), names=list(part))
    for chunk in ImageChunks(settings, {"image": fetcher}, None)(table):
        kept = [rows[position] for position in np.asarray(chunk.columns.pop(_POSITION)).tolist()]
        chunk.columns |= {name: [row[n] for row in kept] for n, name in enumerate(columns)}
        yield chunk
