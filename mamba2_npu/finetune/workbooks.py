"""Reads an Excel workbook's cells as the text that it shows."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO

from openpyxl.cell import Cell
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import get_column_letter
from openpyxl.utils.escape import unescape
from openpyxl.worksheet.cell_range import CellRange
from openpyxl.worksheet.worksheet import Worksheet
from openpyxl.xml.constants import SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

from ..chat.messages import normalize
from ..utils.errors import DataError
from .files import open_file
from .rows import Record, RowParser
from .tables import Line, UnknownHeader, under_header

_EXACT_DIGITS = 15  # Excel drops the rest


def _is_shown_as_stored(cell: Cell, is_label: bool) -> bool:
    value = cell.value
    if isinstance(value, bool):  # each language has its own words for these, but as classes any two will do
        return is_label
    if not isinstance(value, int | float):
        return True
    is_rounded = cell.number_format == "0" and value != int(value)
    return not is_rounded and "e" not in f"{value:.{_EXACT_DIGITS}g}"


def _cell_text(cell: Cell, formula: Cell, what: str, name: str, where: str, parser: RowParser) -> str:
    """A date or a formatted number is shown differently in each locale, so its text is not guessed."""
    if formula.data_type == "f" and cell.value is None and cell.data_type != "str":  # "str" is an empty result
        raise DataError(
            where,
            f"{what} holds a formula with no stored result; save the file from a spreadsheet program, or make the cell"
            " text",
        )
    if cell.value is None:
        return ""
    is_plain = cell.data_type != "e" and not cell.is_date and cell.number_format in ("General", "@", "0")
    problem = f"{what} holds {cell.value}, which is not plain text; save it as text"
    if cell.data_type != "s" and not is_plain:
        raise DataError(where, problem)
    if not _is_shown_as_stored(cell, parser.names[normalize(name)] == "label"):
        parser.refuse(where, problem)
    if isinstance(cell.value, float) and not parser.lenient:
        return f"{cell.value:.{_EXACT_DIGITS}g}"  # the sum of 0.1 and 0.2 is shown as 0.3
    return unescape(str(cell.value)).replace("\r\n", "\n").replace("\r", "\n")


def _merged_ranges(sheet_xml: IO[bytes]) -> list[CellRange]:
    """From the bottom up. openpyxl shows them only in a book that it loads whole."""
    ranges = []
    for _, element in iterparse(sheet_xml):
        if element.tag == f"{{{SHEET_MAIN_NS}}}mergeCell":
            ranges.append(CellRange(element.get("ref")))
        element.clear()
    return sorted(ranges, key=lambda cells: -cells.min_row)


def _is_covered(ranges: list[CellRange], row: int, column: int) -> bool:
    """By the first cell of one of these merged ranges, which all reach this row."""
    return any(r.min_col <= column <= r.max_col and (row, column) != (r.min_row, r.min_col) for r in ranges)


def _sheet_lines(
    sheet: Worksheet, formulas: Worksheet, merged_below: list[CellRange], path: Path, parser: RowParser
) -> Iterator[Line]:
    header: list[str] = []
    merged: list[CellRange] = []
    for each in (sheet, formulas):
        each.reset_dimensions()  # some programs store a wrong size, which would hide rows
    for number, rows in enumerate(zip(sheet.iter_rows(), formulas.iter_rows(), strict=True), 1):
        where, texts = f"{path}, sheet {sheet.title}, row {number}", []
        while merged_below and merged_below[-1].min_row <= number:
            merged.append(merged_below.pop())
        merged = [cells for cells in merged if cells.max_row >= number]
        pairs = [*zip(*rows, strict=True), *[(EMPTY_CELL, EMPTY_CELL)] * (len(header) - len(rows[0]))]
        names = itertools.chain(header, itertools.repeat(""))
        for column, ((cell, formula), name) in enumerate(zip(pairs, names, strict=False), 1):
            if parser.knows(name):
                what = f"cell {get_column_letter(column)}{number}"
                if _is_covered(merged, number, column):
                    advice = "unmerge them, and fill in each"
                    parser.refuse(where, f"{what} is merged with another, so it is stored empty; {advice}")
                texts.append(_cell_text(cell, formula, what, name, where, parser))
            else:
                texts.append("" if cell.value is None else str(cell.value))
        while len(texts) > len(header) and not texts[-1].strip():  # cells that have only a format
            texts.pop()
        header = header or texts
        yield where, texts


def workbook_records(path: Path, parser: RowParser) -> Iterator[Record]:
    """Hidden sheets are left out, and so are sheets of notes, which have none of the known columns."""
    with ExitStack() as stack:

        def opened(data_only: bool) -> ExcelReader:
            reader = ExcelReader(stack.enter_context(open_file(path, "rb")), read_only=True, data_only=data_only)
            reader.read()
            stack.enter_context(closing(reader.wb))
            return reader

        refusal, has_rows = None, False
        results, written = opened(True), opened(False)  # openpyxl shows either the formulas or their results
        parts = {sheet.name: part.target for sheet, part in results.parser.find_sheets()}
        for sheet, formulas in zip(results.wb.worksheets, written.wb.worksheets, strict=True):
            if sheet.sheet_state != "visible":
                parser.unused.add(f"the hidden sheet {sheet.title} of {path.name}")
                continue
            with results.archive.open(parts[sheet.title]) as sheet_xml:
                merged = _merged_ranges(sheet_xml)
            lines = _sheet_lines(sheet, formulas, merged, path, parser)
            try:
                for record in under_header(lines, parser, "give every column a name"):
                    has_rows = True
                    yield record
            except UnknownHeader as error:
                if any(sum(map(parser.knows, cells)) > 1 for _, cells in lines):  # a table under a title
                    parser.refuse(f"{path}, sheet {sheet.title}", "there are rows above the header; delete them")
                refusal = refusal or error
                parser.unused.add(f"the sheet {sheet.title} of {path.name}")
        if refusal and not has_rows:
            raise refusal
