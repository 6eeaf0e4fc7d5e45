"""How far quantised weights move a model's predictions: the mean KL divergence from fp32, in nats.

    python -m benchmarks.quality MODEL TEXT [TEXT ...] [--calibration FILE] [--peers model.IQ4_NL.gguf ...]

A text is cut into rows of 512 tokens from its start, and the second half of each row is scored, as llama-perplexity
does. A peer is another tool's quantised copy of the model. It runs on our kernels, so only the weights differ.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from mamba2_npu import load_model, load_tokenizer
from mamba2_npu.cli.quantize import CALIBRATION_TOKENS
from mamba2_npu.quantization.text import calibration_ids
from mamba2_npu.utils.dtypes import QUANTIZED_BITS

CONTEXT = 512


def log_probabilities(model: nn.Module, ids: Tensor) -> Tensor:
    """[rows, CONTEXT] -> [scored positions, V]"""
    rows = (model(row[None], use_cache=False, logits_to_keep=CONTEXT // 2).logits[0, :-1] for row in ids)
    return torch.cat([logits.float().log_softmax(-1) for logits in rows])


def candidates(args: argparse.Namespace, calibration: Tensor | None) -> Iterator[tuple[str, nn.Module]]:
    for peer in args.peers:
        yield peer.name, load_model(peer, device="cpu")
    for kind in args.types:
        yield kind, load_model(args.model, device="cpu", quantize=kind)
    for kind in args.types:
        if calibration is not None and QUANTIZED_BITS[kind] == 4:
            yield f"{kind}, calibrated", load_model(args.model, device="cpu", quantize=kind, calibration=calibration)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--rows", type=int, default=6, help=f"of {CONTEXT} tokens, from each text")
    parser.add_argument("--types", choices=QUANTIZED_BITS, nargs="*", default=list(QUANTIZED_BITS))
    parser.add_argument("--peers", type=Path, nargs="*", default=[])
    parser.add_argument("--calibration", type=Path, help="a text for the int4 types, other than those that are scored")
    parser.add_argument("--calibration-tokens", type=int, default=CALIBRATION_TOKENS)
    args = parser.parse_args()

    tokenizer, texts = load_tokenizer(args.model), []
    for path in args.texts:
        ids = tokenizer.encode(path.read_text(encoding="utf-8"), add_special_tokens=False, verbose=False)
        if len(ids) < args.rows * CONTEXT:
            raise SystemExit(f"{path} has {len(ids)} tokens; {args.rows} rows need {args.rows * CONTEXT}")
        texts.append(torch.tensor(ids[: args.rows * CONTEXT]).view(args.rows, CONTEXT))
    calibration = args.calibration and calibration_ids(tokenizer, args.calibration, args.calibration_tokens)
    model = load_model(args.model, device="cpu")
    references = [log_probabilities(model, ids) for ids in texts]
    print(f"KL, and how often the first choice is the same, at {len(references[0])} positions of each text")
    print("| weights |", " | ".join(path.name for path in args.texts), "|\n|---|" + "---|" * len(texts))
    for name, model in candidates(args, calibration):
        cells = []
        for ids, exact in zip(texts, references, strict=True):
            found = log_probabilities(model, ids)
            agreement = (found.argmax(-1) == exact.argmax(-1)).double().mean()
            cells.append(f"{(exact - found).mul_(exact.exp()).sum(-1).mean():.3g} ({agreement:.0%})")
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
