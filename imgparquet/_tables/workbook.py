"""Tables in workbooks, which python-calamine reads."""

import io
from dataclasses import replace
from typing import Any

from imgparquet._tables.keys import Clues
from imgparquet._tables.layout import Rows, table_of
from imgparquet._tables.table import Table
from imgparquet._text import some_of
from imgparquet.errors import MissingExtraError, SourceError


def parse_workbook(data: bytes, name: str, clues: Clues) -> Table:
    """Read the only sheet that is filled, or else the only one that has the table."""
    sheets = read_sheets(data, name)
    for is_telling in (lambda cells: any(map(clues.is_key, cells)), clues.wants):
        sheets = {
            title: rows for title, rows in sheets.items() if any(map(is_telling, rows.values()))
        } or sheets
    if len(sheets) > 1:
        raise SourceError(
            f"It is not evident which sheet of {name} holds the table: {some_of(sheets, 10)}. "
            "Save that sheet alone, or give pandas.read_excel(file, sheet_name=...) as the table."
        )
    return replace(table_of(next(iter(sheets.values()), {}), name, "\t", clues), is_workbook=True)


def read_sheets(data: bytes, name: str) -> dict[str, Rows]:
    """Return the filled rows of each sheet that is shown and has any."""
    try:
        import python_calamine as calamine
    except ImportError as error:
        raise MissingExtraError(
            f'{name} is a workbook. Run: pip install "imgparquet[excel]", or save it as "CSV UTF-8".'
        ) from error
    try:
        with calamine.CalamineWorkbook.from_filelike(io.BytesIO(data)) as book:
            shown = [s.name for s in book.sheets_metadata if s.visible == calamine.SheetVisibleEnum.Visible]
            sheets = {title: _rows(book.get_sheet_by_name(title)) for title in shown}
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # a panic in Rust is no Exception, and its class cannot be imported
        raise SourceError(
            f'{name} is not a workbook that can be read ({error}). Save the table as "CSV UTF-8".'
        ) from None
    return {title: rows for title, rows in sheets.items() if rows}


def _rows(sheet: Any) -> Rows:
    rows = sheet.to_python(skip_empty_area=False)
    # A label that is merged over several rows belongs to each of them.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    texts = (
        (number, tuple(map(_text, row))) for number, row in enumerate(rows, 1) if row.count("") < len(row)
    )
    return {number: cells for number, cells in texts if any(cells)}


def _text(value: Any) -> str:
    # A workbook holds whole numbers as floats.
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return str(int(value) if is_whole else value).strip()
