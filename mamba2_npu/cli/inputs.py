"""Reads what a command is given: a text file, or standard input."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ..utils.text_files import decoded, open_options

_CHARACTERS_PER_READ = 2**16


@contextmanager
def open_text(
    path: str, encoding: str | None = None, block_size: int | None = _CHARACTERS_PER_READ
) -> Iterator[Iterator[str]]:
    """The blocks or lines of a file, or of standard input for "-", without a byte order mark and with \\n line ends."""
    if path != "-":
        with open(path, **open_options(encoding)) as file:
            yield decoded(file, path, encoding, block_size)
    else:
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(**open_options(encoding))
        yield decoded(sys.stdin, "standard input", encoding, block_size)


def read_text(path: str) -> str:
    with open_text(path) as chunks:
        return "".join(chunks)


def standard_input_lines() -> Iterator[str]:
    """Each line as soon as it comes, without its line end."""
    with open_text("-", block_size=None) as lines:
        yield from (line.removesuffix("\n") for line in lines)
