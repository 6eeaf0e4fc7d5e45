"""Upstream's `*_ref` functions, which scripts call to run without CUDA. Here they share the fast functions' code."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..backends.precision import state_dtype
from ..ops.checks import check_positive, check_tensor, step_size_range
from ..ops.scan import check_scan_operands
from .arguments import is_silu
from .conv import causal_conv1d_fn, causal_conv1d_update
from .norms import layer_norm_fn, rmsnorm_fn
from .scan import mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined
from .selective_scan import selective_scan_fn
from .unimplemented import refuse_arguments


def causal_conv1d_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    return causal_conv1d_fn(x, weight, bias, None, initial_states, return_final_states, final_states_out, activation)


def causal_conv1d_update_ref(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
) -> Tensor:
    """`causal_conv1d_update` with gradients, which also flow through the state."""
    before = conv_state.clone()
    y = causal_conv1d_update(x, conv_state, weight, bias, activation, cache_seqlens)
    if not torch.is_grad_enabled():
        return y
    tokens, kept = x.reshape(*x.shape[:2], -1), conv_state.shape[2]
    ring = torch.arange(kept, device=x.device).expand_as(before)
    if cache_seqlens is not None:
        ring = (ring + cache_seqlens[:, None, None]) % kept
    inputs = torch.cat([before.gather(2, ring), tokens], dim=2)
    after = ring if cache_seqlens is None else (ring + tokens.shape[2]) % kept
    conv_state.scatter_(2, after, inputs[..., tokens.shape[2] :].to(conv_state.dtype))
    outputs = causal_conv1d_fn(inputs, weight, bias, activation=activation)
    assert isinstance(outputs, Tensor)
    return outputs[..., kept:].reshape(x.shape).to(x.dtype)


def selective_state_update_ref(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
) -> Tensor:
    """`selective_state_update` with gradients, which also flow through the state."""
    check_tensor("state", state, (*x.shape, "d_state"), device=x.device)
    check_tensor("dt", dt, x.shape, device=x.device)
    check_tensor("A", A, state.shape[1:], device=x.device)
    dtype = state_dtype(x)
    dt = dt.to(dtype) if dt_bias is None else dt.to(dtype) + dt_bias
    dt = F.softplus(dt) if dt_softplus else dt
    B, C = (each.reshape(len(x), -1, state.shape[-1]).to(dtype) for each in (B, C))
    if state.dim() == 4:
        B, C = (each.repeat_interleave(x.shape[1] // each.shape[1], 1)[:, :, None] for each in (B, C))
    after = state.to(dtype, copy=True) * (dt[..., None] * A).exp() + (dt * x)[..., None] * B
    state.copy_(after)
    y = (after * C).sum(-1) if D is None else (after * C).sum(-1) + x * D
    return (y if z is None else y * F.silu(z.to(dtype))).to(x.dtype)


def gated_rms_norm_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    upcast: bool = True,
) -> Tensor:
    """`rmsnorm_fn`, whose arithmetic is fp32 for both values of `upcast`."""
    return rmsnorm_fn(x, weight, bias, z, eps, group_size, norm_before_gate)


def layer_norm_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    dropout_mask: Tensor | None = None,
    dropout_mask1: Tensor | None = None,
    upcast: bool = False,
    *,
    is_rms_norm: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`layer_norm_fn`. dropout_mask, like x, marks the values to keep. With `upcast`, the returned sum is fp32."""
    refuse_arguments("layer_norm_ref", dropout_mask1=dropout_mask1)
    if dropout_p and dropout_mask is not None:
        x, dropout_p = x.masked_fill(~dropout_mask, 0) / (1 - dropout_p), 0
    if residual is not None:
        residual = residual.to(torch.promote_types(residual.dtype, state_dtype(x) if upcast else x.dtype))
    options = (eps, dropout_p, rowscale, prenorm, upcast, is_rms_norm)
    return layer_norm_fn(x, weight, bias, residual, x1, weight1, bias1, *options)


rms_norm_ref = partial(layer_norm_ref, is_rms_norm=True)


def mamba_chunk_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
) -> Tensor:
    """Also `ssd_chunk_scan_combined_ref`."""
    return mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, D, z, dt_bias, dt_softplus=dt_softplus)


def ssd_selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
) -> Tensor:
    """`mamba_chunk_scan` on Mamba-1's scan, so dt may also be [batch, T, H, P], dt_bias [H, P] and A [H * P, N]."""
    check_scan_operands(x, B, C, D, None)
    heads, headdim = x.shape[2:]
    dt = dt.to(state_dtype(x)).reshape(*x.shape[:3], -1)
    dt = dt if dt_bias is None else dt + dt_bias.reshape(heads, -1)
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*step_size_range(dt_limit))
    if A.dim() == 1:
        A = A.repeat_interleave(headdim)[:, None].expand(-1, B.shape[3])
    y = selective_scan_fn(
        *(x.flatten(2).mT, dt.expand_as(x).flatten(2).mT, A, B.permute(0, 2, 3, 1), C.permute(0, 2, 3, 1)),
        None if D is None else D.reshape(heads, -1).expand(heads, headdim).flatten(),
        None if z is None else z.flatten(2).mT,
    )
    assert isinstance(y, Tensor)
    return y.mT.reshape(x.shape)


def mamba_conv1d_scan_ref(
    xBC: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt: Tensor,
    A: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    activation: str | None = "silu",
    headdim: int | None = None,
    ngroups: int = 1,
) -> Tensor:
    """The convolution of xBC [batch, T, H * P + 2 * G * N], then `ssd_selective_scan`. z, y: [batch, T, H * P]."""
    heads = dt.shape[2]
    if z is not None:
        headdim = z.shape[-1] // heads
    elif D is not None and D.dim() == 2:
        headdim = D.shape[1]
    elif headdim is None:
        raise ValueError("headdim is None; expected it, a z, or a D of shape [heads, headdim]")
    check_positive(chunk_size=chunk_size, headdim=headdim, ngroups=ngroups)
    xBC, _ = ops.causal_conv(xBC, conv1d_weight, conv1d_bias, silu=is_silu(activation))
    x = xBC[..., : heads * headdim].unflatten(2, (heads, headdim))
    B, C = xBC[..., heads * headdim :].unflatten(2, (2, ngroups, -1)).unbind(2)
    gate = None if z is None else z.reshape(x.shape)
    return ssd_selective_scan(x, dt, A, B, C, D, gate, dt_bias, dt_softplus, dt_limit).flatten(2)


def mamba_split_conv1d_scan_ref(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    return mamba_split_conv1d_scan_combined(
        *(zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, chunk_size, None, None, dt_limit, False, activation),
        *(rmsnorm_weight, rmsnorm_eps, outproj_weight, outproj_bias, headdim, ngroups, norm_before_gate),
    )
