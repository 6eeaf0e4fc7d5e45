"""A projection by a frozen quantised weight, in the layout of `backends.packing`. `QuantizedWeight` calls it."""

from typing import Any

import torch
from torch import Tensor

from ..backends import portable
from .library import Gradients, define_differentiable, define_kernel, is_backward_differentiated

_ARGUMENTS = "Tensor x, Tensor packed, Tensor scales, Tensor? bias, int outputs, int encoding"

_forward = define_kernel("quantized_linear_fwd", _ARGUMENTS, "Tensor")
_backward = define_kernel("quantized_linear_bwd", "Tensor dy, Tensor packed, Tensor scales, int encoding", "Tensor")


class QuantizedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        packed: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        outputs: int,
        encoding: int,
        backend: str,
    ) -> Tensor:
        ctx.save_for_backward(packed, scales)
        ctx.encoding, ctx.backend = encoding, backend
        return _forward(x, packed, scales, bias, outputs, encoding, backend)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        dx, (packed, scales) = None, ctx.saved_tensors
        if ctx.needs_input_grad[0] and is_backward_differentiated():
            dx = portable.quantized_linear_bwd(dy, packed, scales, ctx.encoding)
        elif ctx.needs_input_grad[0]:
            dx = _backward(dy, packed, scales, ctx.encoding, ctx.backend)
        return dx, None, None, dy.sum(0) if ctx.needs_input_grad[3] else None, None, None, None


differentiable = define_differentiable("quantized_linear", _ARGUMENTS, "Tensor", QuantizedLinear)
