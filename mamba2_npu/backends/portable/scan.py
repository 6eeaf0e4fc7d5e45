"""The chunked scan (state-space duality) and its gradient.

Axes: b batch, c chunk, l token in the chunk, g group, r head in the group, p headdim, n d_state.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ..precision import new_gradient, state_dtype

# Decays stop at exp(-60), far below rounding: smaller ones lead to denormal numbers, which are slow.
_LOG_DECAY_FLOOR = -60.0
# A span's temporaries should stay in a CPU's cache; elsewhere fewer launches matter more.
_SPAN_ELEMENTS_CPU, _SPAN_ELEMENTS_ACCELERATOR = 1 << 21, 1 << 26
_SPAN_CHUNKS = 64  # passing states on costs the square of this


def _lower_triangle(size: int, like: Tensor, diagonal: int = 0) -> Tensor:
    return torch.ones(size, size, dtype=like.dtype, device=like.device).tril(diagonal)


def _decay(log_decay: Tensor) -> Tensor:
    return log_decay.clamp(min=_LOG_DECAY_FLOOR).exp_()


def _pairwise_decay(log_decay: Tensor) -> Tensor:
    """[..., l] -> [..., l, l]: exp of the sum over s < k <= t at [t, s]; 1 above the diagonal."""
    size = log_decay.shape[-1]
    up_to_row = log_decay[..., None, :] * _lower_triangle(size, log_decay)
    return (up_to_row @ _lower_triangle(size, log_decay, -1)).clamp_(min=_LOG_DECAY_FLOOR).exp_()


def _merge_heads(values: Tensor) -> Tensor:
    return rearrange(values, "b c g r l p -> b c g l (r p)")


@dataclass
class _Span:
    """A run of whole chunks, with the terms that the forward and the backward share."""

    x: Tensor  # [b c g r l p]
    dt: Tensor  # [b c g r l]
    dacs: Tensor  # [b c g r l]
    A: Tensor  # [g r 1]
    B: Tensor  # [b c g l n]
    C: Tensor  # [b c g l n]
    documents: Tensor  # [b c l]
    entering_document: Tensor  # [b c 1], that of the token before each chunk

    @cached_property
    def visible(self) -> Tensor:
        """[b c 1 l l]: whether token t sees token s."""
        same_document = self.documents[..., :, None] == self.documents[..., None, :]
        return (same_document * _lower_triangle(self.documents.shape[-1], self.dt))[:, :, None]

    @cached_property
    def decay(self) -> Tensor:
        """[b c g r l l]: from token s to token t."""
        return _pairwise_decay(self.dt * self.A)

    @cached_property
    def mixing(self) -> Tensor:
        """[b c g r l l]: the weight of input s in output t."""
        return self.decay * (self.C @ self.B.mT * self.visible)[:, :, :, None]

    @cached_property
    def decay_to_end(self) -> Tensor:
        """[b c g r l 1]: from each token to the chunk's last."""
        after_token = (self.dt * self.A) @ _lower_triangle(self.dt.shape[-1], self.dt, -1)
        return (_decay(after_token) * self.visible[:, :, :, None, -1])[..., None]

    @cached_property
    def decay_from_start(self) -> Tensor:
        """[b c g r l 1]: from the entering state to each token."""
        return (_decay(self.dacs) * (self.documents == self.entering_document)[:, :, None, None])[..., None]

    @cached_property
    def inputs(self) -> Tensor:
        """[b c g r l p]"""
        return (self.x * self.dt[..., None]).contiguous()

    @cached_property
    def passing(self) -> Tensor:
        """[b g r c+1 c+1]: the weight of the first state (0) and of chunk j's own (j + 1) at each boundary."""
        decay = _pairwise_decay(F.pad(rearrange(self.dacs[..., -1], "b c g r -> b g r c"), (1, 0)))
        documents = torch.cat([self.entering_document[:, :1, 0], self.documents[..., -1]], dim=1)
        same_document = (documents[:, :, None] == documents[:, None, :])[:, None, None]
        return decay * same_document * _lower_triangle(decay.shape[-1], decay)

    def split_heads(self, values: Tensor) -> Tensor:
        return rearrange(values, "b c g l (r p) -> b c g r l p", p=self.x.shape[-1])

    def pass_on(self, weights: Tensor, terms: list[Tensor]) -> Tensor:
        """Weighted sums of c + 1 states, given and returned as [b c g (r p) n]."""
        stacked = torch.cat([rearrange(t, "b c g (r p) n -> b g r c (p n)", p=self.x.shape[-1]) for t in terms], dim=3)
        return rearrange(weights @ stacked, "b g r c (p n) -> b c g (r p) n", p=self.x.shape[-1])

    def boundary_states(self, first: Tensor) -> Tensor:
        """[b 1 g (r p) n] -> [b c+1 g (r p) n]: the state entering each chunk, and the one leaving the last."""
        own_states = _merge_heads(self.inputs * self.decay_to_end).mT @ self.B
        return self.pass_on(self.passing, [first, own_states])


