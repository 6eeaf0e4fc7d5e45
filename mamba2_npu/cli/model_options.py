"""What the commands that run a model share: its arguments and its loading."""

import argparse
import gc
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from ..utils import dtypes

_MODEL = "folder or hub id of a Mamba2 checkpoint in any layout, a hybrid, or an adapter"


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """An argument type for a finite number from `low` to `high`."""

    def parse(text: str) -> Any:
        value = kind(text)
        if not (low <= value <= high and math.isfinite(value)):
            raise argparse.ArgumentTypeError(f"{text} is outside [{low}, {high}]")
        return value

    parse.__name__ = kind.__name__  # argparse names the type in its errors
    return parse


def add_source_arguments(parser: argparse.ArgumentParser, name: str = "model", about: str = _MODEL) -> None:
    """Where a model and its tokenizer are."""
    parser.add_argument("model", metavar=name, help=about)
    parser.add_argument("--revision", help="the hub's branch, tag or commit")
    parser.add_argument("--base", help="for an adapter, the folder to which its base model has moved")
    parser.add_argument("--tokenizer", help="folder, hub id or 'bytes' (default: the model's own)")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("--device", help="such as cpu or npu:0 (default: an NPU or GPU if there is one)")
    parser.add_argument(
        "--dtype",
        choices=dtypes.NAMES,
        help="auto is the stored one (default: float32 on a CPU, auto elsewhere)",
    )
    parser.add_argument("--quantize", choices=dtypes.QUANTIZED_BITS, help="quantise the weights while loading them")


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its reports on loading would bury our one-line errors."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def pin_revision(args: argparse.Namespace) -> None:
    """So that a hub model and its tokenizer come from one commit."""
    from ..hf.checkpoints.sources import checked_source, pinned

    args.revision = pinned(checked_source(args.model), {"revision": args.revision})


def chosen_tokenizer(args: argparse.Namespace) -> Any:
    from ..hf.loading import load_tokenizer

    if args.tokenizer:
        return load_tokenizer(args.tokenizer)
    return load_tokenizer(args.model, revision=args.revision, base=args.base)


def _import_engine() -> None:
    """The imports make a million objects that stay for good, and each full collection would walk them all again."""
    if "mamba2_npu.engine" not in sys.modules and gc.isenabled():
        gc.disable()
        try:
            import_module("mamba2_npu.engine")
            gc.freeze()
        finally:
            gc.enable()


def load(args: argparse.Namespace, **limits: Any) -> tuple[Any, Any]:
    """The model and its tokenizer. limits: those of the `Engine` that will run it, for which there must be room too."""
    _import_engine()
    from ..engine.memory import Limits
    from ..hf.loading import load_language_model, pick_device

    options = {"dtype": args.dtype, "device": pick_device(args.device), "quantize": args.quantize}
    options["check"] = Limits(**limits).check if limits else None
    with quiet_transformers():
        pin_revision(args)
        model = load_language_model(args.model, revision=args.revision, base=args.base, **options)
        return model, chosen_tokenizer(args)
