"""Tables in text files: CSV and its kin as spreadsheets save them, and JSON Lines."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, dropwhile
from typing import Any

from imgparquet._images.options import IMAGE_EXTENSIONS
from imgparquet._tables.header import HEAD_ROWS, Clues, TextRow, TextRows, table_of
from imgparquet._tables.keys import key_text
from imgparquet._tables.table import Table, check_size
from imgparquet._text import some_of
from imgparquet.errors import SourceError

# On a tie the earlier wins, since a comma also stands inside numbers and names.
_DELIMITERS = "\t;,|"
_UP_TO_EXTENSION = re.compile(
    rf'(?!# )(?:[^".]*+\.)+?(?:{"|".join(e[1:] for e in IMAGE_EXTENSIONS)})(?!\S)', re.I
)
_FULL_PATH = re.compile(r"(?:[A-Za-z]:)?[\\/][^ ]* .*[\\/]")  # with a space in a folder's name
_MAX_KEY_WORDS = 16


def decode_text(data: bytes, name: str) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
        if "\0" not in text:
            return text.replace("\n\ufeff", "\n")  # where files were joined end to end
        before, byte = text.partition("\0")[0], 0
    except UnicodeDecodeError as error:
        before, byte = (
            error.object[: error.start].decode(error.encoding, "replace"),
            error.object[error.start],
        )
    line = before.count("\n") + 1
    raise SourceError(
        f"{name}, line {line}: this is not UTF-8 text (it has the byte {byte:#04x}). "
        'Save the file as UTF-8; a spreadsheet calls that "CSV UTF-8".'
    )


def parse_delimited(text: str, name: str, clues: Clues) -> Table:
    rows, delimiter = cut_rows(text, name, clues)
    if not rows:
        raise SourceError(f"{name} is empty. A table needs a row for each image.")
    return table_of(rows, name, delimiter, clues)


def cut_rows(text: str, name: str, clues: Clues) -> tuple[TextRows, str]:
    """Return the rows that are not blank, without padding, and the delimiter."""
    lines = io.StringIO(text, newline="").readlines()
    if declared := re.match(r'"?sep=(.)"?[,;\t ]*(?:[\r\n]|$)', text, re.IGNORECASE):
        lines[0] = "\n"
    delimiter = declared[1] if declared and declared[1] not in '"\r' else _delimiter(lines, clues)
    lines = _quote_keys(lines, clues) if delimiter == " " else lines
    return dict(delimited_rows(lines, delimiter, name)), delimiter


def parse_json(text: str, name: str, clues: Clues) -> Table:
    """Read one object per line, one list of objects, or one object from each image to its label."""
    lines = None
    if re.match(r"\s*(\[|\{ *[\r\n])", text):
        objects = _load_json(text, name, 1)
    else:
        numbered = [pair for pair in enumerate(io.StringIO(text, newline=None), 1) if pair[1].strip()]
        lines = [number for number, _ in numbered]
        objects = [_load_json(line.rstrip(), name, number) for number, line in numbered]
    only = objects[0] if lines and len(lines) == 1 else objects
    if isinstance(only, dict) and any(map(clues.is_key, only)) and not clues.headers(only):
        objects = [{"path": key} | (v if isinstance(v, dict) else {"label": v}) for key, v in only.items()]
        lines = None
    if isinstance(objects, dict):
        raise SourceError(
            f"{name}, line 1: a JSON object spans several lines, as in a COCO file, and that is not a table. "
            "Write a list of objects or one object on each line, or pass a DataFrame."
        )
    table = Table(name, {}, lines)
    for row, value in enumerate(objects):
        if not isinstance(value, dict):
            raise SourceError(
                f'{table.where(row)}: expected an object such as {{"file": "a.jpg", "label": "cat"}}, '
                f"but found a value of type {type(value).__name__}."
            )
    titles = dict.fromkeys(chain.from_iterable(objects))
    check_size(len(titles), len(objects), sum(map(len, objects)), name)
    table.columns.update({title: [value.get(title) for value in objects] for title in titles})
    return table


def _load_json(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        line, fault = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise SourceError(
            f"{name}, line {line}: this is not valid JSON ({fault}). Write one whole object on each line."
        ) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = {name.strip(): value for name, value in pairs}
    if len(values) < len(pairs):
        raise ValueError(f"a name stands twice among {some_of((name for name, _ in pairs), 10)}")
    return values


def delimited_rows(lines: list[str], delimiter: str, name: str) -> Iterator[tuple[int, TextRow]]:
    start, unpad = 0, cache(str.strip)  # so that equal cells share one string
    # A comment may have a stray quote, but a line within a quoted cell is no comment.
    safe = (
        line.replace('"', "") if n == start and line[:2] == "# " and line.count('"') % 2 else line
        for n, line in enumerate(lines)
    )
    reader = csv.reader(safe, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            end = reader.line_num
            if end > start + 1 or (end == len(lines) and lines[start][:2] != "# "):
                # An unclosed quote would swallow rows. Strict parsing sees that, but refuses padding.
                unpadded = (
                    re.sub(r'" +', '"', line) if delimiter != " " else line for line in lines[start:end]
                )
                list(csv.reader(unpadded, delimiter=delimiter, skipinitialspace=True, strict=True))
            if any(row := tuple(map(unpad, cells))):
                yield start + 1, row
            start = end
    except csv.Error as error:
        raise SourceError(
            f"{name}, line {start + 1}: the row cannot be read ({error}). Look for an unclosed double quote."
        ) from None


def _delimiter(lines: list[str], clues: Clues) -> str:
    """Return the delimiter that cuts the most rows into one number of cells, or a space for a list."""

    def cut(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
        with suppress(csv.Error):
            rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            yield from dropwhile(lambda cells: len(cells) < 2, filter(None, rows))  # titles do not count

    def rows_with(test: Callable[[str], object], delimiter: str) -> int:
        head = _quote_keys(lines[:HEAD_ROWS], clues) if delimiter == " " else lines[:HEAD_ROWS]
        return sum(any(map(test, map(str.strip, cells))) for cells in cut(head, delimiter) if len(cells) > 1)

    body = [line for line in lines if line[:2] != "# "]
    widths = {d: Counter(map(len, cut(body, d))) for d in filter("".join(body).__contains__, _DELIMITERS)}
    regular = {d: max(found[width] for width in found if width > 1) for d, found in widths.items() if found}
    best = max(regular, key=lambda d: (regular[d], rows_with(clues.is_key, d)), default=" ")
    cuts_most = best in regular and widths[best][1] < regular[best]
    if cuts_most and rows_with(lambda cell: clues.headers([cell]), best):
        return best
    # The names and labels of a list may hold commas. Where its keys end tells.
    return best if (rows_with(clues.is_key, best), cuts_most) >= (rows_with(clues.is_key, " "), True) else " "


def _quote_keys(lines: list[str], clues: Clues) -> list[str]:
    """Make a list a CSV, by quoting its keys. All paths start in one column, and each ends at its extension."""

    def column_of(words: list[str]) -> int:
        if _FULL_PATH.match(" ".join(words)) and not clues.counts_columns:
            return 0
        starts = range(min(len(words), _MAX_KEY_WORDS)) if clues.spaced_keys else ()
        return next((n for n in starts if key_text(" ".join(words[n:])) in clues.spaced_keys), len(words) - 1)

    def quoted(line: str) -> str:
        if match := _UP_TO_EXTENSION.match(line):
            *before, key = match[0].split(None, column)
            return " ".join([*before, f'"{key}"']) + line[match.end() :] if " " in key else line
        # Only the images tell where a name without an extension ends. In "dog 2", the 2 is the label.
        ends = [word.end() for word in re.finditer(r"\S+", line)][:-1] if clues.spaced_keys else []
        end = max(
            (end for end in ends[:_MAX_KEY_WORDS] if key_text(line[:end]) in clues.spaced_keys), default=0
        )
        return f'"{line[:end]}"{line[end:]}' if end else line

    lines = [line.replace("\t", " ") for line in lines]
    paths = filter(None, map(_UP_TO_EXTENSION.match, lines))
    column = min((column_of(path[0].split()) for path in paths), default=0)
    return list(map(quoted, lines))
