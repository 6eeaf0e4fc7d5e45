"""One layer against transformers' mixer and against its two projections alone.

As a program it times only the fp32 layer against the projections, in under a minute.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import torch
import transformers
from torch import Tensor, nn
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

from mamba2_npu import Mamba2Block
from mamba2_npu.backends.cpu import extension, linear

from .harness import alternate
from .table import HEADER, Row, Timings

WIDTH, LENGTH = 768, 2048
PASSES = (False, "forward"), (True, "forward and backward")
STOCK, STOCK_BEST = "transformers", "transformers at its best chunk"
DEFAULT_CHUNK, CHUNKS = 256, (16, 32, 64, 128)


def stock_mixer(block: Mamba2Block, chunk: int) -> nn.Module:
    """transformers' layer with the block's weights."""
    config = transformers.Mamba2Config(
        hidden_size=block.d_model,
        num_heads=block.nheads,
        head_dim=block.headdim,
        state_size=block.d_state,
        n_groups=block.ngroups,
        chunk_size=chunk,
    )
    mixer = Mamba2Mixer(config, layer_idx=0).to(block.A_log.device)
    mixer.load_state_dict(block.state_dict())
    return mixer


def job(layer: nn.Module, x: Tensor, backward: bool) -> Callable[[], object]:
    if not backward:
        return torch.no_grad()(lambda: layer(x))
    x = x.detach().requires_grad_()
    with torch.no_grad():
        gradient = x.new_empty(*x.shape[:2], getattr(layer, "out_features", x.shape[2])).normal_()
    return lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], gradient)


def projections(block: Mamba2Block, x: Tensor, backward: bool) -> Callable[[], object]:
    """The floor: torch's own products for in_proj and out_proj."""
    jobs = []
    for shape in (block.in_proj, block.out_proj):
        plain = nn.Linear(shape.in_features, shape.out_features, bias=False, device=x.device)
        jobs.append(job(plain, x.new_empty(*x.shape[:2], shape.in_features).normal_(), backward))
    return lambda: [each() for each in jobs]


def stock_jobs(block: Mamba2Block, x: Tensor, backward: bool) -> dict[str, Callable[[], object]]:
    candidates = {str(chunk): job(stock_mixer(block, chunk), x, backward) for chunk in CHUNKS}
    seconds = alternate(candidates, 2, x.device)
    best = min(seconds, key=seconds.__getitem__)
    return {STOCK: job(stock_mixer(block, DEFAULT_CHUNK), x, backward), STOCK_BEST: candidates[best]}


def gemm_rows(block: Mamba2Block, rounds: int) -> Iterator[Row]:
    """in_proj on the CPU GEMM that `auto` chooses, against the other one. Under 1, the choice is right here."""
    for dtype in (torch.float32, torch.bfloat16):
        x, weight = torch.randn(LENGTH // 4, WIDTH, dtype=dtype), block.in_proj.weight.detach().to(dtype)
        ours, theirs = (
            partial(extension.kernel("linear_fwd"), x, weight, None),
            partial(nn.functional.linear, x, weight),
        )
        timings = Timings(f"in_proj in {dtype}, T = {len(x)}", alternate({"our GEMM": ours, "torch's": theirs}, rounds))
        yield from timings.time(
            *sorted(timings.seconds, key=lambda name: (name == "torch's") != linear.torch_is_tuned(x))
        )


def rows(device: str, rounds: int) -> Iterator[Row]:
    block, x = Mamba2Block(WIDTH, device=device), torch.randn(1, LENGTH, WIDTH, device=device)
    portable, half = Mamba2Block(WIDTH, backend="portable", device=device), Mamba2Block(WIDTH, device=device).bfloat16()
    for backward, work in PASSES:
        contenders = {
            "floor": projections(block, x, backward),
            "fp32": job(block, x, backward),
            "bf16": job(half, x.bfloat16(), backward),
            "portable": job(portable, x, backward),
            **stock_jobs(block, x, backward),
        }
        timings = Timings(f"layer {work}, T = {LENGTH}", alternate(contenders, 3 * rounds, device))
        yield from timings.time("fp32", "floor")
        yield from timings.time("bf16", "fp32")
        yield from timings.speed("fp32", STOCK) + timings.speed("fp32", STOCK_BEST)
        yield from timings.speed("portable", STOCK) + timings.speed("portable", STOCK_BEST)

    if device == "cpu" and not extension.unavailable():
        yield from gemm_rows(block, 3 * rounds)

    small, x = Mamba2Block(64, d_state=16, headdim=16, device=device), torch.randn(32, 96, 64, device=device)
    contenders = {"fp32": job(small, x, True), **stock_jobs(small, x, True)}
    timings = Timings("small block, forward and backward", alternate(contenders, 3 * rounds, device))
    yield from timings.speed("fp32", STOCK) + timings.speed("fp32", STOCK_BEST)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layer", description=__doc__)
    parser.add_argument(
        "--instruction-set",
        choices=extension.native.INSTRUCTION_SETS,
        default=extension.instruction_set,
        help="of our kernels; to hold torch to AVX2 too, set MKL_ENABLE_INSTRUCTIONS=AVX2 and ATEN_CPU_CAPABILITY=avx2",
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    extension.instruction_set = args.instruction_set
    print(f"ours on {args.instruction_set}, torch on {torch.backends.cpu.get_cpu_capability()}", HEADER, sep="\n")
    block, x = Mamba2Block(WIDTH), torch.randn(1, LENGTH, WIDTH)
    for backward, work in PASSES:
        contenders = {"floor": projections(block, x, backward), "fp32": job(block, x, backward)}
        print(*Timings(f"layer {work}, T = {LENGTH}", alternate(contenders, args.rounds)).time("fp32", "floor"))


if __name__ == "__main__":
    main()
