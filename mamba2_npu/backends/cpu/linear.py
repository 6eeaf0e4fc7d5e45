"""Projections on the native matrix products, or on torch's where those are tuned for the case."""

import torch
from torch import Tensor

from .. import outputs
from . import extension

_MOST_DECODE_ROWS = 24
_native_forward = extension.kernel("linear_fwd")
_native_backward = extension.kernel("linear_bwd")


def torch_is_tuned(x: Tensor, backward: bool = False) -> bool:
    """torch streams weights at half the memory's rate, and has fast 16-bit products only with bf16 instructions."""
    if x.shape[0] <= _MOST_DECODE_ROWS and not backward:
        return False
    if x.dtype == torch.float32:  # the native product is measured to be ahead only on AVX2's forward
        return backward or extension.instruction_set != "avx2"
    return x.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()


def linear_fwd(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not torch_is_tuned(x):
        return _native_forward(x, weight, bias)
    y = extension.on_huge_pages(outputs.linear_fwd(x, weight, bias))
    return torch.mm(x, weight.T, out=y) if bias is None else torch.addmm(bias, x, weight.T, out=y)


def linear_bwd(dy: Tensor, x: Tensor, weight: Tensor, need_dx: bool, need_dweight: bool) -> tuple[Tensor, Tensor]:
    if not torch_is_tuned(x, backward=True):
        return _native_backward(dy, x, weight, need_dx, need_dweight)
    dx, d_weight = map(extension.on_huge_pages, outputs.linear_bwd(dy, x, weight, need_dx, need_dweight))
    if need_dx:
        torch.mm(dy, weight, out=dx)
    if need_dweight:
        torch.mm(dy.T, x, out=d_weight)
    return dx, d_weight
