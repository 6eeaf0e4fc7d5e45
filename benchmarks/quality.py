"""How far int8, int4 and llama.cpp's types move a byte-level model's predictions: the mean KL divergence from fp32.

    python -m benchmarks.quality MODEL TEXT

The text should be one that the model was not trained on. llama.cpp's programs must be on PATH. Its F32 shows the floor
of the method. It stores log-probabilities only down to 16 below the largest, so ours are cut off there too.
"""

import argparse
import copy
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mamba2_npu import load_model, load_tokenizer, quantize

from .gguf_file import write_gguf
from .llama_cpp import Build, byte_vocabulary

CONTEXT, RANGE = 256, 16
SCORED = slice(CONTEXT // 2, CONTEXT - 1)  # the positions that llama-perplexity scores


def peer_predictions(build: Build, model: Path, text: Path, chunks: int) -> tuple[Tensor, Tensor]:
    """The token ids [chunks, CONTEXT] that llama.cpp read, and its logits [chunks, scored positions, V]."""
    saved = model.with_suffix(".logits")
    options = ("-c", CONTEXT, "-b", CONTEXT, "--chunks", chunks, "-t", torch.get_num_threads(), "--no-escape")
    build.run("llama-perplexity", "-m", model, "-f", text, *options, "--kl-divergence-base", saved)
    data = saved.read_bytes()
    context, vocabulary, chunks = np.frombuffer(data, np.int32, 3, offset=8).tolist()
    ids = np.frombuffer(data, np.int32, chunks * context, offset=20).reshape(chunks, context)
    row = np.dtype([("step", "f4"), ("least", "f4"), ("steps", "u2", vocabulary + vocabulary % 2)])
    rows = np.frombuffer(data, row, offset=20 + ids.nbytes)
    logits = rows["steps"][:, :vocabulary] * rows["step"][:, None]
    return torch.tensor(ids), torch.tensor(logits).view(chunks, -1, vocabulary)


def log_probabilities(logits: Tensor) -> Tensor:
    return (logits - logits.amax(-1, keepdim=True)).clamp(min=-RANGE).double().log_softmax(-1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--chunks", type=int, default=48, help=f"of {CONTEXT} tokens")
    args = parser.parse_args()

    model, build, found = load_model(args.model, device="cpu"), Build.on_path(), {}
    vocabulary = byte_vocabulary(load_tokenizer(args.model), model.config.vocab_size)
    with tempfile.TemporaryDirectory() as folder:
        path = write_gguf(model, Path(folder, "model.gguf"), vocabulary)
        for kind in ("F32", "Q8_0", "Q4_0", "Q4_K_M"):
            ids, found[f"llama.cpp {kind}"] = peer_predictions(
                build, build.quantized(path, kind), args.text, args.chunks
            )
    for kind in ("int8", "int4"):
        found[kind] = quantize(copy.deepcopy(model), kind)(ids).logits[:, SCORED]
    exact = log_probabilities(model(ids).logits[:, SCORED])
    print(f"{exact[..., 0].numel()} positions\n| weights | mean KL, nats | same first choice |\n|---|---|---|")
    for name, logits in found.items():
        divergence = (exact.exp() * (exact - log_probabilities(logits))).sum(-1).mean()
        print(f"| {name} | {divergence:.2e} | {(logits.argmax(-1) == exact.argmax(-1)).double().mean():.1%} |")


if __name__ == "__main__":
    main()
