"""Picking tokens out of each row."""

import torch
from torch import Tensor


def take_tokens(values: Tensor, index: Tensor) -> Tensor:
    """values [B, T, ...] and index [B, S] -> [B, S, ...], which holds values[b, index[b, s]].

    `gather` would do, but torch_npu's backward of it drops tangents, so a Hessian would silently be wrong.
    """
    row_starts = torch.arange(values.shape[0], device=values.device)[:, None] * values.shape[1]
    taken = values.flatten(0, 1).index_select(0, (row_starts + index).flatten())
    return taken.view(*index.shape, *values.shape[2:])
