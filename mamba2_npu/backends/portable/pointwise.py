"""The small operations between a decoder's other kernels."""

import torch
from torch import Tensor

from ..precision import state_dtype


def scaled_add(x: Tensor, scale: float, gains: Tensor | None, other: Tensor | None, dtype: torch.dtype) -> Tensor:
    y = x if gains is None and dtype == x.dtype else x.to(state_dtype(x))  # so that it rounds only once
    if gains is not None:
        y = y * gains
    if other is not None:
        y = other.add(y, alpha=scale)
    elif scale != 1:
        y = y * scale
    return y.to(dtype, copy=y is x).contiguous()


def concat(left: Tensor, right: Tensor) -> Tensor:
    return torch.cat([left, right], dim=1)


def replace_columns(x: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    return x.index_copy(1, columns.long(), values).contiguous()
