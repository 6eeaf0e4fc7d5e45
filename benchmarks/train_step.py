"""One fp32 AdamW step of a language model, against transformers' own Mamba2: time and peak memory.

At full size this needs about 14 GB of memory and several minutes on two cores. It runs on Linux.
"""

import argparse
import resource
from collections.abc import Callable
from functools import partial

import torch
import transformers

from mamba2_npu.hf.loading import model_config, new_model

from .harness import alternate, in_fresh_process

OURS = "mamba2_npu"
STOCK_CHUNKS = {"transformers": 256, "transformers, chunk 64": 64}  # its default, and its best on a CPU


def build(args: argparse.Namespace, stock: bool) -> Callable[..., float]:
    """A function that takes one step and returns its loss. Both kinds of model start from the same weights."""
    torch.manual_seed(0)
    sizes = {} if args.layers is None else {"num_hidden_layers": args.layers}
    model = new_model(args.model, **sizes)
    if stock:
        values = model_config(args.model, **sizes).to_dict() | {"model_type": "mamba2"}
        weights, model = model.state_dict(), transformers.Mamba2ForCausalLM(transformers.Mamba2Config(**values))
        model.load_state_dict(weights)
    model.to(args.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    ids = torch.randint(1000, (args.batch_size, args.length), generator=torch.Generator().manual_seed(0)).to(
        args.device
    )

    def step(chunk: int | None = None) -> float:
        for layer in model.backbone.layers if stock else ():
            layer.mixer.chunk_size = chunk
        loss = model(ids, labels=ids, use_cache=False, **({} if stock else {"skip_logits": True})).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def first_loss_and_peak_mib(args: argparse.Namespace, name: str) -> tuple[float, float]:
    """For a fresh process. The second step is the first to run beside the optimiser's state."""
    step = build(args, stock=name != OURS)
    loss, _ = (step(STOCK_CHUNKS.get(name)) for _ in range(2))
    if torch.device(args.device).type == "cpu":
        return loss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    return loss, torch.get_device_module(args.device).max_memory_allocated(args.device) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", default="mamba2-130m", help="a name in configs/models, or a config.json")
    parser.add_argument("--layers", type=int, help="in place of the model's own number")
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    fresh = {}
    for name in (OURS, *STOCK_CHUNKS):
        fresh[name] = in_fresh_process(first_loss_and_peak_mib, args, name)
    stock_step = build(args, stock=True)
    steps = {OURS: build(args, stock=False)} | {name: partial(stock_step, size) for name, size in STOCK_CHUNKS.items()}
    seconds = alternate(steps, args.rounds, args.device)

    print(f"{args.model}, batch {args.batch_size}, T = {args.length}, {args.device}, {torch.get_num_threads()} threads")
    print(f"{'':24}{'first loss':>12}{'seconds':>10}{'peak MiB':>10}{'our speed':>11}{'our memory':>12}")
    for name, (loss, peak) in fresh.items():
        speed, memory = seconds[name] / seconds[OURS], fresh[OURS][1] / peak
        print(f"{name:24}{loss:12.5f}{seconds[name]:10.2f}{peak:10.0f}{speed:10.2f}x{memory:11.2f}x")


if __name__ == "__main__":
    main()
