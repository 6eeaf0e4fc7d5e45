"""An ESTIMATE of each launch's time on an Ascend 910B3, from counted work and published rates. Nothing is timed.

    tests/ascend/simulate -m benchmarks.ascend_roofline [--dtype bf16] [--batch 1 ...]

A launch takes as long as the slowest of its units: memory, the vector cores or the cube cores. Launch overhead,
latency and the L2 cache are left out.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from unittest.mock import patch

import torch

from mamba2_npu.backends import CHUNK_LENGTH
from mamba2_npu.backends.ascend.scan import stages, tiling

from .ascend_workloads import DTYPES, Cost, Shape, count_block, count_decode, count_scan, moved, print_table, traffic

# Cores and clock are from CANN's platform file for the chip, and rates per cycle from the AscendC manual.
VECTOR_CORES, CUBE_CORES, HERTZ = 40, 20, 1.8e9
CUBE_FLOPS = CUBE_CORES * 8192 * HERTZ  # in 16 bits; a quarter of it in fp32
BYTES_PER_SECOND = 1.6e12  # the tuning guide's example; no figure is published per chip
# Not published. Without some cost per instruction, tiles of any size would look alike.
ASSUMED_CYCLES_PER_INSTRUCTION = 20


def unit_times(cost: Cost) -> dict[str, float]:
    """Estimated microseconds. A vector core gets an equal share of the bandwidth, so the busiest sets the time."""
    busiest_bytes = max((moved(core) * VECTOR_CORES for core in cost.cores), default=cost.bytes)
    cycles = (core.vector_cycles + core.vector_instructions * ASSUMED_CYCLES_PER_INSTRUCTION for core in cost.cores)
    return {
        "memory": 1e6 * busiest_bytes / BYTES_PER_SECOND,
        "vector": 1e6 * max(cycles, default=0) / HERTZ,
        "cube": 1e6 * cost.flops / CUBE_FLOPS * (4 if cost.dtype == torch.float32 else 1),
    }


def estimate(costs: Sequence[Cost]) -> float:
    return sum(max(unit_times(cost).values()) for cost in costs)


def fused_estimate(costs: Sequence[Cost], least_bytes: int) -> float:
    """If one kernel did the same vector and cube work, overlapped, and only arguments and results touched memory."""
    vector, cube = (sum(unit_times(cost)[unit] for cost in costs) for unit in ("vector", "cube"))
    return max(1e6 * least_bytes / BYTES_PER_SECOND, vector, cube)


def print_launches(title: str, costs: Sequence[Cost]) -> None:
    by_name = defaultdict(list)
    for cost in costs:
        by_name[cost.name if cost.cores or cost.flops else "torch's other ops"].append(cost)
    rows = []
    for name, group in (*by_name.items(), ("all", costs)):
        units = (sum(unit_times(cost)[unit] for cost in group) for unit in ("memory", "vector", "cube"))
        rows.append([name, len(group), *(f"{value:.1f}" for value in (traffic(group) / 1e6, *units, estimate(group)))])
    print_table([title, "launches", "MB", "memory, us", "vector, us", "cube, us", "estimate, us"], rows)


def print_chunk_lengths(shape: Shape, dtype: torch.dtype) -> None:
    rows = []
    for chunk in (32, 64, 96, 128, 192, 256):
        passes = count_scan(shape, dtype, "ascend", chunk)
        both = passes.both
        rows.append([chunk, *(f"{value:.0f}" for value in (traffic(both) / 1e6, *map(estimate, (*passes, both))))])
    print_table(["the scan's chunk length", "MB", "forward, est. us", "backward, est. us", "both, est. us"], rows)


def print_tile_sizes(shape: Shape, dtype: torch.dtype) -> None:
    """Each size that the launcher chooses, against the powers of two that fit."""
    chunk = CHUNK_LENGTH["npu"]
    rows = []
    for choice, sizes in (
        ("strip_width", [size for size in (16, 32, 64) if size * chunk <= tiling.TILE_ELEMENTS]),
        ("slice_size", [size for size in (512, 1024, 2048, 4096) if size * 256 >= shape.headdim * shape.d_state]),
        ("block_rows", [size for size in (4, 8, 16, 32) if size * tiling.pitch(shape.d_state) <= tiling.TILE_ELEMENTS]),
    ):
        for size in sizes:
            with patch.object(stages, choice, return_value=size):
                rows.append([f"{choice} {size}", f"{estimate(count_scan(shape, dtype, 'ascend').both):.0f}"])
    rows.append(["the launcher's choices", f"{estimate(count_scan(shape, dtype, 'ascend').both):.0f}"])
    print_table(["the scan's tiles", "forward and backward, est. us"], rows)


def print_fusion(shape: Shape, dtype: torch.dtype) -> None:
    tokens = shape.batch * shape.length * dtype.itemsize
    y, dt, B = tokens * shape.heads * shape.headdim, tokens * shape.heads, tokens * shape.groups * shape.d_state
    arguments = y + dt + 2 * B
    least_bytes = arguments + y, 2 * arguments + y
    passes = count_scan(shape, dtype, "portable"), count_scan(shape, dtype, "ascend")
    rows = [
        [name, *(f"{value:.0f}" for value in (estimate(portable), estimate(ours), fused_estimate(ours, least)))]
        for name, portable, ours, least in zip(("forward", "backward"), *passes, least_bytes, strict=True)
    ]
    print_table(["the scan, est. us", "portable", "ascend", "one fused cube kernel, at best"], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", choices=DTYPES, nargs="+", default=["fp32", "bf16"])
    Shape.add_arguments(parser)
    args = parser.parse_args(argv)
    shape = Shape.from_arguments(args)
    for name in args.dtype:
        dtype = DTYPES[name]
        print(f"ESTIMATES for a 910B3, not measurements: {name}, {shape}\n")
        forward, backward = count_block(shape, dtype, "ascend")
        print_launches("block forward", forward)
        print_launches("block backward", backward)
        print_launches("block decode", count_decode(shape, dtype, "ascend"))
        print_chunk_lengths(shape, dtype)
        print_tile_sizes(shape, dtype)
        print_fusion(shape, dtype)


if __name__ == "__main__":
    main()
