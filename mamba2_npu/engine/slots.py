"""The states of the sequences in progress, allocated once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..state import Mamba2State


def _flatten(layers: Sequence[Mamba2State]) -> list[Tensor]:
    return [tensor for layer in layers for tensor in layer]


def _by_layer(tensors: Sequence[Tensor]) -> list[Mamba2State]:
    return [Mamba2State(conv, ssm) for conv, ssm in zip(tensors[::2], tensors[1::2], strict=True)]


class Slots:
    """One state per layer, each with a row per slot."""

    def __init__(self, layers: list[Mamba2State]) -> None:
        self.layers = layers
        self._tensors = _flatten(layers)
        self._span = range(len(layers[0].ssm))
        self._span_layers = layers
        self.bytes_per_slot = sum(tensor[0].nbytes for tensor in self._tensors)

    def adjacent(self, slots: Sequence[int]) -> list[Mamba2State] | None:
        """Views of `slots`, if they follow one another."""
        span = range(slots[0], slots[0] + len(slots))
        if list(span) != list(slots):
            return None
        if span != self._span:
            self._span = span
            self._span_layers = _by_layer([tensor[span.start : span.stop] for tensor in self._tensors])
        return self._span_layers

    def gather(self, slots: Sequence[int]) -> list[Mamba2State]:
        """The states of `slots` as one batch, to be read only."""
        return self.adjacent(slots) or _by_layer(
            [torch.stack([tensor[slot] for slot in slots]) for tensor in self._tensors]
        )

    def scatter(self, slots: Sequence[int], layers: Sequence[Mamba2State]) -> None:
        for tensor, rows in zip(self._tensors, _flatten(layers), strict=True):
            for slot, row in zip(slots, rows, strict=True):
                tensor[slot].copy_(row)

    def save(self, slot: int) -> Tensor:
        """A flat copy of one slot."""
        rows = [tensor[slot].flatten() for tensor in self._tensors]
        if not rows[0].is_cpu:
            return torch.cat(rows)
        # NumPy asks for huge pages. Faulting in small ones would take several times as long as the copy.
        return torch.from_numpy(np.concatenate([row.numpy() for row in rows]))

    def restore(self, slot: int, saved: Tensor) -> None:
        rows = [tensor[slot].flatten() for tensor in self._tensors]
        for row, values in zip(rows, saved.split([len(row) for row in rows]), strict=True):
            row.copy_(values)

    def reset(self, slot: int) -> None:
        for tensor in self._tensors:
            tensor[slot].zero_()
