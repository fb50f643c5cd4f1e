"""Class files as datasets ship them: names alone, or with ids, as lines or as JSON.

"1 euro" may be a name, or an id and a name. So a file gives each way to read it, and the labels choose.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from imgparquet._fs.folder import Folder
from imgparquet._sources.labels.classes import Pinned, checked_names, is_listable, without_gaps
from imgparquet._tables.keys import Clues
from imgparquet._tables.reading import WORKBOOK_SIGNATURES, is_named_json, read_file
from imgparquet._tables.text import cut_rows, decode_text
from imgparquet._tables.workbook import read_sheets
from imgparquet.errors import OptionError, SourceError

Rows = Sequence[Sequence[str]]

_DISTINCT_SHARE = 0.98
_ID = re.compile(r"\s*([+-]?[0-9]{1,18})(\.0*)?\s*")


def read_class_file(file: Folder) -> Pinned:
    data, name = read_file(file), repr(file.url_of())
    origin = f"The classes in {name}"
    if data.startswith(WORKBOOK_SIGNATURES):
        if len(sheets := list(read_sheets(data, name).values())) != 1:
            raise SourceError(f"{origin} must be its only sheet. Save that sheet alone.")
        return _from_lines("\n".join(map("\t".join, sheets[0].values())), origin)
    text = decode_text(data, name)
    if not is_named_json(file):
        return _from_lines(text, origin)
    try:
        given = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SourceError(f'{origin} are not JSON ({error}). Write a list such as ["cat", "dog"].') from None
    if isinstance(given, dict) and len(given) == 1 and not _ID.fullmatch(key := next(iter(given))):
        given = given[key] if isinstance(given[key], list | dict) else given  # as in {"id2label": {...}}
    try:
        return [dict(enumerate(checked_names(given, origin)))]
    except OptionError:
        if not (pinned := names_in_entries(given)):
            raise
        return pinned


def names_in_entries(given: Any) -> Pinned:
    """Read {"0": ["n01440764", "tench"]}, {"1": "rose"}, [{"id": 1, "name": "rose"}] and their like."""

    def fields(value: Any) -> list[Any]:
        if isinstance(value, dict):
            return [value[key] for key in sorted(value, key=lambda key: key != "name")]
        return value if isinstance(value, list) else [value]

    if isinstance(given, dict):
        rows = [[key, *fields(value)] for key, value in given.items()]
    else:
        rows = list(map(fields, given)) if isinstance(given, list) else []
    if not all(isinstance(cell, str | int) for row in rows for cell in row):
        return []
    return [*chain(*_readings([list(map(str, row)) for row in rows]))]


def _from_lines(text: str, origin: str) -> Pinned:
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("# ")]
    # A name may hold the delimiter or spaces, so the first field and the last are also cut off alone.
    cuts: list[Rows] = [
        [re.split(r"\s*[\s:,;]\s*", line, maxsplit=1) for line in lines],
        [line.rsplit(None, 1) for line in lines],
    ]
    with suppress(SourceError):  # a name may have a stray quote
        cuts.insert(0, list(cut_rows("\n".join(lines), origin, Clues(None))[0].values()))
    by_id, by_position = (
        list(chain(*found)) for found in zip(*(_readings(_below_header(rows)) for rows in cuts), strict=True)
    )
    try:
        whole = [dict(enumerate(checked_names(lines, origin)))]
    except OptionError:
        # A long list may have a namesake, as ImageNet's does. In a short one, a repeat is a slip.
        is_long = len(set(lines)) >= _DISTINCT_SHARE * len(lines)
        whole = _name_columns([lines], range(len(lines))) if is_long else []
        if not by_id and not whole:
            raise
    return [*by_id, *whole, *by_position]


def _below_header(rows: Rows) -> Rows:
    """Leave out a header or a count, and any title above a header."""
    top = next((n for n, row in enumerate(rows) if len(row) > 1 and any(map(_ID.fullmatch, row))), None)
    is_header = Clues(None).headers
    if top is None:
        return rows[1:] if rows and is_header(rows[0]) else rows
    is_one_line = top == 1 and (len(rows[0]) == len(rows[1]) or "".join(rows[0]).isdecimal())
    return rows[top:] if is_one_line or any(map(is_header, rows[:top])) else rows


def _readings(rows: Rows) -> tuple[Pinned, Pinned]:
    """Return the names by the first column that gives each row a number of its own, or else by position."""
    if len(set(map(len, rows))) != 1 or len(rows[0]) < 2:
        return [], []
    columns = list(zip(*rows, strict=True))
    ids = [[int(match[1]) for match in map(_ID.fullmatch, column) if match] for column in columns]
    for position, numbers in enumerate(ids):
        if len(set(numbers)) == len(rows) and is_listable([max(number, 0) for number in numbers]):
            return _name_columns([*columns[:position], *columns[position + 1 :]], numbers), []
    # Ids that repeat or are missing are a slip, and counting rows would hide it.
    return [], [] if 2 * max(map(len, ids)) > len(rows) else _name_columns(columns, range(len(rows)))


def _name_columns(columns: Rows, numbers: Sequence[int]) -> Pinned:
    """Return each column that could be the names."""
    found = []
    for column in columns:
        name_of = {
            n: name.strip().removesuffix(":") for n, name in zip(numbers, column, strict=True) if n >= 0
        }
        counts = Counter(name_of.values())
        if "" in counts or 4 * len(counts) < 3 * len(name_of) or not counts:
            continue
        # ImageNet has a crane that flies and a crane that lifts.
        name_of = {n: name if counts[name] == 1 else f"{name} ({n})" for n, name in name_of.items()}
        if len(set(names := without_gaps(name_of))) == len(names):
            found.append(name_of)
    return found
