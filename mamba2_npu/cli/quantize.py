"""Save a copy of a model with int8 or int4 weights, in the format of compressed-tensors."""

import argparse
from pathlib import Path

from ..utils import dtypes
from .model_options import add_source_arguments, chosen_tokenizer, quiet_transformers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("output", type=Path, help="a new or empty folder")
    parser.add_argument("--type", choices=dtypes.QUANTIZED_BITS, default="int8", help="of the weights (default: int8)")


def run(args: argparse.Namespace) -> None:
    output = args.output.expanduser()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):  # it may hold the only float weights
        raise FileExistsError(f"{output} exists and is not an empty folder; give a new one")

    from ..hf.checkpoints.adapters import Adapter
    from ..hf.checkpoints.saving import save_over
    from ..hf.checkpoints.sources import checked_source
    from ..hf.loading import load_model

    with quiet_transformers():
        tokenizer = chosen_tokenizer(args)
        # The copy keeps the stored dtype, but merging an adapter in 16 bits would round much of it away.
        is_adapter = Adapter.at(checked_source(args.model), {"revision": args.revision}, args.base) is not None
        options = {"dtype": "float32" if is_adapter else "auto", "revision": args.revision, "base": args.base}
        model = load_model(args.model, device="cpu", quantize=args.type, **options)
        if getattr(model, "peft_config", None):
            raise ValueError(f"{args.model} is an adapter that cannot be merged; run it with --quantize {args.type}")
        save_over(output, lambda staging: (tokenizer.save_pretrained(staging), model.save_pretrained(staging)), None)
    size = sum(path.stat().st_size for path in output.glob("*.safetensors"))
    print(f"Saved {size / 1e6:.1f} MB of {args.type} weights in {output}")
