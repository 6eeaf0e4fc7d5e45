"""Upstream's arguments, translated into those of our ops."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import chunk_length
from ..nn.layout import SeqLayout, is_readable
from ..ops.checks import INTEGERS, check_positive, check_tensor, check_values


def is_silu(activation: str | None) -> bool:
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError(f"activation is {activation!r}; expected None, 'silu' or 'swish'")
    return activation is not None


def fastest_chunk(chunk_size: int, device: torch.device, backend: str, head_state_size: int) -> int:
    """`chunk_size` taken as an upper bound. Callers tuned it for a GPU, and it changes results only by rounding."""
    check_positive(chunk_size=chunk_size)
    return min(chunk_size, chunk_length(device, backend, head_state_size))


def as_slots(name: str, indices: Tensor | None, x: Tensor) -> Tensor | None:
    """Indices [B] into a state, of which upstream takes any negative one for an idle row."""
    if indices is None:
        return None
    check_tensor(name, indices, x.shape[:1], INTEGERS, x.device)
    return indices.long().clamp(min=-1)


def zero_padding(y: Tensor, seq_idx: Tensor | None) -> Tensor:
    """y [B, T, W] with zeros where the id is negative, which is upstream's mark for padding."""
    if seq_idx is None or (is_readable(seq_idx) and not (seq_idx < 0).any()):
        return y
    return y.masked_fill(seq_idx[..., None] < 0, 0)


def with_padding_document(cu_seqlens: Tensor, seq_idx: Tensor | None) -> Tensor:
    """Beside seq_idx, cu_seqlens may end before the tokens do. The rest, often empty, becomes one more document."""
    return cu_seqlens if seq_idx is None else F.pad(torch.as_tensor(cu_seqlens), (0, 1), value=seq_idx.numel())


def packed_layout(x: Tensor, seq_idx: Tensor | None, cu_seqlens: Tensor | None) -> SeqLayout:
    """The documents of x [B, T, ...]. Upstream's callers often describe them in both ways, which must then agree."""
    layout = SeqLayout.of(x, None, seq_idx, cu_seqlens)
    if seq_idx is not None and cu_seqlens is not None:
        none = torch.zeros_like(seq_idx, dtype=torch.bool)
        bounded = SeqLayout.of(x, cu_seqlens=with_padding_document(cu_seqlens, seq_idx))
        ours, theirs = (none if each.starts is None else each.starts for each in (layout, bounded))
        check_values("seq_idx", seq_idx, ours == theirs, "ids that change exactly at the boundaries in cu_seqlens")
    return layout
