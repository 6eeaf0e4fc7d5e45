"""Projections on torch's own GEMM."""

import torch.nn.functional as F
from torch import Tensor


def linear_fwd(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


def linear_bwd(dy: Tensor, x: Tensor, weight: Tensor, need_dx: bool, need_dweight: bool) -> tuple[Tensor, Tensor]:
    return dy.mm(weight) if need_dx else x.new_empty(0), dy.T.mm(x) if need_dweight else x.new_empty(0)


def own_ranks(thin: Tensor, adapter_ids: Tensor | None, owners: Tensor | None) -> Tensor:
    """thin [R, rank], with zeros for the ranks of other adapters than each row's."""
    return thin if adapter_ids is None or owners is None else thin.masked_fill(adapter_ids[:, None] != owners, 0)


def lora(
    x: Tensor,
    down: Tensor,
    up: Tensor,
    base: Tensor,
    adapter_ids: Tensor | None = None,
    owners: Tensor | None = None,
    gains: Tensor | None = None,
) -> Tensor:
    scaled = base if gains is None or adapter_ids is None else base * gains.index_select(0, adapter_ids)
    return (scaled + own_ranks(F.linear(x.to(down.dtype), down), adapter_ids, owners) @ up).to(base.dtype).contiguous()
