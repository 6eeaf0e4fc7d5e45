"""Each forward kernel as ordinary, out-of-place torch, for whatever must see inside an op.

That is `torch.func`, forward-mode and second derivatives, and `torch.jit.trace`. These functions take the kernels'
arguments. They are slower than the portable kernels, and autograd stores their intermediates.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.portable import chunk_cumsum_fwd, linear_fwd, quantized_linear_fwd, selective_scan_fwd
from ..backends.portable.causal_conv import Window
from ..backends.portable.indexing import take_tokens
from ..backends.precision import state_dtype

__all__ = [
    "causal_conv_fwd",
    "chunk_cumsum_fwd",
    "gated_norm_fwd",
    "linear_fwd",
    "quantized_linear_fwd",
    "scan_fwd",
    "selective_scan_fwd",
]


def _silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()  # the backward of torch's own has no forward mode


def causal_conv_fwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    seq_idx: Tensor | None,
    lengths: Tensor | None,
    silu: bool,
) -> tuple[Tensor, Tensor]:
    window = Window(x, weight, state, seq_idx, lengths)
    y = torch.stack([window.tap_input(tap) * window.taps[tap] for tap in range(window.history + 1)]).sum(0)
    y = y if bias is None else y + bias.to(y.dtype)
    final = window.in_last_document(take_tokens(window.rows, window.final_index()[..., 0]))
    return window.without_padding(_silu(y) if silu else y).to(x.dtype), final


def gated_norm_fwd(
    x: Tensor, z: Tensor | None, weight: Tensor | None, eps: float, group_size: int, norm_before_gate: bool
) -> Tensor:
    y = x.to(state_dtype(x))
    gate = 1 if z is None else _silu(z.to(y.dtype))
    if weight is None:
        return (y * gate).to(x.dtype)
    groups = (y if norm_before_gate else y * gate).reshape(x.shape[0], x.shape[1] // group_size, group_size)
    y = (groups * (groups.square().mean(-1, keepdim=True) + eps).rsqrt()).flatten(-2) * weight.to(y.dtype)
    return (y * gate if norm_before_gate else y).to(x.dtype)


def _pairwise_decay(log_decay: Tensor, documents: Tensor) -> Tensor:
    """log_decay [..., l, H] and documents [..., l] -> [..., t, s, H]: from s to t, or 0 if t does not see s."""
    positions = torch.arange(log_decay.shape[-2], device=log_decay.device)
    distance = positions[:, None] - positions
    sums = torch.where((distance > 0)[..., None], log_decay[..., :, None, :], 0).cumsum(-3)
    visible = (distance >= 0) & (documents[..., :, None] == documents[..., None, :])
    return torch.where(visible[..., None], sums.exp(), 0)


def scan_fwd(
    x: Tensor,
    dt: Tensor,
    dacs: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    state: Tensor | None,
    seq_idx: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """There is no loop over the chunks, so that a trace holds for any length."""
    (batch, length, heads, headdim), (chunks, size), dtype = x.shape, dt.shape[1:3], dt.dtype
    positions = torch.arange(chunks, device=x.device)[:, None] * size + torch.arange(size, device=x.device)
    real, index = (positions < length)[..., None], positions.clamp(max=length - 1)
    # The filler after the last token repeats it with a step of 0. A chunk that is all filler decays nothing.
    dacs = torch.where(real[:, :1], dacs.flatten(1, 2)[:, index], 0)
    dt = torch.where(real, dt, 0)
    inputs = x.to(dtype)[:, index] * dt[..., None]
    # Not `repeat_interleave`, whose tangent torch_npu drops.
    group_of_head = torch.arange(heads, device=x.device) // (heads // B.shape[2])
    B, C = (values.to(dtype)[:, index][:, :, :, group_of_head] for values in (B, C))
    documents = (x.new_zeros(batch, length, dtype=torch.int32) if seq_idx is None else seq_idx)[:, index]
    at_bounds = F.pad(documents[..., -1], (1, 0))  # the document before each chunk, and after the last

    # Within each chunk.
    decay = _pairwise_decay(dt * A.to(dtype), documents)
    y = torch.einsum("bctsh,bcshp->bcthp", torch.einsum("bcthn,bcshn->bctsh", C, B) * decay, inputs)
    own_states = torch.einsum("bcshp,bcshn->bchpn", inputs * decay[:, :, -1, :, :, None], B)

    # From chunk to chunk.
    first = own_states.new_zeros(batch, heads, headdim, B.shape[-1]) if state is None else state
    passing = _pairwise_decay(F.pad(dacs[:, :, -1], (0, 0, 1, 0)), at_bounds)
    states = torch.einsum("btsh,bshpn->bthpn", passing, torch.cat([first[:, None], own_states], dim=1))
    from_start = torch.where((documents == at_bounds[:, :-1, None])[..., None], dacs.exp(), 0)
    y = y + torch.einsum("bcthn,bchpn->bcthp", C, states[:, :-1]) * from_start[..., None]

    y = y.flatten(1, 2)[:, :length]
    if D is not None:
        y = y + x.to(dtype) * D.to(dtype).reshape(heads, -1)
    return y.to(x.dtype), states[:, -1]
