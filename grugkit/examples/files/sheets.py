"""Rows from grids of cells: CSV, TSV and xlsx. Every cell stays the text that its writer saw."""

import csv
import datetime
import io
import itertools
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from typing import Any

from ...common.messages import warn
from .rows import SourceRow, Unreadable, plain_name

Line = tuple[int, list[str]]
SEPARATORS = ",\t;|"
HEADER_WITHIN = 30  # rows of titles and notes that may stand above the header


def read_delimited(text: str, names: Collection[str]) -> list[SourceRow]:
    hint = re.match(r'"?sep=(.)"?[,;\t]*\n', text, re.I)
    if hint:
        text = "\n" + text[hint.end() :]
    stream = io.StringIO(text)

    def header_under(separator: str) -> tuple[int, int]:
        top = list(itertools.islice(_split(stream, separator, skipinitialspace=True), HEADER_WITHIN))
        return _likeness(_header(top, names), names)

    limit = csv.field_size_limit(2**31 - 1)
    try:
        separator = hint[1] if hint else max(SEPARATORS, key=header_under)
        top = list(itertools.islice(_split(stream, separator), HEADER_WITHIN))
        later_cells = _header(top, names)[1:]
        spaced = bool(later_cells) and all(cell.startswith(" ") for cell in later_cells)
        try:
            lines = list(_split(stream, separator, strict=True, skipinitialspace=spaced))
        except ValueError:
            if separator != "\t":
                raise
            lines = list(_split(stream, separator, quoting=csv.QUOTE_NONE))  # many TSV writers never quote
        if separator == "\t":
            lines = _unless_quotes_join_rows(lines, stream, len(later_cells) + 1)
    finally:
        csv.field_size_limit(limit)
    return _rows(lines, names, "line")


def _unless_quotes_join_rows(lines: list[Line], stream: io.StringIO, width: int) -> list[Line]:
    """Read a TSV file again without quoting, if a pair of stray quotation marks has joined whole rows."""
    joined = [(number, "".join(cells)) for number, cells in lines]
    spans = [(number, row.count("\n")) for number, row in joined if "\n" in row]
    if not spans or width < 2:
        return lines
    unquoted = dict(_split(stream, "\t", quoting=csv.QUOTE_NONE))
    first_line, first_cells = lines[0]
    if unquoted[first_line] != first_cells:  # its writer quotes even the header
        return lines
    for first, breaks in spans:
        if all(len(unquoted[number]) == width for number in range(first, first + breaks + 1) if number in unquoted):
            warn(
                f"Lines {first} to {first + breaks} are whole rows, and a pair of quotation marks spans them. Each "
                "line was read as a row, with its quotation marks as text. If they are one row, save the file as CSV."
            )
            return list(unquoted.items())
    return lines


def _split(stream: io.StringIO, separator: str, **dialect: Any) -> Iterator[Line]:
    """Each row that is not empty, with the line it starts on."""
    stream.seek(0)
    reader = csv.reader(stream, delimiter=separator, **dialect)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: a quote is not closed, or not doubled inside a cell ({error})") from None


def _likeness(cells: list[str], names: Collection[str]) -> tuple[int, int]:
    """How much a row looks like the header: its known names, then its width."""
    return len({plain_name(cell) for cell in cells} & set(names)), sum(bool(cell.strip()) for cell in cells)


def _header_at(lines: list[Line], names: Collection[str]) -> int:
    """The index of the header: the first row with the most known names, unless that is a lone title."""
    top = [(hits, width > 1) for hits, width in (_likeness(cells, names) for _, cells in lines[:HEADER_WITHIN])]
    return top.index(max(top))


def _header(lines: list[Line], names: Collection[str]) -> list[str]:
    if not lines:
        return []
    _, cells = lines[_header_at(lines, names)]
    return cells


def _rows(lines: list[Line], names: Collection[str], unit: str) -> list[SourceRow]:
    if not lines:
        return []
    at = _header_at(lines, names)
    header_number, header_cells = lines[at]
    header = [cell.strip() for cell in header_cells]
    for name in header:
        if name and header.count(name) > 1:
            raise ValueError(f"{unit} {header_number}: two columns are called {name!r}; rename one")
    width = max(index for index, name in enumerate(header) if name) + 1
    rows = []
    for number, cells in lines[at + 1 :]:
        if cells == header_cells:  # files pasted together repeat their header
            continue
        if unit == "line" and any(map(str.strip, cells[width:])):
            filled = max(index for index, cell in enumerate(cells) if cell.strip()) + 1
            raise ValueError(
                f"line {number} has {filled} cells and the header has {width}; put text that holds the separator in "
                "quotes"
            )
        cells = cells + [""] * (width - len(cells))
        rows.append(
            SourceRow(f"{unit} {number}", {name: cell for name, cell in zip(header, cells, strict=False) if name})
        )
    return rows


def read_xlsx(data: bytes, names: Collection[str], sheet: str | None) -> list[SourceRow]:
    import openpyxl

    try:
        book = openpyxl.load_workbook(io.BytesIO(data), data_only=True)
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError, zlib.error) as error:
        raise ValueError(f"it is no readable workbook ({error}); save it without a password as .xlsx or CSV") from None
    if sheet is not None and sheet not in book.sheetnames:
        raise ValueError(f"it has no sheet {sheet!r}, only {', '.join(book.sheetnames)}")
    if sheet:
        return _rows(_lines(book[sheet]), names, "row")
    pages = {page.title: _lines(page) for page in book.worksheets if page.sheet_state == "visible"}
    known_names = {title: _likeness(_header(lines, names), names)[0] for title, lines in pages.items() if lines}
    if not known_names:
        return []
    enough = min(max(known_names.values()), 2)
    tables = [title for title, number in known_names.items() if number >= enough]
    if len(tables) > 1:
        raise ValueError(f"several sheets could hold the examples ({', '.join(tables)}); choose one with sheet=")
    return _rows(pages[tables[0]], names, "row")


def _lines(page: Any) -> list[Line]:
    grid = [[_shown(cell) for cell in row] for row in page.iter_rows()]
    for area in page.merged_cells.ranges:
        for row in grid[area.min_row : area.max_row]:  # a cell merged downwards belongs to each of its rows
            row[area.min_col - 1] = grid[area.min_row - 1][area.min_col - 1]
    return [(number, cells) for number, cells in enumerate(grid, 1) if any(cell.strip() for cell in cells)]


def _shown(cell: Any) -> str:
    """The cell's text as the spreadsheet shows it."""
    value = cell.value
    layout = cell.number_format.replace("\\", "").lower()
    if cell.data_type == "e":
        return Unreadable(f"the spreadsheet error {value}")
    if value is None or isinstance(value, str):
        return (value or "").replace("_x000D_", "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.date) and layout == "yyyy-mm-dd":
        return value.strftime("%Y-%m-%d")
    if not isinstance(value, int | float):
        return Unreadable(f"a date or time ({value}), whose spelling the spreadsheet did not keep")
    if layout in ("general", "@"):
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    form = re.fullmatch(r'"?([$€£]?)"?(#,##)?(0+)(?:\.(0+))?(%?)', layout)
    if not form:
        return Unreadable(f"the number {value} in the format {cell.number_format}")
    currency, grouped, whole, decimals, percent = form.groups("")
    width = len(f"{whole}.{decimals}".rstrip("."))
    separator = "," if grouped else ""
    sign = "-" if value < 0 else ""
    if percent:
        value *= 100
    return f"{sign}{currency}{abs(value):0{width}{separator}.{len(decimals)}f}{percent}"
