"""Runs a mixer on a layer of transformers' own cache, and leaves that layer as transformers' mixer would."""

from typing import Any

import torch
from torch import Tensor

from ..backends.precision import state_dtype
from ..mixer import MixerParts, mix_step
from ..state import Mamba2State
from .carry import Carry, cast, is_shared, mix_carrying, steppable


def read_state(layer: Any) -> Mamba2State | None:
    """A linear-attention cache layer's content. Its conv window is [B, W, K], one input more than is needed."""
    if not layer.has_previous_state[0]:
        return None
    window, ssm = layer.conv_states[0], layer.recurrent_states[0]
    dtype, taps = state_dtype(ssm), layer.conv_kernel_size[0]
    window = torch.nn.functional.pad(window, (taps - window.shape[-1], 0)) if window.shape[-1] < taps else window
    return Mamba2State(window[..., window.shape[-1] - taps + 1 :].mT.to(dtype), ssm.to(dtype))


def _step(parts: MixerParts, x: Tensor, layer: Any) -> Tensor:
    window, ssm = layer.conv_states[0], layer.recurrent_states[0]
    dtype = state_dtype(ssm)
    if is_shared(window):
        window = layer.conv_states[0] = window.detach().clone()
    ssm = layer.recurrent_states[0] = steppable(cast(ssm, dtype))
    latest = window.mT[:, 1:]  # for one fp32 row this is the state as it is, since we store the window transposed
    conv = cast(latest, dtype).contiguous()
    if latest.shape[1]:
        window.select(-1, 0).copy_(window.select(-1, 1))
    y = mix_step(parts, x.squeeze(1), Mamba2State(conv, ssm))
    if conv is not latest:
        latest.copy_(conv)
    layer.cumulative_length_linear = layer.cumulative_length_linear + 1
    return y.unsqueeze(1)


def _conv_window(earlier: Tensor, inputs: Tensor, mask: Tensor | None, seq_idx: Tensor | None, size: int) -> Tensor:
    """earlier [B, E, W] and inputs [B, T, W] -> the last `size` real inputs of the last document, zero-filled."""
    if mask is None and seq_idx is None:
        return torch.cat([earlier, inputs[:, -size:]], dim=1)[:, -size:]
    counted = torch.ones(inputs.shape[:2], dtype=torch.bool, device=inputs.device) if mask is None else mask != 0
    continued = torch.ones_like(counted[:, :1])
    if seq_idx is not None:
        continued = seq_idx[:, :1] == seq_idx[:, -1:]
        counted = counted & (seq_idx == seq_idx[:, -1:])
    counted = torch.cat([continued.expand(earlier.shape[:2]), counted], dim=1)
    order = counted.float().argsort(dim=1, stable=True)[:, -size:]
    window = torch.cat([earlier, inputs], dim=1).take_along_dim(order[..., None], dim=1)
    return window.masked_fill(~counted.gather(1, order)[..., None], 0)


def mix_on_stock_cache(parts: MixerParts, x: Tensor, mask: Tensor | None, seq_idx: Tensor | None, layer: Any) -> Tensor:
    """`mix` for x [B, T, d], advancing `layer`. seq_idx must not decrease."""
    plain = mask is None and seq_idx is None and not layer.record_past
    if plain and x.shape[1] == 1 and layer.has_previous_state[0] and not torch.is_grad_enabled():
        return _step(parts, x, layer)

    state = read_state(layer)
    channels, _, taps = parts.conv1d.weight.shape
    projected = parts.in_proj(x if mask is None else x.masked_fill((mask == 0)[..., None], 0))
    inputs = projected.narrow(-1, parts.A_log.shape[0] * parts.headdim, channels)
    earlier = inputs.new_zeros(len(x), taps, channels) if state is None else layer.conv_states[0].mT
    carry = Carry(state, recorded=layer.recurrent_states_to_keep if layer.record_past else 0)
    y = mix_carrying(parts._replace(in_proj=lambda moved: moved), projected, mask, seq_idx, carry)

    *passed, last = (after.ssm for after in carry.after)
    if layer.record_past:
        layer.recurrent_states_history[0] += [torch.zeros_like(last) if state is None else state.ssm, *passed]
    size = earlier.shape[1] + x.shape[1] if layer.record_past else taps
    # Assigned, where transformers copies in place, so that gradients reach earlier calls.
    layer.conv_states[0] = _conv_window(earlier, inputs, mask, seq_idx, size).contiguous().mT
    layer.recurrent_states[0], layer.conv_kernel_size[0] = last, taps
    layer.is_conv_states_initialized[0] = layer.is_recurrent_states_initialized[0] = layer.has_previous_state[0] = True
    layer.dtype, layer.device = inputs.dtype, inputs.device
    layer.cumulative_length_linear = layer.cumulative_length_linear.to(x.device) + x.shape[1]
    return y
