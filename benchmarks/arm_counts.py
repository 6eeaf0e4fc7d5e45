"""Count the instructions that the NEON kernels execute, under qemu-user. These are counts, not times.

It needs qemu-aarch64 and aarch64-linux-gnu-g++. The sizes are mamba2-130m's, with fewer tokens, heads or outputs.
"""

import argparse
import os
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mamba2_npu.backends import CHUNK_LENGTH, outputs
from mamba2_npu.backends.packing import GROUP, to_panels
from tests.cpu.driver import ARM_BUILD, ARM_PROCESSORS, Driver, build

WIDTH, INNER, CONVOLVED, HEADS, HEADDIM, STATE, TAPS = 768, 1536, 1792, 24, 64, 128, 4


class Case(NamedTuple):
    name: str
    kernel: str
    inputs: tuple[Any, ...]
    multiply_adds: int
    instruction_set: str = "neon"


def cases() -> Iterator[Case]:
    """A scan's useful work is to write and read the state, and a norm's is one multiply-add for each element.

    A backward's is twice its forward's.
    """
    random, chunk, tokens, heads, rows = torch.randn, CHUNK_LENGTH["cpu"], 128, 4, 16
    dt, groups = torch.full((1, tokens // chunk, chunk, heads), 0.01), random(2, 1, tokens, 1, STATE)
    scan = random(1, tokens, heads, HEADDIM), dt, -dt.cumsum(2), -torch.ones(heads), *groups, random(heads), None, None
    conv = random(1, tokens, 512), random(512, TAPS), random(512), None, None, None, True
    norm = random(rows, INNER), random(rows, INNER), random(INNER), 1e-5, INNER, False
    for name, kernel, inputs, d_final, work in (
        ("scan", "scan", scan, (None,), 2 * STATE),
        ("convolution with SiLU", "causal_conv", conv, (None,), TAPS),
        ("gated norm", "gated_norm", norm, (), 1),
    ):
        x = inputs[0]
        yield Case(f"{name}, forward", f"{kernel}_fwd", inputs, work * x.numel())
        yield Case(f"{name}, backward", f"{kernel}_bwd", (x, *d_final, *inputs), 2 * work * x.numel())

    states = random(1, TAPS - 1, CONVOLVED), random(1, HEADS, HEADDIM, STATE)
    parameters = random(CONVOLVED, TAPS), random(CONVOLVED), *random(3, HEADS)
    step = random(1, CONVOLVED), random(1, HEADS), *states, *parameters, None, 0.0, 1e9
    yield Case("step", "step", step, 2 * states[1].numel())

    weight = random(WIDTH, WIDTH)
    for size, x in {"1 row": random(1, WIDTH), "5 rows": random(5, WIDTH), "48 rows": random(48, WIDTH)}.items():
        work = len(x) * weight.numel()
        yield Case(f"fp32 product, {size}", "linear_fwd", (x, weight, None), work)
        for bits in (8, 4):
            words = to_panels(torch.randint(2**31, (WIDTH, WIDTH * bits // 32), dtype=torch.int32))
            product = x, words, to_panels(torch.ones(WIDTH, WIDTH // GROUP).half()), None, WIDTH, 0
            for instruction_set in ARM_PROCESSORS:
                yield Case(f"int{bits} product, {size}", "quantized_linear_fwd", product, work, instruction_set)


def executed(log: Iterable[str]) -> int:
    """The instructions from entering `run_kernel` to being back in `main`.

    qemu lists a block's instructions when it translates it, and names the block each time it runs it.
    """
    lengths: dict[str, int] = {}
    listed = total = 0
    is_inside = False
    for line in log:
        if line.startswith("0x"):
            listed += 1
        elif line.startswith("Trace"):
            block, symbol = line.split()[2], line.rpartition("]")[2].strip()
            if listed:
                lengths[block], listed = listed, 0
            is_inside = "run_kernel" in symbol or (is_inside and symbol != "main")
            total += is_inside * lengths[block]
    if not total:
        raise RuntimeError("qemu's log shows no instruction of a kernel")
    return total


def count(program: Path, case: Case) -> int:
    results = getattr(outputs, case.kernel)(*case.inputs)
    reader, writer = os.pipe()
    qemu = "qemu-aarch64", "-cpu", ARM_PROCESSORS[case.instruction_set], "-d", "in_asm,exec,nochain"
    with open(reader) as log, ThreadPoolExecutor(1) as pool:
        total = pool.submit(executed, log)
        with open(writer) as sink, Driver(*qemu, program, case.instruction_set, stderr=sink) as driver:
            driver.run(None, case.kernel, 1, case.inputs, results if isinstance(results, tuple) else (results,))
        return total.result()


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.arm_counts", description=__doc__).parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        program = build(Path(folder, "driver"), *ARM_BUILD)
        print("| kernel | instruction set | instructions | per multiply-add |\n|---|---|---|---|")
        for case in cases():
            total = count(program, case)
            print(
                f"| {case.name} | {case.instruction_set} | {total:,} | {total / case.multiply_adds:.2f} |", flush=True
            )


if __name__ == "__main__":
    main()
