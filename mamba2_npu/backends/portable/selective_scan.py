"""Mamba-1's scan, a token at a time within chunks of sqrt(T) tokens, so that few states exist at once."""

import math
import operator
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..precision import new_gradient, state_dtype


def _masked(values: Tensor, dt_mask: Tensor | None) -> Tensor:
    return values if dt_mask is None else values.masked_fill(dt_mask[..., None] == 0, 0)


def _biased(dt: Tensor, dt_bias: Tensor | None) -> Tensor:
    dt = dt.to(state_dtype(dt))
    return dt if dt_bias is None else dt + dt_bias.to(dt.dtype)


def _restarted(state: Tensor, starts: Tensor | None) -> Tensor:
    """Multiplying by zero would let a NaN into the next document."""
    return state if starts is None else state.masked_fill(starts, 0)


class _Chunks:
    """The recurrence's operands in chunks, shaped to broadcast to the states [batch, L, G, W / G, N]."""

    def __init__(self, x: Tensor, steps: Tensor, A: Tensor, B: Tensor, C: Tensor, seq_idx: Tensor | None) -> None:
        self.size, self.groups = math.isqrt(int(x.shape[1])) + 1, B.shape[2]
        self.A = A.to(steps.dtype).reshape(self.groups, -1, A.shape[1])
        self.steps, self.inputs = self.by_channel(steps), self.by_channel(steps * x)
        self.B, self.C = (values.to(steps.dtype)[:, :, :, None].split(self.size, 1) for values in (B, C))
        self.starts: tuple[Tensor | None, ...] = (None,) * len(self.steps)
        if seq_idx is not None:
            starts = seq_idx != torch.cat([seq_idx[:, :1], seq_idx[:, :-1]], dim=1)
            self.starts = starts[:, :, None, None, None].split(self.size, 1)

    def by_channel(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.reshape(*values.shape[:2], self.groups, -1, 1).split(self.size, 1)

    def as_state(self, state: Tensor | None) -> Tensor:
        shape = (self.steps[0].shape[0], *self.A.shape)
        return self.A.new_zeros(shape) if state is None else state.reshape(shape)

    def start(self, chunk: int, t: int) -> Tensor | None:
        return None if (starts := self.starts[chunk]) is None else starts[:, t]

    def operands(self, chunk: int) -> tuple[Tensor | None, Tensor, Tensor, Tensor, Tensor]:
        return self.starts[chunk], self.steps[chunk], self.inputs[chunk], self.A, self.B[chunk]


def _advance(
    starts: Tensor | None, steps: Tensor, inputs: Tensor, A: Tensor, B: Tensor, state: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """A chunk's decays, and the state after each of its tokens."""
    decays, states = (steps * A).exp(), []
    for t, (decay, write) in enumerate(zip(decays.unbind(1), (inputs * B).unbind(1), strict=True)):
        state = torch.addcmul(write, decay, _restarted(state, None if starts is None else starts[:, t]))
        states.append(state)
    return decays, states


def _outputs(
    starts: Tensor | None, steps: Tensor, inputs: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """A chunk's outputs, and its last state."""
    states = _advance(starts, steps, inputs, A, B, state)[1]
    return (torch.stack(states, 1) * C).sum(-1), states[-1]


def selective_scan_fwd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    state: Tensor | None,
    dt_mask: Tensor | None,
    seq_idx: Tensor | None,
    softplus: bool,
    call: Callable[..., tuple[Tensor, Tensor]] = operator.call,
) -> tuple[Tensor, Tensor]:
    """It writes nothing in place, so it is the plain form too. call(function, *arguments) runs each chunk."""
    biased = _masked(_biased(dt, dt_bias), dt_mask)
    chunks = _Chunks(x, _masked(F.softplus(biased), dt_mask) if softplus else biased, A, B, C, seq_idx)
    state, outputs = chunks.as_state(state), []
    for chunk, reader in enumerate(chunks.C):
        y, state = call(_outputs, *chunks.operands(chunk), reader, state)
        outputs.append(y)
    y = torch.cat(outputs, 1).flatten(2)
    if D is not None:
        y = y + x * D.to(y.dtype)
    if z is not None:
        y = y * z * z.to(y.dtype).sigmoid()  # the backward of torch's own SiLU has no forward mode
    return y.to(x.dtype).contiguous(), state.flatten(1, 2).contiguous()


def selective_scan_bwd(
    dy: Tensor,
    d_final: Tensor | None,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    state: Tensor | None,
    dt_mask: Tensor | None,
    seq_idx: Tensor | None,
    softplus: bool,
) -> tuple[Tensor, ...]:
    biased = _biased(dt, dt_bias)
    steps, dtype = _masked(F.softplus(biased) if softplus else biased, dt_mask), biased.dtype
    chunks = _Chunks(x, steps, A, B, C, seq_idx)
    entering = [chunks.as_state(state)]
    for chunk in range(len(chunks.steps) - 1):
        entering.append(_advance(*chunks.operands(chunk), entering[-1])[1][-1])

    d_ungated = dy.to(dtype) if z is None else dy * F.silu(z.to(dtype))
    carried, dA, pieces = chunks.as_state(d_final), torch.zeros_like(chunks.A), []
    for chunk, d_output in reversed(list(enumerate(chunks.by_channel(d_ungated)))):
        decays, after = _advance(*chunks.operands(chunk), entering[chunk])
        states, d_states = torch.stack([entering.pop(), *after], 1), d_output * chunks.C[chunk]
        for t in reversed(range(len(after))):
            carried = _restarted(d_states[:, t].add_(carried) * decays[:, t], chunks.start(chunk, t))
        d_log_decay = _restarted(decays * d_states * states[:, :-1], chunks.starts[chunk])
        dA += (d_log_decay * chunks.steps[chunk]).sum((0, 1))
        y, dC = (states[:, 1:] * chunks.C[chunk]).sum(-1), (states[:, 1:] * d_output).sum(-2)
        d_inputs, dB = (d_states * chunks.B[chunk]).sum(-1), (d_states * chunks.inputs[chunk]).sum(-2)
        pieces.append((y.flatten(2), d_inputs.flatten(2), (d_log_decay * chunks.A).sum(-1).flatten(2), dB, dC))
    y, d_inputs, d_steps, dB, dC = (torch.cat(each[::-1], 1) for each in zip(*pieces, strict=True))

    dx, d_dt = d_inputs * steps, d_steps + d_inputs * x
    d_dt = _masked(d_dt * biased.sigmoid() if softplus else d_dt, dt_mask)
    dD, dz, d_bias, d_state = (new_gradient(None, x) for _ in range(4))
    if D is not None:
        y, dx, dD = y + x * D.to(dtype), dx + d_ungated * D.to(dtype), (d_ungated * x).sum((0, 1))
    if z is not None:
        dz = torch.ops.aten.silu_backward(y * dy, z.to(dtype)).to(x.dtype)
    if dt_bias is not None:
        d_bias = d_dt.sum((0, 1))
    if state is not None:
        d_state = carried.flatten(1, 2)
    dx, d_dt, dB, dC = (values.to(x.dtype) for values in (dx, d_dt, dB, dC))
    return tuple(each.contiguous() for each in (dx, d_dt, dA.flatten(0, 1), dB, dC, dD, dz, d_bias, d_state))
