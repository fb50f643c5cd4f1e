"""The fixed hash behind shuffles, crops and splits. docs/order.md specifies it, and it may never change."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

_MASK = 2**64 - 1
# SplitMix64's constants.
_STEP, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


class Use(IntEnum):
    """The first part of every key, so that no two uses share their random numbers."""

    GROUPS = 1
    ROWS = 2
    RIFFLE = 3
    TRANSFORM = 4
    SPLIT = 5
    CROP = 6
    PASS = 7
    TIES = 8
    SLOTS = 9


class Visits(NamedTuple):
    """All that the augmentation of some rows may depend on."""

    seed: int
    epoch: int
    ids: np.ndarray
    repeats: np.ndarray  # 0 the first time that an epoch has a row


def key_of(use: Use, *parts: int) -> int:
    """Fold integers into one 64-bit key, by the same hash as `hashed`."""
    key = 0
    for part in (use, *parts):
        key = (key + (part + 1) * _STEP) & _MASK
        key = ((key ^ key >> 30) * _FIRST) & _MASK
        key = ((key ^ key >> 27) * _SECOND) & _MASK
        key ^= key >> 31
    return key


def hashed(key: int | np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return a uint64 hash of each integer, under one key or under one for each."""
    hashes = np.multiply(values, np.uint64(_STEP), dtype=np.uint64, casting="unsafe")
    hashes += (key + _STEP) & _MASK
    shifted = hashes >> 30
    hashes ^= shifted
    hashes *= np.uint64(_FIRST)
    hashes ^= np.right_shift(hashes, 27, out=shifted)
    hashes *= np.uint64(_SECOND)
    hashes ^= np.right_shift(hashes, 31, out=shifted)
    return hashes


def shuffled(key: int, labels: np.ndarray, first: int | None = None) -> np.ndarray:
    """Return ascending, unsigned labels in a uniformly random order.

    With `first`, return only the labels that come first, in any order, which is much quicker.
    """
    # A label rides in its hash's low bits: sorting values is several times faster than argsort.
    low = np.uint64(2 ** int(labels[-1]).bit_length() - 1)
    tagged = hashed(key, np.arange(len(labels), dtype=np.uint64))
    tagged &= ~low
    tagged |= labels
    if first is None:
        tagged.sort()
    else:
        tagged.partition(first)
    tagged &= low
    return tagged[:first].view(np.int64)


def permutation(key: int, size: int) -> np.ndarray:
    return shuffled(key, np.arange(size, dtype=np.uint64)) if size else np.empty(0, np.int64)
