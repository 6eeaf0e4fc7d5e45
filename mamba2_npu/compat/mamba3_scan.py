"""Mamba-3's recurrence on our scan.

    theta[t] = theta[t - 1] + pi * tanh(angles[t]) * dt[t]            which rotates q[t] and k[t]
    u[t]     = the sum over ranks of outer(v[t], k[t])
    S[t]     = exp(A dt) * (S[t - 1] + (1 - trap) * dt * u[t - 1]) + trap * dt * u[t]
    y[t]     = S[t] @ q[t] + D * v[t]

Without its last term, S is a Mamba2 state whose input arrives one token late. So `ops.ssd` computes that part, and
each token's own term is added afterwards.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..backends.portable.indexing import take_tokens
from ..backends.precision import state_dtype
from ..nn.layout import SeqLayout, positions_in_documents
from ..ops.checks import check_tensor
from ..ops.documents import document_lengths
from .arguments import fastest_chunk

# Between segments the angles are wrapped, so they keep their digits. It also bounds the intermediates.
_SEGMENT = 512
# The scan multiplies its input by its step, so a step of 0 would lose the input.
_SMALLEST_STEP = 1e-12


class Tokens(NamedTuple):
    """q, k: [batch, T, R, G, N]. x: [batch, T, H, P]. angles: [batch, T, H, S], before the tanh.

    log_decay, which is A * dt, dt, and trap, before the sigmoid: [batch, T, H].
    """

    q: Tensor
    k: Tensor
    x: Tensor
    log_decay: Tensor
    dt: Tensor
    trap: Tensor
    angles: Tensor

    def split(self, lengths: list[int]) -> list["Tokens"]:
        return [Tokens(*each) for each in zip(*(values.split(lengths, 1) for values in self), strict=True)]


class State(NamedTuple):
    """angle: [batch, H, S]. ssm: [batch, H, P, N]. The last token's rotated k [batch, R, H, N] and x [batch, H, P]."""

    angle: Tensor
    ssm: Tensor
    k: Tensor
    x: Tensor


class Recurrence(NamedTuple):
    """q_bias, k_bias: [H, R, N]. D: [H]. mimo_x: [H, R, P], which makes each rank's v from x.

    Without mimo_x, neighbouring channels of q and k rotate together. With it, channel i does with i + N / 2.
    """

    q_bias: Tensor
    k_bias: Tensor
    D: Tensor | None
    mimo_x: Tensor | None
    chunk_size: int
    backend: str


def _state_shapes(tokens: Tokens, rows: int) -> list[tuple[int, ...]]:
    (rank, _, d_state), (heads, headdim), angles = tokens.k.shape[2:], tokens.x.shape[2:], tokens.angles.shape[3]
    return [
        (rows, heads, angles),
        (rows, heads, headdim, d_state),
        (rows, rank, heads, d_state),
        (rows, heads, headdim),
    ]


def _by_rank(x: Tensor, weight: Tensor | None) -> Tensor:
    """x [batch, T, H, P] and weight [H, R, P] -> [batch, T, R, H, P]"""
    return x[:, :, None] if weight is None else x[:, :, None] * weight.transpose(0, 1)


