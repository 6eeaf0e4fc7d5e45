"""The choice of each token's experts."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..precision import state_dtype


def route(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    top_k: int,
    sigmoid: bool,
    normalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
) -> tuple[Tensor, Tensor]:
    dtype = state_dtype(x)
    logits = F.linear(x.to(dtype), weight.to(dtype))
    scores = logits.sigmoid() if sigmoid else logits.softmax(-1)
    choices = scores if sigmoid else logits
    if bias is not None:
        choices = choices + bias.to(dtype)
    if top_groups < groups:
        grouped = choices.unflatten(1, (groups, -1))
        best = grouped.topk(2).values.sum(-1).topk(top_groups).indices
        is_kept = (best[..., None] == torch.arange(groups, device=x.device)).any(1)
        choices = grouped.masked_fill(~is_kept[..., None], -math.inf).flatten(1)
    ids = choices.topk(top_k).indices
    weights = scores.gather(1, ids)
    if normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * scale, ids.int()
