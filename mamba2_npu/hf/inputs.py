"""transformers' conventions for masks and per-token inputs, on top of `SeqLayout`."""

from typing import Any

from torch import Tensor

from ..nn.layout import SeqLayout
from ..nn.parallel import join_layout


def current_mask(attention_mask: Tensor | None, x: Tensor, cached: bool) -> Tensor | None:
    """The mask of the tokens x [B, T, ...]. With a cache, transformers' masks also cover the earlier positions."""
    if attention_mask is None:
        return None
    batch, length = x.shape[:2]
    fits = attention_mask.dim() == 2 and attention_mask.shape[0] == batch
    if not fits or attention_mask.shape[1] < length or (attention_mask.shape[1] > length and not cached):
        raise ValueError(f"attention_mask has shape {list(attention_mask.shape)}; expected [{batch}, {length}]")
    return attention_mask[:, attention_mask.shape[1] - length :].to(x.device)


def _per_token(values: Any, x: Tensor) -> Any:
    """One row may stand for all."""
    if not isinstance(values, Tensor):
        return values
    return values.to(x.device).expand(len(x), -1) if values.shape == (1, x.shape[1]) else values.to(x.device)


def model_layout(
    x: Tensor, inputs: dict[str, Any], cached: bool, state_ids: Tensor | None = None, group: Any = None
) -> SeqLayout:
    """The layout of the tokens x [B, T, ...], from the keyword arguments of a model's `forward`."""
    bounds = inputs.get("cu_seq_lens_q") if inputs.get("cu_seqlens") is None else inputs["cu_seqlens"]
    mask, state_ids = (
        current_mask(inputs.get("attention_mask"), x, cached),
        None if state_ids is None else state_ids.to(x.device),
    )
    seq_idx, position_ids = (_per_token(inputs.get(name), x) for name in ("seq_idx", "position_ids"))
    if group is None:
        return SeqLayout.of(x, mask, seq_idx, bounds, position_ids, state_ids)
    return join_layout(SeqLayout.of(x, mask, seq_idx, None, position_ids), position_ids, bounds, None, group)
