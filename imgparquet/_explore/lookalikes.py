"""Grouping the signatures that nearly match, without comparing all pairs.

The index is Charikar's: a signature's key says on which side of some random planes it lies, so sorting by key
brings similar ones together. Only those in one block of the sorted order are compared, and that is repeated with other
planes. However alike the images are, the work is the same for each.

Signatures are small integers, whose products float32 holds exactly. So any machine finds the same groups.
"""

from itertools import pairwise

import numpy as np

from imgparquet._explore.signatures import LENGTH, SIGNATURE_BYTES
from imgparquet._read.order.hashing import hashed

_BLOCK = 32
_KEY_BITS = 32
_ROWS_AT_ONCE = 2**10  # their floats stay in the processor's cache
_ROWS_PER_PRODUCT = 8
_LEAST_SORTS = 6

# Distances, in lengths of a signature. Unrelated photos are about 1.4 apart.
_FARTHEST_COPY = 0.45
_CROWD_SAMPLE = 256
_CROWD = 4
# The farther an image's crowd is, the farther its copies may be.
_CROWD_DISTANCES, _COPY_DISTANCES = (0.6, 0.97, 1.08), (0.075, 0.16, _FARTHEST_COPY)
_FARTHEST_IN_GROUP = 1.5  # limits, since two copies differ more from each other than from their original
_LEADERS_TRIED = 64


def group_lookalikes(signatures: np.ndarray) -> np.ndarray:
    """Return the first row of each row's group."""
    leaders, usable = np.arange(len(signatures)), np.flatnonzero(signatures.any(axis=1))
    if len(usable) > 1:
        signatures = np.ascontiguousarray(
            signatures if len(usable) == len(signatures) else signatures[usable]
        )
        limits = _limits(signatures)
        roots = np.arange(len(usable))
        # Among more rows, a block holds a longer stretch of the key, which a copy is less likely to share.
        sorts = max(_LEAST_SORTS, 2 * len(usable).bit_length() - 24)
        for number in range(sorts):
            # Close copies meet within a few sorts, so a row that has a strict limit leaves early.
            rows = np.flatnonzero(np.sqrt(limits) >= _FARTHEST_COPY * LENGTH * (number - 2) / sorts)
            if len(rows) > 1:
                roots = _joined(
                    roots, *_matches(signatures, limits, _sorted_by_key(signatures, rows, number))
                )
        leaders[usable] = usable[_without_chains(signatures, limits, roots)]
    return leaders


def _limits(signatures: np.ndarray) -> np.ndarray:
    """Return the squared distance within which another image is a copy of each one.

    Catalogue shots and scanned digits resemble hundreds of others without being copies. So an image with a
    crowd of look-alikes must be matched more closely than a photo that resembles nothing.
    """
    sample = signatures[np.argsort(hashed(0, np.arange(len(signatures), dtype=np.uint64)))[:_CROWD_SAMPLE]]
    crowds = np.full(len(signatures), np.inf, np.float32)
    for start in range(0, len(signatures) if len(sample) > _CROWD else 0, _ROWS_AT_ONCE):
        distances = _squared_distances(signatures[start : start + _ROWS_AT_ONCE], sample)
        distances[distances <= (_FARTHEST_COPY * LENGTH) ** 2] = np.inf  # its own copies are no crowd
        for _ in range(_CROWD):  # quicker than np.partition
            nearest = np.arange(len(distances)), distances.argmin(axis=1)
            crowds[start : start + _ROWS_AT_ONCE], distances[nearest] = distances[nearest], np.inf
    limits = np.interp(np.sqrt(crowds) / LENGTH, _CROWD_DISTANCES, _COPY_DISTANCES)
    return np.rint((limits * LENGTH) ** 2).astype(np.float32)


