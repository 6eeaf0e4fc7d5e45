"""Grouped RMSNorm with a SiLU gate before or after it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..precision import new_gradient, state_dtype


def _grouped(values: Tensor, group_size: int) -> Tensor:
    return values.unflatten(-1, (values.shape[-1] // group_size, group_size))


def _inverse_rms(groups: Tensor, eps: float) -> Tensor:
    norm = torch.linalg.vector_norm(groups, dim=-1, keepdim=True)
    return (norm.square() / groups.shape[-1] + eps).rsqrt()


def gated_norm_fwd(
    x: Tensor, z: Tensor | None, weight: Tensor | None, eps: float, group_size: int, norm_before_gate: bool
) -> Tensor:
    dtype = state_dtype(x)
    y = x.to(dtype)
    if z is not None and not norm_before_gate:
        y = F.silu(z.to(dtype)).mul_(y)
    if weight is not None:
        groups = _grouped(y, group_size)
        y = (groups * _inverse_rms(groups, eps)).flatten(-2).mul_(weight.to(dtype))
    if z is not None and norm_before_gate:
        y = F.silu(z.to(dtype)).mul_(y)
    return y.to(x.dtype).contiguous()


def gated_norm_bwd(
    dy: Tensor, x: Tensor, z: Tensor | None, weight: Tensor | None, eps: float, group_size: int, norm_before_gate: bool
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = state_dtype(x)
    values, gradient = x.to(dtype), dy.to(dtype)
    gate = None if z is None else F.silu(z.to(dtype))
    gate_last = norm_before_gate and weight is not None
    d_weight = new_gradient(None, x)

    if weight is not None:
        groups = _grouped(values if gate is None or gate_last else values * gate, group_size)
        scale = _inverse_rms(groups, eps)
        normed = groups * scale
        if gate is not None and gate_last:
            d_gate = (gradient * normed.flatten(-2)).mul_(weight.to(dtype))
            gradient = gradient * gate
        d_weight = (gradient * normed.flatten(-2)).sum(0)
        d_normed = _grouped(gradient * weight.to(dtype), group_size)
        along_output = (d_normed * normed).mean(-1, keepdim=True)
        gradient = d_normed.addcmul_(normed, along_output, value=-1).mul_(scale).flatten(-2)
    if gate is not None and not gate_last:
        d_gate = gradient * values
        gradient = gate.mul_(gradient)

    dz = new_gradient(None, x) if z is None else torch.ops.aten.silu_backward(d_gate, z.to(dtype)).to(x.dtype)
    return gradient.to(x.dtype).contiguous(), dz.contiguous(), d_weight
