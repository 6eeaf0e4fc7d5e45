"""One LoRA step of a hybrid in fp32: against stock transformers with PEFT, against its own GEMMs, and on an int4 base.

    python -m benchmarks.train_hybrid [--checkpoint FOLDER] [--only ours int4]

The model is the first 4 layers of Granite 4.0-H Tiny with its whole vocabulary, or the checkpoint. Each contender has a
fresh process, and no activation checkpointing. Memory is the growth of the resident peak in its first step.
"""

import argparse
from functools import partial
from pathlib import Path

import peft
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from mamba2_npu import convert, ops, quantize

from .harness import alternate, in_fresh_process, peak_memory_growth, seconds
from .hybrids import with_adapter
from .layer import STOCK
from .shapes import SHAPES
from .streaming import routed_experts
from .table import HEADER, Row, Timings

TOKENS = 1024
GRANITE = SHAPES["granite"] | {"vocab_size": 100352, "num_hidden_layers": 4, "layer_types": ["mamba"] * 4}


def base_model(checkpoint: Path | None) -> PreTrainedModel:
    torch.manual_seed(0)
    if checkpoint is not None:
        return AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**GRANITE))


def gemm_flops(model: peft.PeftModel) -> float:
    """A frozen weight takes part in two products, and a trained one in three. A token meets only its own experts."""
    base, total = model.get_base_model(), 0.0
    stacks = routed_experts(base).values()
    share = base.config.num_experts_per_tok / len(next(iter(stacks))) if stacks else 0
    for name, module in base.named_modules():
        if isinstance(module, nn.Linear):
            total += module.weight.numel() * (2 + module.weight.requires_grad) * (share if ".experts." in name else 1)
    return 2 * TOKENS * (total + 2 * share * sum(stack.numel() for stack in stacks))


def measure(contender: str, checkpoint: Path | None, threads: int, steps: int) -> tuple[float, float, float]:
    """The fastest step's seconds, the MiB, and the GEMMs' operations."""
    torch.set_num_threads(threads)
    base = base_model(checkpoint) if contender == "stock" else convert(base_model(checkpoint))
    model = with_adapter(quantize(base, "int4") if contender == "int4" else base, new_tokens=0).train()
    options = {} if contender == "stock" else {"skip_logits": True}

    def step(length: int) -> None:
        ids = torch.randint(base.config.vocab_size, (1, length))
        model(input_ids=ids, labels=ids, use_cache=False, **options).loss.backward()

    step(32)
    taken = []
    memory = peak_memory_growth(lambda: taken.append(seconds(partial(step, TOKENS))))
    taken += [seconds(partial(step, TOKENS)) for _ in range(steps - 1)]
    return min(taken), memory, gemm_flops(model)


@torch.no_grad()
def best_gemm_rate() -> float:
    x, weight = torch.randn(2, 2048, 2048)
    gemms = {"torch": partial(F.linear, x, weight), "ours": partial(ops.linear, x, weight)}
    return 2 * 2048**3 / min(alternate(gemms).values())


def main() -> None:
    contenders = ("ours", "stock", "int4")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--only", nargs="+", choices=contenders, default=contenders)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    names = dict.fromkeys(["ours", *args.only])
    results = {name: in_fresh_process(measure, name, args.checkpoint, args.threads, args.steps) for name in names}
    times = {STOCK if name == "stock" else name: taken for name, (taken, _, _) in results.items()}
    timings = Timings(f"LoRA step of {TOKENS} tokens", times | {"its GEMMs": results["ours"][2] / best_gemm_rate()})
    rows = timings.time("ours", "its GEMMs") + (timings.time("int4", "ours") if "int4" in results else [])
    if "stock" in results:
        ours, theirs = results["ours"][1], results["stock"][1]
        memory = Row(timings.work, f"ours {ours:.0f} MiB", f"{STOCK} {theirs:.0f} MiB", ours / theirs, "x the memory")
        rows += [*timings.speed("ours", STOCK), memory]
    print(HEADER, *rows, sep="\n")


if __name__ == "__main__":
    main()
