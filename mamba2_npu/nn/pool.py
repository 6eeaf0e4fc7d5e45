"""The states of a whole model, for many sequences."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..state import Mamba2State


class StatePool(list[Mamba2State]):
    """One state per layer. Each sequence has the same row in all of them, which is its slot."""

    def map(self, change: Callable[[Tensor], Tensor]) -> "StatePool":
        return StatePool([state.map(change) for state in self])

    def clone(self) -> "StatePool":
        return StatePool([state.clone() for state in self])

    def tensors(self) -> list[Tensor]:
        return [tensor for state in self for tensor in (state.conv, state.ssm)]


def is_writable(value: Tensor) -> bool:
    """Whether a decode step may update `value` in place. Autograd and inference mode can each forbid it."""
    frozen = value.requires_grad or (value.is_inference() and not torch.is_inference_mode_enabled())
    return value.is_contiguous() and not frozen
