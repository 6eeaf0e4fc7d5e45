"""Reads an Excel workbook's cells as the text that it shows."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import openpyxl
from openpyxl.cell import Cell, MergedCell
from openpyxl.utils.escape import unescape
from openpyxl.worksheet.worksheet import Worksheet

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


def _cell_text(cell: Cell, formula: Cell | MergedCell, name: str, where: str, parser: RowParser) -> str:
    """A date or a formatted number is shown differently in each locale, so its text is not guessed."""
    what = f"cell {formula.coordinate}"
    if isinstance(formula, MergedCell):
        parser.refuse(where, f"{what} is merged with another, so it is stored empty; unmerge them, and fill in each")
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


def _sheet_lines(sheet: Worksheet, formulas: Worksheet, path: Path, parser: RowParser) -> Iterator[Line]:
    header: list[str] = []
    sheet.reset_dimensions()  # some programs store a wrong size, which would hide rows
    for number, row in enumerate(sheet.iter_rows(), 1):
        where, texts = f"{path}, sheet {sheet.title}, row {number}", []
        cells = [*row, *[Cell(formulas)] * (len(header) - len(row))]
        for column, (cell, name) in enumerate(
            zip(cells, itertools.chain(header, itertools.repeat("")), strict=False), 1
        ):
            if parser.knows(name):
                texts.append(_cell_text(cell, formulas.cell(number, column), name, where, parser))
            else:
                texts.append("" if cell.value is None else str(cell.value))
        while len(texts) > len(header) and not texts[-1].strip():  # cells that have only a format
            texts.pop()
        header = header or texts
        yield where, texts


def workbook_records(path: Path, parser: RowParser) -> Iterator[Record]:
    """Hidden sheets are left out, and so are sheets of notes, which have none of the known columns."""
    with ExitStack() as stack:

        def sheets(**options: bool) -> list[Worksheet]:
            book = openpyxl.load_workbook(stack.enter_context(open_file(path, "rb")), **options)
            return list(stack.enter_context(closing(book)).worksheets)

        refusal, has_rows = None, False
        # openpyxl shows either the formulas or their results, and merged cells only in a book that it loads whole.
        for sheet, formulas in zip(sheets(data_only=True, read_only=True), sheets(), strict=True):
            if sheet.sheet_state != "visible":
                parser.unused.add(f"the hidden sheet {sheet.title} of {path.name}")
                continue
            lines = _sheet_lines(sheet, formulas, path, parser)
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
