"""Masks and packing boundaries, turned into what the ops take without reading anything back from the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .ops.checks import FLOATS, INTEGERS, check_tensor, check_values


def _positions(length: int, device: torch.device) -> Tensor:
    return torch.arange(length, dtype=torch.int32, device=device)


class RealTokensFirst:
    """Moves each row's unmasked tokens to its front and back, so that any mask becomes padding on the right."""

    def __init__(self, attention_mask: Tensor, x: Tensor) -> None:
        """attention_mask: [B, T] of 0 and 1, for x [B, T, d]."""
        batch, length, _ = x.shape
        check_tensor("attention_mask", attention_mask, (batch, length), (torch.bool, *INTEGERS, *FLOATS), x.device)
        self.real = attention_mask != 0
        if attention_mask.dtype != torch.bool:
            check_values("attention_mask", attention_mask, ~self.real | (attention_mask == 1), "only 0 and 1")
        positions = _positions(length, x.device).expand(batch, length)
        seen = self.real.cumsum(1, dtype=torch.int32)
        self.lengths = self.real.sum(1, dtype=torch.int32)
        self.moved_real = positions < self.lengths[:, None]
        self.destination = torch.where(self.real, seen - 1, self.lengths[:, None] + positions - seen).long()
        self.source = torch.zeros_like(seen).scatter(1, self.destination, positions).long()

    @staticmethod
    def _take(values: Tensor, index: Tensor, keep: Tensor) -> Tensor:
        return values.gather(1, index[..., None].expand_as(values)).masked_fill(~keep[..., None], 0)

    def move(self, x: Tensor) -> Tensor:
        """[B, T, d], with zeros for the padding."""
        return self._take(x, self.source, self.moved_real)

    def move_ids(self, seq_idx: Tensor) -> Tensor:
        """[B, T]. The padding joins the last real token's document, whatever id it had."""
        moved = seq_idx.gather(1, self.source)
        last = moved.gather(1, (self.lengths[:, None] - 1).clamp(min=0).long()[:, : moved.shape[1]])
        return torch.where(self.moved_real, moved, last)

    def move_back(self, y: Tensor) -> Tensor:
        """[B, T, d], with zeros at the masked positions."""
        return self._take(y, self.destination, self.real)


def ids_from_boundaries(cu_seqlens: Tensor | Sequence[int], x: Tensor) -> Tensor:
    """[0, end_1, ..., T] for x [1, T, d] -> seq_idx [1, T]."""
    batch, length, _ = x.shape
    if batch != 1:
        raise ValueError(f"cu_seqlens was given for a batch of {batch}; expected a batch of 1, or seq_idx instead")
    bounds = torch.as_tensor(cu_seqlens)
    check_tensor("cu_seqlens", bounds, ("documents + 1",), INTEGERS)
    if len(bounds) < 2:
        raise ValueError(f"cu_seqlens has {len(bounds)} values; expected at least [0, {length}]")
    bounds = bounds.long()
    valid = torch.cat([bounds[:1] == 0, bounds[1:] >= bounds[:-1]]) & (bounds <= length) & (bounds[-1] == length)
    shown = "T" if torch.compiler.is_compiling() else length
    check_values("cu_seqlens", bounds, valid, f"boundaries that rise from 0 to {shown}")
    starts = torch.zeros(length + 1, dtype=torch.int32, device=x.device)
    starts = starts.scatter(0, bounds.to(x.device).clamp(0, length), 1)
    return starts[None, :length].cumsum(1, dtype=torch.int32)
