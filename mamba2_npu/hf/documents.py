"""The ways in which transformers' callers describe padding and packing, as one mask and one seq_idx."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.checks import INTEGERS, check_tensor
from ..padding import RealTokensFirst, ids_from_boundaries


def current_mask(attention_mask: Tensor | None, x: Tensor, cached: bool) -> Tensor | None:
    """The mask of the tokens x [B, T, ...]. With a cache, transformers' masks also cover the earlier positions."""
    if attention_mask is None:
        return None
    batch, length = x.shape[:2]
    fits = attention_mask.dim() == 2 and attention_mask.shape[0] == batch
    if not fits or attention_mask.shape[1] < length or (attention_mask.shape[1] > length and not cached):
        raise ValueError(f"attention_mask has shape {list(attention_mask.shape)}; expected [{batch}, {length}]")
    return attention_mask[:, attention_mask.shape[1] - length :].to(x.device)


def is_readable(value: Tensor) -> bool:
    """Whether Python may look at the values to save work: not while tracing, nor where it would stall a device."""
    return value.device.type == "cpu" and type(value) is Tensor and not torch.compiler.is_compiling()


def _per_token(name: str, values: Tensor, x: Tensor) -> Tensor:
    one_row = isinstance(values, Tensor) and values.shape[:1] == (1,)
    check_tensor(name, values, (1 if one_row else x.shape[0], x.shape[1]), INTEGERS)
    return values.to(x.device).expand(x.shape[:2])


def document_ids(
    x: Tensor,
    mask: Tensor | None,
    position_ids: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | Sequence[int] | None = None,
) -> Tensor | None:
    """For the tokens x [B, T, d]: int32 [B, T] that rises by one at each real token that starts a later document.

    seq_idx counts if it is given, else cu_seqlens (over the rows laid end to end), else position_ids.
    """
    if seq_idx is not None:
        labels, starts_anew = _per_token("seq_idx", seq_idx, x), torch.ne
    elif cu_seqlens is not None:
        labels, starts_anew = (
            ids_from_boundaries(cu_seqlens, x[..., :0].flatten(0, 1)[None]).view(x.shape[:2]),
            torch.ne,
        )
    elif position_ids is not None:
        labels, starts_anew = _per_token("position_ids", position_ids, x), torch.le
    else:
        return None
    if mask is None:
        starts = F.pad(starts_anew(labels[:, 1:], labels[:, :-1]), (1, 0))
    else:
        order = RealTokensFirst(mask, x)
        labels = labels.gather(1, order.source)
        starts = (F.pad(starts_anew(labels[:, 1:], labels[:, :-1]), (1, 0)) & order.moved_real).gather(
            1, order.destination
        )
    return None if is_readable(starts) and not starts.any() else starts.cumsum(1, dtype=torch.int32)


def restarting_rows(x: Tensor, mask: Tensor | None, position_ids: Tensor | None) -> Tensor | None:
    """bool [B]: the rows whose first real token has position 0, so that what the cache holds is another document."""
    if position_ids is None:
        return None
    at_zero = _per_token("position_ids", position_ids, x) == 0
    rows = at_zero[:, 0] if mask is None else (at_zero & (mask != 0) & ((mask != 0).cumsum(1) == 1)).any(1)
    return None if is_readable(rows) and not rows.any() else rows
