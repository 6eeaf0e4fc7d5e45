"""Launches, global-memory traffic and the cores' balance of the Ascend and the portable back end. Nothing is timed.

tests/ascend/simulate -m benchmarks.ascend_counts [--dtype bf16] [--batch 1 ...]
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import torch

from mamba2_npu.backends.ascend import runtime

from .ascend_workloads import (
    DTYPES,
    Cost,
    Shape,
    count_block,
    count_decode,
    count_scan,
    distinct_traffic,
    moved,
    print_table,
    traffic,
)

# A state has a head to a block at most, and the sums of parameters' gradients are a few hundred numbers.
_UNEVEN = ("fused_states", "sum_parts")


class Figure(NamedTuple):
    what: str
    ascend: float
    portable: float | None = None
    limit: float | None = None  # keeps `ascend` from growing, at the default shape

    @property
    def within_limit(self) -> bool:
        return self.limit is None or self.ascend <= self.limit


def vector_cores() -> int:
    return runtime.vector_cores(torch.device("npu", 0))


def imbalance(costs: Sequence[Cost]) -> float:
    """The busiest core's work over the mean core's, each added up over our kernels among `costs`.

    Idle cores count towards the mean. Work is bytes or vector cycles, whichever gives the worse figure.
    """
    ratios = []
    for work in (moved, attrgetter("vector_cycles")):
        kernels = [list(map(work, cost.vector_cores)) for cost in costs if cost.vector_cores]
        ratios.append(sum(map(max, kernels)) * vector_cores() / sum(map(sum, kernels)))
    return max(ratios)


def measure(shape: Shape, dtype: torch.dtype) -> tuple[list[Figure], dict[str, dict[str, float]]]:
    """The figures, and each kernel's imbalance at this batch size and at 1."""
    scan, block, decode = (
        [counter(shape, dtype, backend) for backend in ("ascend", "portable")]
        for counter in (count_scan, count_block, count_decode)
    )
    ragged = replace(shape, length=4 * shape.length + 1, batch=1)
    ragged_forward = [count_scan(ragged, dtype, backend).forward for backend in ("ascend", "portable")]
    forward, backward = zip(*scan, strict=True)
    training = [passes.both for passes in block]
    alone = replace(shape, batch=1)
    runs = {
        f"batch {shape.batch}": (training[0], decode[0]),
        "batch 1": (count_block(alone, dtype, "ascend").both, count_decode(alone, dtype, "ascend")),
    }

    # fp32 takes the staged scan. In fp16, the fused one first copies x, B, C and dy to fp32.
    most_forward, most_packed, most_backward = {torch.float32: (9, 12, 22), torch.float16: (6, 6, 10)}.get(
        dtype, (3, 3, 6)
    )
    packed = count_scan(shape, dtype, "ascend", packed=True).forward
    figures = [
        Figure("launches, scan forward with cumsum", *map(len, forward), most_forward),
        Figure("launches, the same with packed documents", len(packed), None, most_packed),
        Figure(f"launches, the same at batch 1, length {ragged.length}", *map(len, ragged_forward), most_forward + 1),
        Figure("launches, scan backward with cumsum", *map(len, backward), most_backward),
        Figure("launches, block forward and backward", *map(len, training)),
        Figure("launches, block decode", *map(len, decode), 7 if dtype == torch.float16 else 5),
    ]
    in_bf16 = dtype == torch.bfloat16
    for what, pair, most in (
        ("scan forward", forward, (299, 130) if in_bf16 else (None, None)),  # 280 on 40 cores
        ("scan backward", backward, (612, 238) if in_bf16 else (None, None)),  # 594
        ("block decode", decode, (None, None)),
        ("block forward and backward", training, (None, None)),
    ):
        figures += [
            Figure(f"MB copied, {what}", *(traffic(costs) / 1e6 for costs in pair), most[0]),
            Figure(f"distinct MB, {what}", *(distinct_traffic(costs) / 1e6 for costs in pair), most[1]),
        ]
    share = traffic(training[0]) / traffic(training[1])
    figures.append(Figure("the block's copies as a share of portable's", share, 1, 1 / 3))

    by_kernel: dict[str, dict[str, float]] = {}
    for batch, (trained, decoded) in runs.items():
        others = [cost for cost in trained if cost.vector_cores and not cost.name.startswith(_UNEVEN)]
        worst = max(imbalance([cost]) for cost in others)
        figures += [
            Figure(f"busiest core / mean, {batch}: {what}", ratio, limit=1.25)
            for what, ratio in (
                ("forward and backward", imbalance(trained)),
                ("their worst kernel but for states and sums", worst),
                ("decode", imbalance(decoded)),
            )
        ]
        for suffix, costs in (("", trained), (" (decode)", decoded)):
            for cost in filter(lambda cost: cost.vector_cores, costs):
                row = by_kernel.setdefault(cost.name + suffix, {})
                row[batch] = max(row.get(batch, 0), imbalance([cost]))
    return figures, by_kernel


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}" if value < 1000 else f"{value:,.0f}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", choices=DTYPES, nargs="+", default=list(DTYPES))
    Shape.add_arguments(parser)
    args = parser.parse_args(argv)
    shape = Shape.from_arguments(args)
    for name in args.dtype:
        figures, by_kernel = measure(shape, DTYPES[name])
        print(f"Counted on the simulated device: {name}, {shape}, {vector_cores()} vector cores\n")
        print_table(
            ["", "ascend", "portable", "the tests' limit"],
            [[figure.what, *map(_number, figure[1:])] for figure in figures],
        )
        print_table(
            ["busiest core / mean", *next(iter(by_kernel.values()))],
            [[kernel, *(f"{value:.2f}" for value in row.values())] for kernel, row in by_kernel.items()],
        )


if __name__ == "__main__":
    main()