class _Chunks:
    """Cuts token-major tensors into spans, and puts results back together."""

    def __init__(
        self, x: Tensor, dt: Tensor, dacs: Tensor, A: Tensor, B: Tensor, C: Tensor, seq_idx: Tensor | None
    ) -> None:
        batch, self.length, heads, headdim = x.shape
        self.groups, d_state = B.shape[2:]
        self.dtype = state_dtype(x)
        self.x, self.B, self.C = x, B, C
        self.A = A.to(self.dtype).reshape(self.groups, -1, 1)
        if all(isinstance(size, int) for size in x.shape):
            self.size = min(dt.shape[2], self.length)
            count = -(-self.length // self.size)
            budget = _SPAN_ELEMENTS_CPU if x.device.type == "cpu" else _SPAN_ELEMENTS_ACCELERATOR
            per_chunk = max(1, batch * heads * max(self.size, headdim) * max(self.size, d_state))
            stride = max(1, min(_SPAN_CHUNKS, budget // per_chunk))
            self.bounds = [(first, min(first + stride, count)) for first in range(0, count, stride)]
        else:  # an ONNX graph for any length cannot hold a loop over spans
            count, self.size = dt.shape[1:3]
            self.bounds = [(0, count)]

        self.dt = dt.flatten(1, 2)[:, : self.length]
        # The tail's filler repeats the last token's sum and document, so each chunk ends as its last real token does.
        positions = torch.arange(count * self.size, dtype=torch.int32, device=x.device)
        filled = positions.clamp(max=self.length - 1)
        in_spare_chunk = positions - positions % self.size >= self.length
        self.dacs = dacs.flatten(1, 2).index_select(1, filled).masked_fill(in_spare_chunk[:, None], 0)
        if seq_idx is None:
            seq_idx = torch.zeros(batch, self.length, dtype=torch.int32, device=x.device)
        self.documents = seq_idx.index_select(1, filled).unflatten(1, (count, self.size))
        self.entering_document = F.pad(self.documents[:, :, -1:], (0, 0, 1, 0))

    def tokens(self, bounds: tuple[int, int]) -> slice:
        return slice(bounds[0] * self.size, bounds[1] * self.size)

    def _chunked(self, values: Tensor, bounds: tuple[int, int]) -> Tensor:
        """[b T ...] -> [b c l ...], zero-filled."""
        count = bounds[1] - bounds[0]
        part = (values if len(self.bounds) == 1 else values[:, self.tokens(bounds)]).to(self.dtype)
        missing = count * self.size - part.shape[1]
        if not isinstance(missing, int) or missing:
            part = F.pad(part, (0, 0) * (part.dim() - 2) + (0, missing))
        return part.unflatten(1, (count, self.size))

    def by_head(self, values: Tensor, bounds: tuple[int, int]) -> Tensor:
        return rearrange(self._chunked(values, bounds), "b c l (g r) ... -> b c g r l ...", g=self.groups)

    def span(self, bounds: tuple[int, int]) -> _Span:
        B, C = (self._chunked(values, bounds).transpose(2, 3) for values in (self.B, self.C))
        dt, dacs = (self.by_head(values, bounds).contiguous() for values in (self.dt, self.dacs))
        chunks = slice(*bounds)
        documents, entering = self.documents[:, chunks], self.entering_document[:, chunks]
        return _Span(self.by_head(self.x, bounds), dt, dacs, self.A, B, C, documents, entering)

    def store(self, target: Tensor, values: Tensor, bounds: tuple[int, int]) -> None:
        """[b c l ...] into its place in the token-major `target`, without the filler."""
        part = target if len(self.bounds) == 1 else target[:, self.tokens(bounds)]
        part.copy_(values.flatten(1, 2).narrow(1, 0, part.shape[1]).reshape(part.shape))

    def state(self, state: Tensor | None) -> Tensor:
        """[b h p n] -> [b 1 g (r p) n]"""
        if state is None:
            state = self.x.new_zeros(self.x.shape[0], *self.x.shape[2:], self.B.shape[3], dtype=self.dtype)
        return rearrange(state, "b (g r) p n -> b 1 g (r p) n", g=self.groups)

    def public_state(self, state: Tensor) -> Tensor:
        """[b 1 g (r p) n] -> [b h p n], in memory of its own."""
        by_head = rearrange(state, "b 1 g (r p) n -> b (g r) p n", p=self.x.shape[3])
        return by_head.clone(memory_format=torch.contiguous_format)

    def skip(self, D: Tensor) -> Tensor:
        """[h] or [h p] -> [g r 1 p]"""
        return D.to(self.dtype).reshape(*self.A.shape, -1)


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
    chunks = _Chunks(x, dt, dacs, A, B, C, seq_idx)
    y = x.new_empty(x.shape)
    carried = chunks.state(state)
    for bounds in chunks.bounds:
        span = chunks.span(bounds)
        states = span.boundary_states(carried)
        carried = states[:, -1:]
        outputs = span.mixing @ span.inputs
        outputs.addcmul_(span.split_heads(span.C @ states[:, :-1].mT), span.decay_from_start)
        if D is not None:
            outputs.addcmul_(span.x, chunks.skip(D))
        chunks.store(y, outputs.movedim(4, 2), bounds)
    return y, chunks.public_state(carried)


def scan_bwd(
    dy: Tensor,
    d_final: Tensor | None,
    x: Tensor,
    dt: Tensor,
    dacs: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    state: Tensor | None,
    seq_idx: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    chunks = _Chunks(x, dt, dacs, A, B, C, seq_idx)
    entering_states = []
    carried = chunks.state(state)
    for bounds in chunks.bounds:
        states = chunks.span(bounds).boundary_states(carried)
        entering_states.append(states[:, :-1])
        carried = states[:, -1:]

    dx, dB, dC = x.new_empty(x.shape), B.new_empty(B.shape), C.new_empty(C.shape)
    d_dt, d_dacs = dt.new_zeros(dt.shape), dt.new_zeros(dt.shape)
    dA, dD = new_gradient(A, x).zero_(), new_gradient(D, x).zero_()
    d_carried = chunks.state(d_final)
    for bounds in reversed(chunks.bounds):
        span, entering = chunks.span(bounds), entering_states.pop()
        d_outputs = chunks.by_head(dy, bounds).contiguous()

        # Through the states: read by their own chunk's outputs, and passed on to the later chunks.
        d_read = d_outputs * span.decay_from_start
        d_read_merged = _merge_heads(d_read)
        d_states = span.pass_on(span.passing.mT, [d_read_merged.mT @ span.C, d_carried])
        d_carried, d_leaving = d_states[:, :1], d_states[:, 1:]
        d_written = span.split_heads(span.B @ d_leaving.mT) * span.decay_to_end
        d_sums = (d_read * span.split_heads(span.C @ entering.mT)).sum(-1)
        d_chunk_decay = (d_leaving * entering).unflatten(3, (-1, x.shape[3])).sum((-2, -1))
        d_chunk_sum = d_chunk_decay * span.decay_from_start[..., -1, 0]
        last_token = (chunks.length - 1) % chunks.size if bounds == chunks.bounds[-1] else -1
        d_sums[:, :-1, ..., -1] += d_chunk_sum[:, :-1]
        d_sums[:, -1, ..., last_token] += d_chunk_sum[:, -1]

        # Within each chunk.
        d_inputs = (span.mixing.mT @ d_outputs).add_(d_written)
        d_mixing = d_outputs @ span.inputs.mT
        d_scores = (d_mixing * span.decay).sum(3) * span.visible
        d_pair_sums = d_mixing.mul_(span.mixing)
        d_pair_sums[..., -1, :] += (d_written * span.inputs).sum(-1)
        before_token = d_pair_sums @ _lower_triangle(chunks.size, dt, -1).T
        d_log_decay = before_token.mul_(_lower_triangle(chunks.size, dt)).sum(-2)

        dA += (d_log_decay * span.dt).sum((0, 1, 4)).flatten()
        d_steps = (d_inputs * span.x).sum(-1) + d_log_decay * span.A
        d_inputs.mul_(span.dt[..., None])
        if D is not None:
            d_inputs.addcmul_(d_outputs, chunks.skip(D))
            dD += (d_outputs * span.x).sum((0, 1, 4) if D.dim() == 2 else (0, 1, 4, 5)).reshape(D.shape)
        written = _merge_heads(span.inputs * span.decay_to_end)
        chunks.store(dx, d_inputs.movedim(4, 2), bounds)
        chunks.store(dB, (d_scores.mT @ span.C + written @ d_leaving).transpose(2, 3), bounds)
        chunks.store(dC, (d_scores @ span.B + d_read_merged @ entering).transpose(2, 3), bounds)
        chunks.store(d_dt.flatten(1, 2)[:, : chunks.length], d_steps.movedim(4, 2), bounds)
        chunks.store(d_dacs.flatten(1, 2)[:, : chunks.length], d_sums.movedim(4, 2), bounds)

    d_state = new_gradient(None, x) if state is None else chunks.public_state(d_carried)
    return dx, d_dt, d_dacs, dA, dB, dC, dD, d_state
