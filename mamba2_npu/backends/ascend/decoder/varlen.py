"""The convolution and the scan over flat tokens, in place on the slots of their states.

The scan of a few tokens for each sequence is one launch. For longer ones, each operand is first cut into chunks.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import portable
from .. import fused_scan, scan
from ..causal_conv import taps_refusal
from ..chunk_cumsum import chunk_cumsum_fwd
from ..offers import Offer
from ..padding import Chunks
from ..samples import CHUNK, NARROW_HEADS, RAGGED, TAPS, TYPICAL, Samples
from ..sequences import Sequences
from ..step import MAX_STEP_TOKENS, convolve, longest_recurrence, recur, step
from ..step import refusal as step_refusal
from ..tiling import dtype_refusal

_DRAFTS = 2  # in the self-check


def _sequences(x: Tensor, state: Tensor, room: int, *arguments: Any) -> Sequences:
    cu_seqlens, slots, has_state, num_accepted, idle_slot, _, max_seqlen = arguments
    longest = max(1, min(max_seqlen, len(x), len(x) if num_accepted is None or room == 1 else room))
    return Sequences(state, len(x), cu_seqlens, slots, has_state, num_accepted, idle_slot, longest, room)


def _conv_sequences(x: Tensor, state: Tensor, weight: Tensor, *rest: Any) -> Sequences:
    return _sequences(x, state, state.shape[1] - weight.shape[1] + 2, *rest[-7:])


def _scan_sequences(x: Tensor, state: Tensor, *rest: Any) -> Sequences:
    slots = rest[-6]
    return _sequences(x, state, slots.shape[1] if slots.dim() == 2 else 1, *rest[-7:])


def _conv(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, *rest: Any) -> Tensor:
    sequences = _conv_sequences(x, state, weight, *rest).dense()
    return convolve(x, weight, bias, silu, sequences, x.new_empty(x.shape))


def _takes_conv(x: Tensor, state: Tensor, weight: Tensor, *rest: Any) -> bool:
    sequences = _conv_sequences(x, state, weight, *rest)
    fits = state.stride(2) == 1 and (sequences.num_accepted is None or sequences.longest <= MAX_STEP_TOKENS)
    return fits and (dtype_refusal((x, state, weight, *rest)) or taps_refusal(weight)) is None


def _recurrence(x: Tensor, state: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *rest: Any) -> Tensor:
    (D, dt_bias), sequences = rest[:2], _scan_sequences(x, state, *rest).dense()
    operands = x.flatten(1), dt, A, B.flatten(1), C.flatten(1), D, dt_bias
    return recur(*operands, rest[2:4], sequences, x.new_empty(x.shape))


def _takes_recurrence(x: Tensor, state: Tensor, *rest: Any) -> bool:
    fits = _scan_sequences(x, state, *rest).longest <= longest_recurrence(state.shape[3])
    return fits and dtype_refusal((x, state, *rest)) is None


def _takes_steps(xBC: Tensor, dt: Tensor, conv_state: Tensor, ssm_state: Tensor, *rest: Any) -> bool:
    fits = min(rest[-1], len(xBC)) <= longest_recurrence(ssm_state.shape[3])
    return fits and step_refusal("step", (xBC, dt, conv_state, ssm_state, *rest)) is None


def _chunked(
    scan_fwd: Callable[..., Any], x: Tensor, state: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *rest: Any
) -> Tensor:
    (D, dt_bias, *limits), chunks = rest[:4], Chunks(_scan_sequences(x, state, *rest).dense(), CHUNK)
    steps = chunks.take(dt).unflatten(1, (-1, CHUNK))
    mask = chunks.mask().view(*steps.shape[:3], 1).expand(steps.shape)
    steps, sums, _ = chunk_cumsum_fwd(A, steps, dt_bias, mask, *limits)
    xs, Bs, Cs = map(chunks.take, (x, B, C))
    return chunks.put(scan_fwd(xs, steps, sums, A, Bs, Cs, D, None, None, sequences=chunks.sequences)[0])


def _takes_chunks(refusal: Callable[..., str | None], x: Tensor, state: Tensor, *rest: Any) -> bool:
    (dt, A, B, _, _, dt_bias), sequences = rest[:6], _scan_sequences(x, state, *rest)
    if dt_bias is None or sequences.cu_seqlens is None or sequences.num_accepted is not None or not sequences.size:
        return False
    steps = torch.empty(1, 1, CHUNK, len(A), device="meta")  # for its shape
    return refusal("scan_fwd", (x[None], steps, steps, A, B[None], dt, state, *rest)) is None


def _takes_fused(x: Tensor, state: Tensor, dt: Tensor, *rest: Any) -> bool:
    return 2 in (x.element_size(), dt.element_size()) and _takes_chunks(fused_scan.refusal, x, state, dt, *rest)


def _each_sequence(
    cu_seqlens: Tensor | None,
    slots: Tensor,
    has_state: Tensor | None,
    num_accepted: Tensor | None,
    idle_slot: int,
    *_: int,
) -> Iterator[tuple[range, list[int], bool, int]]:
    """Of each that is neither idle nor empty: its tokens, its slots, whether it continues, and after which token."""
    bounds = range(len(slots) + 1) if cu_seqlens is None else cu_seqlens.tolist()
    for s, own in enumerate(slots.cpu().reshape(len(slots), -1).tolist()):
        if own[0] not in (-1, idle_slot) and bounds[s] < bounds[s + 1]:
            after = 0 if num_accepted is None else int(num_accepted[s]) - 1
            yield range(bounds[s], bounds[s + 1]), own, has_state is None or bool(has_state[s]), after


def _conv_reference(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, *rest: Any) -> Tensor:
    y, history = x.new_zeros(x.shape), weight.shape[1] - 1
    for tokens, (slot,), continues, after in _each_sequence(*rest):
        own = slice(tokens.start, tokens.stop)
        earlier = state[slot, after : after + history].float() * continues
        y[own] = portable.causal_conv_fwd(x[None, own], weight, bias, earlier[None], None, None, silu)[0][0]
        inputs = torch.cat([earlier, x[own].float()])
        kept = inputs[-history:] if rest[3] is None else inputs[1:]
        state[slot, : len(kept)] = kept.to(state.dtype)
    return y


def _scan_reference(x: Tensor, state: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *rest: Any) -> Tensor:
    (D, dt_bias, dt_min, dt_max), y = rest[:4], x.new_zeros(x.shape)
    for tokens, slots, continues, after in _each_sequence(*rest[4:]):
        carried = state[slots[after]][None].float() * continues
        parts = [slice(tokens.start, tokens.stop)] if len(slots) == 1 else [slice(t, t + 1) for t in tokens]
        for own, slot in zip(parts, slots, strict=False):
            steps = F.pad(dt[own], (0, 0, 0, -len(dt[own]) % CHUNK)).view(1, -1, CHUNK, len(A))
            mask = (torch.arange(steps.shape[1] * CHUNK, device=x.device) < len(dt[own])).float()
            mask = mask.view(1, -1, CHUNK, 1).expand(steps.shape)
            steps, sums, _ = portable.chunk_cumsum_fwd(A, steps, dt_bias, mask, dt_min, dt_max)
            output, carried = portable.scan_fwd(
                x[None, own], steps, sums, A, B[None, own], C[None, own], D, carried, None
            )
            y[own], state[slot] = output[0], carried[0].to(state.dtype)
    return y


def _integers(samples: Samples, values: list) -> Tensor:
    return torch.tensor(values, dtype=torch.int32).to(samples.device)


def _prompts(samples: Samples) -> tuple[int, tuple]:
    """The number of tokens, and one token, a long prompt, an idle one, an empty one and a new one, before padding."""
    longest = samples.sizes.length
    cu_seqlens = _integers(samples, [7, 0, 1, 1 + longest, 4 + longest, 4 + longest, 6 + longest])[1:]
    slots, has_state = _integers(samples, [[3, 1], [5, 1], [0, 1], [1, 1], [4, 0]]).unbind(1)
    return longest + 7, (cu_seqlens, slots, has_state, None, 0, 1, longest)


def _decodes(samples: Samples) -> tuple[int, tuple]:
    return 3, (None, _integers(samples, [[3, 9], [0, 9], [1, 9]])[:, 0], None, None, 0, 0, 1)


def _drafts(samples: Samples, columns: int | slice = slice(None)) -> tuple[int, tuple]:
    cu_seqlens, slots = _integers(samples, [0, 3, 4, 6]), _integers(samples, [[3, 6, 2], [0, 0, 0], [1, 5, 4]])
    return 7, (cu_seqlens, slots[:, columns], None, _integers(samples, [2, 1, 3]), 0, 0, 1 + _DRAFTS)


def _pages(samples: Samples, *shape: int) -> Tensor:
    """Seven slots of a state: the engine's, or with `extras` vLLM's, which are a part of each page."""
    if not samples.sizes.extras:
        return samples.random(7, *shape)
    return samples.random(7, torch.Size(shape).numel() + 24, dtype=samples.dtype)[:, 8:-16].unflatten(1, shape)


def _conv_sample(kind: Callable[[Samples], tuple[int, tuple]], samples: Samples) -> tuple:
    (tokens, sequences), width = kind(samples), samples.conv_width
    weight, bias = samples.random(width, TAPS, dtype=samples.dtype), samples.random(width, dtype=samples.dtype)
    return samples.activation(tokens, width), _pages(samples, TAPS - 1 + _DRAFTS, width), weight, bias, True, *sequences


def _scan_sample(kind: Callable[[Samples], tuple[int, tuple]], samples: Samples) -> tuple:
    (tokens, sequences), (_, _, heads, headdim, groups, d_state, _) = kind(samples), samples.sizes
    x, B, C = samples.activation(tokens, samples.conv_width).split([samples.inner, *[groups * d_state] * 2], dim=1)
    x, B, C = x.unflatten(1, (heads, headdim)), B.unflatten(1, (groups, d_state)), C.unflatten(1, (groups, d_state))
    state, dt = _pages(samples, *samples.state_shape), samples.activation(tokens, heads)
    A, D, dt_bias = -samples.random(heads).exp(), samples.random(heads), samples.random(heads) - 3
    return x, state, dt, A, B, C, D, dt_bias, 1e-3, 1e7, *sequences


def _steps_sample(is_speculative: bool, samples: Samples) -> tuple:
    (tokens, (cu_seqlens, slots, *_)), width, heads = _drafts(samples, 0), samples.conv_width, samples.sizes.heads
    inputs = samples.activation(tokens, width), samples.activation(tokens, heads)
    states = samples.random(4, TAPS - 1, width), samples.random(4, *samples.state_shape)
    conv = samples.random(width, TAPS, dtype=samples.dtype), samples.random(width, dtype=samples.dtype)
    scan = samples.random(heads), samples.random(heads) - 3, samples.random(heads)
    num_accepted = _integers(samples, [1, 1, 1]) if is_speculative else None
    return *inputs, *states, *conv, *scan, slots - 1, 1e-3, 1e7, cu_seqlens, num_accepted, 1 + _DRAFTS


_SMALL = RAGGED._replace(heads=2)
_scan_offer = partial(Offer, reference=_scan_reference, samples=[partial(_scan_sample, _prompts)], updated=(1,))
OFFERS = {
    "causal_conv_varlen": [
        Offer(
            "varlen_conv",
            _conv,
            _conv_reference,
            [partial(_conv_sample, kind) for kind in (_prompts, _decodes, partial(_drafts, columns=0))],
            _takes_conv,
            updated=(1,),
        )
    ],
    "step_varlen": [
        Offer(
            "step_varlen",
            step,
            portable.step_varlen,
            [partial(_steps_sample, is_speculative) for is_speculative in (True, False)],
            _takes_steps,
            updated=(2, 3),
            sizes=(_SMALL, TYPICAL._replace(heads=2)),
        )
    ],
    "ssd_varlen": [
        _scan_offer(
            "varlen_recurrence",
            _recurrence,
            samples=[partial(_scan_sample, kind) for kind in (_decodes, _drafts)],
            takes=_takes_recurrence,
            sizes=(_SMALL, TYPICAL._replace(heads=2)),
        ),
        _scan_offer(
            "varlen_fused_scan", partial(_chunked, fused_scan.fused_scan_fwd), takes=_takes_fused, sizes=(NARROW_HEADS,)
        ),
        _scan_offer(
            "varlen_staged_scan",
            partial(_chunked, scan.scan_fwd),
            takes=partial(_takes_chunks, scan.refusal),
            sizes=(_SMALL,),
        ),
    ],
}
