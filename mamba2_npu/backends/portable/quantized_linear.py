"""Projections by quantised weights, which are turned into floats a slab at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import packing
from ..precision import state_dtype
from .linear import linear_fwd

Dequantize = Callable[[Tensor, Tensor, int, torch.dtype, int], Tensor]


def quantized_linear_fwd(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    outputs: int,
    encoding: int = 0,
    dequantize: Dequantize = packing.dequantize,
) -> Tensor:
    parts = [
        linear_fwd(x, dequantize(*slab, x.dtype, encoding), None if bias is None else bias[rows])
        for rows, slab in packing.slabs(packed, scales, outputs, encoding)
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def quantized_linear_bwd(
    dy: Tensor,
    packed: Tensor,
    scales: Tensor,
    encoding: int = 0,
    dequantize: Dequantize = packing.dequantize,
    matmul: Callable[[Tensor, Tensor], Tensor] = torch.mm,
) -> Tensor:
    """The gradient of x."""
    total = None
    for rows, slab in packing.slabs(packed, scales, dy.shape[1], encoding):
        part = matmul(dy[:, rows], dequantize(*slab, dy.dtype, encoding))
        total = part if total is None else total.to(state_dtype(dy)) + part
    assert total is not None
    return total.to(dy.dtype)
