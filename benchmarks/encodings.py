"""Hybrids in the publishers' encodings, against our own type of that width, in `Engine` on a CPU.

    python -m benchmarks.encodings [--shapes nemotron] [--encodings nvfp4 fp8]

The projections and experts get random codes in each encoding. Embeddings and the head stay in int8.
"""

import argparse
import gc
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from mamba2_npu import Engine, load_model
from mamba2_npu.backends.encoding import Encoding
from mamba2_npu.quantization import QuantizedWeight, is_vocabulary

from .engine import decode_rate
from .harness import seconds, take_turns
from .hybrids import PROMPT, SHORT_PROMPT, open_engine, prepare
from .shapes import SHAPES
from .table import HEADER, Row, Timings

WHOLE_ROW, NEW_TOKENS = 1 << 16, 16
ENCODINGS = {
    "fp8": Encoding("fp8", WHOLE_ROW, torch.float32),
    "fp8-blocks": Encoding("fp8", 128, torch.float32),
    "w8a8": Encoding("int8", WHOLE_ROW, torch.bfloat16),
    "q6_k": Encoding("int6", 16, torch.float32),
    "q5_0": Encoding("int5"),
    "nvfp4": Encoding("fp4", 16, torch.float8_e4m3fn),
    "w4a16": Encoding("int4", 128, torch.bfloat16),
    "w4a16-zeros": Encoding("int4", 128, torch.bfloat16, "zero"),
    "q4_k": Encoding("int4", 32, torch.float32, "minimum"),
    "iq4_nl": Encoding("iq4"),
}


def like(encoding: Encoding) -> str:
    return "int4" if encoding.bits == 4 else "int8"


def random_weight(shape: torch.Size, encoding: Encoding) -> Tensor:
    """Its values are small enough to keep the activations finite, and so the choice of experts spread."""
    *_, outputs, inputs = shape
    codes = torch.randint(2**encoding.bits, (outputs, inputs), dtype=torch.uint8)
    scales = torch.randn(outputs, -(-inputs // encoding.group)).sign()
    size = 0.02 / {"fp8": 100, "fp4": 3, "iq4": 70}.get(encoding.code, 2**encoding.bits / 3)
    offsets = torch.zeros_like(scales, dtype=encoding.scale_dtype) if encoding.offsets else None
    factors = torch.full((outputs,), size) if encoding.has_factors else None
    scales = (scales if encoding.has_factors else scales * size).to(encoding.scale_dtype)
    words, lines = encoding.pack(codes, scales, offsets, factors)
    return QuantizedWeight.from_rows(shape, encoding, torch.float32, lambda at: (words[at[-1]], lines[at[-1]]))


def encoded(folder: Path, encoding: Encoding) -> PreTrainedModel:
    model = load_model(folder / "int4", device="cpu")
    for name, weight in list(model.named_parameters()):
        if type(weight) is QuantizedWeight and not is_vocabulary(name):
            path, _, key = name.rpartition(".")
            setattr(model.get_submodule(path), key, nn.Parameter(random_weight(weight.shape, encoding), False))
    return model


def decode_seconds(engine: Engine) -> float:
    return NEW_TOKENS / decode_rate(engine, torch.randint(1000, (1, SHORT_PROMPT)).tolist(), NEW_TOKENS + 1)


def prefill_seconds(engine: Engine) -> float:
    return seconds(lambda: engine.submit(torch.randint(1000, (PROMPT,)).tolist(), max_new_tokens=1).result())


def rows(folder: Path, name: str, rounds: int) -> Iterator[Row]:
    gc.collect()  # the last pair of models has cycles
    ours = like(ENCODINGS[name])
    models = {name: encoded(folder, ENCODINGS[name]), ours: load_model(folder / ours, device="cpu")}
    with ExitStack() as stack:
        engines = {key: stack.enter_context(open_engine(model)) for key, model in models.items()}
        for work, tokens, measure, turns in (
            ("decode", NEW_TOKENS, decode_seconds, rounds),
            ("prefill", PROMPT, prefill_seconds, 1),
        ):
            taken = take_turns({key: partial(measure, engine) for key, engine in engines.items()}, turns)
            yield from Timings(f"{folder.name}, {work}", taken, tokens).speed(name, ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark-models"), help="keeps models between runs")
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=["nemotron", "granite"])
    parser.add_argument("--encodings", nargs="*", choices=ENCODINGS, default=list(ENCODINGS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    transformers.logging.disable_progress_bar()
    print(HEADER)
    for shape in args.shapes:
        prepare(args.work / shape, None, ["int8", "int4"], None)
        for name in args.encodings:
            for row in rows(args.work / shape, name, args.rounds):
                print(row, flush=True)


if __name__ == "__main__":
    main()
