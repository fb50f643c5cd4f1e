"""From rows of text to a table: which row is the header, which are comments, and which columns there are.

The keys decide. `_key_position` finds their column, and the data starts where they do. The header is the row
above that names the most columns. A "list" is a file whose cells are parted by spaces, as in "1.jpg cat".
"""

import re
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, takewhile, zip_longest
from string import digits

from imgparquet._fs.names import has_image_extension
from imgparquet._tables.cell_values import is_number
from imgparquet._tables.keys import key_text, path_ends
from imgparquet._tables.table import KEY_HEADERS, LABEL_HEADERS, Table, check_size, plain
from imgparquet._text import composed
from imgparquet.errors import SourceError

TextRow = tuple[str, ...]
TextRows = dict[int, TextRow]  # by the line on which each starts

HEAD_ROWS = 100  # the header stands among these


class Clues:
    """What is known before a table is read: the columns that the user named, and perhaps the images."""

    def __init__(self, key: str | None, label: str | None = None, paths: Sequence[str] = ()) -> None:
        self._wanted = {plain(name) for name in (key, label) if name}
        self.key_headers = {*KEY_HEADERS, plain(key or "path")}
        self._headers = {*self.key_headers, *LABEL_HEADERS, *self._wanted}
        self.paths = paths
        # Whether the user gave a column by its number, as in "column2".
        self.counts_columns = any(re.fullmatch(r"column\d+", name) for name in self._wanted)

    def headers(self, cells: Iterable[str]) -> int:
        """Count the cells that are evidently the names of columns."""
        return sum(plain(cell) in self._headers for cell in cells)

    def wants(self, cells: Iterable[str]) -> bool:
        """Whether any cell is the name of a column that the user gave."""
        return not self._wanted.isdisjoint(map(plain, cells))

    def is_key(self, cell: str) -> bool:
        return has_image_extension(cell) or key_text(cell).rpartition("/")[2] in self._stems

    @cached_property
    def spaced_keys(self) -> set[str]:
        """The ways to name an image that hold a space."""
        ends = (end for path in self.paths if " " in path for end in path_ends(f"//{key_text(path)}"))
        return {key for end in ends for key in (end, end.rpartition(".")[0]) if " " in key}

    @cached_property
    def _stems(self) -> set[str]:
        return {composed(path[path.rfind("/") + 1 : path.rfind(".")]) for path in self.paths}


def table_of(rows: TextRows, name: str, delimiter: str, clues: Clues) -> Table:
    """Return a table whose cells are still text."""
    head = dict(islice(rows.items(), HEAD_ROWS))
    guess = _Guess(clues, _key_position(head, clues), is_list=delimiter == " ")
    top, header = guess.header(head)

    notes = []
    may_be_title = any(map(is_number, header)) and not clues.headers(header)
    is_doubtful = bool(header) and (may_be_title or rows[top][0].startswith("#"))
    if is_doubtful and clues.counts_columns and not clues.wants(header):
        header = ()  # Whoever names a column by its number has seen no header.
    elif may_be_title:
        notes.append(
            f"{name}, line {top}: {delimiter.join(header)!r} is read as the header. If it is a title, "
            "remove it, or give label_column by number, as in 'column2'."
        )

    repeat = rows.get(top)  # files that were joined end to end have the header again
    below = (line for line, cells in rows.items() if line > top and cells != repeat)
    lines = array("q", (line for line in below if not guess.is_comment(rows[line], header)))
    table = Table(name, {}, lines, delimiter, notes=notes)
    if body := [rows[line] for line in lines]:
        header = guess.with_row_names(header, body, table)
        body = guess.with_last_words_joined(body, header) if guess.is_list else body
        _fill(table, header or ("",) * len(body[0]), body, top)
    return table


def _key_position(head: TextRows, clues: Clues) -> int:
    columns = zip_longest(*(cells for cells in head.values() if not _is_prose(cells)), fillvalue="")
    # A file name counts twice, since row numbers fit numbered images by chance.
    counts = [
        sum(clues.is_key(cell) + has_image_extension(cell) for cell in set(column)) for column in columns
    ]
    return counts.index(max(counts)) if counts else 0


