"""The convolution and the scan over the flat tokens of many sequences, each of which advances its slot of a state."""

import math

import torch
from torch import Tensor

from ..backends import checked_name
from . import varlen_padded
from .checks import check_positive, check_skip, check_tensor, check_updatable, checked_lengths, step_size_range
from .library import define_inference_kernel

_SEQUENCES = (
    "Tensor cu_seqlens, Tensor slots, Tensor? has_state, Tensor? num_accepted, int idle_slot, SymInt num_decodes, "
    "SymInt max_seqlen"
)
_conv = define_inference_kernel(
    "causal_conv_varlen",
    f"Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias, bool silu, {_SEQUENCES}",
    "Tensor",
    varlen_padded.causal_conv_varlen,
)
_ssd = define_inference_kernel(
    "ssd_varlen",
    "Tensor x, Tensor(a!) state, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? dt_bias, float dt_min, "
    f"float dt_max, {_SEQUENCES}",
    "Tensor",
    varlen_padded.ssd_varlen,
)


def _checked_flags(count: int, has_state: Tensor | None, num_accepted: Tensor | None, x: Tensor) -> Tensor | None:
    """`has_state`, as int32."""
    if num_accepted is not None:
        check_tensor("num_accepted", num_accepted, (count,), (torch.int32,), x.device)
    if has_state is None:
        return None
    check_tensor("has_state", has_state, (count,), (torch.bool, torch.int32), x.device)
    return has_state.int()


def causal_conv_varlen(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    cu_seqlens: Tensor,
    slots: Tensor,
    has_state: Tensor | None = None,
    num_accepted: Tensor | None = None,
    idle_slot: int = -1,
    num_decodes: int = 0,
    max_seqlen: int | None = None,
    silu: bool = True,
    backend: str | None = None,
) -> Tensor:
    """`causal_conv` of S sequences, end to end, which advances their states in place. It has no gradient.

    x: [T, W]. weight: [W, K]. bias: [W].
    state: [slot count, M, W], with M >= K - 1 and any strides and floating dtype. Its first rows are the latest inputs.
    cu_seqlens: int32 [S + 1], from 0 to at most T. Later tokens are padding, whose output is 0.
    slots: int32 [S], distinct. A sequence whose slot is negative or `idle_slot` touches no state, and its output is 0.
    has_state: bool [S]; where it is false the sequence starts afresh, whatever its slot holds.
    num_accepted: int32 [S], for steps of up to M - K + 2 tokens that may be taken back. Each sequence continues after
        that many tokens of its last such step, or with 1 after an ordinary step.
    num_decodes, max_seqlen: promises that spare some back ends padding. The first `num_decodes` sequences have at
        most one token, and none has more than `max_seqlen`.

    Returns y [T, W].
    """
    check_tensor("x", x, ("tokens", "channels"))
    (tokens, channels), device = x.shape, x.device
    check_tensor("weight", weight, (channels, "taps"), device=device)
    check_tensor("state", state, ("slots", "inputs", channels), device=device)
    check_positive(channels=channels, taps=weight.shape[1], slot_count=state.shape[0])
    if state.shape[1] < weight.shape[1] - 1:
        raise ValueError(f"state holds {state.shape[1]} inputs; expected at least {weight.shape[1] - 1}")
    if bias is not None:
        check_tensor("bias", bias, (channels,), device=device)
    check_updatable(state=state)
    count, longest = checked_lengths(cu_seqlens, tokens, num_decodes, max_seqlen, device)
    check_tensor("slots", slots, (count,), (torch.int32,), device)
    has_state = _checked_flags(count, has_state, num_accepted, x)
    sequences = cu_seqlens, slots, has_state, num_accepted, idle_slot, num_decodes, longest
    return _conv(x, state, weight, bias, silu, *sequences, checked_name(backend))


def ssd_varlen(
    x: Tensor,
    state: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    cu_seqlens: Tensor,
    slots: Tensor,
    dt_bias: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    has_state: Tensor | None = None,
    num_accepted: Tensor | None = None,
    idle_slot: int = -1,
    num_decodes: int = 0,
    max_seqlen: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """`ssd` of S sequences, end to end, which advances their states in place. It has no gradient.

    x: [T, H, P]. dt: [T, H]. A, dt_bias: [H]. B, C: [T, G, N]. D: [H] or [H, P].
    state: [slot count, H, P, N], in any floating dtype. Each head's [P, N] is contiguous.
    num_accepted: int32 [S], for steps of up to K tokens that may be taken back; slots is then [S, K]. A sequence starts
        from the slot in column num_accepted - 1, and leaves the state after each token in that token's column.
    The other arguments are those of `causal_conv_varlen`.

    Returns y [T, H, P].
    """
    check_tensor("x", x, ("tokens", "heads", "headdim"))
    (tokens, heads, headdim), device = x.shape, x.device
    check_tensor("B", B, (tokens, "groups", "d_state"), (x.dtype,), device)
    check_tensor("C", C, B.shape, (x.dtype,), device)
    groups, d_state = B.shape[1:]
    check_tensor("state", state, ("slots", heads, headdim, d_state), device=device)
    check_positive(heads=heads, headdim=headdim, groups=groups, d_state=d_state, slot_count=state.shape[0])
    if heads % groups:
        raise ValueError(f"B has {groups} groups; expected a divisor of the {heads} heads of x")
    if (d_state > 1 and state.stride(3) != 1) or (headdim > 1 and state.stride(2) != d_state):
        raise ValueError(f"state has strides {state.stride()}; expected each head's part to be contiguous")
    check_tensor("dt", dt, (tokens, heads), device=device)
    check_tensor("A", A, (heads,), device=device)
    if dt_bias is not None:
        check_tensor("dt_bias", dt_bias, (heads,), device=device)
    check_skip(D, heads, headdim, device)
    check_updatable(state=state)
    count, longest = checked_lengths(cu_seqlens, tokens, num_decodes, max_seqlen, device)
    check_tensor("slots", slots, (count,) if num_accepted is None else (count, "tokens"), (torch.int32,), device)
    has_state = _checked_flags(count, has_state, num_accepted, x)
    sequences = cu_seqlens, slots, has_state, num_accepted, idle_slot, num_decodes, longest
    return _ssd(x, state, dt, A, B, C, D, dt_bias, *step_size_range(dt_limit), *sequences, checked_name(backend))
