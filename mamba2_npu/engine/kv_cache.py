"""The keys and values of the running requests' attention layers, within a budget."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

DEFAULT_KV_CACHE_BYTES = 4 * 2**30
GROWTH = 256  # tokens; growing copies the sequence once, while attention reads all of it for every token


class KvShape(NamedTuple):
    """What one token leaves in a model's attention layers. A model without attention has no layers."""

    layers: int = 0
    heads: int = 0
    head_dim: int = 0
    dtype: torch.dtype = torch.float32

    @property
    def token_bytes(self) -> int:
        return self.layers * 2 * self.heads * self.head_dim * self.dtype.itemsize


@dataclass
class KvSequence:
    """One slot's keys and values. Its sizes count tokens."""

    limit: int  # the most that it may come to need
    capacity: int
    length: int = 0
    layers: list[Tensor] = field(default_factory=list)  # keys and values, [2, heads, capacity, head_dim]


class KvCache:
    """Gives each slot memory as its sequence grows.

    Most answers end long before their token limit, so reserving that much would leave slots empty. Memory is instead
    granted only while there is still an order in which all sequences can reach their limits (the banker's algorithm).
    A sequence that is refused waits for others to end, and none is ever dropped.
    """

    def __init__(self, shape: KvShape, max_bytes: int, device: torch.device) -> None:
        self.shape = shape
        self.max_tokens = max_bytes // shape.token_bytes if shape.layers else None
        if self.max_tokens == 0:
            raise ValueError(f"kv_cache_bytes is {max_bytes}; expected at least {shape.token_bytes}, for one token")
        self.bytes = 0
        self.sequences: dict[int, KvSequence] = {}
        self._device = device

    def _is_safe(self, slot: int, capacity: int, limit: int) -> bool:
        if self.max_tokens is None:
            return True
        others = [(each.limit - each.capacity, each.capacity) for at, each in self.sequences.items() if at != slot]
        claims = sorted([*others, (limit - capacity, capacity)])
        free = self.max_tokens - sum(held for _, held in claims)
        for needed, held in claims:
            if needed > free:
                return False
            free += held
        return True

    def admit(self, slot: int, prompt_length: int, limit: int) -> bool:
        """Set aside room for a prompt and the start of its answer, if the budget has it."""
        capacity = min(prompt_length + GROWTH, limit)
        if not self._is_safe(slot, capacity, limit):
            return False
        self.sequences[slot] = KvSequence(limit, capacity)
        self.bytes += capacity * self.shape.token_bytes
        return True

    def _empty(self, capacity: int) -> Tensor:
        shape = self.shape
        return torch.empty(2, shape.heads, capacity, shape.head_dim, dtype=shape.dtype, device=self._device)

    def start(self, slot: int, segments: Sequence[Tensor] = ()) -> None:
        """Allocate an admitted slot, and fill it with a cached prefix's `segments`."""
        sequence = self.sequences[slot]
        sequence.layers = [self._empty(sequence.capacity) for _ in range(self.shape.layers)]
        for segment in segments:
            for layer, saved in zip(sequence.layers, segment, strict=True):
                layer.narrow(2, sequence.length, saved.shape[2]).copy_(saved)
            sequence.length += segment.shape[3]

    def make_room(self, slot: int) -> bool:
        """Whether the slot has room for one more token, after growing if it must and the budget lets it."""
        sequence = self.sequences[slot]
        if sequence.length < sequence.capacity:
            return True
        capacity = min(sequence.capacity + GROWTH, sequence.limit)
        if not self._is_safe(slot, capacity, sequence.limit):
            return False
        for index, layer in enumerate(sequence.layers):  # one at a time, so that only one exists twice
            sequence.layers[index] = self._empty(capacity)
            sequence.layers[index][:, :, : sequence.length] = layer
        self.bytes += (capacity - sequence.capacity) * self.shape.token_bytes
        sequence.capacity = capacity
        return True

    def lengths(self, slots: Sequence[int]) -> list[int]:
        return [self.sequences[slot].length for slot in slots]

    def advance(self, slots: Sequence[int], counts: Sequence[int]) -> None:
        """Count the tokens whose keys and values a forward has added."""
        for slot, count in zip(slots, counts, strict=True):
            self.sequences[slot].length += count

    def save(self, slot: int, earlier: tuple[Tensor, ...] = ()) -> tuple[Tensor, ...]:
        """The slot as segments [layers, 2, heads, T, head_dim]. Only what follows the `earlier` ones is copied."""
        sequence, start = self.sequences[slot], sum(segment.shape[3] for segment in earlier)
        if not sequence.layers:
            return ()
        return *earlier, torch.stack([layer[:, :, start : sequence.length] for layer in sequence.layers])

    def release(self, slot: int) -> None:
        if (sequence := self.sequences.pop(slot, None)) is not None:
            sequence.layers.clear()
            self.bytes -= sequence.capacity * self.shape.token_bytes
