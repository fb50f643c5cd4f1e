"""`split`: a hash of each row's key or id picks its part, or with `stratify` its place among its value's rows."""

import math
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from imgparquet._check import column_name, whole_number
from imgparquet._read.io.members import MEMBER_ID_SHIFT, Concatenation, Member
from imgparquet._read.order.hashing import Use, hashed, key_of
from imgparquet._read.values import as_integers, cut_into_scans, scan_values
from imgparquet._read.views import View
from imgparquet.errors import OptionError


def split_view(view: View, fractions: Any, by: Any, seed: Any, stratify: Any) -> dict[str, View]:
    shares, seed = _shares(fractions), whole_number("seed", seed)
    if by is not None:
        view.scalar_field(by, "split(by=...)")
    if stratify is None:
        parts: Iterable[np.ndarray] = _hashed_parts(view, shares, by, seed)
    elif stratify == by:
        raise OptionError(
            f"by={by!r} keeps each value in one part, and stratify={by!r} divides each among all. Choose one."
        )
    else:
        parts = _stratified_parts(view, shares, by, seed, column_name("stratify", stratify))
    masks: dict[str, dict[int, np.ndarray]] = {name: {} for name in fractions}
    for groups, scanned in zip(view.rows.scans(view.groups), parts, strict=True):
        for number, name in enumerate(fractions):
            masks[name] |= view.rows.masks_of(groups, scanned == number)
    return {
        name: replace(view, rows=view.rows.keeping(masks[name]), splits=view.splits + 1) for name in masks
    }


def _hashed_parts(view: View, shares: np.ndarray, by: Any, seed: int) -> Iterator[np.ndarray]:
    edges = np.cumsum(shares)[:-1]
    with view.loader([] if by is None else [by]) as loader:
        for groups in view.rows.scans(view.groups):
            rows = view.rows.rows_in_all(groups)
            if by is None:
                hashes = _hashed_ids(view, seed, rows)
            else:
                hashes = hashed(_common_key(view, seed), as_integers(loader.load(rows).columns[by]))
            yield edges.searchsorted((hashes >> 11) / 2**53, side="right")


def _hashed_ids(view: View, seed: int, rows: np.ndarray) -> np.ndarray:
    """Hash each row as its own dataset or view would, so that a concatenation moves none to another part."""
    return np.concatenate(
        [
            hashed(key_of(Use.SPLIT, seed, view.splits + member.splits), member.source.row_ids(own))
            for member, own in _runs(view, rows)
        ]
    )


def _runs(view: View, rows: np.ndarray) -> list[tuple[Member, np.ndarray]]:
    runs = view.source.runs(rows) if isinstance(view.source, Concatenation) else [(0, rows)]
    return [(view.members[number], own) for number, own in runs]


def _common_key(view: View, seed: int) -> int:
    return key_of(Use.SPLIT, seed, view.splits + max(member.splits for member in view.members))


def _shares(fractions: Any) -> np.ndarray:
    if not isinstance(fractions, Mapping) or not all(
        isinstance(name, str) and isinstance(share, Real) and float(share) >= 0
        for name, share in fractions.items()
    ):
        raise OptionError(
            f"split takes names and fractions, such as {{'train': 0.8, 'val': 0.2}}, not {reprlib.repr(fractions)}."
        )
    shares = [float(share) for share in fractions.values()]
    if not math.isclose(sum(shares), 1, abs_tol=1e-6):
        raise OptionError(
            f"The fractions of a split must add up to 1, but {dict(fractions)} make {sum(shares):g}."
        )
    return np.array(shares)


def _stratified_parts(view: View, shares: np.ndarray, by: Any, seed: int, stratify: str) -> list[np.ndarray]:
    """Return the part of each row, for each of the view's scans."""
    values, strata = scan_values(view, view.scalar_field(stratify, "stratify"), "stratify")
    if not values:
        return []
    keys = np.concatenate([_unit_keys(view, by, groups) for groups in view.rows.scans(view.groups)])
    # A unit is the rows that stay together. It counts towards the rarest value among them.
    hashes, unit_of_row = np.unique(hashed(_common_key(view, seed), keys), return_inverse=True)
    by_rarity = np.argsort(np.bincount(strata), kind="stable")
    rarest = np.full(len(hashes), len(values))
    np.minimum.at(rarest, unit_of_row, np.argsort(by_rarity)[strata])
    sizes = _part_sizes(np.bincount(rarest), shares)
    numbers = np.arange(len(shares), dtype=np.min_scalar_type(len(shares)))
    parts = np.empty(len(hashes), numbers.dtype)
    parts[np.argsort(rarest, kind="stable")] = np.tile(numbers, len(sizes)).repeat(sizes.ravel())
    return [part for _, part in cut_into_scans(view, parts[unit_of_row])]


def _unit_keys(view: View, by: Any, groups: list[int]) -> np.ndarray:
    rows = view.rows.rows_in_all(groups)
    if by is not None:
        with view.loader([by]) as loader:
            return as_integers(loader.load(rows).columns[by])
    # Members that are views of one snapshot share their rows, and no others do.
    firsts = {member.source.identity: number for number, member in reversed([*enumerate(view.members)])}
    ids = (
        member.source.row_ids(own) + (firsts[member.source.identity] << MEMBER_ID_SHIFT)
        for member, own in _runs(view, rows)
    )
    return np.concatenate([*ids]).astype(np.uint64)


def _part_sizes(counts: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Divide each count by largest remainders. Every part with a share gets one, if there are enough."""
    exact = counts[:, np.newaxis] * shares / shares.sum()
    has_enough = counts[:, np.newaxis] >= np.count_nonzero(shares)
    least = (has_enough & (shares > 0)).astype(np.int64)
    sizes = np.maximum(np.floor(exact.round(6)).astype(np.int64), least)
    behind = np.zeros(len(shares))  # ties go to the part that the values so far have left furthest behind
    for count, wanted, fewest, size in zip(counts.tolist(), exact, least, sizes, strict=True):
        for _ in range(size.sum() - count):
            size[np.where(size > fewest, size - wanted, -np.inf).argmax()] -= 1
        size[np.lexsort((-behind.round(6), (size - wanted).round(6)))[: count - size.sum()]] += 1
        behind += wanted - size
    return sizes
