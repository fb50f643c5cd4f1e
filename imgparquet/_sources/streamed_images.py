"""The way into the decode stage for images that no inventory lists, since only their task finds them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from imgparquet._build.chunk import CHUNK_BYTES, Chunk
from imgparquet._digests.fingerprint import digest
from imgparquet._sources.fetching import Fetched, File, order_hashes
from imgparquet._sources.image_chunks import FILES_AT_ONCE, ImageSettings, decode_files

T = TypeVar("T")

# An image's name, its file or why it has none, and its values of the other columns.
StreamedImage = tuple[str, Fetched, Sequence[Any]]

_FIRST_BYTES = 2**21  # fewer than later, so that decoding starts with the first downloads


def decode_stream(
    settings: ImageSettings, images: Iterable[StreamedImage], columns: Sequence[str]
) -> Iterator[Chunk]:
    for held in _gathered(images):
        names, contents, rows = zip(*held, strict=True)
        for decoded in decode_files(settings, list(map(File, names, map(_size, contents))), contents):
            kept = [rows[position] for position in decoded.positions]
            others = {name: [row[n] for row in kept] for n, name in enumerate(columns)}
            yield decoded.chunk(decoded.geometry(settings) | others)


def _gathered(images: Iterable[StreamedImage]) -> Iterator[list[StreamedImage]]:
    held, size, enough = [], 0, _FIRST_BYTES
    for image in images:
        held.append(image)
        size += _size(image[1])
        if size >= enough or len(held) == FILES_AT_ONCE:
            yield held
            held, size, enough = [], 0, CHUNK_BYTES
    if held:
        yield held


def _size(data: Fetched) -> int:
    return len(data) if isinstance(data, bytes) else 0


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
