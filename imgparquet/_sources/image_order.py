"""The order of listed images, and where it is cut into slices."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from xxhash import xxh3_64_intdigest

from imgparquet._build.listing import Request
from imgparquet._sources.files import File, to_bytes

# Every task decompresses a compressed tar from its start, so their number must not grow with its size.
_MAX_PASSES = 8
# What a task may hold of a compressed tar, to give its files in another order than they lie in.
_WINDOW_BYTES = 256 * 2**20


def row_order(files: Sequence[File], seed: int | None, groups: Sequence[Sequence[object]]) -> np.ndarray:
    """Return positions in `files`: shuffled unless `seed` is None, then with equal `groups` values adjacent."""
    order = np.arange(len(files))
    if seed is not None:
        salt = b"%d/" % seed
        hashes = np.fromiter((xxh3_64_intdigest(salt + to_bytes(file.name)) for file in files), np.uint64)
        order = np.argsort(hashes, kind="stable")
    if groups:
        numbers: dict[tuple[object, ...], int] = {}
        group = np.array([numbers.setdefault(key, len(numbers)) for key in zip(*groups, strict=True)])
        order = order[np.argsort(group[order], kind="stable")]
    return order


def with_few_passes(request: Request, cuts: list[range]) -> list[range]:
    """Return cuts that suit a compressed tar."""
    if request.num_slices or len(cuts) <= _MAX_PASSES:
        return cuts
    return replace(request, num_slices=_MAX_PASSES).cut(cuts[-1].stop, seconds=0, output_bytes=0)


def within_windows(positions: np.ndarray, files: Sequence[File]) -> np.ndarray:
    """Reorder a slice of a compressed tar no more than it takes to read it in one pass and bounded memory."""
    offsets, sizes = np.array([(files[n].offset, files[n].size) for n in positions.tolist()]).T
    as_stored = np.argsort(offsets, kind="stable")
    window = np.empty_like(positions)
    window[as_stored] = np.cumsum(sizes[as_stored]) // _WINDOW_BYTES
    return positions[np.argsort(window, kind="stable")]
