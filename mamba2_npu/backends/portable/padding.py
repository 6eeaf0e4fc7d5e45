"""Flat tokens as padded rows, one for each sequence, without asking the device how long those are."""

from collections.abc import Iterator

import torch
from torch import Tensor


class PaddedRows:
    """Some consecutive sequences, as R rows of L tokens. lengths: [R]. real: bool [R, L]."""

    def __init__(self, cu_seqlens: Tensor, first: int, last: int, length: int) -> None:
        self.sequences = slice(first, last)
        self.steps = torch.arange(length, dtype=cu_seqlens.dtype, device=cu_seqlens.device)
        self.lengths = cu_seqlens[first + 1 : last + 1] - cu_seqlens[first:last]
        self.real = self.steps < self.lengths[:, None]
        self._tokens = ((cu_seqlens[first:last, None] + self.steps) * self.real).flatten().long()

    def take(self, flat: Tensor) -> Tensor:
        """[T, ...] -> [R, L, ...]. The padding is zeros, never another sequence's values."""
        return zeroed(flat.index_select(0, self._tokens).unflatten(0, self.real.shape), self.real)

    def put(self, flat: Tensor, rows: Tensor) -> None:
        """rows [R, L, ...] -> their places in flat [T + 1, ...], whose last row takes the padding."""
        flat.index_copy_(0, self._tokens.masked_fill(~self.real.flatten(), len(flat) - 1), rows.flatten(0, 1))


def zeroed(values: Tensor, kept: Tensor) -> Tensor:
    """`values`, with zeros where `kept` is false along their leading axes. Multiplying would keep a NaN."""
    return values.masked_fill(~kept[(..., *[None] * (values.dim() - kept.dim()))], 0)


def padded_rows(
    cu_seqlens: Tensor, num_decodes: int, max_seqlen: int, most_rows: int | None = None
) -> Iterator[PaddedRows]:
    """The decoded tokens and then the rest, so that no decoded token is padded to a prompt's length."""
    for first, last, length in ((0, num_decodes, 1), (num_decodes, len(cu_seqlens) - 1, max_seqlen)):
        if first < last and length:
            step = most_rows or last - first
            for start in range(first, last, step):
                yield PaddedRows(cu_seqlens, start, min(start + step, last), length)
