"""Decoded tokens: convolution and recurrence, in place on the states."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from .padding import PaddedRows


def write_back(state: Tensor, rows: Tensor, slots: Tensor, active: Tensor) -> None:
    """Store the active `rows` at their slots, without asking the host which those are."""
    # Idle rows repeat one active row's write, or, if there is none, rewrite slot 0 with its own value.
    donor = active.float().argmax(0, keepdim=True)
    source = torch.where(active, torch.arange(slots.shape[0], device=slots.device), donor)
    per_row = active[source].reshape(-1, *[1] * (rows.dim() - 1))
    state.index_copy_(0, slots[source], torch.where(per_row, rows[source], state[:1]))


def step(
    xBC: Tensor,
    dt: Tensor,
    conv_state: Tensor,
    ssm_state: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    A_log: Tensor,
    dt_bias: Tensor,
    D: Tensor | None,
    slots: Tensor | None,
    dt_min: float,
    dt_max: float,
) -> Tensor:
    dtype = ssm_state.dtype
    slot_count, heads, headdim, d_state = ssm_state.shape
    groups = (xBC.shape[1] - heads * headdim) // (2 * d_state)
    conv, ssm = conv_state, ssm_state
    if slots is not None:
        active = (slots >= 0) & (slots < slot_count)
        slots = (slots * active).long()
        conv, ssm = conv_state.index_select(0, slots), ssm_state.index_select(0, slots)

    window = torch.cat([conv, xBC.to(dtype)[:, None]], dim=1)
    conv.copy_(window[:, 1:])
    convolved = (window * conv_weight.to(dtype).T).sum(1)
    if conv_bias is not None:
        convolved = convolved + conv_bias.to(dtype)
    x, B, C = F.silu(convolved).split([heads * headdim, groups * d_state, groups * d_state], dim=1)
    x, B, C = x.unflatten(1, (heads, headdim)), B.unflatten(1, (groups, d_state)), C.unflatten(1, (groups, d_state))

    step_size = F.softplus(dt.to(dtype) + dt_bias.to(dtype)).clamp(dt_min, dt_max)
    ssm.mul_((-step_size * A_log.to(dtype).exp()).exp()[..., None, None])
    by_group = ssm.view(ssm.shape[0], groups, heads // groups * headdim, d_state)
    by_group.addcmul_(rearrange(x * step_size[..., None], "b (g r) p -> b g (r p) 1", g=groups), B[:, :, None])
    y = (by_group @ C[..., None]).reshape(x.shape)
    if D is not None:
        y = y + x * D.to(dtype).reshape(heads, -1)
    y = y.flatten(1).to(xBC.dtype)

    if slots is None:
        return y
    write_back(conv_state, conv, slots, active)
    write_back(ssm_state, ssm, slots, active)
    return y.masked_fill(~active[:, None], 0)


def step_varlen(
    xBC: Tensor,
    dt: Tensor,
    conv_state: Tensor,
    ssm_state: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    A_log: Tensor,
    dt_bias: Tensor,
    D: Tensor | None,
    slots: Tensor,
    dt_min: float,
    dt_max: float,
    cu_seqlens: Tensor,
    num_accepted: Tensor | None,
    max_seqlen: int,
) -> Tensor:
    y = xBC.new_zeros(len(xBC) + 1, ssm_state.shape[1] * ssm_state.shape[2])
    if not (len(xBC) and len(slots) and max_seqlen):
        return y[:-1]
    rows, outputs = PaddedRows(cu_seqlens, 0, len(slots), max_seqlen), []
    for t, inputs in enumerate(zip(rows.take(xBC).unbind(1), rows.take(dt).unbind(1), strict=True)):
        if t == 1 and num_accepted is not None:  # the further tokens advance copies
            active = (slots >= 0) & (slots < len(ssm_state))
            conv_state, ssm_state = (each.index_select(0, (slots * active).long()) for each in (conv_state, ssm_state))
            slots = torch.arange(len(slots), device=slots.device).masked_fill(~active, -1)
        own = slots.masked_fill(~rows.real[:, t], -1)
        outputs.append(
            step(*inputs, conv_state, ssm_state, conv_weight, conv_bias, A_log, dt_bias, D, own, dt_min, dt_max)
        )
    rows.put(y, torch.stack(outputs, dim=1))
    return y[:-1]
