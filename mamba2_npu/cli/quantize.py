"""Save a copy of a model with int8 or int4 weights, in the format of compressed-tensors."""

import argparse
from pathlib import Path

from ..utils import dtypes
from .copies import checked_output, save_copy
from .model_options import add_source_arguments, chosen_tokenizer, number, pin_revision, quiet_transformers

CALIBRATION_TOKENS = 32768


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("output", type=Path, help="a new or empty folder")
    parser.add_argument("--type", choices=dtypes.QUANTIZED_BITS, default="int8", help="of the weights (default: int8)")
    parser.add_argument(
        "--calibration", type=Path, metavar="FILE", help="typical text, for which the weights are rounded more exactly"
    )
    parser.add_argument(
        "--calibration-tokens",
        type=number(int, 1),
        metavar="N",
        help=f"the most to take from that file; time and memory grow with it (default: {CALIBRATION_TOKENS})",
    )


def run(args: argparse.Namespace) -> None:
    output = checked_output(args.output)
    if args.calibration_tokens is not None and args.calibration is None:
        raise ValueError("--calibration-tokens needs --calibration")

    from ..hf.checkpoints.adapters import Adapter
    from ..hf.checkpoints.sources import checked_source
    from ..hf.loading import load_model
    from ..hf.merging import narrow_to_stored
    from ..quantization.text import calibration_ids

    with quiet_transformers():
        pin_revision(args)
        tokenizer = chosen_tokenizer(args)
        # The copy keeps the stored dtype, but merging an adapter in 16 bits would round much of it away.
        is_adapter = Adapter.at(checked_source(args.model), {"revision": args.revision}, args.base) is not None
        options = {"dtype": "float32" if is_adapter else "auto", "revision": args.revision, "base": args.base}
        if args.calibration is not None:
            tokens = args.calibration_tokens or CALIBRATION_TOKENS
            options["calibration"] = calibration_ids(tokenizer, args.calibration.expanduser(), tokens)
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
