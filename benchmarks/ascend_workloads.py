"""What the Ascend benchmarks run, and the count of what each launch does. Runs under tests/ascend/simulate."""

import argparse
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from mamba2_npu import Mamba2Block, ops
from mamba2_npu.backends.ascend import fused_scan, runtime
from tests.ascend import emulator
from tests.ascend.emulator.build import KERNELS
from tests.ascend.standin import launches

from . import ascend_model, ascend_scalar

Work = Callable[[], object]
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_PRODUCTS = ("mm", "bmm", "matmul", "addmm", "linear")


@dataclass(frozen=True)
class Shape:
    batch: int = 4
    length: int = 2048
    heads: int = 16
    headdim: int = 64
    d_state: int = 128
    groups: int = 4

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser) -> None:
        for size in fields(cls):
            parser.add_argument(f"--{size.name.replace('_', '-')}", type=int, default=size.default)

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> "Shape":
        return cls(*(getattr(args, size.name) for size in fields(cls)))


@dataclass
class KernelRun:
    """A launch of one of our kernels, as the emulator traced it."""

    source: Path
    blocks: int
    arguments: bytes
    integers: Sequence[torch.Tensor]  # kept alive, since the count of scalar instructions reads them
    launch: emulator.Launch = field(init=False)

    @cached_property
    def instructions(self) -> list[int]:
        return ascend_scalar.instructions(self.source, self.launch.kernel, self.blocks, self.arguments)


@dataclass(frozen=True)
class Cost:
    """One launch. A vendor's op counts as reading and writing each of its tensors once, the least it can do."""

    name: str
    bytes: int  # copied to and from the cores
    flops: int = 0  # of a vendor's matrix product
    dtype: torch.dtype = torch.float32  # of its operands
    kernel: KernelRun | None = None

    @property
    def vector_cores(self) -> list[emulator.CoreCounts]:
        if self.kernel is None:
            return []
        cores, mixed = self.kernel.launch.cores, self.kernel.launch.mixed
        return [core for index, core in enumerate(cores) if not mixed or index % 3 != emulator.CUBE_CORE]

    @property
    def distinct_bytes(self) -> int:
        """Each byte once, however often the launch copies it. The L2 cache can serve the rest."""
        return self.bytes if self.kernel is None else int(self.kernel.launch.steps["new_bytes"].sum())

    @cached_property
    def estimate(self) -> ascend_model.Estimate:
        if self.kernel is None:
            return ascend_model.of_vendor_op(self.bytes, self.flops, self.dtype == torch.float32)
        return ascend_model.of_kernel(self.kernel.launch, self.kernel.instructions)


class Passes(NamedTuple):
    forward: list[Cost]
    backward: list[Cost]

    @property
    def both(self) -> list[Cost]:
        return self.forward + self.backward


def moved(core: emulator.CoreCounts) -> int:
    return core.bytes_read + core.bytes_written


def traffic(costs: Sequence[Cost]) -> int:
    return sum(cost.bytes for cost in costs)


def distinct_traffic(costs: Sequence[Cost]) -> int:
    return sum(cost.distinct_bytes for cost in costs)


def microseconds(costs: Sequence[Cost]) -> float:
    """An estimate, of one launch after another."""
    return sum(cost.estimate.microseconds for cost in costs)


