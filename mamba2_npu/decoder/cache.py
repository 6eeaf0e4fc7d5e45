"""What the layers remember between steps: a state in each sequence's slot, and keys and values in pages."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

PAGE_SIZE = 64  # tokens
_FIRST_CPU_BYTES = 2**30
_FIRST_DEVICE_PAGES = 256  # pages that move take new graphs


class TensorSpec(NamedTuple):
    """One slot's or one page's share of a tensor. transposed: its last two axes are swapped in memory."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    transposed: bool = False

    @property
    def bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def empty(self, count: int, device: torch.device) -> Tensor:
        """[count, *shape]"""
        shape = (*self.shape[:-2], self.shape[-1], self.shape[-2]) if self.transposed else self.shape
        tensor = torch.empty(count, *shape, dtype=self.dtype, device=device)
        return tensor.mT if self.transposed else tensor


class CacheSpec(NamedTuple):
    """A layer's named tensors. queries: the heads and their size with which a token reads the pages."""

    per_slot: dict[str, TensorSpec]
    per_page: dict[str, TensorSpec]
    queries: tuple[int, int] = (0, 0)


class Cache:
    """The tensors of all layers. A sequence has the same slot, and the same pages, in each of them."""

    def __init__(self, specs: Sequence[CacheSpec], slots: int, device: torch.device) -> None:
        self.specs, self.device, self.pages = list(specs), device, 0
        self.slot_bytes = sum(each.bytes for spec in specs for each in spec.per_slot.values())
        self.page_bytes = sum(each.bytes for spec in specs for each in spec.per_page.values())
        self.layers = [
            {name: each.empty(slots, device).zero_() for name, each in spec.per_slot.items()}
            | {name: each.empty(0, device) for name, each in spec.per_page.items()}
            for spec in specs
        ]

    def reserve(self, needed: int, most: int) -> None:
        """Make sure of the pages numbered below `needed`. `most` is how many may ever be needed."""
        if needed <= self.pages:
            return
        # A CPU commits memory only where it is written, so there the tensors start large and seldom have to move.
        # All of a generous `most` at once could be more than the system lets a process ask for.
        least = _FIRST_CPU_BYTES // max(self.page_bytes, 1) if self.device.type == "cpu" else _FIRST_DEVICE_PAGES
        pages = min(max(needed, 2 * self.pages, least), most)
        for layer, spec in zip(self.layers, self.specs, strict=True):
            for name, each in spec.per_page.items():  # one at a time, so that only one exists twice
                grown = each.empty(pages, self.device)
                grown[: self.pages] = layer[name][: self.pages]
                layer[name] = grown
        self.pages = pages

    def copy_page(self, source: int, target: int) -> None:
        for layer, spec in zip(self.layers, self.specs, strict=True):
            for name in spec.per_page:
                layer[name][target] = layer[name][source]

    def _slot(self, slot: int) -> list[Tensor]:
        pairs = zip(self.layers, self.specs, strict=True)
        return [layer[name][slot].view(-1) for layer, spec in pairs for name in spec.per_slot]

    def reset_slot(self, slot: int) -> None:
        for row in self._slot(slot):
            row.zero_()

    def save_slot(self, slot: int) -> Tensor:
        """A flat copy of one slot."""
        if not (rows := self._slot(slot)):
            return torch.empty(0, device=self.device)
        if self.device.type != "cpu":
            return torch.cat(rows)
        # NumPy asks for huge pages. Faulting in small ones would take several times as long as the copy.
        return torch.from_numpy(np.concatenate([row.numpy() for row in rows]))

    def restore_slot(self, slot: int, saved: Tensor) -> None:
        start = 0
        for row in self._slot(slot):
            row.copy_(saved[start : (start := start + len(row))])
