"""The states of a whole model, for many sequences."""

from collections.abc import Callable, Sequence

import numpy as np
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

    def select(self, slots: Sequence[int]) -> "StatePool":
        """The states of `slots` as one batch, which must not be written to."""
        first, end = slots[0], slots[0] + len(slots)
        if list(slots) == list(range(first, end)):
            return self.map(lambda tensor: tensor[first:end])
        return self.map(lambda tensor: torch.stack([tensor[slot] for slot in slots]))

    def assign(self, slots: Sequence[int], batch: Sequence[Mamba2State]) -> None:
        for tensor, rows in zip(self.tensors(), StatePool(batch).tensors(), strict=True):
            for slot, row in zip(slots, rows, strict=True):
                tensor[slot].copy_(row)

    def reset(self, slot: int) -> None:
        for tensor in self.tensors():
            tensor[slot].zero_()

    def save(self, slot: int) -> Tensor:
        """A flat copy of one slot."""
        rows = [tensor[slot].flatten() for tensor in self.tensors()]
        if not rows[0].is_cpu:
            return torch.cat(rows)
        # NumPy asks for huge pages. Faulting in small ones would take several times as long as the copy.
        return torch.from_numpy(np.concatenate([row.numpy() for row in rows]))

    def restore(self, slot: int, saved: Tensor) -> None:
        rows = [tensor[slot].flatten() for tensor in self.tensors()]
        for row, values in zip(rows, saved.split([len(row) for row in rows]), strict=True):
            row.copy_(values)


def is_writable(value: Tensor) -> bool:
    """Whether a decode step may update `value` in place. Autograd and inference mode can each forbid it."""
    frozen = value.requires_grad or (value.is_inference() and not torch.is_inference_mode_enabled())
    return value.is_contiguous() and not frozen
