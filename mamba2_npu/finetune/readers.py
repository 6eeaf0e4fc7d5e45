"""Reads each format's records. Except for a JSON array, only one record or block of a file is in memory at a time.

The parsers are those of json, csv, openpyxl and pyarrow. The loaders of `datasets` and pandas cannot name a bad row's
line, and they guess types, so that the answer "NA" would be missing and "007" would be 7.
"""

import csv
import itertools
import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from openpyxl.utils.escape import unescape

from ..utils.errors import DataError
from ..utils.text_files import decoded, open_options
from .files import PYTHON_DOCS, ROW_FORMATS, file_format, open_file
from .rows import EXPECTED_COLUMNS, TEXT_BLOCK, Record, Row, RowParser, Text, text_blocks


class _UnknownHeader(DataError):
    pass


def _decoded(path: Path, encoding: str, block_size: int | None = None) -> Iterator[str]:
    with open_file(path, "rt", **open_options(encoding)) as file:
        yield from decoded(file, path, encoding, block_size)


def _document(path: Path, encoding: str) -> Iterator[Text]:
    """The file without the blank lines at its start and the white space at its end."""
    chunks = itertools.dropwhile(lambda chunk: not chunk.strip("\n"), _decoded(path, encoding, TEXT_BLOCK))
    for block in text_blocks(itertools.chain([next(chunks, "").lstrip("\n")], chunks)):
        yield Text(block.text.rstrip(), True, block.before) if block.ends else block


def _json_object(value: Any, where: str) -> Record:
    if not isinstance(value, dict):
        raise DataError(where, f"expected a JSON object, found a {type(value).__name__}")
    return where, value.items()


def _json_records(path: Path, encoding: str) -> Iterator[Record]:
    """Not through `datasets`, which gives all rows one schema and so adds other tools' arguments to every call."""
    lines = ((number, line) for number, line in enumerate(_decoded(path, encoding), 1) if line.strip())
    for index, (number, line) in enumerate(lines):
        is_array = index == 0 and line.lstrip().startswith("[")
        try:
            value = json.loads("".join(_decoded(path, encoding, TEXT_BLOCK)) if is_array else line.rstrip())
        except json.JSONDecodeError as error:
            raise DataError(
                f"{path}, line {error.lineno if is_array else number}",
                f"expected one JSON object a line, or one array of them; column {error.colno}: {error.msg}",
            ) from None
        if is_array:
            yield from (_json_object(item, f"{path}, row {row}") for row, item in enumerate(value, 1))
            return
        yield _json_object(value, f"{path}, line {number}")


def _under_header(lines: Iterable[tuple[str, list[str]]], parser: RowParser, advice: str) -> Iterator[Record]:
    """The records of a table, given as each line's place and cells."""
    filled = ((where, cells) for where, cells in lines if "".join(cells).strip())
    where, header = next(filled, ("", []))
    if not header:
        return
    if not any(map(parser.knows, header)):
        raise _UnknownHeader(where, f"the header is {', '.join(filter(None, header))[:80]!r}; {EXPECTED_COLUMNS}")
    needed = max(i for i, name in enumerate(header) if parser.knows(name)) + 1
    named = max(i for i, name in enumerate(header) if name.strip()) + 1
    for where, cells in filled:
        if len(cells) < needed or "".join(cells[named:]).strip():
            raise DataError(where, f"{len(cells)} cells under {named} columns; {advice}")
        if cells != header:  # concatenated files repeat the header
            yield where, zip(header, cells, strict=False)


