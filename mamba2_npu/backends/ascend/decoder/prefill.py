"""The convolution and the scan over flat tokens: one launch pads each operand for the ordinary kernels."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import portable
from .. import routing
from ..offers import Offer
from ..padding import Sequences
from ..samples import CHUNK, RAGGED, TAPS, Samples
from ..tiling import ceil_div, dtype_refusal


def _groups(
    state: Tensor,
    cu_seqlens: Tensor,
    slots: Tensor,
    has_state: None,
    num_accepted: None,
    idle_slot: int,
    num_decodes: int,
    max_seqlen: int,
) -> Iterator[Sequences]:
    """The decoded tokens and then the rest, so that no decoded token is padded to a prompt's length."""
    cu_seqlens, slots = cu_seqlens.contiguous(), slots.contiguous()
    for first, last, length in ((0, num_decodes, 1), (num_decodes, len(slots), max_seqlen)):
        if first < last and length:
            yield Sequences(cu_seqlens[first : last + 1], slots[first:last], length, len(state), idle_slot)


def _run(kernel: str, *args: object) -> Any:
    return routing.fastest(kernel, args)(*args)


def _conv(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, *sequences: Any) -> Tensor:
    y = x.new_zeros(x.shape)
    for rows in _groups(state, *sequences):
        lengths = (rows.cu_seqlens[1:] - rows.cu_seqlens[:-1]).clamp(0, rows.length)
        operands = rows.take_tokens(x), weight, bias, rows.take_states(state), None, lengths, silu
        output, final = _run("causal_conv_fwd", *operands)
        rows.put_tokens(y, output)
        rows.put_states(state, final)
    return y


def _scan(
    x: Tensor, state: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, *rest: Any
) -> Tensor:
    (dt_bias, *limits), y = rest[:3], x.new_zeros(x.shape)
    for rows in _groups(state, *rest[3:]):
        chunked = rows._replace(length=ceil_div(rows.length, CHUNK) * CHUNK)
        steps = chunked.take_tokens(dt).unflatten(1, (-1, CHUNK))
        mask = chunked.mask().view(*steps.shape[:3], 1).expand(steps.shape)
        steps, sums, _ = _run("chunk_cumsum_fwd", A, steps, dt_bias, mask, *limits)
        xs, Bs, Cs = map(rows.take_tokens, (x, B, C))
        operands = xs, steps, sums, A, Bs, Cs, D, rows.take_states(state), None
        if 2 in (x.element_size(), dt.element_size()) and routing.fuses_scan(operands, False, True):
            output, final = routing.fused_scan_fwd(*operands)[:2]
        else:
            output, final = _run("scan_fwd", *operands)
        rows.put_tokens(y, output)
        rows.put_states(state, final)
    return y


def _takes(x: Tensor, state: Tensor, *args: object) -> bool:
    """Not the calls that start afresh or take tokens back, which the engine never makes."""
    has_state, num_accepted = args[-5:-3]
    is_plain = has_state is None and num_accepted is None and state.numel() > 0 and state.is_contiguous()
    return is_plain and dtype_refusal((x, state, *args)) is None


def _each_sequence(cu_seqlens: Tensor, slots: Tensor, *_: object) -> Iterator[tuple[slice, slice]]:
    """The tokens and the slot of each one that is neither idle nor empty."""
    for (start, end), slot in zip(pairwise(cu_seqlens.tolist()), slots.tolist(), strict=True):
        if slot >= 0 and start < end:
            yield slice(start, end), slice(slot, slot + 1)


def _conv_reference(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, *rest: Any) -> Tensor:
    y = x.new_zeros(x.shape)
    for tokens, slot in _each_sequence(*rest):
        output, state[slot] = portable.causal_conv_fwd(x[None, tokens], weight, bias, state[slot], None, None, silu)
        y[tokens] = output[0]
    return y


def _scan_reference(x: Tensor, state: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *rest: Any) -> Tensor:
    (D, dt_bias, dt_min, dt_max), y = rest[:4], x.new_zeros(x.shape)
    for tokens, slot in _each_sequence(*rest[4:]):
        steps = F.pad(dt[tokens], (0, 0, 0, -len(dt[tokens]) % CHUNK)).view(1, -1, CHUNK, len(A))
        mask = (torch.arange(steps.shape[1] * CHUNK, device=x.device) < len(dt[tokens])).float()
        mask = mask.view(1, -1, CHUNK, 1).expand(steps.shape)
        steps, sums, _ = portable.chunk_cumsum_fwd(A, steps, dt_bias, mask, dt_min, dt_max)
        xs, Bs, Cs = (each[None, tokens] for each in (x, B, C))
        output, state[slot] = portable.scan_fwd(xs, steps, sums, A, Bs, Cs, D, state[slot], None)
        y[tokens] = output[0]
    return y


def _sequences_sample(samples: Samples) -> tuple[int, tuple]:
    """The number of tokens, and a decoded token, a long prompt, an idle one, an empty one and a short one."""
    longest = samples.sizes.length
    values = torch.tensor(
        [7, 0, 1, 1 + longest, 4 + longest, 4 + longest, 6 + longest, 3, 0, -1, 1, 4], dtype=torch.int32
    )
    _, cu_seqlens, slots = values.to(samples.device).split([1, 6, 5])
    return longest + 7, (cu_seqlens, slots, None, None, -1, 1, longest)


def _conv_sample(samples: Samples) -> tuple:
    (tokens, sequences), width = _sequences_sample(samples), samples.conv_width
    weight, bias = samples.random(width, TAPS, dtype=samples.dtype), samples.random(width, dtype=samples.dtype)
    return samples.activation(tokens, width), samples.random(5, TAPS - 1, width), weight, bias, True, *sequences


def _scan_sample(samples: Samples) -> tuple:
    (tokens, sequences), (_, _, heads, headdim, groups, d_state, _) = _sequences_sample(samples), samples.sizes
    x, B, C = samples.activation(tokens, samples.conv_width).split([samples.inner, *[groups * d_state] * 2], dim=1)
    x, B, C = x.unflatten(1, (heads, headdim)), B.unflatten(1, (groups, d_state)), C.unflatten(1, (groups, d_state))
    state, dt = samples.random(5, *samples.state_shape), samples.activation(tokens, heads)
    A, D, dt_bias = -samples.random(heads).exp(), samples.random(heads), samples.random(heads) - 3
    return x, state, dt, A, B, C, D, dt_bias, 1e-3, 1e7, *sequences


OFFERS = {
    "causal_conv_varlen": [
        Offer(
            "padded_conv",
            _conv,
            _conv_reference,
            [_conv_sample],
            lambda x, state, weight, *rest: state.shape[1] == weight.shape[1] - 1 and _takes(x, state, weight, *rest),
            updated=(1,),
        )
    ],
    "ssd_varlen": [
        Offer(
            "padded_scan",
            _scan,
            _scan_reference,
            [_scan_sample],
            lambda *args: args[7] is not None and _takes(*args),  # dt_bias
            updated=(1,),
            sizes=(RAGGED._replace(heads=2),),
        )
    ],
}
