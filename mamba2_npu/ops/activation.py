"""The MLPs' activations."""

from typing import Any

import torch
from torch import Tensor

from ..backends import checked_name, portable
from ..backends.portable.activation import ACTIVATIONS
from .checks import check_tensor
from .library import (
    Gradients,
    define_inference_kernel,
    input_gradients,
    is_backward_differentiated,
    needs_gradients,
    recomputed_gradients,
    runs_eagerly,
)

_op = define_inference_kernel("activation", "Tensor x, Tensor? other, int kind, float scale", "Tensor")
_backward = define_inference_kernel(
    "activation_bwd", "Tensor dy, Tensor x, Tensor? other, int kind, float scale", "(Tensor, Tensor)"
)


class Activation(torch.autograd.Function):
    """It keeps only its inputs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, other: Tensor | None, kind: int, scale: float, backend: str) -> Tensor:
        ctx.save_for_backward(x, other)
        ctx.options, ctx.backend = (kind, scale), backend
        return _op(x, other, kind, scale, backend)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        saved = ctx.saved_tensors
        if is_backward_differentiated():
            return recomputed_gradients(lambda *inputs: portable.activation(*inputs, *ctx.options), ctx, saved, [dy])
        return input_gradients(ctx, _backward(dy, *saved, *ctx.options, ctx.backend))


def activate(x: Tensor, other: Tensor | None, kind: int, scale: float, backend: str) -> Tensor:
    """`activation`, for arguments that are checked already."""
    if not needs_gradients((x, other)):
        return _op(x, other, kind, scale, backend)
    if not runs_eagerly():
        return portable.activation(x, other, kind, scale)
    return Activation.apply(x, other, kind, scale, backend)


def activation_number(kind: str) -> int:
    if kind not in ACTIVATIONS:
        raise ValueError(f"the activation is {kind!r}; expected one of {', '.join(ACTIVATIONS)}")
    return list(ACTIVATIONS).index(kind)


def activation(
    x: Tensor, kind: str, other: Tensor | None = None, *, scale: float = 1.0, backend: str | None = None
) -> Tensor:
    """kind(x * scale), times `other` in a gated MLP. x, other: [T, W].

    kind: "silu", "gelu", "gelu_tanh", "relu" or "relu2", which is the square of ReLU.
    """
    check_tensor("x", x, ("tokens", "channels"))
    if other is not None:
        check_tensor("other", other, x.shape, (x.dtype,), x.device)
    return activate(x, other, activation_number(kind), scale, checked_name(backend))
