"""Merge an adapter into its base, and save the result as a model that needs neither."""

import argparse
from pathlib import Path

from ..utils import dtypes
from .copies import checked_output, save_copy
from .model_options import add_source_arguments, chosen_tokenizer, pin_revision, quiet_transformers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser, "adapter", "folder or hub id of a PEFT adapter")
    parser.add_argument("output", type=Path, help="a new or empty folder")
    parser.add_argument("--dtype", choices=dtypes.NAMES, default="auto", help="default: auto, which is the base's")


def run(args: argparse.Namespace) -> None:
    output = checked_output(args.output)

    from ..hf.merging import load_merged
    from ..hf.tokenizers.tokenizer import NoTokenizer

    with quiet_transformers():
        pin_revision(args)
        try:
            tokenizer = chosen_tokenizer(args)
        except NoTokenizer:
            tokenizer = None
        model = load_merged(args.model, dtype=args.dtype, revision=args.revision, base=args.base)
        size = save_copy(model, tokenizer, output)
    print(f"Saved {size:.1f} MB of {str(model.dtype).removeprefix('torch.')} weights in {output}")
