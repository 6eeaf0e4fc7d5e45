"""Decodes users' text files, with errors that name the line."""

import codecs
import re
from collections.abc import Iterator
from typing import IO, Any

from .errors import DataError

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def codec_name(encoding: str) -> str:
    try:
        "".encode(encoding)
    except LookupError:
        raise ValueError(f"{encoding!r} is not a text encoding; expected one such as utf-8, cp1252 or utf-16") from None
    return codecs.lookup(encoding).name


def open_options(encoding: str | None) -> dict[str, Any]:
    """For `open`. Bad bytes are let through as surrogates, so that `decoded` can name their line."""
    codec = codec_name(encoding or "utf-8")
    return {"encoding": "utf-8-sig" if codec == "utf-8" else codec, "errors": "surrogateescape", "newline": None}


def decoded(file: IO[str], name: object, encoding: str | None, block_size: int | None = None) -> Iterator[str]:
    """The lines, or blocks of `block_size` characters, of a file that was opened with `open_options(encoding)`.

    encoding: None where the user cannot choose one.
    """
    advice = "give the file's encoding with --encoding, such as cp1252" if encoding else "save it as UTF-8"
    line, problem = 1, f"this is not {(encoding or 'utf-8').upper()} text; {advice}"
    misread_mark = codecs.BOM_UTF8.decode(open_options(encoding)["encoding"], "ignore")
    try:
        for index, text in enumerate(iter(lambda: file.read(block_size), "") if block_size else file):
            if index == 0 and misread_mark and text.startswith(misread_mark):
                raise DataError(name, f"this starts with UTF-8's byte-order mark; leave out --encoding {encoding}")
            if bad := _NOT_TEXT.search(text):
                line += text.count("\n", 0, bad.start())
                raise DataError(f"{name}, line {line}", problem)
            line += text.count("\n")
            yield text
    except UnicodeError:  # UTF-16 has errors that cannot be escaped
        raise DataError(name, problem) from None
