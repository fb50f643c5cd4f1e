"""What a column's cells mean: numbers as people write them, or text."""

import json
import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from imgparquet._tables.table import StoredColumn, Table
from imgparquet.errors import SourceError

# These mean "missing" only among numbers. Among words, NA may be North America.
_NOT_AVAILABLE = frozenset(
    {"", "-", "na", "n/a", "nan", "null", "none", "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?"}
)
_BOOLEANS = {"true": True, "false": False}
_GAPS = " '"
_TYPESET_SPACES = "\xa0\u2007\u2009\u202f"
_ACCOUNTING_MINUS = re.compile(r"\((.+)\)|(.+)-")
_EITHER_MARK = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_NARROW = dict(zip("０１２３４５６７８９．，＋－\N{MINUS SIGN}’", "0123456789.,+--'", strict=True))
_MAX_INT64_DIGITS = 19
_SAMPLE_CELLS = 1000


def _number_pattern(mark: str, other: str) -> re.Pattern[str]:
    # No leading zeros: 00123 is an id.
    whole = rf"(?:0|[1-9][0-9]*|[1-9][0-9]{{0,2}}(?:[{other}{_GAPS}][0-9]{{3}})+)"
    return re.compile(rf"[+-]?(?:(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:e[+-]?[0-9]+)?|inf)", re.I)


_NUMBER_BY_MARK = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def typed_cells(table: Table, name: str, rows: Sequence[int]) -> Any:
    """Return these rows of a column as values that a dataset can store, and note what may surprise."""
    column = table.columns[name]
    if isinstance(column, StoredColumn):
        return replace(column, rows=rows)
    if isinstance(column, np.ndarray):
        return column[np.asarray(rows, np.intp)]
    cells = [column[row] for row in rows]
    if table.delimiter is None:
        return [_storable(cell) for cell in cells]
    values: dict[str, Any] | None = parse_numbers(table, name, rows)
    if values is None:
        if (row := slip_among_decimals(table, name, rows)) is not None:
            table.notes.append(
                f"{table.where(row)}: {column[row]!r} is no number, so all of {name!r} is kept as text."
            )
        distinct = set(cells) - {""}
        are_flags = all(cell.lower() in _BOOLEANS for cell in distinct)
        values = {cell: _BOOLEANS[cell.lower()] if are_flags else cell for cell in distinct}
    return [values.get(cell) for cell in cells]


def parse_numbers(table: Table, name: str, rows: Sequence[int]) -> dict[str, Any] | None:
    """Return the number for each text, all ints or all floats, or None if the column is not numbers."""
    texts, marks = _as_written(table.columns[name], rows)
    if not marks or (mark := _settle_mark(table, name, rows, texts, marks)) is None:
        return None
    plain = str.maketrans(mark, ".", _GAPS + ".,".replace(mark, ""))
    texts = {cell: text.translate(plain) for cell, text in texts.items()}
    if not all(text.lstrip("+-").isdigit() for text in texts.values()):
        # Hashes and codes such as 12e4567 only look like numbers.
        floats = {cell: float(text) for cell, text in texts.items()}
        return None if any(np.isinf(n) and "f" not in cell.lower() for cell, n in floats.items()) else floats
    if any(len(text) > _MAX_INT64_DIGITS + 1 or abs(int(text)) >= 2**63 for text in texts.values()):
        return None
    return {cell: int(text) for cell, text in texts.items()}


def _as_written(column: list[str], rows: Sequence[int]) -> tuple[dict[str, str], list[str]]:
    """Return the different cells that are filled, and the decimal marks with which all are numbers."""
    cells = dict.fromkeys(column[row] for row in rows)
    texts = {cell: _plainly(cell) for cell in cells if cell.lower() not in _NOT_AVAILABLE}
    fitting = [mark for mark, number in _NUMBER_BY_MARK.items() if all(map(number.fullmatch, texts.values()))]
    return texts, fitting if texts else []


