"""`balance`: checking a column and its shares against a view's rows, and telling when it will read far too much."""

import math
import reprlib
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from imgparquet._check import column_name, is_real
from imgparquet._read.filters import ClassLabels, comparable
from imgparquet._read.io.loader import RowLoader
from imgparquet._read.io.members import MembersLoader
from imgparquet._read.io.row_groups import FRUGAL_CELL_BYTES
from imgparquet._read.order.balanced import Balance
from imgparquet._read.order.streams import Streams
from imgparquet._read.values import as_scanned, cut_into_scans, keys_of, scan_values
from imgparquet._read.views import View
from imgparquet._schema.roles import class_names
from imgparquet._schema.unischema import UnischemaField, is_scalar
from imgparquet._text import counted, some_of
from imgparquet.errors import OptionError

_EXAMPLE = "{'web': 0.7, 'own': 0.3}"
_TOLERATED_REREADS = 2
_LEAST_WINDOW_GROUPS = 4  # any window reads a few row groups, however small it is


class _ValueStreams(NamedTuple):
    values: list[Any]  # in the order of the streams
    streams: Streams


def checked_balance(view: View, column: Any, shares: Any) -> Balance:
    field = view.scalar_field(column_name("balance", column), "balance")
    given = None if shares is None else _given_weights(field, shares)
    if field.name not in view.scanned:
        view.scanned[field.name] = _value_streams(view, field)
    values, streams = view.scanned[field.name]
    weights = np.ones(len(values), np.int64) if given is None else _weights(field, values, given)
    return Balance(field.name, streams, weights)


def rereading_warning(
    view: View, balance: Balance, loader: RowLoader | MembersLoader, rows: np.ndarray, window: int
) -> str | None:
    """Return what to tell the user if windows like this one must read much more than their `rows`."""
    if all(map(is_scalar, view.fields)):
        return None
    groups, firsts = np.unique(view.source.groups_of(rows), return_index=True)
    counts = view.rows.counts
    is_spread = counts[groups].sum() > _TOLERATED_REREADS * max(window, _LEAST_WINDOW_GROUPS * counts.max())
    shares_groups = balance.streams.runs > _TOLERATED_REREADS * np.count_nonzero(counts)
    for source, row in {view.source.home_of(row)[0]: row for row in rows[firsts].tolist()}.items():
        is_far, advice = not (source.is_local or source.remote), []
        if (is_spread or (is_far and shares_groups)) and not loader.is_direct(row):
            cause = "has no direct access, as with compression, nulls, verify=True or another tool's files"
            advice.append("build it without compression")
        elif is_spread and is_far and source.row_bytes < FRUGAL_CELL_BYTES:
            cause = "has rows too small to fetch one by one"
        else:
            continue
        if balance.streams.runs > np.count_nonzero(counts):
            advice.append(f"build it with partition_by={balance.column!r}")
        if is_far:
            advice.append("open it with cache_dir")
        return (
            f"{source.folder.url_of()!r} {cause}, so balance={balance.column!r} reads whole row groups for a few "
            "rows of each, which can be many times the bytes that it delivers. "
            f"{', or '.join(['Raise window_mb', *advice])}."
        )
    return None


def _value_streams(view: View, field: UnischemaField) -> _ValueStreams:
    values, scanned = scan_values(view, field, "balance")
    if not values:
        raise OptionError(f"There are no rows to balance in this view of {view.name!r}. Check its filters.")
    counts = np.zeros(len(values), np.int64)
    for _, indices in cut_into_scans(view, scanned):
        counts += np.bincount(indices, minlength=len(values))
    if None in values:
        raise OptionError(
            f"balance needs a value in every row, but {field.name!r} is null or NaN in "
            f"{counted(int(counts[values.index(None)]), 'row')}. Leave those out first, as "
            f"where([({field.name!r}, 'not in', [None])]) does with nulls."
        )
    keys = keys_of(field, values)
    order = np.argsort(keys)
    stream_of = np.argsort(order).astype(np.min_scalar_type(len(order)))
    scans = ((view.rows.counts[groups], stream_of[part]) for groups, part in cut_into_scans(view, scanned))
    return _ValueStreams([values[n] for n in order.tolist()], Streams(keys[order], counts[order], scans))


def _given_weights(field: UnischemaField, shares: Any) -> dict[Any, Fraction]:
    if not isinstance(shares, Mapping):
        raise OptionError(
            f"shares must be a dict from each value to its weight, such as {_EXAMPLE}, not {reprlib.repr(shares)}."
        )
    labels = ClassLabels(field)
    weights = {}
    for key, weight in shares.items():
        if not is_real(weight) or not 0 <= weight < math.inf:
            raise OptionError(
                f"The share of {key!r} must be a finite number that is not negative, not {reprlib.repr(weight)}. "
                "To leave a value out, give it 0."
            )
        if isinstance(key, str) and field.classes is not None:
            value: Any = labels.only(key)
        elif (value := as_scanned(field, comparable(field, key))) is None:
            raise OptionError(
                f"shares has {reprlib.repr(key)}, which no row of {field.name!r} can have. "
                "Give values of the column's type."
            )
        if value in weights:
            raise OptionError(f"shares has {_shown(field, [value])} twice. Give each value once.")
        weights[value] = Fraction(str(weight))  # as it was typed, so that 0.7 of 1,000 rows is 700
    return weights


def _weights(field: UnischemaField, values: list[Any], given: dict[Any, Fraction]) -> np.ndarray:
    """Return the smallest whole numbers in the given proportions."""
    found, classes = set(values), range(len(field.classes or []))
    if absent := [value for value, w in given.items() if value not in found and (w or value not in classes)]:
        raise OptionError(
            f"shares has {_shown(field, absent)}, which no row has in {field.name!r}. "
            f"Its values are {_shown(field, sorted(values))}."
        )
    if omitted := [value for value in values if value not in given]:
        raise OptionError(
            f"shares lacks {_shown(field, sorted(omitted))}, which rows have in {field.name!r}. "
            "Give every value a weight, and 0 to leave it out."
        )
    if not any(given.values()):
        raise OptionError("All shares are 0, so there is nothing to read. Give at least one value a weight.")
    scale = math.lcm(*(weight.denominator for weight in given.values()))
    whole = [int(given[value] * scale) for value in values]
    factor = math.gcd(*whole)
    return np.array([weight // factor for weight in whole], np.int64 if sum(whole) < 2**60 else object)


def _shown(field: UnischemaField, values: list[Any]) -> str:
    names = dict(enumerate(class_names(field)))
    return some_of((names.get(value, value) for value in values), 10)
