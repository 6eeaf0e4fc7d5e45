"""Reads each format's records. Except for a JSON array or a workbook, one record or block is in memory at a time.

The parsers are those of json, csv, openpyxl and pyarrow. The loaders of `datasets` and pandas cannot name a bad row's
line, and they guess types, so that the answer "NA" would be missing and "007" would be 7.
"""

import itertools
import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..utils.errors import DataError
from .delimited import delimited_records
from .files import PYTHON_DOCS, ROW_FORMATS, file_format, read_decoded
from .rows import TEXT_BLOCK, Record, Row, RowParser, Text, json_value, text_blocks
from .tables import refuse_table
from .workbooks import workbook_records


def _document(path: Path, encoding: str) -> Iterator[Text]:
    """The file without the blank lines at its start and the white space at its end."""
    chunks = itertools.dropwhile(lambda chunk: not chunk.strip("\n"), read_decoded(path, encoding, TEXT_BLOCK))
    for block in text_blocks(itertools.chain([next(chunks, "").lstrip("\n")], chunks)):
        yield Text(block.text.rstrip(), True, block.before) if block.ends else block


def _json_object(value: Any, where: str) -> Record:
    if not isinstance(value, dict):
        raise DataError(where, f"expected a JSON object, found a {type(value).__name__}")
    return where, value.items()


def _json_records(path: Path, encoding: str, parser: RowParser) -> Iterator[Record]:
    """Not through `datasets`, which gives all rows one schema and so adds other tools' arguments to every call."""
    lines = ((number, line) for number, line in enumerate(read_decoded(path, encoding), 1) if line.strip())
    for index, (number, line) in enumerate(lines):
        is_array = index == 0 and line.lstrip().startswith("[")
        # A file that was appended to another brings its byte-order mark along.
        text = "".join(read_decoded(path, encoding, TEXT_BLOCK)) if is_array else line.removeprefix("\ufeff").rstrip()
        try:
            value = (
                json.loads(text)
                if parser.lenient
                else json_value(text, str(path) if is_array else f"{path}, line {number}")
            )
        except json.JSONDecodeError as error:
            raise DataError(
                f"{path}, line {error.lineno if is_array else number}",
                f"expected one JSON object a line, or one array of them; column {error.colno}: {error.msg}",
            ) from None
        if is_array and isinstance(value, list):
            yield from (_json_object(item, f"{path}, row {row}") for row, item in enumerate(value, 1))
            return
        yield _json_object(value, f"{path}, line {number}")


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


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    # Each of openpyxl's XML parsers raises its own kind of SyntaxError.
    except (OSError, EOFError, SyntaxError, pa.ArrowException, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(path, str(error)) from error


def read_records(path: Path, encoding: str, parser: RowParser) -> Iterator[Record]:
    """Of a file in one of the `ROW_FORMATS`."""
    with _naming(path):
        match file_format(path):
            case ".csv" | ".tsv":
                yield from delimited_records(path, encoding, parser)
            case ".xlsx":
                yield from workbook_records(path, parser)
            case ".parquet":
                yield from _parquet_records(path, parser)
            case _:
                yield from _json_records(path, encoding, parser)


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
        if file_format(path) in ROW_FORMATS:
            yield from itertools.chain.from_iterable(map(parser, read_records(path, encoding, parser)))
            continue
        parser.check_task(False, str(path))
        with _naming(path):
            if file_format(path) == ".txt":
                refuse_table(next(read_decoded(path, encoding, TEXT_BLOCK), ""), str(path), parser)
            yield from python_docs() if str(path) == PYTHON_DOCS else _document(path, encoding)


def read_dataset(dataset: Iterable[Mapping[str, Any]], name: str, parser: RowParser) -> Iterator[Row]:
    return itertools.chain.from_iterable(map(parser, _arrow_records(dataset, name)))