def _rotated(values: Tensor, bias: Tensor, cos: Tensor, sin: Tensor, neighbours: bool) -> Tensor:
    """values [batch, T, R, G, N] plus bias [H, R, N], turned by angles [batch, T, 1, H, S] -> [batch, T, R, H, N]"""
    values = (values[..., None, :] + bias.transpose(0, 1).unflatten(1, (values.shape[3], -1))).flatten(3, 4)
    count = cos.shape[-1]
    if neighbours:
        pairs, rest = values.split([2 * count, values.shape[-1] - 2 * count], dim=-1)
        real, imag = pairs.unflatten(-1, (count, 2)).unbind(-1)
        return torch.cat([torch.stack([real * cos - imag * sin, real * sin + imag * cos], -1).flatten(-2), rest], -1)
    real, rest, imag, more = values.split([count, values.shape[-1] // 2 - count] * 2, dim=-1)
    return torch.cat([real * cos - imag * sin, rest, real * sin + imag * cos, more], dim=-1)


def _phases(tokens: Tokens, entering: Tensor, starts: Tensor | None) -> Tensor:
    """theta [batch, T, H, S], which continues `entering` [batch, H, S] and restarts with each document."""
    theta = torch.cat([entering[:, None], math.pi * tokens.angles.tanh() * tokens.dt[..., None]], dim=1).cumsum(1)
    if starts is None:
        return theta[:, 1:]
    first = torch.arange(starts.shape[1], device=starts.device) - positions_in_documents(starts)
    return theta[:, 1:] - take_tokens(torch.cat([torch.zeros_like(theta[:, :1]), theta[:, 1:]], dim=1), first)


def _attend(q: Tensor, k: Tensor, v: Tensor, weights: Tensor) -> Tensor:
    """Within each token, from rank to rank. q, k, v: [batch, T, R, H, ...]. weights: [batch, T, H, R, R]."""
    if q.shape[2] == 1:  # a GEMM for each token and head would be much slower
        return (q * k).sum(-1, keepdim=True) * weights.transpose(2, 3) * v
    return torch.einsum("bthrs,btshp->btrhp", torch.einsum("btrhn,btshn->bthrs", q, k) * weights, v)


def _scan_segment(tokens: Tokens, weights: Recurrence, state: State, layout: SeqLayout) -> tuple[Tensor, State]:
    length, rank = tokens.q.shape[1:3]
    theta = _phases(tokens, state.angle, layout.starts)
    rotation = theta.cos()[:, :, None], theta.sin()[:, :, None], weights.mimo_x is None
    q, k = _rotated(tokens.q, weights.q_bias, *rotation), _rotated(tokens.k, weights.k_bias, *rotation)
    values = _by_rank(torch.cat([state.x[:, None], tokens.x], dim=1), weights.mimo_x)
    v, earlier_v, earlier_k = values[:, 1:], values[:, :-1], torch.cat([state.k[:, None], k[:, :-1]], dim=1)

    # The weights of a token's own input, and of the one before it. An entering state holds its own term already.
    own = tokens.trap.sigmoid() * tokens.dt
    earlier = F.pad(own[:, :-1], (0, 0, 1, 0)) + (-tokens.trap).sigmoid() * tokens.dt
    if layout.starts is not None:
        earlier = earlier.masked_fill(layout.starts[..., None], 0)

    # Each rank is a step of the scan, with an equal share of the token's decay. `passed` is what its input has
    # missed of that decay, and the rest is what its output has yet to see.
    step = (-tokens.log_decay[:, :, None] / rank).clamp(min=_SMALLEST_STEP)
    passed = torch.arange(1, rank + 1, device=step.device, dtype=step.dtype)[:, None]
    documents = None if layout.documents is None else layout.documents.values.repeat_interleave(rank, 1)
    y, ssm = ops.ssd(
        (earlier_v * (earlier[:, :, None] * (-passed * step).exp() / step)[..., None]).flatten(1, 2),
        step.expand(-1, length, rank, -1).flatten(1, 2),
        step.new_full(step.shape[3:], -1),
        earlier_k.flatten(1, 2),
        q.flatten(1, 2),
        softplus=False,
        state=state.ssm,
        seq_idx=documents,
        chunk_size=fastest_chunk(weights.chunk_size * rank, q.device, weights.backend, v.shape[-1] * q.shape[-1]),
        backend=weights.backend,
    )
    y = y.unflatten(1, (length, rank))
    if rank > 1:  # nor has a rank's output seen the inputs of the later ranks
        later = (earlier * tokens.log_decay.exp())[..., None, None] * q.new_ones(rank, rank).triu(1)
        y = y * ((passed - rank) * step).exp()[..., None] + _attend(q, earlier_k, earlier_v, later)
    y = y + _attend(q, k, v, own[..., None, None])
    if weights.D is not None:
        y = y + weights.D[:, None] * v
    ssm = ssm + torch.einsum("brhp,brhn->bhpn", v[:, -1] * own[:, -1, None, :, None], k[:, -1])
    return y, State(theta[:, -1].remainder(2 * math.pi), ssm, k[:, -1], tokens.x[:, -1])


def scan(tokens: Tokens, weights: Recurrence, state: State | None, layout: SeqLayout) -> tuple[Tensor, State]:
    """Returns y [batch, T, R, H, P], before the gate, and the next state, both in fp32.

    It runs in fp32 throughout, because the gradient of the decay is a difference that 16 bits would lose.
    """
    (batch, length), dtype, device = tokens.x.shape[:2], state_dtype(tokens.x), tokens.x.device
    shapes = _state_shapes(tokens, batch)
    state = State(*(torch.zeros(shape, device=device) for shape in shapes)) if state is None else state
    for name, values, shape in zip(State._fields, state, shapes, strict=True):
        check_tensor(f"the {name} state", values, shape, device=device)
    tokens, state = Tokens(*(each.to(dtype) for each in tokens)), State(*(each.to(dtype) for each in state))
    weights = Recurrence(*(each.to(dtype) if isinstance(each, Tensor) else each for each in weights))  # type: ignore[arg-type]
    if not batch or not length:
        return _by_rank(tokens.x, weights.mimo_x), state
    segments = [(tokens, layout)]
    if not torch.compiler.is_compiling() and not torch.jit.is_tracing() and length > _SEGMENT:
        bounds = (*range(0, length, _SEGMENT), length)
        lengths = [min(_SEGMENT, length - start) for start in bounds[:-1]]
        segments = list(zip(tokens.split(lengths), layout.split(bounds), strict=True))
    outputs = []
    with torch.autocast(device.type, enabled=False):
        for segment, each in segments:
            y, state = _scan_segment(segment, weights, State(*map(each.initial, state)), each)
            outputs.append(y)
    return torch.cat(outputs, dim=1), state


def scan_documents(
    tokens: Tokens, weights: Recurrence, state: State | None, cu_seqlens: Tensor
) -> tuple[Tensor, State]:
    """`scan` of one packed row, whose states have a row for each document."""
    if len(tokens.x) != 1:
        raise ValueError(f"cu_seqlens and states were given for a batch of {len(tokens.x)}; expected 1")
    documents = tokens.split(document_lengths(cu_seqlens, tokens.x.shape[1]))
    if state is not None and any(len(each) != len(documents) for each in state):
        raise ValueError(f"the states have {[len(each) for each in state]} rows; expected {len(documents)} in each")
    outputs, states = [], []
    for row, document in enumerate(documents):
        entering = None if state is None else State(*(each[row, None] for each in state))
        y, final = scan(document, weights, entering, SeqLayout())
        outputs.append(y)
        states.append(final)
    return torch.cat(outputs, dim=1), State(*map(torch.cat, zip(*states, strict=True)))


def rank_gates(z: Tensor, mimo_z: Tensor | None, y: Tensor) -> Tensor:
    """z [batch, T, H, P] and mimo_z [H, R, P] -> the gate of y [batch, T, R, H, P], as [batch, T, R, H * P]."""
    return _by_rank(z.to(y.dtype), mimo_z).to(y.dtype).flatten(3)


def sum_ranks(y: Tensor, mimo_o: Tensor | None) -> Tensor:
    """y [batch, T, R, H, P] and mimo_o [H, R, P] -> [batch, T, H, P]"""
    return y[:, :, 0] if mimo_o is None else (y * mimo_o.transpose(0, 1)).sum(2)
