"""One forward of a hybrid over some of the engine's slots, as its mixers and attention layers see it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from ..backends.cpu import extension
from ..backends.precision import cast
from ..nn.layout import SeqLayout
from ..nn.mixer import MixerParts, decode, prefill
from ..nn.pool import StatePool
from .kv_cache import KvCache

ATTENTION = "mamba2_npu_slots"
_sdpa = AttentionInterface()["sdpa"]


class SlotBatch:
    """Rows that each continue the sequence in their slot of `kv` by `lengths` tokens, padded on the right.

    transformers hands it to the layers as a keyword argument. Each call takes the next layer's states, or its keys and
    values: a module cannot say which layer it is, since Zamba2 uses one attention module in several.
    layout: None for a decode step, which advances `pool` in place at `rows`. A prefill fills `next_states` instead.
    pasts: int32 [B], the sequences' lengths, for a decode step whose attention is the CPU's kernel.
    """

    def __init__(
        self,
        kv: KvCache,
        slots: Sequence[int],
        lengths: Sequence[int],
        pool: StatePool,
        layout: SeqLayout | None = None,
        rows: Tensor | None = None,
        pasts: Tensor | None = None,
    ) -> None:
        self.next_states, self._pasts = StatePool(), pasts
        self._sequences, self._starts = [kv.sequences[slot] for slot in slots], kv.lengths(slots)
        self._lengths, self._pool, self._layout, self._rows = lengths, pool, layout, rows
        self._mixer_calls = self._attention_calls = 0
        self._masks = [self._causal_mask(start, count) for start, count in zip(self._starts, lengths, strict=True)]

    def _causal_mask(self, past: int, count: int) -> Tensor | None:
        """bool [1, 1, count, past + count], or None where attention needs none."""
        if count == 1 or not past:
            return None
        positions = torch.arange(past + count, dtype=torch.int32, device=self._pool[0].ssm.device)
        return (positions <= positions[past:, None])[None, None]

    def positions(self) -> Tensor:
        """[B, T], on the CPU. Padding repeats the last position, so it never passes the model's context."""
        if self._pasts is not None:
            return self._pasts[:, None]
        pasts, counts = torch.tensor([self._starts, self._lengths], device="cpu")
        return pasts[:, None] + torch.arange(max(self._lengths), device="cpu").minimum(counts[:, None] - 1)

    def mix(self, parts: MixerParts, x: Tensor) -> Tensor:
        """The next mixer: [B, T, d] -> [B, T, d]."""
        state = self._pool[self._mixer_calls]
        self._mixer_calls += 1
        if self._layout is None:
            return decode(parts, x[:, 0], state, self._rows)[:, None]
        y, states = prefill(parts, x, self._layout, state)
        self.next_states += states
        return y

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scaling: float | None) -> Tensor:
        """The next attention layer: the new tokens' [B, heads, T, head_dim] -> [B, T, heads, head_dim].

        Each row attends by itself, so nothing is gathered or padded, and no row can affect another.
        """
        layers = [sequence.layers[self._attention_calls] for sequence in self._sequences]
        self._attention_calls += 1
        (batch, heads, width, head_dim), query = query.shape, cast(query, layers[0].dtype)
        if self._pasts is not None:
            y, scale = query.new_empty((batch, heads, head_dim)), head_dim**-0.5 if scaling is None else scaling
            extension.run("attend", (query[:, :, 0], key[:, :, 0], value[:, :, 0], self._pasts, scale, *layers), (y,))
            return y[:, None]

        new, outputs = torch.stack([key, value], dim=1), []
        if width == 1:  # the heads that share a key act as its queries, so each key is read once
            groups = query.reshape(batch, 1, key.shape[1], -1, head_dim)
            for queries, token, held, sequence in zip(groups, new[:, :, :, 0], layers, self._sequences, strict=True):
                held.select(2, sequence.length).copy_(token)
                keys, values = held.narrow(2, 0, sequence.length + 1).chunk(2)
                outputs.append(F.scaled_dot_product_attention(queries, keys, values, scale=scaling))
            return torch.cat(outputs).reshape(batch, 1, heads, head_dim)

        for row, (held, sequence, count) in enumerate(zip(layers, self._sequences, self._lengths, strict=True)):
            held.narrow(2, sequence.length, count).copy_(new[row, :, :, :count])
            keys, values = held.narrow(2, 0, sequence.length + count).chunk(2)
            output, _ = _sdpa(module, query[None, row, :, :count], keys, values, self._masks[row], scaling=scaling)
            outputs.append(F.pad(output, (0, 0, 0, 0, 0, width - count)))
        return torch.cat(outputs)

    def check_complete(self) -> None:
        """A layer that did not come here would have seen no history, so that is an error."""
        expected = len(self._pool), len(self._sequences[0].layers)
        if (self._mixer_calls, self._attention_calls) != expected:
            raise RuntimeError(
                f"the engine ran {self._mixer_calls} mixers and {self._attention_calls} attention layers; expected "
                f"{expected[0]} and {expected[1]}. Use a hook in place of a layer's replaced forward"
            )


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **kwargs: Any
) -> tuple[Tensor, None]:
    return kwargs["slot_batch"].attend(module, query, key, value, kwargs.get("scaling")), None


AttentionInterface.register(ATTENTION, _attention)
