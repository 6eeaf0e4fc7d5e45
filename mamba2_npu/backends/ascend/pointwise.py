"""Launches kernels/ascend/pointwise. Any size fits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..portable.activation import ACTIVATIONS
from . import runtime
from .tiling import dtype_code, streaming_grid, with_dense_rows

# The kernel's number for each activation that it has.
KINDS = {list(ACTIVATIONS).index(name): code for code, name in enumerate(("silu", "relu", "relu2"))}


def _launch(
    entry: str,
    x: Tensor,
    scale: float,
    other: Tensor | None,
    third: Tensor | None,
    outputs: Sequence[Tensor | None],
    kind: int = 0,
) -> None:
    """third: the gains, which are one row, or the gradient of the result."""
    inputs = [None if each is None else with_dense_rows(each) for each in (x, other, third)]
    cores = runtime.vector_cores(x.device)
    cells, tile_rows = streaming_grid(len(x), x.shape[1], cores)
    strides = (0 if each is None else each.stride(0) for each in inputs)
    tiling = [*cells, tile_rows, kind, *map(dtype_code, (*inputs, outputs[0])), *strides, float(scale)]
    tensors = [*(inputs[:2] if entry == "activate" else inputs), *outputs]
    runtime.launch("pointwise/pointwise", entry, cells.blocks(cores), tensors, tiling)


def scaled_add(x: Tensor, scale: float, gains: Tensor | None, other: Tensor | None, dtype: torch.dtype) -> Tensor:
    y = x.new_empty(x.shape, dtype=dtype)
    _launch("scaled_add", x, scale, other, gains, [y])
    return y


def activation(x: Tensor, other: Tensor | None, kind: int, scale: float) -> Tensor:
    y = x.new_empty(x.shape)
    _launch("activate", x, scale, other, None, [y], KINDS[kind])
    return y


def activation_bwd(dy: Tensor, x: Tensor, other: Tensor | None, kind: int, scale: float) -> tuple[Tensor, Tensor]:
    dx, d_other = x.new_empty(x.shape), x.new_empty(0 if other is None else x.shape)
    _launch("activate_bwd", x, scale, other, dy, [dx, None if other is None else d_other], KINDS[kind])
    return dx, d_other
