"""The convolution and the scan over the flat tokens of many sequences, each of which advances its slot of a state."""

import math

import torch
from torch import Tensor

from ..backends import checked_name
from ..backends.graphs import refuse_capture
from . import varlen_padded
from .checks import (
    check_positive,
    check_skip,
    check_tensor,
    check_updatable,
    checked_lengths,
    is_on_host,
    mark_updated,
    step_size_range,
)
from .library import define_inference_kernel

_SEQUENCES = (
    "Tensor? cu_seqlens, Tensor slots, Tensor? has_state, Tensor? num_accepted, int idle_slot, SymInt num_decodes, "
    "SymInt max_seqlen"
)
unchecked_conv = define_inference_kernel(
    "causal_conv_varlen",
    f"Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias, bool silu, {_SEQUENCES}",
    "Tensor",
    varlen_padded.causal_conv_varlen,
)
unchecked_ssd = define_inference_kernel(
    "ssd_varlen",
    "Tensor x, Tensor(a!) state, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? dt_bias, float dt_min, "
    f"float dt_max, {_SEQUENCES}",
    "Tensor",
    varlen_padded.ssd_varlen,
)


def check_slots(slots: Tensor, slot_count: int, idle_slot: int) -> None:
    if not is_on_host(slots):
        return
    rows = slots.tolist() if slots.dim() == 2 else [[slot] for slot in slots.tolist()]
    used = [slot for row in rows for slot in set(row) if slot >= 0 and slot != idle_slot]
    if len(set(used)) < len(used) or max(used, default=0) >= slot_count:
        raise ValueError(
            f"slots has {slots.tolist()}; expected rows of the state's {slot_count} that no two sequences share, "
            "or idle ones"
        )


def _checked_sequences(
    cu_seqlens: Tensor | None,
    num_accepted: Tensor | None,
    tokens: int,
    num_decodes: int,
    max_seqlen: int | None,
    device: torch.device,
) -> tuple[int, int]:
    """The number of sequences, and the most tokens that one may have."""
    if cu_seqlens is not None:
        return checked_lengths(cu_seqlens, tokens, num_decodes, max_seqlen, device)
    if num_accepted is not None or num_decodes or max_seqlen is not None:
        raise ValueError("cu_seqlens is None; expected boundaries with num_accepted, num_decodes or max_seqlen")
    return tokens, 1


def check_accepted(num_accepted: Tensor, cu_seqlens: Tensor, room: int, longest: int) -> None:
    """room: of how many tokens of a step the state is kept. longest: how many the step may have."""
    check_tensor("num_accepted", num_accepted, (cu_seqlens.shape[0] - 1,), (torch.int32,), cu_seqlens.device)
    if not is_on_host(num_accepted):
        return
    accepted, lengths = num_accepted.tolist(), cu_seqlens.diff().tolist()
    if not all(0 <= count <= room for count in accepted) or max(lengths, default=0) > longest:
        raise ValueError(
            f"num_accepted has {accepted}, for sequences of {lengths} tokens; expected both from 0 to {room}, "
            "which is how many tokens can be taken back"
        )


def _checked_flags(has_state: Tensor | None, count: int, device: torch.device) -> Tensor | None:
    """`has_state`, as int32."""
    if has_state is None:
        return None
    check_tensor("has_state", has_state, (count,), (torch.bool, torch.int32), device)
    if has_state.dtype == torch.bool:
        refuse_capture("has_state is bool, and only torch's own op makes it int32")
    return has_state.int()


def causal_conv_varlen(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None,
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
        With None, each token is a sequence.
    slots: int32 [S], distinct. A sequence whose slot is negative or `idle_slot` touches no state, and its output is 0.
    has_state: bool or int32 [S]; where it is false the sequence starts afresh, whatever its slot holds.
    num_accepted: int32 [S], for steps of up to M - K + 2 tokens that may be taken back. Each sequence continues after
        that many tokens of its last such step, or with 1 or 0 after an ordinary step. With M = K - 1 a step may have
        any length, and only its first token is kept.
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
    count, longest = _checked_sequences(cu_seqlens, num_accepted, tokens, num_decodes, max_seqlen, device)
    check_tensor("slots", slots, (count,), (torch.int32,), device)
    check_slots(slots, state.shape[0], idle_slot)
    if num_accepted is not None and cu_seqlens is not None:
        room = state.shape[1] - weight.shape[1] + 2
        check_accepted(num_accepted, cu_seqlens, room, room if room > 1 else longest)
    has_state = _checked_flags(has_state, count, device)
    sequences = cu_seqlens, slots, has_state, num_accepted, idle_slot, num_decodes, longest
    y = unchecked_conv(x, state, weight, bias, silu, *sequences, checked_name(backend))
    mark_updated(state)
    return y


def ssd_varlen(
    x: Tensor,
    state: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None,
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
    count, longest = _checked_sequences(cu_seqlens, num_accepted, tokens, num_decodes, max_seqlen, device)
    check_tensor("slots", slots, (count,) if num_accepted is None else (count, "tokens"), (torch.int32,), device)
    check_slots(slots, state.shape[0], idle_slot)
    if num_accepted is not None and cu_seqlens is not None:
        check_positive(columns_of_slots=slots.shape[1])
        check_accepted(num_accepted, cu_seqlens, slots.shape[1], slots.shape[1])
    has_state = _checked_flags(has_state, count, device)
    sequences = cu_seqlens, slots, has_state, num_accepted, idle_slot, num_decodes, longest
    y = unchecked_ssd(x, state, dt, A, B, C, D, dt_bias, *step_size_range(dt_limit), *sequences, checked_name(backend))
    mark_updated(state)
    return y
