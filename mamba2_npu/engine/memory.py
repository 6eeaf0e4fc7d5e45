"""How an engine divides a device's free memory."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from ..backends import native_kernel
from ..backends.memory import DoesNotFit, free_bytes, size_text
from ..backends.portable.attention import MOST_GATHERED
from ..backends.precision import lacks_bf16
from ..decoder import models
from ..decoder.cache import PAGE_SIZE
from ..decoder.decoder import Decoder
from ..quantization import is_vocabulary
from .graphs import device_width
from .prefixes import entry_bytes
from .verifier import CPU_SIZES, DEVICE_SIZES

DEFAULT_MAX_BATCH = 8
DEFAULT_KV_CACHE_BYTES = 4 * 2**30
MOST_SCORED_ROWS = 256  # bounds the logits that a prompt's logprobs hold at once
MOST_PADDED_CHUNKS = 3  # a device pads a step's prompts to the longest, and then they fill at most this many chunks
_CPU_CHUNK = 256
_DEVICE_CHUNKS = (2048, 1024, 512, 256, 128, 64, 32)
_TYPICAL_TOKENS = 2048
_CACHED_STATES = 32
_CACHE_BYTES = range(2**20, 2**30)
# Estimates of the bytes that a step holds at once, for each value of:
_LAYER_BYTES = 48  # a token in the widest layer
_SCORING_BYTES = 12  # a prompt token's logits
_SAMPLING_BYTES = 48  # an answer's logits
_STATE_COPIES = 4  # of one layer's state, for each sequence
# A device's attention leaves a decoded token's fp32 result for each head and span of keys, and joins them later.
_SPAN_TOKENS = 512
_SPAN_STATISTICS = 16  # values beside the head's own
_GRAPH_COPIES = 2  # beside a step without a graph: the widest graph, and all the narrower ones before it
# The portable attention copies keys and values out of their pages instead.
_GATHERED_COPIES = 4  # of the keys or the values
_MASK_BYTES = 6  # for each query and key
# Without a fused attention, torch also holds the keys, the values and the scores in fp32.
_UNFUSED_COPIES, _UNFUSED_BYTES = 10, 22
_DRAFTS_SHARE = 16  # passes that verify drafts may take one in this many of the spare bytes
SCRATCH_BYTES = 10 * 2**20  # what the scan's cores hold, however narrow the model is


class Limits(NamedTuple):
    """The arguments of `Engine` that take memory. None leaves one to `Footprint.plan`."""

    max_batch: int = DEFAULT_MAX_BATCH
    piece_length: int | None = None
    cache_bytes: int | None = None
    kv_cache_bytes: int | None = None

    def check(self, model: nn.Module, free: int) -> None:
        """Raise `DoesNotFit` unless these fit in `free` bytes. The model may be on the meta device."""
        Footprint.of(model, Decoder(model)).plan(self, free)

    def plan(self, model: nn.Module) -> "Plan":
        """For a loaded model."""
        decoder = Decoder(model)
        return Footprint.of(model, decoder).plan(self, free_bytes(decoder.device))

    def plan_with_head(self, model: nn.Module, mtp: nn.Module, plain: "Plan") -> "Plan | None":
        """With a head for multi-token prediction. None unless requests keep `plain`'s pieces and longest length."""
        decoder = Decoder(model, mtp=mtp)
        own, both = Footprint.of(model, Decoder(model)), Footprint.of(model, decoder)
        if (longest := own.max_length(plain)) is None:
            return None
        limits, free = self._replace(piece_length=plain.piece_length), free_bytes(decoder.device)
        if free is None and self.kv_cache_bytes is None:
            limits = limits._replace(kv_cache_bytes=plain.kv_cache_bytes // own.page * both.page)
        try:
            plan = both.plan(limits, free)
        except DoesNotFit:
            return None
        return plan if plan.verified_rows and both.max_length(plan) == longest else None


def _gathers(decoder: Decoder) -> bool:
    """Whether a layer takes the portable attention on a device. Before a model is loaded, that is not known."""
    if decoder.device.type in ("cpu", "meta"):
        return False
    for spec in decoder.specs:
        if spec.per_page:
            pages = spec.per_page["values"].empty(1, decoder.device)
            query, key = pages.new_empty(1, *spec.queries), pages[:, :, 0]
            table = pages.new_empty(1, 1, dtype=torch.int32)
            args = query, key, key, pages, pages, table, table[0], table[0], 1.0, 1, 1
            if native_kernel("paged_attention", args, decoder.device.type, decoder.backend) is None:
                return True
    return False


class Plan(NamedTuple):
    """verified_rows: the most tokens of a pass with drafts."""

    max_batch: int
    piece_length: int
    cache_bytes: int
    kv_cache_bytes: int
    verified_rows: int = 0


@dataclass
class Footprint:
    """A model's bytes beside its weights.

    slot, page: of one in the `Cache`. entry: of a cached prefix, without its pages. largest_state, largest_page: one
    tensor's share of a slot and of a page. width: the most values that one layer makes of a token.
    attended_page: what one layer's attention holds for a decoded token, for each page of the widest block table.
    gathering_heads: the most query heads, if attention is the portable one. is_unfused: whether the chip then has no
    fused attention. mixers: how many layers have a state.
    """

    slot: int
    page: int
    entry: int
    largest_state: int
    largest_page: int
    width: int
    vocab_size: int
    max_positions: int | None
    attended_page: int = 0
    gathering_heads: int = 0
    is_unfused: bool = False
    mixers: int = 0

    @classmethod
    def of(cls, model: nn.Module, decoder: Decoder) -> "Footprint":
        states = [each.bytes for spec in decoder.specs for each in spec.per_slot.values()]
        pages = [each.bytes for spec in decoder.specs for each in spec.per_page.values()]
        top_k = getattr(model.config, "num_experts_per_tok", None) or 1
        width = max(
            max(weight.shape[-2:]) * (top_k if ".experts." in name else 1)
            for name, weight in model.named_parameters()
            if weight.dim() > 1 and not is_vocabulary(name)
        )
        entry = entry_bytes(sum(states), decoder.hidden_size * decoder.dtype.itemsize)
        largest = max(states, default=0), max(pages, default=0)
        span = max((heads * (size + _SPAN_STATISTICS) for heads, size in (s.queries for s in decoder.specs)), default=0)
        vocab_size, attended = models.vocab_size(model), 4 * span * PAGE_SIZE // _SPAN_TOKENS
        heads = max(spec.queries[0] for spec in decoder.specs) if _gathers(decoder) else 0
        sizes = sum(states), sum(pages), entry, *largest, width, vocab_size
        mixers = sum(bool(spec.per_slot) for spec in decoder.specs)
        return cls(*sizes, decoder.max_positions, attended, heads, lacks_bf16(decoder.device), mixers)

    def _kv_bytes(self, tokens: int) -> int:
        return -(-tokens // PAGE_SIZE) * self.page

    def _step_bytes(self, max_batch: int, chunk_length: int) -> int:
        """An estimate. The decoded rows count twice, since graphs keep memory of their own."""
        token = _LAYER_BYTES * self.width
        row = token + _SAMPLING_BYTES * self.vocab_size + _STATE_COPIES * self.largest_state
        scoring = min(chunk_length, MOST_SCORED_ROWS) * _SCORING_BYTES * self.vocab_size
        return SCRATCH_BYTES + 2 * max_batch * row + max(chunk_length * token, scoring)

    def max_length(self, plan: Plan) -> int | None:
        """Of a prompt and its answer together. None without attention."""
        if not self.page:
            return None
        tokens = plan.kv_cache_bytes // self.page * PAGE_SIZE
        return min(tokens, self.max_positions or tokens)

    def _widest_table(self, plan: Plan) -> int:
        return device_width(-(-(self.max_length(plan) or 0) // PAGE_SIZE))

    def _gathered_pages(self, plan: Plan) -> int:
        width = self._widest_table(plan)
        return max(width, min(plan.max_batch * width, MOST_GATHERED // PAGE_SIZE))

    def _gathered_bytes(self, plan: Plan, queries: int) -> int:
        """Of the portable attention, with masks for that many queries of each key."""
        copies, pair = (_UNFUSED_COPIES, _UNFUSED_BYTES) if self.is_unfused else (_GATHERED_COPIES, _MASK_BYTES)
        return self._gathered_pages(plan) * (copies * self.largest_page + pair * PAGE_SIZE * queries)

    def prefill_attention_bytes(self, plan: Plan) -> int:
        """Of one layer, for a piece of each prompt. Our kernels hold nothing that grows with the context."""
        return self._gathered_bytes(plan, plan.piece_length) if self.gathering_heads else 0

    def attention_bytes(self, plan: Plan) -> int:
        """Of one layer in a decode step. Every row takes as much as the longest that the plan allows."""
        if not self.gathering_heads:
            return plan.max_batch * self._widest_table(plan) * self.attended_page
        return self._gathered_bytes(plan, self.gathering_heads)

    def _verifying_bytes(self, plan: Plan) -> int:
        """Each size's graph keeps its logits and its mixers' inputs, and the smaller ones add up to the largest."""
        kept = 2 * 4 * (self.vocab_size + self.mixers * self.width)
        total = plan.verified_rows * (kept + _LAYER_BYTES * self.width + _SAMPLING_BYTES * self.vocab_size)
        if not total or not self.page:
            return total
        return total + _GRAPH_COPIES * self.attention_bytes(plan._replace(max_batch=plan.verified_rows))

    def bytes(self, plan: Plan) -> int:
        """The most that an engine takes."""
        total = plan.max_batch * self.slot + self._step_bytes(plan.max_batch, plan.piece_length) + plan.cache_bytes
        if self.page:
            running = plan.kv_cache_bytes
            if self.max_positions is not None:
                running = min(running, plan.max_batch * self._kv_bytes(self.max_positions))
            # Pages are never given back, so the prefix cache may fill up with them and later with states.
            # While they grow, one of their tensors exists twice.
            total += (running + plan.cache_bytes) // self.page * (self.page + self.largest_page)
            decoding = self.attention_bytes(plan)
            total += _GRAPH_COPIES * decoding + max(decoding, self.prefill_attention_bytes(plan))
        return total + self._verifying_bytes(plan)

    def _least(self, limits: Limits) -> Plan:
        typical = self._kv_bytes(min(_TYPICAL_TOKENS, self.max_positions or _TYPICAL_TOKENS))
        return _filled(limits, Plan(1, _DEVICE_CHUNKS[-1], 0, typical))

    def plan(self, limits: Limits, free: int | None) -> Plan:
        """The limits that were given, and for the others what suits `free` bytes. A CPU has None.

        Of what the least plan leaves, chunks may take a quarter, the prefix cache another, keys and values the rest.
        """
        typical = _CACHED_STATES * (self.entry + self._kv_bytes(_TYPICAL_TOKENS))
        cache_bytes = min(max(typical, _CACHE_BYTES.start), _CACHE_BYTES.stop)
        if free is None:
            return _filled(limits, Plan(1, _CPU_CHUNK, cache_bytes, DEFAULT_KV_CACHE_BYTES, CPU_SIZES[-1]))
        plan = self._least(limits)
        if (spare := free - self.bytes(plan)) < 0:
            raise DoesNotFit(self._refusal(limits, free))
        if limits.piece_length is None:
            choices = (plan._replace(piece_length=length) for length in _DEVICE_CHUNKS)
            plan = next(each for each in choices if self.bytes(each) <= self.bytes(plan) + spare // 4)
        longest = self._kv_bytes(self.max_positions or 0)
        if limits.cache_bytes is None:
            wanted = max(cache_bytes, longest + 4 * self.entry)  # so that the longest chat keeps its last turn
            size = self._largest(plan, "cache_bytes", 0, wanted, self.bytes(plan) + spare // 4)
            plan = plan._replace(cache_bytes=size if size >= self.entry else 0)
        wanted = max(plan.max_batch * longest or DEFAULT_KV_CACHE_BYTES, plan.kv_cache_bytes)

        def with_drafts(rows: int) -> Plan:
            rest = plan._replace(verified_rows=rows)
            if limits.kv_cache_bytes is not None or not self.page:
                return rest
            return rest._replace(
                kv_cache_bytes=self._largest(rest, "kv_cache_bytes", plan.kv_cache_bytes, wanted, free)
            )

        # Also without speculation, so that turning it off changes no limit.
        plans = (with_drafts(rows) for rows in reversed(DEVICE_SIZES))
        return next((each for each in plans if self._verifying_bytes(each) <= spare // _DRAFTS_SHARE), with_drafts(0))

    def _largest(self, plan: Plan, name: str, least: int, most: int, room: int) -> int:
        """The largest value of one limit with which the plan fits in `room` bytes; below `least` if there is none."""
        values = range(least, min(most, room) + 1)
        return least - 1 + bisect_left(values, True, key=lambda size: self.bytes(plan._replace(**{name: size})) > room)

    def _refusal(self, limits: Limits, free: int) -> str:
        plan, lowest = self._least(limits), Plan(1, 1, 0, self.page)
        given = {name: value for name, value in limits._asdict().items() if value is not None}
        remedies = [
            f"{name}={size}"
            for name, value in given.items()
            if (size := self._largest(plan, name, getattr(lowest, name), value, free)) >= getattr(lowest, name)
        ]
        if not remedies and self.bytes(self._least(Limits(1))) <= free:
            most = self._largest(self._least(Limits(1)), "max_batch", 1, limits.max_batch, free)
            remedies = [f"max_batch={most} and the other limits left out"]
        asked = ", ".join(f"{name}={value}" for name, value in given.items())
        return (
            f"an engine with {asked} needs {size_text(self.bytes(plan))} beside the weights, and "
            f"{size_text(free)} is free" + (f"; it would fit with {' or '.join(remedies)}" if remedies else "")
        )


def _filled(limits: Limits, defaults: Plan) -> Plan:
    return defaults._replace(**{name: value for name, value in limits._asdict().items() if value is not None})
