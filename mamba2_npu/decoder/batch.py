"""One step's input: the new tokens of several sequences, end to end."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..backends.transfer import upload

IDLE = -1


class Chunk(NamedTuple):
    """A sequence's next tokens, which follow the `context_len` that its slot and its pages have seen.

    block_table: the numbers of its pages, with room for the new tokens. adapter: an id; 0 is none.
    Chunks whose slot is IDLE only fill a batch up. They come last, and their tokens belong to no sequence.
    """

    token_ids: Sequence[int] | NDArray[np.int32]
    slot: int
    context_len: int = 0
    block_table: Sequence[int] = ()
    adapter: int = 0


class Tentative(NamedTuple):
    """Marks a batch in which only each sequence's first token advances its slot, since the others may be wrong.

    num_accepted: int32 [S] of ones, which tells the ops so. replays: each layer with a state adds a function, which
    runs the same inputs once more for another batch's `cu_seqlens` and `slots`, and so advances by some of them.
    """

    num_accepted: Tensor
    replays: list[Callable[["Batch"], object]]


class Batch(NamedTuple):
    """The T tokens of S sequences, as int32 tensors, so that a captured graph can take another step's.

    token_ids, positions, adapter_ids: [T]. cu_seqlens: [S + 1]. slots, context_lens: [S].
    block_tables: [S, most pages]. num_decodes: how many of the first sequences have one token.
    max_seqlen: the most that any has. stepwise: each token must get the bits that a step of its own would give it.
    """

    token_ids: Tensor
    positions: Tensor
    adapter_ids: Tensor
    cu_seqlens: Tensor
    slots: Tensor
    context_lens: Tensor
    block_tables: Tensor
    num_decodes: int
    max_seqlen: int
    stepwise: bool = False
    tentative: Tentative | None = None

    def for_replay(self, advance: Callable[["Batch"], object]) -> Tensor | None:
        """The `num_accepted` for a layer's op. If there is one, `advance` is kept to run that op again."""
        if self.tentative is None:
            return None
        self.tentative.replays.append(advance)
        return self.tentative.num_accepted

    @staticmethod
    def pack(chunks: Sequence[Chunk], width: int) -> NDArray[np.int32]:
        """The tensors' values in one array, so that one copy takes them to a device. width: of `block_tables`."""
        token_ids, slots, context_lens, block_tables, adapters = zip(*chunks, strict=True)
        lengths = list(map(len, token_ids))
        values = [token for ids in token_ids for token in ids]
        values += [start + t for start, length in zip(context_lens, lengths, strict=True) for t in range(length)]
        values += [adapter for adapter, length in zip(adapters, lengths, strict=True) for _ in range(length)]
        real_lengths = (0 if slot == IDLE else length for slot, length in zip(slots, lengths, strict=True))
        values += [*accumulate(real_lengths, initial=0), *slots, *context_lens]
        packed = np.zeros(len(values) + len(chunks) * width, np.int32)
        packed[: len(values)] = values
        for row, table in enumerate(block_tables):
            start = len(values) + row * width
            packed[start : start + len(table)] = table
        return packed

    @classmethod
    def unpack(cls, packed: Tensor, lengths: Sequence[int], width: int) -> "Batch":
        """Views of what `pack` gave for chunks of these lengths."""
        tokens, count = sum(lengths), len(lengths)
        ids, positions, adapters, bounds, slots, context_lens, tables = packed.split(
            [tokens, tokens, tokens, count + 1, count, count, count * width]
        )
        decodes = next((index for index, length in enumerate(lengths) if length != 1), count)
        tables = tables.view(count, width)
        return cls(ids, positions, adapters, bounds, slots, context_lens, tables, decodes, max(lengths))

    @classmethod
    def of(cls, chunks: Sequence[Chunk], device: torch.device) -> "Batch":
        width = max(len(chunk.block_table) for chunk in chunks)
        packed = upload(cls.pack(chunks, width), device)
        return cls.unpack(packed, [len(chunk.token_ids) for chunk in chunks], width)
