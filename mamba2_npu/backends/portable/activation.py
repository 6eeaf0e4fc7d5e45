"""The MLPs' activations."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..precision import state_dtype

# Kernels know an activation by its place here.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}
# (dy, x) -> dx
_SLOPES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": torch.ops.aten.silu_backward,
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    "relu": lambda dy, x: torch.ops.aten.threshold_backward(dy, x, 0),
    "relu2": lambda dy, x: 2 * F.relu(x) * dy,
}


def activation(x: Tensor, other: Tensor | None, kind: int, scale: float) -> Tensor:
    wide = x.to(state_dtype(x))
    y = list(ACTIVATIONS.values())[kind](wide if scale == 1 else wide * scale)
    return (y if other is None else y * other).to(x.dtype).contiguous()


def activation_bwd(dy: Tensor, x: Tensor, other: Tensor | None, kind: int, scale: float) -> tuple[Tensor, Tensor]:
    """The gradients of x and of `other`."""
    name, wide = list(ACTIVATIONS)[kind], x.to(state_dtype(x))
    wide = wide if scale == 1 else wide * scale
    dx = _SLOPES[name](dy.to(wide.dtype) if other is None else dy.to(wide.dtype) * other, wide)
    d_other = x.new_empty(0) if other is None else (ACTIVATIONS[name](wide) * dy).to(x.dtype).contiguous()
    return (dx if scale == 1 else dx * scale).to(x.dtype).contiguous(), d_other
