"""The convolution and the scan of flat tokens, against one token at a time in fp64."""

import math

import torch
import torch.nn.functional as F

from mamba2_npu import ops
from tests.ops.decoder.tensors import assert_output, assert_same_or_unused, boundaries, integers, placed, spoil

SLOTS = 13


def in_pages(state, device, transposed=False):
    """As vLLM keeps it: a part of one padded page for each slot. Returns the view, and the rest of the pages."""
    rows = state.mT if transposed else state
    pages = torch.full((len(rows), rows[0].numel() + 24), math.nan, dtype=state.dtype).to(device)
    view = pages[:, 8:-16].unflatten(1, rows.shape[1:]).copy_(rows)
    return view.mT if transposed else view, (pages[:, :8], pages[:, -16:])


class Conv:
    """Its state has room for `drafts` more inputs. transposed: vLLM's layout "DS"."""

    def __init__(self, dtype, drafts=0, width=21, taps=4, bias=True, silu=True, transposed=False):
        self.dtype, self.silu, self.transposed, self.history = dtype, silu, transposed, taps - 1
        self.weight, self.bias = (torch.randn(width, taps) / 2).to(dtype), torch.randn(width) if bias else None
        self.slot_shape, self.shape = (taps - 1 + drafts, width), (width,)

    def draw(self, tokens):
        return [torch.randn(tokens, *self.shape).to(self.dtype)]

    def memory(self, slot):
        """The part of a slot that an ordinary step reads and writes."""
        return slot[: self.history]

    def advance(self, memory, x):
        window = torch.cat([memory, x.double()[None]])
        y = (window * self.weight.double().T).sum(0) + (0 if self.bias is None else self.bias)
        return F.silu(y) if self.silu else y, window[1:]

    def run(self, target, layout, state, tokens, slots, **options):
        x, weight, bias = placed(target, layout, *tokens, self.weight, self.bias)
        slots = slots[:, 0] if slots.dim() == 2 else slots
        return ops.causal_conv_varlen(
            x, state, weight, bias, slots=slots, silu=self.silu, backend=target.backend, **options
        )