def _settle_mark(
    table: Table, name: str, rows: Sequence[int], texts: dict[str, str], marks: list[str]
) -> str | None:
    """Return the column's decimal mark, or None if its cells are likelier lists of numbers."""

    def about(cell: str) -> str:
        column = table.columns[name]
        return f"{table.where(next(row for row in rows if column[row] == cell))}: {name!r} is {cell!r}"

    # A spreadsheet separates by semicolons where the comma is the decimal mark.
    mark, usual = marks[0], "," if table.delimiter == ";" else "."
    may_list = table.delimiter == "," or table.is_workbook  # there "1,2" proves no decimal comma
    if len(marks) > 1 and (unclear := next((c for c in texts if _EITHER_MARK.fullmatch(texts[c])), None)):
        own = "," if "," in texts[unclear] else "."
        shown = set() if may_list and own == "." else _shown_marks(table, rows)
        if len(shown) != 1 and own != usual and (own == "," or shown):
            raise SourceError(
                f"{about(unclear)}, which may have decimals or thousands. "
                "Save the numbers without thousands separators, and with a point for decimals."
            )
        mark = next(iter(shown)) if len(shown) == 1 else own

    decimals = [text for text in texts.values() if mark in text]
    grouped = [cell for cell, text in texts.items() if mark not in text and re.search("[ .,]", text)]
    if grouped and all(" " in text for text in decimals):
        cell = grouped[0]
        is_one = " " not in texts[cell] or usual == "," or _shown_marks(table, rows) == {","}
    elif decimals and mark == "," and may_list:
        cell, is_one = next(c for c in texts if mark in texts[c]), "." not in _shown_marks(table, rows)
    else:
        return mark
    table.notes.append(
        f"{about(cell)}, which may be one number or several, and is read as {'one' if is_one else 'text'}. "
        "Write a number like 1234.5, and put a list in brackets."
    )
    return mark if is_one else None


def _shown_marks(table: Table, rows: Sequence[int]) -> set[str]:
    """Return the decimal marks that any cell in the file's columns of numbers proves."""
    if "marks" not in table.memo:
        columns = (column for column in table.columns.values() if _as_written(column, rows)[1])
        found = {_marks(_plainly(cell)) for column in columns for cell in set(column)}
        table.memo["marks"] = found & {".", ","}
    return table.memo["marks"]


def slip_among_decimals(table: Table, name: str, rows: Sequence[int]) -> int | None:
    """Return a row that keeps a column from being numbers, if most of its cells have decimals."""
    column = table.columns[name]
    filled = [row for row in rows if column[row].lower() not in _NOT_AVAILABLE]
    sample = [column[row] for row in filled[:_SAMPLE_CELLS]]
    if 2 * sum(map(_is_decimal, sample)) <= len(sample):
        return None
    usual = max(_NUMBER_BY_MARK.values(), key=lambda number: sum(bool(number.fullmatch(c)) for c in sample))
    return next((row for row in filled if not usual.fullmatch(_plainly(column[row]))), None)


def is_number(cell: str) -> bool:
    return bool(_marks(_plainly(cell)))


def is_fraction(cell: str) -> bool:
    return is_number(cell.strip()) and not cell.strip().lstrip("+-").isdigit()


def manner_of(cell: str) -> Hashable:
    """Return all that a cell can add to the choice of its column's type, and to the doubts on it."""
    if not (marks := _marks(text := _plainly(cell.strip()))):
        return cell.lower() in _NOT_AVAILABLE, cell.lower() in _BOOLEANS
    digits = sum(map(str.isdigit, text))
    signs = frozenset(text) & set(".,eEf" + _GAPS)
    return marks, signs, _EITHER_MARK.fullmatch(text) is None, max(digits, _MAX_INT64_DIGITS - 1)


def _marks(text: str) -> str:
    """Return the decimal marks with which this is a number."""
    return "".join(mark for mark, number in _NUMBER_BY_MARK.items() if number.fullmatch(text))


def _is_decimal(cell: str) -> bool:
    return re.fullmatch(r"[+-]?(?:0?|[1-9][0-9]*)[.,][0-9]+(?:[eE][+-]?[0-9]+)?", _plainly(cell)) is not None


def _plainly(cell: str) -> str:
    """Undo wide digits and the ways to write a minus. A typeset space surely parts thousands, like '."""
    if not cell.isascii():
        # Not NFKC, which would also turn 10² into 102.
        cell = "".join("'" if char in _TYPESET_SPACES else _NARROW.get(char, char) for char in cell)
    negative = _ACCOUNTING_MINUS.fullmatch(cell) if cell.endswith((")", "-")) else None
    return f"-{negative[1] or negative[2]}" if negative else cell


def _storable(value: Any) -> Any:
    """Objects have no NumPy type, so they are kept as JSON text."""
    is_object = any(isinstance(item, dict) for item in (value if isinstance(value, list) else [value]))
    return json.dumps(value, default=str, ensure_ascii=False) if is_object else value