@dataclass(frozen=True)
class _Guess:
    """What a file's rows are, given where their keys stand."""

    clues: Clues
    key: int  # the position of the keys' column
    is_list: bool

    def header(self, head: TextRows) -> tuple[int, TextRow]:
        """Return the line below which the data starts, and the header, which is empty if the file has none."""
        clues = self.clues
        least = min(2, max(map(_filled, head.values()), default=0))  # one cell is a title, or the only column
        head = {line: cells for line, cells in head.items() if _filled(cells) >= least}
        rows = {line: cells for line, cells in head.items() if not _is_prose(cells)}
        first_image = next((line for line in rows if self._names_image(rows[line])), 0)
        start = self._start_of_data(rows, first_image)
        widths = {self._width(cells) for line, cells in rows.items() if line >= start}

        above = takewhile(lambda line: line != first_image, head)
        names = {line: found for line in above if (found := self._as_header(head[line], widths))}
        if known := [line for line in names if clues.headers(names[line])]:
            top = max(
                known, key=lambda n: (clues.wants(names[n]), clues.headers(names[n]), _filled(names[n]))
            )
        elif unknown := [line for line in names if line < start or not start]:
            # The first full row. pandas leaves the header of its index blank.
            widest = max(_filled(names[line]) for line in unknown)
            top = next(line for line in unknown if _filled(names[line]) + (not names[line][0]) >= widest)
        else:
            return start - 1, ()
        return top, names[top]

    def is_comment(self, cells: TextRow, header: TextRow) -> bool:
        if not cells[0].startswith("#"):
            return False
        # Colours, tickets and some files start with # too.
        fits = self._is_id(self._key_of(cells)) or (not self.is_list and len(cells) == len(header))
        return _is_prose(cells) or not fits

    def with_row_names(self, header: TextRow, rows: list[TextRow], table: Table) -> TextRow:
        """R and CelebA write no name over the column that names the rows, so every row has one cell more."""
        count = _filled(header)
        if not count or not all(header[:count]) or self._names_key_column(header):
            return header
        has_one_more = set(map(self._width, rows)) == {count + 1} and any(cells[count] for cells in rows)
        has_row_names = self.key == 0 or len({cells[0] for cells in rows}) == len(rows)
        if not (has_one_more and has_row_names):
            return header
        is_shifted = count == len(header)
        if not is_shifted or table.delimiter == ",":
            table.notes.append(
                f"The header of {table.name} has fewer names than the rows have cells, so {header[0]!r} is taken "
                f"to be the {'second' if is_shifted else 'first'} column. Give every column a name."
            )
        return ("", *header) if is_shifted else header

    def with_last_words_joined(self, rows: list[TextRow], header: TextRow) -> list[TextRow]:
        """Where a single column follows the key, it takes the rest of the line, as in "1002 Boeing 717"."""
        key, clues = self.key, self.clues
        longest = max(map(_filled, rows))
        width = len(header) or min((count for count in map(_filled, rows) if count > key + 1), default=0)
        # A join takes any columns, as does a label given by number, so for them the first row sets the width.
        are_columns = not header and longest <= len(rows[0]) and (clues.counts_columns or not clues.paths)
        if width != key + 2 or longest <= width or are_columns:
            return rows
        values = [" ".join(cells[key + 1 :]).strip() for cells in rows]
        # A number at one end of every value is a column. Nothing but numbers, under one name, is a list of attributes.
        first, last = (all(is_number(value.split()[end]) for value in values if value) for end in (0, -1))
        if (first or last) and not (first and last and header):
            return rows
        return [(*cells[: key + 1], value) for cells, value in zip(rows, values, strict=True)]

    def _start_of_data(self, rows: TextRows, first_image: int) -> int:
        """Return the first line of data, or 0 if nothing shows it. Rows whose images are absent show by their ids."""
        if any(map(has_image_extension, rows.get(first_image, ()))):
            return first_image
        keys = {line: self._key_of(cells) for line, cells in rows.items()}
        # A V1 or col1 with no V2 below it is a column's name.
        words = Counter(key.rstrip(digits) for key in keys.values())
        lone = {f"{word}1" for word, count in words.items() if count == 1 and word.lstrip("#").isalpha()}
        return next(
            (n for n, key in keys.items() if n == first_image or (self._is_id(key) and key not in lone)), 0
        )

    def _as_header(self, cells: TextRow, widths: set[int]) -> TextRow:
        """Return the names that a row gives the columns, or none if it is a sentence that the delimiter cuts."""
        clues, key = self.clues, self.key
        names = cells[:-1] if self.is_list and not cells[-1] else cells
        if not _is_prose(cells):
            fits = not self.is_list or len(names) <= max(widths)
            return names if fits or self._names_key_column(names) or clues.wants(names) else ()
        # NumPy writes its header as a comment.
        if not self.is_list:
            is_one_word = " " not in cells[0].lstrip("# ")
            return names if len(names) in widths and (is_one_word or clues.headers(names)) else ()
        if not key and widths == {len(names)} and (clues.wants(names[1:]) or not clues.paths):
            return names  # the # stands over the keys
        names = names if key and len(names) in widths else names[1:]
        return names if len(names) in widths and clues.headers(names) else ()

    def _names_image(self, cells: TextRow) -> bool:
        key = self._key_of(cells)
        return any(map(has_image_extension, cells)) or (
            self.clues.is_key(key) and not self.clues.headers([key])
        )

    def _names_key_column(self, header: TextRow) -> bool:
        return plain(self._key_of(header)) in self.clues.key_headers

    def _is_id(self, cell: str) -> bool:
        return self.clues.is_key(cell) or re.search("[0-9]", cell) is not None

    def _key_of(self, cells: TextRow) -> str:
        return cells[self.key] if self.key < len(cells) else ""

    def _width(self, cells: TextRow) -> int:
        # In a list, a blank at the end is a space and no cell.
        return _filled(cells) if self.is_list else len(cells)


def _is_prose(cells: TextRow) -> bool:
    return cells[0].partition(" ")[0] == "#"


def _filled(cells: TextRow) -> int:
    return len(cells) - cells.count("")


def _fill(table: Table, header: TextRow, rows: list[TextRow], header_line: int) -> None:
    width, delimiter = len(header), table.delimiter
    check_size(width, len(rows), sum(map(len, rows)), table.name)
    for row, cells in enumerate(rows):
        if len(cells) == width:
            continue
        found = f"{table.where(row)}: the row has {len(cells)} cells, but the table has {width} columns."
        advice = f"Put double quotes around a value or a name that holds {delimiter!r}."
        if any(cells[width:]):
            raise SourceError(f"{found} {advice}")
        if delimiter == " " and 1 < len(cells) < max(_filled(header), _filled(rows[0])) and not table.notes:
            table.notes.append(f"{found} The last ones are left blank. {advice}")
        rows[row] = cells + ("",) * (width - len(cells))
    for position, title in enumerate(header):
        column = [cells[position] for cells in rows]
        if title in table.columns:
            raise SourceError(
                f"{table.name}, line {header_line}: two columns are named {title!r}. Rename one."
            )
        if title or any(column):
            table.columns[title or f"column{position + 1}"] = column
