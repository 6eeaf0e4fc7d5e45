"""Reads an Excel workbook's cells as the text that it shows."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO
from xml.etree.ElementTree import Element

from openpyxl.cell import Cell
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import get_column_letter
from openpyxl.utils.escape import unescape
from openpyxl.worksheet.cell_range import CellRange
from openpyxl.worksheet.worksheet import Worksheet
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

from ..chat.messages import normalize
from ..utils.errors import DataError
from .files import open_file
from .rows import Record, RowParser
from .tables import Line, UnknownHeader, under_header

_EXACT_DIGITS = 15  # Excel drops the rest


def _elements(xml: IO[bytes], tag: str) -> Iterator[Element]:
    for _, element in iterparse(xml):
        if element.tag == f"{{{SHEET_MAIN_NS}}}{tag}":
            yield element
            element.clear()
        elif element.tag == f"{{{SHEET_MAIN_NS}}}row":
            element.clear()


class _Reader(ExcelReader):
    def read_strings(self) -> None:
        """With their escapes. openpyxl deletes each "x005F_", after which a text's own "_x0020_" reads as a space."""
        if (part := self.package.find(SHARED_STRINGS)) is not None:
            with self.archive.open(part.PartName.removeprefix("/")) as xml:
                self.shared_strings = [Text.from_tree(element).content for element in _elements(xml, "si")]


def _is_calculated(book: ExcelReader) -> bool:
    """XlsxWriter, and so pandas, stores 0 for every formula, and asks the spreadsheet to work them out."""
    with book.archive.open(book.parser.workbook_part_name) as xml:  # openpyxl takes a missing flag for true
        return not any(element.get("fullCalcOnLoad") in ("1", "true") for element in _elements(xml, "calcPr"))


def _lacks_result(cell: Cell, is_calculated: bool) -> bool:
    if cell.value is None:
        return cell.data_type != "str"  # that is an empty result
    return cell.value == 0 and not is_calculated


def _is_shown_as_stored(cell: Cell, is_label: bool) -> bool:
    value = cell.value
    if isinstance(value, bool):  # each language has its own words for these, but as classes any two will do
        return is_label
    if not isinstance(value, int | float):
        return True
    is_rounded = cell.number_format == "0" and value != int(value)
    return not is_rounded and "e" not in f"{value:.{_EXACT_DIGITS}g}"


def _cell_text(cell: Cell, what: str, name: str, where: str, parser: RowParser) -> str:
    """A date or a formatted number is shown differently in each locale, so its text is not guessed."""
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
    ranges = (CellRange(element.get("ref")) for element in _elements(sheet_xml, "mergeCell"))
    return sorted(ranges, key=lambda cells: -cells.min_row)


def _is_covered(ranges: list[CellRange], row: int, column: int) -> bool:
    """By the first cell of one of these merged ranges, which all reach this row."""
    return any(r.min_col <= column <= r.max_col and (row, column) != (r.min_row, r.min_col) for r in ranges)


def _sheet_lines(
    sheet: Worksheet,
    formulas: Worksheet,
    merged_below: list[CellRange],
    is_calculated: bool,
    path: Path,
    parser: RowParser,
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
                if formula.data_type == "f" and _lacks_result(cell, is_calculated):
                    advice = "recalculate and save the file in a spreadsheet program, or make the cell text"
                    raise DataError(where, f"{what} holds a formula with no stored result; {advice}")
                texts.append(_cell_text(cell, what, name, where, parser))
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
            kind = ExcelReader if parser.lenient else _Reader
            reader = kind(stack.enter_context(open_file(path, "rb")), read_only=True, data_only=data_only)
            try:
                reader.read()
            except KeyError as error:
                raise DataError(path, f"this is not a whole Excel workbook: {error.args[0]}") from None
            stack.enter_context(closing(reader.wb))
            return reader

        refusal, has_rows = None, False
        results, written = opened(True), opened(False)  # openpyxl shows either the formulas or their results
        is_calculated = parser.lenient or _is_calculated(results)
        parts = {sheet.name: part.target for sheet, part in results.parser.find_sheets()}
        for sheet, formulas in zip(results.wb.worksheets, written.wb.worksheets, strict=True):
            if sheet.sheet_state != "visible":
                parser.unused.add(f"the hidden sheet {sheet.title} of {path.name}")
                continue
            with results.archive.open(parts[sheet.title]) as sheet_xml:
                merged = _merged_ranges(sheet_xml)
            lines = _sheet_lines(sheet, formulas, merged, is_calculated, path, parser)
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