def _csv_records(path: Path, encoding: str, parser: RowParser) -> Iterator[Record]:
    lines = _decoded(path, encoding)
    start, first = next(((n, line) for n, line in enumerate(lines, 1) if line.strip(",; \t\n")), (0, ""))
    csv.field_size_limit(2**31 - 1)
    delimiter = max(  # csv.Sniffer goes by the cells' punctuation, which prose misleads
        "\t,;" if file_format(path) == ".tsv" else ",;\t",
        key=lambda delimiter: sum(map(parser.knows, next(csv.reader([first], delimiter=delimiter)))),
    )
    # A cell keeps its leading space, as in the completion " yes", unless the header has such spaces too.
    spaced = 0 < first.count(delimiter) == first.count(f"{delimiter} ")
    reader = csv.reader(itertools.chain([first], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)

    def numbered() -> Iterator[tuple[str, list[str]]]:
        where = f"{path}, line {start}"
        try:
            for cells in reader:
                yield where, cells
                where = f"{path}, line {start + reader.line_num}"
        except csv.Error as error:
            raise DataError(where, f"{error}; a quoted cell must end in a quote, with those inside doubled") from None

    return _under_header(numbered(), parser, f"quote text that holds {delimiter!r}")


def _cell_text(cell: Any, formula: Any, where: str) -> str:
    """A date or a formatted number is shown differently in each locale, so its text is not guessed."""
    if formula.data_type == "f" and cell.value is None and cell.data_type != "str":  # "str" is an empty result
        raise DataError(
            where,
            f"cell {formula.coordinate} holds a formula with no stored result; save the file from a spreadsheet"
            " program, or make the cell text",
        )
    if cell.value is None:
        return ""
    is_plain = cell.data_type != "e" and not cell.is_date and cell.number_format in ("General", "@", "0")
    if cell.data_type != "s" and not is_plain:
        raise DataError(where, f"cell {cell.coordinate} holds {cell.value}, which is not plain text; save it as text")
    return unescape(str(cell.value)).replace("\r\n", "\n").replace("\r", "\n")


def _sheet_lines(sheet: Any, formulas: Any, path: Path, parser: RowParser) -> Iterator[tuple[str, list[str]]]:
    header: list[str] = []
    for each in (sheet, formulas):
        each.reset_dimensions()  # some programs store a wrong size, which would hide rows
    for number, rows in enumerate(zip(sheet.iter_rows(), formulas.iter_rows(), strict=True), 1):
        where, texts = f"{path}, sheet {sheet.title}, row {number}", []
        for cell, formula, name in zip(*rows, itertools.chain(header, itertools.repeat("")), strict=False):
            unread = "" if cell.value is None else str(cell.value)
            texts.append(_cell_text(cell, formula, where) if parser.knows(name) else unread)
        header = header or (texts if "".join(texts).strip() else [])
        yield where, texts + [""] * (len(header) - len(texts))


def _xlsx_records(path: Path, parser: RowParser) -> Iterator[Record]:
    """Hidden sheets are left out, and so are sheets of notes, which have none of the known columns."""
    with ExitStack() as stack:

        def sheets(data_only: bool) -> Any:  # openpyxl shows either the formulas or their results
            file = stack.enter_context(open_file(path, "rb"))
            book = openpyxl.load_workbook(file, read_only=True, data_only=data_only)
            return stack.enter_context(closing(book)).worksheets

        refusal, has_rows = None, False
        for sheet, formulas in zip(sheets(True), sheets(False), strict=True):
            if sheet.sheet_state != "visible":
                parser.unused.add(f"the hidden sheet {sheet.title} of {path.name}")
                continue
            lines = _sheet_lines(sheet, formulas, path, parser)
            try:
                for record in _under_header(lines, parser, "give every column a name"):
                    has_rows = True
                    yield record
            except _UnknownHeader as error:
                refusal = refusal or error
                parser.unused.add(f"the sheet {sheet.title} of {path.name}")
        if refusal and not has_rows:
            raise refusal


def _without_nulls(value: Any) -> Any:
    """Arrow gives every mapping in a column the keys of all the others, with null for a value."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _arrow_records(records: Iterable[Mapping[str, Any]], name: object) -> Iterator[Record]:
    for number, record in enumerate(records, 1):
        yield f"{name}, row {number}", [(column, _without_nulls(value)) for column, value in record.items()]


def _parquet_records(path: Path, parser: RowParser) -> Iterator[Record]:
    with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        wanted = list(filter(parser.knows, file.schema_arrow.names))
        parser.unused.update(set(file.schema_arrow.names) - set(wanted))
        batches = file.iter_batches(256, columns=wanted or None)
        yield from _arrow_records((record for batch in batches for record in batch.to_pylist()), path)


def _records(path: Path, encoding: str, parser: RowParser) -> Iterator[Record]:
    match file_format(path):
        case ".csv" | ".tsv":
            return _csv_records(path, encoding, parser)
        case ".xlsx":
            return _xlsx_records(path, parser)
        case ".parquet":
            return _parquet_records(path, parser)
    return _json_records(path, encoding)


def python_docs() -> Iterator[Text]:
    """The language reference behind `help()`, without repeated paragraphs, which would leak into held-out data."""
    from pydoc_data.topics import topics

    seen: set[str] = set()
    for topic in topics.values():
        paragraphs = [text for text in dict.fromkeys(topic.strip().split("\n\n")) if text not in seen]
        seen.update(paragraphs)
        if paragraphs:
            yield Text("\n\n".join(paragraphs))


def read_files(files: Sequence[Path], parser: RowParser, encoding: str = "utf-8") -> Iterator[Row]:
    for path in files:
        try:
            if file_format(path) in ROW_FORMATS:
                yield from itertools.chain.from_iterable(map(parser, _records(path, encoding, parser)))
            else:
                parser.check_task(False, str(path))
                yield from python_docs() if str(path) == PYTHON_DOCS else _document(path, encoding)
        except (OSError, EOFError, pa.ArrowException, zipfile.BadZipFile) as error:
            raise DataError(path, str(error)) from error


def read_dataset(dataset: Iterable[Mapping[str, Any]], name: str, parser: RowParser) -> Iterator[Row]:
    return itertools.chain.from_iterable(map(parser, _arrow_records(dataset, name)))
