"""Pairs a table's cells with its header, and refuses what a spreadsheet or an editor has damaged."""

import re
from collections.abc import Iterable, Iterator

from ..chat.messages import normalize
from ..utils.errors import DataError
from .rows import EXPECTED_COLUMNS, Record, RowParser

Line = tuple[str, list[str]]  # its place, and its cells

EXCEL_CELL_LIMIT = 32_767
IF_MEANT = "if it is meant so, give the rows as JSON Lines"
_SPREADSHEET_ERROR = re.compile(r"#(NAME\?|N/A|(REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC|ERROR)!)|Err:5\d\d|#{255}")


class UnknownHeader(DataError):
    pass


def _names(cells: list[str]) -> list[str]:
    """A file that was appended to another brings its byte-order mark along, even before a quote."""
    return [normalize(cell.removeprefix("\ufeff").strip('"')) for cell in cells]


def _check_cells(header: list[str], line: Line, parser: RowParser) -> None:
    where, cells = line
    if len(names := set(filter(parser.knows, _names(cells)))) > 1 or names == set(_names(header)):
        parser.refuse(
            where, f"this row looks like another header; give each table a file with one header, or {IF_MEANT}"
        )
    for name, cell in zip(header, cells, strict=False):
        if not parser.knows(name):
            continue
        if _SPREADSHEET_ERROR.fullmatch(cell):
            parser.refuse(
                where,
                f"the {name} is {cell[:9]}, a spreadsheet's error in place of the text; restore it, or {IF_MEANT}",
            )
        if len(cell) == EXCEL_CELL_LIMIT:
            parser.refuse(
                where,
                f"the {name} has {len(cell):,} characters, where Excel cuts a cell off; restore it, or {IF_MEANT}",
            )


def refuse_table(text: str, where: str, parser: RowParser) -> None:
    """For the start of a text file. Excel names a table with tabs .txt."""
    first = text.lstrip().partition("\n")[0]
    if sum(parser.knows(cell.strip('"')) for cell in first.split("\t")) > 1:
        parser.refuse(where, "this starts with a table's header, but would be read as plain text; name the file .tsv")


def under_header(lines: Iterable[Line], parser: RowParser, advice: str) -> Iterator[Record]:
    """`advice` is for a row with the wrong number of cells."""
    filled = ((where, cells) for where, cells in lines if "".join(cells).strip())
    where, header = next(filled, ("", []))
    if not header:
        return
    if not any(map(parser.knows, header)):
        found = ", ".join(filter(None, header))[:80]
        raise UnknownHeader(where, f"the header is {found!r}, which must be the first row; {EXPECTED_COLUMNS}")
    named = max(i for i, name in enumerate(header) if name.strip()) + 1
    columns = [name if name.strip() else f"the unnamed column {number}" for number, name in enumerate(header, 1)]
    names = _names(header)
    for where, cells in filled:
        # Even an empty cell too many, or a missing one that is not read, means that the others may have moved.
        if not named <= len(cells) <= len(header) or "".join(cells[named:]).strip():
            parser.refuse(where, f"{len(cells)} cells under {named} columns; {advice}")
        if cells == header or (not parser.lenient and _names(cells) == names):  # concatenated files repeat it
            parser.unused.add(f"the repeated header at {where}")
            continue
        _check_cells(header, (where, cells), parser)
        yield where, zip(columns, cells, strict=False)