def _sorted_by_key(signatures: np.ndarray, rows: np.ndarray, number: int) -> np.ndarray:
    draws = hashed(number + 1, np.arange(SIGNATURE_BYTES * _KEY_BITS, dtype=np.uint64))
    planes = ((draws >> 56).astype(np.float32) - 127.5).reshape(SIGNATURE_BYTES, _KEY_BITS)
    keys = rows.astype(np.uint64)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        sides = _products(signatures.take(rows[start : start + _ROWS_AT_ONCE], axis=0), planes) > 0
        keys[start : start + _ROWS_AT_ONCE] |= np.packbits(sides).view(">u4").astype(np.uint64) << 32
    keys.sort()
    return (keys & 0xFFFFFFFF).astype(np.intp)


def _matches(signatures: np.ndarray, limits: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return pairs of rows: each with the first other one in its block that it matches."""
    block = min(_BLOCK, len(order))
    order = np.concatenate([order[: len(order) // block * block], order[-block:]])
    pairs, itself = [], np.arange(block)
    for start in range(0, len(order), _ROWS_AT_ONCE):
        rows = order[start : start + _ROWS_AT_ONCE].reshape(-1, block)
        values = signatures.take(rows, axis=0).astype(np.float32)
        is_near = _squared_distances(values, values) <= limits[rows][:, :, np.newaxis]
        is_near[:, itself, itself] = False
        blocks, firsts, seconds = np.unravel_index(np.flatnonzero(is_near), is_near.shape)
        is_mutual = is_near[blocks, seconds, firsts]
        blocks, firsts, seconds = blocks[is_mutual], firsts[is_mutual], seconds[is_mutual]
        kept = np.flatnonzero(np.diff(blocks * block + firsts, prepend=-1))
        pairs.append([rows[blocks[kept], firsts[kept]], rows[blocks[kept], seconds[kept]]])
    firsts, seconds = np.concatenate(pairs, axis=1)
    return firsts, seconds


def _joined(roots: np.ndarray, firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Merge the sets of each pair. A row's root is the lowest row of its set."""
    while (is_apart := roots[firsts] != roots[seconds]).any():
        firsts, seconds = roots[firsts[is_apart]], roots[seconds[is_apart]]
        np.minimum.at(roots, np.maximum(firsts, seconds), np.minimum(firsts, seconds))
        while not np.array_equal(higher := roots[roots], roots):
            roots = higher
    return roots


def _without_chains(signatures: np.ndarray, limits: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """Cut up the sets in which matches lead step by step to another picture, as in a video.

    Mending keeps one image of a group, so all the others must resemble it.
    """
    reach = limits * _FARTHEST_IN_GROUP**2
    rows = np.flatnonzero(roots != np.arange(len(roots)))
    strays = []
    for part in np.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1):
        steps = signatures[part].astype(np.int32) - signatures[roots[part]]
        strays.append(part[(steps**2).sum(axis=1) > reach[part]])
    rows = np.concatenate(strays)
    rows = rows[np.argsort(roots[rows], kind="stable")]
    for start, stop in pairwise([*np.flatnonzero(np.diff(roots[rows], prepend=-1)).tolist(), len(rows)]):
        leaders: list[int] = []
        for row in rows[start:stop].tolist():
            tried = leaders[-_LEADERS_TRIED:]
            distances = _squared_distances(signatures[row : row + 1], signatures[tried])[0]
            if tried and distances.min() <= reach[row]:
                roots[row] = tried[distances.argmin()]
            else:
                roots[row] = row
                leaders.append(row)
    return roots


def _squared_distances(firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    firsts, seconds = firsts.astype(np.float32, copy=False), seconds.astype(np.float32, copy=False)
    distances = _products(firsts, np.multiply(seconds.swapaxes(-1, -2), -2, order="C"))
    distances += np.einsum("...k,...k->...", firsts, firsts)[..., np.newaxis]
    distances += np.einsum("...k,...k->...", seconds, seconds)[..., np.newaxis, :]
    return distances


def _products(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Multiply a few rows at a time. BLAS shares larger products among threads, which is slow on a busy machine."""
    rows = rows.astype(np.float32, copy=False)
    if rows.ndim > 2 or len(rows) % _ROWS_PER_PRODUCT:
        return rows @ columns
    return (rows.reshape(-1, _ROWS_PER_PRODUCT, rows.shape[1]) @ columns).reshape(len(rows), -1)
