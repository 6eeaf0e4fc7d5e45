"""Splits CSV and TSV into cells.

A spreadsheet puts a cell in quotes where it must. A script that joins texts with tabs does not, so there a quote is
part of the text. The file is first read to see which it is. Where both readings fit and differ, it is refused.
"""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..utils.errors import DataError
from .files import file_format, read_decoded
from .rows import Record, RowParser
from .tables import Line, under_header

_UNAMBIGUOUS = "put every cell in quotes, the header too, and double the quotes inside; or give the rows as JSON Lines"


class _Parsed(NamedTuple):
    where: str
    cells: list[str]
    lines: list[str]  # as the file has them


class _Table:
    def __init__(self, path: Path, encoding: str, parser: RowParser) -> None:
        self.path, self.encoding, self.parser = path, encoding, parser
        filled = ((n, line) for n, line in enumerate(read_decoded(path, encoding), 1) if line.strip(",; \t\n"))
        self.start, first = next(filled, (1, ""))
        if named := re.fullmatch(r'"?sep=([^"\n])"?\s*', first):  # a line for Excel
            self.delimiter, (self.start, first) = named[1], next(filled, (self.start + 1, ""))
        else:
            self.delimiter = max(  # csv.Sniffer goes by the cells' punctuation, which prose misleads
                "\t,;" if file_format(path) == ".tsv" else ",;\t",
                key=lambda delimiter: sum(map(parser.knows, next(csv.reader([first], delimiter=delimiter)))),
            )
        # A cell keeps its leading space, as in the completion " yes", unless the header has such spaces too.
        self.spaced = 0 < first.count(self.delimiter) == first.count(f"{self.delimiter} ")
        self.width, self.has_quoted_header = first.count(self.delimiter) + 1, '"' in first

    def parse(self, quoted: bool) -> Iterator[_Parsed]:
        taken: list[str] = []

        def lines() -> Iterator[str]:
            for line in itertools.islice(read_decoded(self.path, self.encoding), self.start - 1, None):
                taken.append(line)
                yield line

        reader = csv.reader(
            lines(),
            delimiter=self.delimiter,
            skipinitialspace=self.spaced,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            strict=True,
        )
        where = f"{self.path}, line {self.start}"
        try:
            for cells in reader:
                yield _Parsed(where, cells, taken.copy())
                taken.clear()
                where = f"{self.path}, line {self.start + reader.line_num}"
        except csv.Error as error:
            raise DataError(where, f"{error}; a quoted cell must end in a quote, with those inside doubled") from None

    def _is_row(self, line: str) -> bool:
        """Whether it fits the header if its quotes are text. In prose, a space follows a comma."""
        is_prose = self.delimiter != "\t" and not self.spaced and f"{self.delimiter} " in line
        return not line.strip() or (line.count(self.delimiter) + 1 == self.width and not is_prose)

    def _quoted_cells(self, row: _Parsed) -> list[str]:
        text, at, quoted = "".join(row.lines), 0, []
        for cell in row.cells:
            while self.spaced and text.startswith(" ", at):
                at += 1
            if text.startswith('"', at):
                quoted.append(cell)
                at += cell.count('"') + 2
            at += len(cell) + 1
        return quoted

    def _has_plain_quotes(self) -> bool:
        """Whether each line of a TSV is a row, and it has a quote where no program that quotes cells leaves one."""
        found = False
        for row in self.parse(quoted=False):
            if not self._is_row(row.lines[0]):
                return False
            for cell in row.cells:
                if re.fullmatch(r'"[^"]*+(""[^"]*+)++"', cell):
                    return False
                found = found or '"' in cell.replace('""', "")[1:-1]  # one at an end may open or close a cell
        return found

    def _check_quoted_cells(self) -> None:
        is_tabs = self.delimiter == "\t"
        doubt, needs_quotes = None, False
        for row in self.parse(quoted=True):
            if '"' not in row.lines[0] or not (quoted := self._quoted_cells(row)):
                continue
            # Lines with the header's number of tabs are seldom one cell, whatever else they hold.
            has_doubled = any('"' in cell for cell in quoted) and not (is_tabs and self.width > 1 and row.lines[1:])
            if has_doubled or not all(map(self._is_row, row.lines)):
                needs_quotes = True
            elif len(row.lines) > 1 and (is_tabs or self.width > 1):
                problem = (
                    f"a quote opens here and closes {len(row.lines) - 1} line(s) later, which makes one row of lines"
                    f" that each look like a row; {_UNAMBIGUOUS}"
                )
                if self.width > 1 and sum(bool(line.strip()) for line in row.lines) > 2:  # too many for chance
                    raise DataError(row.where, problem)
                doubt = doubt or DataError(row.where, problem)
            elif is_tabs and any(cell and not re.search("[,;]", cell) for cell in quoted):  # Excel quotes those too
                problem = f"a cell is in quotes that it does not need, so they may be part of its text; {_UNAMBIGUOUS}"
                doubt = doubt or DataError(row.where, problem)
        if doubt and not needs_quotes:
            raise doubt

    def is_quoted(self) -> bool:
        if self.has_quoted_header or self.parser.lenient:
            return True
        if self.delimiter == "\t" and self._has_plain_quotes():
            return False
        self._check_quoted_cells()
        return True


def delimited_records(path: Path, encoding: str, parser: RowParser) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    table = _Table(path, encoding, parser)

    def lines() -> Iterator[Line]:
        yield from (row[:2] for row in itertools.islice(table.parse(quoted=True), 1))  # a bad header is named first
        yield from (row[:2] for row in itertools.islice(table.parse(table.is_quoted()), 1, None))

    return under_header(lines(), parser, f"give it a cell for each, and quote text that holds {table.delimiter!r}")
