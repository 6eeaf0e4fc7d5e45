"""How a kernel is told about flat tokens and the slots of their states: `Sequences` in common/sequences.h."""

from typing import NamedTuple

from torch import Tensor

from .tiling import contiguous, dtype_code, with_dense_rows


class Sequences(NamedTuple):
    """The arguments of the `varlen` ops. state: [slots, inputs or heads, ...], of which each part is contiguous.

    longest: the most tokens of one sequence. room: of how many of a speculative step's the state is kept.
    """

    state: Tensor
    tokens: int
    cu_seqlens: Tensor | None
    slots: Tensor | None
    has_state: Tensor | None = None
    num_accepted: Tensor | None = None
    idle_slot: int = -1
    longest: int = 1
    room: int = 1

    def dense(self) -> "Sequences":
        """With the layouts that a kernel reads. Slots may be any column of a table."""
        slots = self.slots if self.slots is None or self.slots.dim() == 1 else with_dense_rows(self.slots)
        cu_seqlens, has_state, num_accepted = map(contiguous, (self.cu_seqlens, self.has_state, self.num_accepted))
        return self._replace(cu_seqlens=cu_seqlens, slots=slots, has_state=has_state, num_accepted=num_accepted)

    @property
    def size(self) -> int:
        return self.tokens if self.cu_seqlens is None else len(self.cu_seqlens) - 1

    @property
    def is_plain_step(self) -> bool:
        return self.cu_seqlens is None and self.has_state is None

    @property
    def tensors(self) -> list[Tensor | None]:
        return [self.cu_seqlens, self.slots, self.has_state, self.num_accepted]

    @property
    def tiling(self) -> list[int]:
        slots = len(self.state), self.idle_slot, 0 if self.slots is None else self.slots.stride(0)
        return [
            self.size,
            self.tokens,
            self.longest,
            *slots,
            dtype_code(self.state),
            *self.state.stride()[:2],
            self.room,
        ]


def slot_arguments(sequences: Sequences | None) -> tuple[list[Tensor | None], list[int]]:
    """The tensors and the tiling of a chunked scan's `SlotWalk`, which an ordinary scan does without."""
    if sequences is None:
        return [None] * 4, [0] * 10
    return [sequences.state, *sequences.tensors[:3]], sequences.tiling
