"""From rows of text to a table: which row is the header, which are comments, and which columns there are.

The keys decide. The data starts where they do, and the header is the row above that names the most columns.
"""

import re
from array import array
from collections import Counter
from itertools import islice, takewhile, zip_longest
from string import digits

from imgparquet._fs.names import has_image_extension
from imgparquet._tables.cells import is_number
from imgparquet._tables.keys import Clues
from imgparquet._tables.table import Table, check_size, plain
from imgparquet.errors import SourceError

Row = tuple[str, ...]
Rows = dict[int, Row]  # by the line on which each starts

HEAD_ROWS = 100  # the header stands among these


def table_of(rows: Rows, name: str, delimiter: str, clues: Clues) -> Table:
    """Return a table of text cells. A space as the delimiter makes it a list, whose cells are single words."""
    is_list, notes = delimiter == " ", []
    head = dict(islice(rows.items(), HEAD_ROWS))
    key = _key_position(head, clues)
    top, header = _find_header(head, key, is_list, clues)
    may_be_title = any(map(is_number, header)) and not clues.headers(header)
    # Whoever names a column by its number has seen no header.
    if (
        header
        and clues.counts_columns
        and not clues.wants(header)
        and (may_be_title or rows[top][0][:1] == "#")
    ):
        header = ()
    elif may_be_title:
        notes.append(
            f"{name}, line {top}: {delimiter.join(header)!r} is read as the header. If it is a title, "
            "remove it, or give label_column by number, as in 'column2'."
        )

    def is_data(cells: Row) -> bool:
        if cells[0][:1] != "#":
            return True
        # Colours, tickets and some files start with # too.
        fits = _is_id(_cell(cells, key), clues) or (not is_list and len(cells) == len(header))
        return fits and not _is_prose(cells)

    repeat = rows.get(top)  # files that were joined end to end have the header again
    lines = array(
        "q", (line for line, cells in rows.items() if line > top and cells != repeat and is_data(cells))
    )
    table = Table(name, {}, lines, delimiter, notes=notes)
    if body := [rows[line] for line in lines]:
        header = _name_first_column(table, header, body, key, clues)
        body = _join_last_words(body, header, key, clues) if is_list else body
        _fill(table, header or ("",) * len(body[0]), body, top)
    return table


def _key_position(head: Rows, clues: Clues) -> int:
    columns = zip_longest(*(cells for cells in head.values() if not _is_prose(cells)), fillvalue="")
    # A file name counts twice, since row numbers fit numbered images by chance.
    counts = [
        sum(clues.is_key(cell) + has_image_extension(cell) for cell in set(column)) for column in columns
    ]
    return counts.index(max(counts)) if counts else 0


def _find_header(head: Rows, key: int, is_list: bool, clues: Clues) -> tuple[int, Row]:
    """Return the line below which the data starts, and the header, which is empty if the file has none."""
    least = min(2, max(map(_filled, head.values()), default=0))  # one cell is a title, or the only column
    head = {line: cells for line, cells in head.items() if _filled(cells) >= least}
    rows = {line: cells for line, cells in head.items() if not _is_prose(cells)}

    def names_image(cells: Row) -> bool:
        own = _cell(cells, key)
        return any(map(has_image_extension, cells)) or (clues.is_key(own) and not clues.headers([own]))

    start = first = next((line for line in rows if names_image(rows[line])), 0)
    if not any(map(has_image_extension, rows.get(first, ()))):
        # A row whose image is not at hand still shows by its id. A lone V1 or col1 is a column's name.
        keys = {line: _cell(cells, key) for line, cells in rows.items()}
        words = Counter(own.rstrip(digits) for own in keys.values())
        lone = {f"{word}1" for word, count in words.items() if count == 1 and word.lstrip("#").isalpha()}
        start = next(
            (n for n, own in keys.items() if n == first or (_is_id(own, clues) and own not in lone)), 0
        )
    widths = {_filled(cells) if is_list else len(cells) for line, cells in rows.items() if line >= start}
    above = takewhile(lambda line: line != first, head)
    names = {line: found for line in above if (found := _as_header(head[line], widths, key, is_list, clues))}
    if known := [line for line in names if clues.headers(names[line])]:
        top = max(known, key=lambda n: (clues.wants(names[n]), clues.headers(names[n]), _filled(names[n])))
    elif unknown := [line for line in names if line < start or not start]:
        # The first full row. pandas leaves the header of its index blank.
        widest = max(_filled(names[line]) for line in unknown)
        top = next(line for line in unknown if _filled(names[line]) + (not names[line][0]) >= widest)
    else:
        return start - 1, ()
    return top, names[top]


def _as_header(cells: Row, widths: set[int], key: int, is_list: bool, clues: Clues) -> Row:
    """Return the names that a row gives the columns, or none if it is a sentence that the delimiter cuts."""
    names = cells[:-1] if is_list and not cells[-1] else cells
    if _is_prose(cells):  # NumPy writes its header as a comment
        if is_list and not key and widths == {len(names)} and (clues.wants(names[1:]) or not clues.paths):
            return names  # the # stands over the keys
        names = names[1:] if is_list and (not key or len(names) not in widths) else names
        is_one_word = not is_list and " " not in cells[0].lstrip("# ")
        return names if len(names) in widths and (is_one_word or clues.headers(names)) else ()
    names_column = plain(_cell(names, key)) in clues.key_headers or clues.wants(names)
    return names if not is_list or len(names) <= max(widths) or names_column else ()


def _is_prose(cells: Row) -> bool:
    return cells[0].partition(" ")[0] == "#"


def _is_id(cell: str, clues: Clues) -> bool:
    return clues.is_key(cell) or re.search("[0-9]", cell) is not None


def _filled(cells: Row) -> int:
    return len(cells) - cells.count("")


def _cell(cells: Row, position: int) -> str:
    return cells[position] if position < len(cells) else ""


def _name_first_column(table: Table, header: Row, rows: list[Row], key: int, clues: Clues) -> Row:
    """R and CelebA write no name over the column that names the rows, so every row has one cell more."""
    count = _filled(header)
    if not count or not all(header[:count]) or plain(_cell(header, key)) in clues.key_headers:
        return header
    # In a list, a blank at the end is a space and no cell.
    widths = set(map(_filled if table.delimiter == " " else len, rows))
    has_row_names = key == 0 or len({cells[0] for cells in rows}) == len(rows)
    if widths != {count + 1} or not has_row_names or not any(cells[count] for cells in rows):
        return header
    is_shifted = count == len(header)
    if not is_shifted or table.delimiter == ",":
        table.notes.append(
            f"The header of {table.name} has fewer names than the rows have cells, so {header[0]!r} is taken "
            f"to be the {'second' if is_shifted else 'first'} column. Give every column a name."
        )
    return ("", *header) if is_shifted else header


def _join_last_words(rows: list[Row], header: Row, key: int, clues: Clues) -> list[Row]:
    """Where a single column follows the key, it takes the rest of the line, as in "1002 Boeing 717"."""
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


def _fill(table: Table, header: Row, rows: list[Row], header_line: int) -> None:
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
