"""Giving class names their numbers, and `classes=`, which pins them by a list, a dataset or a file.

Class files are read as datasets ship them: names alone, or with ids, as lines or as JSON. "1 euro" may be a
name, or an id and a name. So a file gives each way to read it, and the labels choose.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from itertools import chain
from numbers import Integral
from typing import Any, NamedTuple

from imgparquet._fs.folder import Folder, StorageOptions
from imgparquet._fs.urls import open_folder
from imgparquet._text import INTEGER, composed, some_of
from imgparquet.errors import OptionError, SourceError

# Past this, numbers far apart are ids, and a list with a name for each gap would be mostly filler.
_MAX_SPARSE_CLASS = 2**16

# Names by their numbers, in each way that `classes` can be read, the likeliest first.
Pinned = list[dict[int, str]]
_Grid = Sequence[Sequence[str]]

_DISTINCT_SHARE = 0.98
_ID = re.compile(r"\s*([+-]?[0-9]{1,18})(\.0*)?\s*")


class Numbering(NamedTuple):
    number_of: dict[str, int]
    classes: list[str] | None


def number_classes(names: Iterable[str], pinned: Pinned | None) -> Numbering:
    """Number different names. One that `pinned` lacks gets no number."""
    spelled = {name: composed(name) for name in names}
    distinct = sorted(set(spelled.values()))
    own = {name: int(name) for name in distinct if INTEGER.fullmatch(name)}
    are_numbers = len(set(own.values())) == len(distinct)

    def numbers_by(name_of: dict[int, str]) -> dict[str, int]:
        # Either the list says what the numbers mean, or it spells them, perhaps with other leading zeros.
        if are_numbers and all(int(name) == n for n, name in name_of.items() if INTEGER.fullmatch(name)):
            return {name: number for name, number in own.items() if number in name_of}
        return {composed(name): number for number, name in name_of.items()}

    classes: list[str] | None
    if pinned is not None:
        best = max(pinned, key=lambda name_of: len(numbers_by(name_of).keys() & distinct))
        classes, numbers = _without_gaps(best), numbers_by(best)
    elif are_numbers and own:
        name_of, numbers = {number: name for name, number in own.items()}, own
        classes = _without_gaps(name_of) if is_listable(name_of) else None
    else:
        classes, numbers = distinct, {name: number for number, name in enumerate(distinct)}
    return Numbering({name: numbers[same] for name, same in spelled.items() if same in numbers}, classes)


def is_listable(numbers: Collection[int]) -> bool:
    return min(numbers) >= 0 and max(numbers) < max(_MAX_SPARSE_CLASS, 4 * len(numbers))


def _without_gaps(name_of: dict[int, str]) -> list[str]:
    return [name_of.get(number, str(number)) for number in range(max(name_of) + 1)]


def check_classes(classes: Any, storage_options: StorageOptions) -> list[str] | Folder | None:
    """Return the names, or the file or dataset that holds them."""
    if classes is None:
        return None
    if isinstance(classes, str | os.PathLike):
        return open_folder(classes, storage_options)
    if hasattr(classes, "snapshot"):
        return _classes_of(classes)
    if isinstance(classes, dict) and any(isinstance(names, list) for names in classes.values()):
        classes = next(iter(_names_in_entries(classes)), classes)
    return _checked_names(classes, "classes")


def load_classes(classes: list[str] | Folder | None) -> Pinned | None:
    if not isinstance(classes, Folder):
        return None if classes is None else [dict(enumerate(classes))]
    from imgparquet._tables.reading import open_if_dataset

    dataset = open_if_dataset(classes)
    return _read_class_file(classes) if dataset is classes else load_classes(_classes_of(dataset))


def _classes_of(dataset: Any) -> list[str]:
    from imgparquet._read.dataset import name_of

    if not dataset.classes:
        raise OptionError(f"The dataset {name_of(dataset)!r} has no classes. Give a list of names instead.")
    return list(dataset.classes)


def _checked_names(given: Any, origin: str) -> list[str]:
    if isinstance(given, Mapping):
        given = _in_number_order(given, origin)
    # A set has no order to number by.
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Set)
    names = list(given) if is_list else []
    if not names or not all(isinstance(name, str | Integral) for name in names):
        raise OptionError(f"{origin} must be a list of one or more names, not {given!r:.200}.")
    names = [str(name) for name in names]
    if repeated := [name for name, count in Counter(map(composed, names)).items() if count > 1]:
        raise OptionError(f"{origin} must all differ. Rename the repeats of {some_of(repeated)}.")
    return names


def _in_number_order(given: Mapping[Any, Any], origin: str) -> list[Any]:
    """Take {name: number}, like torchvision's `class_to_idx`, or {number: name}."""
    numbers = [str(number) for number in range(len(given))]
    for name_of in ({str(n): name for name, n in given.items()}, {str(n): name for n, name in given.items()}):
        if name_of.keys() == set(numbers):
            return [name_of[number] for number in numbers]
    raise OptionError(f"{origin} must be numbered from 0 to {len(given) - 1}, each number once.")


def _read_class_file(file: Folder) -> Pinned:
    from imgparquet._tables.reading import WORKBOOK_SIGNATURES, is_named_json, read_file, read_sheets
    from imgparquet._tables.text_files import decode_text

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
        return [dict(enumerate(_checked_names(given, origin)))]
    except OptionError:
        if not (pinned := _names_in_entries(given)):
            raise
        return pinned


def _names_in_entries(given: Any) -> Pinned:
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
    from imgparquet._tables.header import Clues
    from imgparquet._tables.text_files import cut_rows

    clues = Clues(None)
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("# ")]
    # A name may hold the delimiter or spaces, so the first field and the last are also cut off alone.
    cuts: list[_Grid] = [
        [re.split(r"\s*[\s:,;]\s*", line, maxsplit=1) for line in lines],
        [line.rsplit(None, 1) for line in lines],
    ]
    with suppress(SourceError):  # a name may have a stray quote
        cuts.insert(0, list(cut_rows("\n".join(lines), origin, clues)[0].values()))
    by_id, by_position = (
        list(chain(*found))
        for found in zip(*(_readings(_below_header(rows, clues.headers)) for rows in cuts), strict=True)
    )
    try:
        whole = [dict(enumerate(_checked_names(lines, origin)))]
    except OptionError:
        # A long list may have a namesake, as ImageNet's does. In a short one, a repeat is a slip.
        is_long = len(set(lines)) >= _DISTINCT_SHARE * len(lines)
        whole = _name_columns([lines], range(len(lines))) if is_long else []
        if not by_id and not whole:
            raise
    return [*by_id, *whole, *by_position]


def _below_header(rows: _Grid, is_header: Callable[[Sequence[str]], int]) -> _Grid:
    """Leave out a header or a count, and any title above a header."""
    top = next((n for n, row in enumerate(rows) if len(row) > 1 and any(map(_ID.fullmatch, row))), None)
    if top is None:
        return rows[1:] if rows and is_header(rows[0]) else rows
    is_one_line = top == 1 and (len(rows[0]) == len(rows[1]) or "".join(rows[0]).isdecimal())
    return rows[top:] if is_one_line or any(map(is_header, rows[:top])) else rows


def _readings(rows: _Grid) -> tuple[Pinned, Pinned]:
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


def _name_columns(columns: _Grid, numbers: Sequence[int]) -> Pinned:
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
        if len(set(names := _without_gaps(name_of))) == len(names):
            found.append(name_of)
    return found
