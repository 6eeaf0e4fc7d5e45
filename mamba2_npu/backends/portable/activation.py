"""The MLPs' activations."""

from collections.abc import Callable
from functools import partial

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


def activation(x: Tensor, other: Tensor | None, kind: int, scale: float) -> Tensor:
    wide = x.to(state_dtype(x))
    y = list(ACTIVATIONS.values())[kind](wide if scale == 1 else wide * scale)
    return (y if other is None else y * other).to(x.dtype).contiguous()
