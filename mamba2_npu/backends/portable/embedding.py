"""Rows of a float or packed weight, by their numbers."""

import torch
from torch import Tensor

from .. import packing


def embedding(
    ids: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    encoding: int,
    outputs: int,
    new_ids: Tensor | None,
    new_rows: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    if scales is None:
        rows = weight.index_select(0, ids).to(dtype)
    else:
        rows = packing.dequantize_rows(*packing.select_rows(weight, scales, ids.long(), encoding), dtype, encoding)
    if new_ids is None or new_rows is None or not len(new_ids):
        return rows
    matches = ids[:, None] == new_ids
    return torch.where(
        matches.any(1, keepdim=True), new_rows.index_select(0, matches.float().argmax(1)).to(dtype), rows
    )
