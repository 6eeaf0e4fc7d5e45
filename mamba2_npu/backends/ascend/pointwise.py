"""Launches kernels/ascend/pointwise. Any size fits."""

import torch
from torch import Tensor

from ..portable.activation import ACTIVATIONS
from . import runtime
from .tiling import dtype_code, streaming_grid, with_dense_rows

# The kernel's number for each activation that it has.
KINDS = {list(ACTIVATIONS).index(name): code for code, name in enumerate(("silu", "relu", "relu2"))}


def _launch(
    entry: str, x: Tensor, scale: float, gains: Tensor | None, other: Tensor | None, y: Tensor, kind: int = 0
) -> Tensor:
    x, other = with_dense_rows(x), None if other is None else with_dense_rows(other)
    cores = runtime.vector_cores(x.device)
    cells, tile_rows = streaming_grid(len(x), x.shape[1], cores)
    strides = x.stride(0), 0 if other is None else other.stride(0)
    tiling = [*cells, tile_rows, kind, *map(dtype_code, (x, gains, other, y)), *strides, float(scale)]
    tensors = [x, gains, other, y] if entry == "scaled_add" else [x, other, y]
    runtime.launch("pointwise/pointwise", entry, cells.blocks(cores), tensors, tiling)
    return y


def scaled_add(x: Tensor, scale: float, gains: Tensor | None, other: Tensor | None, dtype: torch.dtype) -> Tensor:
    gains = None if gains is None else gains.contiguous()
    return _launch("scaled_add", x, scale, gains, other, x.new_empty(x.shape, dtype=dtype))


def activation(x: Tensor, other: Tensor | None, kind: int, scale: float) -> Tensor:
    return _launch("activate", x, scale, None, other, x.new_empty(x.shape), KINDS[kind])