def _vendor_cost(launch: launches.Launch) -> Cost:
    name = launch.name.split(".")[1] if launch.kind == "aten" else f"ATB {launch.name}"
    if name.split()[-1].lower() not in _PRODUCTS:
        return Cost(name, launch.bytes)
    (a, dtype), (b, _) = [operand for operand in launch.inputs if len(operand[0]) > 1][:2]
    result = launch.outputs[0][0]
    # ATB's record does not say which operand is transposed.
    depth = math.isqrt(math.prod(a[-2:]) * math.prod(b[-2:]) // math.prod(result[-2:]))
    return Cost(name, launch.bytes, 2 * math.prod(result) * depth, dtype)


def count(work: Work) -> list[Cost]:
    """Every launch of `work`, in order. No arithmetic is done."""
    for device in range(torch.npu.device_count()):
        with torch.npu.device(device):
            torch.npu.current_stream()  # recording touches every device, and autograd then expects each to have one
    runs, launch_kernel = [], runtime.launch

    def launch_and_keep(source: str, entry: str, blocks: int, tensors: Any, tiling: Any) -> None:
        arguments = emulator.pack_arguments(tensors, runtime.pack_tiling(tiling))
        integers = [tensor for tensor in tensors if tensor is not None and not tensor.is_floating_point()]
        runs.append(KernelRun(KERNELS / f"{source}.cpp", blocks, arguments, integers))
        launch_kernel(source, entry, blocks, tensors, tiling)

    with (
        patch.object(runtime, "launch", launch_and_keep),
        emulator.counting(compute=False, trace=True) as traced,
        launches.recording(compute=False) as log,
    ):
        work()
    for run, launch in zip(runs, traced, strict=True):
        run.launch = launch
    ours = (Cost(run.launch.kernel, sum(map(moved, run.launch.cores)), kernel=run) for run in runs)
    return [next(ours) if launch.kind == "ascendc" else _vendor_cost(launch) for launch in log]


def _count_both_ways(forward: Callable[[], torch.Tensor], inputs: Sequence[torch.Tensor]) -> Passes:
    outputs = []
    forward_costs = count(lambda: outputs.append(forward()))
    dy = torch.empty_like(outputs[0])
    return Passes(forward_costs, count(lambda: torch.autograd.grad(outputs[0], inputs, dy)))


def _leaf(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="npu", requires_grad=True)


def count_scan(
    shape: Shape, dtype: torch.dtype, backend: str, chunk: int | None = None, packed: bool = False, gated: bool = False
) -> Passes:
    """The forward and the backward of `ops.ssd`, which is the cumsum and the scan. Documents have 300 tokens."""
    seq_idx = (torch.arange(shape.length) // 300).repeat(shape.batch, 1).to("npu") if packed else None
    tokens = shape.batch, shape.length
    x, dt = _leaf(*tokens, shape.heads, shape.headdim, dtype=dtype), _leaf(*tokens, shape.heads, dtype=dtype)
    B, C = (_leaf(*tokens, shape.groups, shape.d_state, dtype=dtype) for _ in "BC")
    z = torch.empty_like(x) if gated else None
    A, D, dt_bias = (_leaf(shape.heads) for _ in range(3))
    return _count_both_ways(
        lambda: ops.ssd(x, dt, A, B, C, D, z=z, dt_bias=dt_bias, seq_idx=seq_idx, chunk_size=chunk, backend=backend)[0],
        [x, dt, A, B, C, D, dt_bias],
    )


def count_selective_scan(shape: Shape, dtype: torch.dtype, backend: str) -> Passes:
    """Mamba-1's scan with its gate, over the shape's tokens and channels, with one group and a d_state of 16."""
    tokens, channels = (shape.batch, shape.length), shape.heads * shape.headdim
    x, dt, z = (_leaf(*tokens, channels, dtype=dtype) for _ in range(3))
    B, C = (_leaf(*tokens, 16, dtype=dtype) for _ in "BC")
    A, D, dt_bias = _leaf(channels, 16), _leaf(channels), _leaf(channels)
    return _count_both_ways(
        lambda: ops.selective_scan(x, dt, A, B, C, D, z=z, dt_bias=dt_bias, backend=backend)[0],
        [x, dt, A, B, C, D, z, dt_bias],
    )


def staged_scan() -> AbstractContextManager[object]:
    """Inside, the fused scan takes no call."""
    return patch.object(fused_scan, "refusal", return_value="the staged scan is being counted")


def _block(shape: Shape, dtype: torch.dtype, backend: str) -> Mamba2Block:
    sizes = {"d_state": shape.d_state, "headdim": shape.headdim, "ngroups": shape.groups}
    return Mamba2Block(shape.heads * shape.headdim // 2, **sizes, backend=backend).to(dtype).to("npu")


def count_block(shape: Shape, dtype: torch.dtype, backend: str) -> Passes:
    """The forward and the backward of a whole block, its projections included."""
    block = _block(shape, dtype, backend)
    x = _leaf(shape.batch, shape.length, block.d_model, dtype=dtype)
    return _count_both_ways(lambda: block(x), [x, *block.parameters()])


def count_decode(shape: Shape, dtype: torch.dtype, backend: str) -> list[Cost]:
    """One token of each row through a whole block."""
    block = _block(shape, dtype, backend)
    x, state = _leaf(shape.batch, block.d_model, dtype=dtype).detach(), block.init_state(shape.batch)
    return count(lambda: block.step(x, state))


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """As Markdown, with the columns lined up."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in (cells[0], ["-" * width for width in widths], *cells[1:]):
        print("|", " | ".join(map(str.ljust, row, widths)), "|")
    print()
