"""Save a copy of a model with int8 or int4 weights, in the format of compressed-tensors."""

import argparse
from pathlib import Path

from ..utils import dtypes
from .copies import checked_output, save_copy
from .model_options import add_source_arguments, chosen_tokenizer, pin_revision, quiet_transformers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("output", type=Path, help="a new or empty folder")
    parser.add_argument("--type", choices=dtypes.QUANTIZED_BITS, default="int8", help="of the weights (default: int8)")


def run(args: argparse.Namespace) -> None:
    output = checked_output(args.output)

    from ..hf.checkpoints.adapters import Adapter
    from ..hf.checkpoints.sources import checked_source
    from ..hf.loading import load_model
    from ..hf.merging import narrow_to_stored

    with quiet_transformers():
        pin_revision(args)
        tokenizer = chosen_tokenizer(args)
        # The copy keeps the stored dtype, but merging an adapter in 16 bits would round much of it away.
        is_adapter = Adapter.at(checked_source(args.model), {"revision": args.revision}, args.base) is not None
        options = {"dtype": "float32" if is_adapter else "auto", "revision": args.revision, "base": args.base}
        model = load_model(args.model, device="cpu", quantize=args.type, **options)
        if getattr(model, "peft_config", None):
            raise ValueError(
                f"{args.model} is an adapter that cannot be merged; run it with --quantize {args.type}, "
                "or if its base is quantised, quantize the result of `mamba2-npu merge`"
            )
        if is_adapter:
            narrow_to_stored(model)
        size = save_copy(model, tokenizer, output)
    print(f"Saved {size:.1f} MB of {args.type} weights in {output}")
