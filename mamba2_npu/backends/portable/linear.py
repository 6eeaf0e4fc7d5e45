"""Projections on torch's own GEMM."""

import torch.nn.functional as F
from torch import Tensor


def linear_fwd(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


def linear_bwd(dy: Tensor, x: Tensor, weight: Tensor, need_dx: bool, need_dweight: bool) -> tuple[Tensor, Tensor]:
    return dy.mm(weight) if need_dx else x.new_empty(0), dy.T.mm(x) if need_dweight else x.new_empty(0)


def lora(x: Tensor, down: Tensor, up: Tensor, base: Tensor) -> Tensor:
    return (base + F.linear(x.to(down.dtype), down) @ up).to(base.dtype).contiguous()
