"""Finds the files that a recipe names, and tells their formats by their names."""

import glob
import gzip
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..utils.errors import DataError
from ..utils.resources import data_dir
from ..utils.text_files import decoded, open_options
from .folder import RunFolder

PYTHON_DOCS = "builtin:python-docs"
SAMPLE_CHATS = "builtin:sample-chats"
TEXT_FORMATS = (".txt", ".text", ".md", ".rst")
ROW_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet")
_LANGUAGES = """asm bash bat c cc cjs clj cmake cpp cs css cu cuh cxx dart el erl ex exs f90 go h hh hpp hs htm html
    java jl js jsx kt lean lisp lua m mjs ml mm nim php pl proto ps1 py pyi pyx r rb rs s scala scss sh sql sv svelte
    swift tex tf toml ts tsx v vhd vue xml yaml yml zig zsh"""
CODE_FORMATS = tuple(f".{suffix}" for suffix in _LANGUAGES.split())
_LICENCE = re.compile(r"(licen[cs]e|copying)(\b|_)", re.IGNORECASE)
_NOTES = re.compile(r"(readme|changelog|contributing|citation|notice|requirements)(\b|_)", re.IGNORECASE)
_SETTINGS = re.compile(r"(metadata|dataset_infos?|config|package|package-lock)\.json", re.IGNORECASE)
Choice = Callable[[list[Path], str], set[Path]]


class Found(NamedTuple):
    files: list[Path]
    skipped: list[Path]


def file_format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_file(path: Path, mode: str, **options: Any) -> IO[Any]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, **options)


def read_decoded(path: Path, encoding: str, block_size: int | None = None) -> Iterator[str]:
    """The file's lines, or its blocks of `block_size` characters."""
    with open_file(path, "rt", **open_options(encoding)) as file:
        yield from decoded(file, path, encoding, block_size)


def data_path(name: str) -> Path:
    return data_dir("configs") / "data/sample-chats.jsonl" if name == SAMPLE_CHATS else Path(name).expanduser()


def _files_under(folder: Path) -> list[Path]:
    return sorted(filter(Path.is_file, map(Path, glob.glob(f"{glob.escape(str(folder))}/**", recursive=True))))


def _outside_runs(files: list[Path], pattern: Path) -> list[Path]:
    """Leave out the folders of runs that lie inside the data, unless the pattern itself leads into one."""
    folders = {folder for file in files for folder in file.parents} - {pattern, *pattern.parents}
    runs = {folder for folder in folders if RunFolder(folder).manifest() is not None}
    return [file for file in files if runs.isdisjoint(file.parents)]


def _holds_rows(file: Path) -> bool:
    """Not Excel's lock file, and not JSON that describes the data, which is one object, most often on several lines."""
    if file_format(file) not in ROW_FORMATS or file.name.startswith("~$") or _SETTINGS.fullmatch(file.name):
        return False
    if file.suffix.lower() != ".json":
        return True
    with file.open("rb") as start:
        return start.readline(64).translate(None, b"\xef\xbb\xbf\xff\xfe\0").strip() != b"{"


def _size(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def data_or_code(files: list[Path], pattern: str) -> set[Path]:
    """Either a data set without its stray scripts, or source code with its documents."""
    rows = list(filter(_holds_rows, files))
    code = [file for file in files if file_format(file) in CODE_FORMATS]
    texts = [file for file in files if file_format(file) in TEXT_FORMATS and not _LICENCE.match(file.name)]
    data = rows + [file for file in texts if not _NOTES.match(file.name)]
    if data and (_size(data) >= _size(code) or len(rows) >= len(code)):
        return set(data if rows else texts)
    if rows:
        raise DataError(
            pattern,
            f"this holds both rows, such as {rows[0]}, and source code, such as {code[0]}; name the files to read,"
            f" or give a pattern such as 'folder/**/*{code[0].suffix}'",
        )
    return {*code, *texts}


def find_files(patterns: Sequence[str], choose: Choice = data_or_code) -> Found:
    """The files that are named, match a pattern or lie under a folder, without duplicates.

    choose: which of the files under a folder or pattern to read.
    """
    files: dict[Path, Path] = {}
    seen: dict[Path, Path] = {}
    expected = f"expected {', '.join(TEXT_FORMATS + ROW_FORMATS)} or source code"
    for pattern in patterns:
        given = data_path(pattern)
        if pattern == PYTHON_DOCS or given.is_file():
            if file_format(given) not in TEXT_FORMATS + ROW_FORMATS + CODE_FORMATS and pattern != PYTHON_DOCS:
                raise DataError(given, f"unknown kind of file; {expected}")
            files.setdefault(given.resolve(), given)
            continue
        matches = [given] if given.exists() else sorted(map(Path, glob.glob(str(given), recursive=True)))
        found = [file for match in matches for file in (_files_under(match) if match.is_dir() else [match])]
        if not (found := _outside_runs(found, given)):
            raise FileNotFoundError(f"no data at {pattern} (a hub data set is named with --dataset)")
        readable = {file for file in found if file_format(file) in TEXT_FORMATS + ROW_FORMATS}
        if not (wanted := choose(found, pattern)):
            problem = "this is not data, and nothing beside it is" if readable else "unknown kind of file"
            raise DataError(min(readable, default=found[0]), f"{problem}; {expected}")
        for file in found:
            (files if file in wanted else seen).setdefault(file.resolve(), file)
    return Found(list(files.values()), [file for key, file in seen.items() if key not in files])