class Scan:
    transposed = False

    def __init__(self, dtype, drafts=0, groups=2, heads=6, headdim=5, d_state=19, skip="head", limit=(0.0, math.inf)):
        self.dtype, self.groups, self.limit = dtype, groups, limit
        self.slot_shape, self.shape = (heads, headdim, d_state), (heads, headdim)
        self.A, self.dt_bias = -0.05 - torch.rand(heads), (torch.randn(heads) - 2).to(dtype) if skip else None
        self.D = {"head": torch.randn(heads), "channel": torch.randn(heads, headdim).to(dtype), None: None}[skip]

    def draw(self, tokens):
        heads, headdim, d_state = self.slot_shape
        B, C = torch.randn(2, tokens, self.groups, d_state) / d_state**0.25
        return [each.to(self.dtype) for each in (torch.randn(tokens, heads, headdim), torch.randn(tokens, heads), B, C)]

    def memory(self, slot):
        return slot

    def advance(self, memory, x, dt, B, C):
        B, C = (each.double().repeat_interleave(len(x) // self.groups, 0)[:, None] for each in (B, C))
        dt = F.softplus(dt.double() + (0 if self.dt_bias is None else self.dt_bias)).clamp(*self.limit)[:, None, None]
        memory = memory * (dt * self.A[:, None, None]).exp() + dt * x[..., None] * B
        return (memory * C).sum(-1) + (0 if self.D is None else x.double() * self.D.view(len(x), -1)), memory

    def run(self, target, layout, state, tokens, slots, **options):
        x, dt, B, C, A, D, dt_bias = placed(target, layout, *tokens, self.A, self.D, self.dt_bias)
        options |= dict(slots=slots, dt_bias=dt_bias, dt_limit=self.limit, backend=target.backend)
        return ops.ssd_varlen(x, state, dt, A, B, C, D, **options)


_MIXED = dict(lengths=[1, 1, 1, 0, 2, 37, 6, 5], slots=[4, -1, 2, 9, 12, 1, -1, 7], fresh=(2, 4, 7), num_decodes=3)
_AS_VLLM = dict(lengths=[1, 1, 1, 9, 3], slots=[3, 0, 0, 5, 1], fresh=(4,), idle_slot=0, padding=3, narrow_state=True)
_SPOILT = dict(lengths=[1, 1, 7, 3, 6, 2], slots=[0, 1, 2, 3, 4, 5], spoilt=(0, 3, 5), num_decodes=2)
STEPS = {
    "conv-mixed": dict(layer=Conv, **_MIXED),
    "conv-as-vllm": dict(layer=Conv, **_AS_VLLM, drafts=2, width=32),
    "conv-as-vllm-transposed": dict(layer=Conv, **_AS_VLLM, transposed=True, drafts=2),
    "conv-wide": dict(layer=Conv, lengths=[11, 1], slots=[0, 3], width=531, taps=6, bias=False, silu=False),
    "conv-one-tap": dict(layer=Conv, lengths=[3, 1], slots=[1, 0], taps=1, width=1),
    "conv-spoilt": dict(layer=Conv, **_SPOILT),
    "conv-all-idle": dict(layer=Conv, lengths=[1, 3], slots=[-1, -1]),
    "conv-no-tokens": dict(layer=Conv, lengths=[0], slots=[2]),
    "conv-no-sequences": dict(layer=Conv, lengths=[], slots=[], padding=2),
    "scan-mixed": dict(layer=Scan, **_MIXED),
    "scan-as-vllm": dict(layer=Scan, **_AS_VLLM, headdim=16, d_state=32, skip="channel", limit=(0.05, 0.2)),
    "scan-wide": dict(layer=Scan, lengths=[1, 4, 5], slots=[2, 0, 1], groups=1, heads=19, headdim=33, d_state=40),
    "scan-one-of-each": dict(layer=Scan, lengths=[1, 6], slots=[1, 0], groups=1, heads=1, headdim=1, d_state=1),
    "scan-spoilt": dict(layer=Scan, **_SPOILT, skip=None),
    "scan-all-idle": dict(layer=Scan, lengths=[1, 6], slots=[-1, -1]),
    "scan-no-tokens": dict(layer=Scan, lengths=[0], slots=[2]),
    "scan-no-sequences": dict(layer=Scan, lengths=[], slots=[], padding=2),
}


def check_step(
    target,
    dtype,
    layout,
    layer,
    lengths,
    slots,
    fresh=(),
    spoilt=(),
    idle_slot=-1,
    padding=0,
    num_decodes=0,
    narrow_state=False,
    **sizes,
):
    """All that must not be read holds NaN: unused slots, those of `fresh` sequences, and idle and padding tokens."""
    layer, bounds = layer(dtype, **sizes), boundaries(lengths)
    tokens, state_dtype = layer.draw(sum(lengths) + padding), dtype if narrow_state else torch.float32
    before = torch.full((SLOTS, *layer.slot_shape), math.nan, dtype=state_dtype)
    after, expected = before.double(), torch.zeros(tokens[0].shape, dtype=torch.float64)
    is_unread, is_clean = torch.ones(len(expected), dtype=torch.bool), torch.ones(len(expected), dtype=torch.bool)
    for s, (slot, start, end) in enumerate(zip(slots, bounds[:-1].tolist(), bounds[1:].tolist(), strict=True)):
        is_clean[start:end] = s not in spoilt
        if slot in (-1, idle_slot) or s in spoilt:
            continue
        is_unread[start:end] = False
        memory = layer.memory(before[slot])
        memory = torch.zeros(memory.shape).double() if s in fresh else memory.copy_(torch.randn(memory.shape)).double()
        for t in range(start, end):
            expected[t], memory = layer.advance(memory, *(each[t] for each in tokens))
        layer.memory(after[slot]).copy_(memory)
    for each in tokens:
        spoil(each, is_unread)

    state, gaps = in_pages(before, target.device, layer.transposed)
    has_state = torch.tensor([s not in fresh for s in range(len(slots))]) if fresh else None
    own, bounds, has_state = placed(target, layout, integers(slots), bounds, has_state)
    options = dict(idle_slot=idle_slot, num_decodes=num_decodes, max_seqlen=max(lengths) if num_decodes else None)
    y = layer.run(target, layout, state, tokens, own, cu_seqlens=bounds, has_state=has_state, **options)
    assert y.is_contiguous() and not y.cpu()[is_unread & is_clean].any() and not y.cpu()[~is_clean].isfinite().any()
    assert_output(y.cpu()[is_clean], expected[is_clean], dtype)
    kept = [slot for slot in range(SLOTS) if slot not in [slots[s] for s in spoilt]]
    # A back end may scan 16-bit tokens in their own dtype.
    assert_same_or_unused(state.cpu()[kept], after[kept], dtype if isinstance(layer, Scan) else torch.float64)
    assert all(gap.cpu().isnan().all() for gap in gaps)


DRAFTS = {
    "conv": dict(layer=Conv),
    "conv-transposed": dict(layer=Conv, transposed=True, narrow_state=True, taps=2),
    "conv-one-tap": dict(layer=Conv, taps=1),
    "scan": dict(layer=Scan),
    "scan-narrow-state": dict(layer=Scan, narrow_state=True, headdim=3, d_state=16, skip="channel"),
}


def check_drafts(target, dtype, layout, layer, narrow_state=False, **sizes):
    """A prompt, and then steps of up to five tokens, of which a sequence remembers only those that were accepted."""
    layer, state_dtype = layer(dtype, drafts=4, **sizes), dtype if narrow_state else torch.float32
    state, _ = in_pages(
        torch.full((SLOTS, *layer.slot_shape), math.nan).to(state_dtype), target.device, layer.transposed
    )
    (slots,) = placed(target, layout, integers([[3, 12, 1, 7, 5], [0] * 5, [2, 9, 4, 11, 6]]))
    memories = {s: torch.zeros(layer.memory(state[0]).shape, dtype=torch.float64) for s in (0, 2)}
    # Each round's lengths, and how many of each sequence's tokens are accepted. The second sequence is idle.
    rounds = [([6, 1, 1], [6, 0, 1]), ([5, 1, 3], [5, 0, 1]), ([2, 5, 5], [2, 1, 3]), ([1, 0, 4], [1, 1, 4])]
    options = dict(has_state=torch.zeros(3, dtype=torch.bool).to(target.device))
    for number, (lengths, accepted) in enumerate([*rounds, ([3, 1, 1], [1, 1, 1])]):
        tokens, bounds = layer.draw(sum(lengths)), boundaries(lengths)
        expected = torch.zeros(tokens[0].shape, dtype=torch.float64)
        for s, memory in memories.items():
            for count, t in enumerate(range(bounds[s], bounds[s + 1]), 1):
                expected[t], memory = layer.advance(memory, *(each[t] for each in tokens))
                if count == accepted[s]:
                    memories[s] = memory
        own, bounds = slots if number else slots[:, 0], bounds.to(target.device)
        y = layer.run(target, layout, state, tokens, own, cu_seqlens=bounds, idle_slot=0, **options)
        assert_output(y, expected, dtype)
        options = dict(num_accepted=integers(accepted if number else [1, 1, 0]).to(target.device))
    assert state.cpu()[[0, 8, 10]].isnan().all()
