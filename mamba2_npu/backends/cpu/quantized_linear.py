"""Projections by quantised weights on the native integer GEMM, or for bf16 on torch's where that has instructions."""

import torch
from torch import Tensor

from .. import portable
from ..packing import GROUP
from . import extension, linear

_native_forward = extension.kernel("quantized_linear_fwd")


def _dequantize(packed: Tensor, scales: Tensor, outputs: int, dtype: torch.dtype) -> Tensor:
    weight = packed.new_empty((outputs, scales.shape[1] * GROUP), dtype=dtype)
    extension.run("dequantize", (packed, scales), (weight,))
    return weight


def _matmul(dy: Tensor, weight: Tensor) -> Tensor:
    return linear.linear_bwd(dy, dy.new_empty(()).expand(len(dy), weight.shape[1]), weight, True, False)[0]


def quantized_linear_fwd(x: Tensor, packed: Tensor, scales: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
    if linear.torch_is_tuned(x, quantized=True):
        return portable.quantized_linear_fwd(x, packed, scales, bias, outputs, _dequantize)
    return _native_forward(x, packed, scales, bias, outputs)


def quantized_linear_bwd(dy: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    return portable.quantized_linear_bwd(dy, packed, scales, _dequantize, _matmul)


def embedding(ids: Tensor, packed: Tensor, scales: Tensor, outputs: int, dtype: torch.dtype) -> Tensor:
    """The weight's rows [..., I] for ids [...]. An index out of range is a `ValueError`."""
    flat = ids.reshape(-1)
    if flat.dtype != torch.int32:
        flat = flat.clamp(-1, outputs).to(torch.int32)  # so that none wraps into the range
    rows = scales.new_empty((len(flat), scales.shape[1] * GROUP), dtype=dtype)
    extension.run("quantized_embedding", (flat, packed, scales, outputs), (rows,))
    return rows.view(*ids.shape, -1)
