"""`split`: a hash of each row's key or id picks its part."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from imgparquet._check import whole_number
from imgparquet._read.io.columns import Scalars
from imgparquet._read.io.members import Concatenation
from imgparquet._read.order.hashing import Use, hashed, key_of
from imgparquet._read.order.tape import bounds_of
from imgparquet._read.views import View
from imgparquet.errors import OptionError

_NULL_KEY = 2**63


def split_view(view: View, fractions: Any, by: Any, seed: Any) -> dict[str, View]:
    edges = _edges(fractions)
    seed = whole_number("seed", seed)
    columns = [] if by is None else [view.scalar_field(by, "split(by=...)").name]
    masks: dict[str, dict[int, np.ndarray]] = {name: {} for name in fractions}
    with view.loader(columns) as loader:
        for groups in view.rows.scans(view.groups):
            rows = np.concatenate([view.rows.rows_in(group) for group in groups])
            if by is None:
                hashes = _hashed_ids(view, seed, rows)
            else:
                hashes = hashed(_common_key(view, seed), _as_integers(loader.load(rows).columns[by]))
            parts = edges.searchsorted((hashes >> 11) / 2**53, side="right")
            for group, own in zip(
                groups, np.split(parts, bounds_of(view.rows.counts[groups])[1:-1]), strict=True
            ):
                for number, name in enumerate(fractions):
                    masks[name][group] = np.packbits(own == number)
    return {
        name: replace(view, rows=view.rows.keeping(masks[name]), splits=view.splits + 1) for name in masks
    }


def _hashed_ids(view: View, seed: int, rows: np.ndarray) -> np.ndarray:
    """Hash each row as its own dataset or view would, so that a concatenation moves none to another part."""
    runs = view.source.runs(rows) if isinstance(view.source, Concatenation) else [(0, rows)]
    members = ((view.members[number], own) for number, own in runs)
    return np.concatenate(
        [
            hashed(key_of(Use.SPLIT, seed, view.splits + member.splits), member.source.row_ids(own))
            for member, own in members
        ]
    )


def _common_key(view: View, seed: int) -> int:
    return key_of(Use.SPLIT, seed, view.splits + max(member.splits for member in view.members))


def _edges(fractions: Any) -> np.ndarray:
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
    return np.cumsum(shares)[:-1]


def _as_integers(column: Any) -> np.ndarray:
    scalars: Scalars = column
    present = ~scalars.null_mask()
    values = scalars.values[present]
    keys = np.full(len(present), _NULL_KEY, np.uint64)
    if values.dtype == object:
        keys[present] = np.fromiter(map(_digest, values), np.uint64, len(values))
    elif values.dtype.kind == "f":
        # Adding zero makes -0.0 and 0.0 one key.
        keys[present] = np.where(np.isnan(values), np.nan, values.astype(np.float64) + 0.0).view(np.uint64)
    else:
        keys[present] = values.astype(np.int64).view(np.uint64)
    return keys


def _digest(value: str | bytes | Decimal) -> int:
    return xxh3_64_intdigest(value if isinstance(value, bytes) else str(value).encode())
