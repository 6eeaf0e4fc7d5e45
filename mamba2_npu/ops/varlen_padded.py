"""The ops of `varlen` for back ends without kernels of their own: each sequence is a row of the ordinary ops."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..backends.portable.indexing import take_tokens
from ..backends.portable.padding import PaddedRows, padded_rows, zeroed
from ..backends.portable.step import write_back
from ..backends.precision import state_dtype
from .causal_conv import causal_conv
from .ssd import ssd


def _rows(x: Tensor, cu_seqlens: Tensor | None, num_decodes: int, max_seqlen: int) -> Iterable[PaddedRows]:
    if cu_seqlens is None:
        cu_seqlens = torch.arange(len(x) + 1, dtype=torch.int32, device=x.device)
    return padded_rows(cu_seqlens, num_decodes, max_seqlen) if len(x) else ()


def _in_use(slots: Tensor, state: Tensor, idle_slot: int) -> tuple[Tensor, Tensor]:
    """The slots [R], with 0 for idle ones, and which are not idle."""
    active = (slots >= 0) & (slots < len(state)) & (slots != idle_slot)
    return (slots * active).long(), active


def _continued(states: Tensor, has_state: Tensor | None, rows: PaddedRows, x: Tensor) -> Tensor:
    states = states.to(state_dtype(x))
    return states if has_state is None else zeroed(states, has_state[rows.sequences] != 0)


def _last_accepted(num_accepted: Tensor, rows: PaddedRows, room: int) -> Tensor:
    """[R, 1]. A device's counts are not checked, and one beyond `room` would reach into the next sequence's row."""
    return (num_accepted[rows.sequences, None] - 1).clamp(0, room - 1).long()


def causal_conv_varlen(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    cu_seqlens: Tensor | None,
    slots: Tensor,
    has_state: Tensor | None,
    num_accepted: Tensor | None,
    idle_slot: int,
    num_decodes: int,
    max_seqlen: int,
    backend: str,
) -> Tensor:
    y, history = x.new_zeros(len(x) + 1, x.shape[1]), weight.shape[1] - 1
    places = torch.arange(state.shape[1], device=x.device)
    for rows in _rows(x, cu_seqlens, num_decodes, max_seqlen):
        own, active = _in_use(slots[rows.sequences], state, idle_slot)
        held, tokens, lengths = state.index_select(0, own), rows.take(x), rows.lengths[:, None]
        count: Tensor | int
        if num_accepted is None:
            earlier, first, count = held[:, :history], lengths, history
        else:  # it keeps the window after the first token, and then each further token
            start = _last_accepted(num_accepted, rows, state.shape[1] - history + 1)
            earlier, first = take_tokens(held, start + places[:history]), torch.ones_like(lengths)
            count = history - 1 + lengths if history else 0
        earlier = _continued(earlier, has_state, rows, x)
        rows.put(y, zeroed(causal_conv(tokens, weight, bias, state=earlier, silu=silu, backend=backend)[0], active))
        inputs = torch.cat([earlier, tokens.to(earlier.dtype)], dim=1)
        latest = take_tokens(inputs, (first + places).clamp(max=inputs.shape[1] - 1)).to(state.dtype)
        write_back(state, torch.where((places < count)[..., None], latest, held), own, active & (rows.lengths > 0))
    return y[:-1]


def ssd_varlen(
    x: Tensor,
    state: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    dt_min: float,
    dt_max: float,
    cu_seqlens: Tensor | None,
    slots: Tensor,
    has_state: Tensor | None,
    num_accepted: Tensor | None,
    idle_slot: int,
    num_decodes: int,
    max_seqlen: int,
    backend: str,
) -> Tensor:
    y = x.new_zeros(len(x) + 1, *x.shape[1:])
    longest = max_seqlen if num_accepted is None else min(max_seqlen, slots.shape[1])
    for rows in _rows(x, cu_seqlens, num_decodes, longest):
        own = slots[rows.sequences]
        # Each part of the rows leaves its last state in a slot.
        if num_accepted is None:
            source, parts = own, [(slice(None), own)]
        else:
            source = take_tokens(own, _last_accepted(num_accepted, rows, own.shape[1]))[:, 0]
            parts = [(slice(t, t + 1), own[:, t]) for t in range(len(rows.steps))]
        source, active = _in_use(source, state, idle_slot)
        ssm = _continued(state.index_select(0, source), has_state, rows, x)
        xs, dts, Bs, Cs = map(rows.take, (x, dt, B, C))
        outputs = []
        for part, target in parts:
            real, operands = rows.real[:, part], (xs[:, part], dts[:, part], A, Bs[:, part], Cs[:, part], D)
            output, ssm = ssd(
                *operands, dt_bias=dt_bias, dt_mask=real, dt_limit=(dt_min, dt_max), state=ssm, backend=backend
            )
            target, is_kept = _in_use(target, state, idle_slot)
            write_back(state, ssm.to(state.dtype), target, active & is_kept & real[:, 0])
            outputs.append(output)
        rows.put(y, zeroed(torch.cat(outputs, dim=1), active))
    return y[:-1]
