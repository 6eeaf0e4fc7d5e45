"""What the commands that run a model share: its arguments, its loading, and reading text."""

import argparse
import io
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

_CHARACTERS_PER_READ = 2**16


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """An argument type for a finite number from `low` to `high`."""

    def parse(text: str) -> Any:
        value = kind(text)
        if not (low <= value <= high and math.isfinite(value)):
            raise argparse.ArgumentTypeError(f"{text} is outside [{low}, {high}]")
        return value

    parse.__name__ = kind.__name__  # argparse names the type in its errors
    return parse


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="folder or hub id of a Mamba2 checkpoint in any layout, a hybrid, or an adapter")
    parser.add_argument("--revision", help="the hub's branch, tag or commit")
    parser.add_argument("--tokenizer", help="folder, hub id or 'bytes' (default: the model's own)")
    parser.add_argument("--device", help="such as cpu or npu:0 (default: an NPU or GPU if there is one)")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16", "auto"),
        help="auto is the stored one (default: float32 on a CPU, auto elsewhere)",
    )


def load(args: argparse.Namespace) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    from transformers.utils import logging

    from ..hf.loading import load_model, load_tokenizer, pick_device

    device = pick_device(args.device)
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()  # its loading reports would bury our one-line errors
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        model = load_model(args.model, dtype=args.dtype, device=device, revision=args.revision)
        if args.tokenizer:
            return model, load_tokenizer(args.tokenizer)
        return model, load_tokenizer(args.model, revision=args.revision)
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _pieces(file: TextIO, name: str) -> Iterator[str]:
    try:
        while piece := file.read(_CHARACTERS_PER_READ):
            if "\0" in piece:
                raise ValueError(f"{name} has NUL bytes; expected UTF-8 text")
            yield piece
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise ValueError(f"{name} is not UTF-8 text (it has the byte {byte:#04x}); save it as UTF-8") from error


@contextmanager
def open_text(path: str) -> Iterator[Iterator[str]]:
    """The pieces of a UTF-8 file, or of standard input for "-", without a byte order mark and with \\n line ends."""
    if path != "-":
        with open(path, encoding="utf-8-sig") as file:
            yield _pieces(file, path)
    else:
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
        yield _pieces(sys.stdin, "standard input")
