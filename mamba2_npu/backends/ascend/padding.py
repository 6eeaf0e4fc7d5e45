"""Launches kernels/ascend/padding. Any size fits."""

from typing import NamedTuple

from torch import Tensor

from . import runtime
from .tiling import dtype_code, empty_fp32, streaming_grid, with_dense_rows


class Sequences(NamedTuple):
    """R sequences of at most `length` tokens. cu_seqlens [R + 1] and slots [R] are contiguous int32."""

    cu_seqlens: Tensor
    slots: Tensor
    length: int
    slot_count: int
    idle_slot: int

    def take_tokens(self, flat: Tensor) -> Tensor:
        """[T, ...] -> [R, length, ...], with zeros for padding."""
        padded = flat.new_empty(len(self.slots), self.length, *flat.shape[1:])
        return self._move(with_dense_rows(flat.flatten(1)), padded, by_slot=False, to_padded=True)

    def mask(self) -> Tensor:
        """fp32 [R, length]: 1 for a token, and 0 for padding."""
        return self._move(None, empty_fp32(self.slots, len(self.slots), self.length), by_slot=False, to_padded=True)

    def put_tokens(self, flat: Tensor, padded: Tensor) -> None:
        self._move(flat.view(len(flat), -1), padded.contiguous(), by_slot=False, to_padded=False)

    def take_states(self, state: Tensor) -> Tensor:
        """Contiguous [slots, ...] -> fp32 [R, ...]"""
        padded = empty_fp32(state, len(self.slots), *state.shape[1:])
        return self._move(state.view(len(state), -1), padded, by_slot=True, to_padded=True)

    def put_states(self, state: Tensor, padded: Tensor) -> None:
        self._move(state.view(len(state), -1), padded.contiguous(), by_slot=True, to_padded=False)

    def _move(self, flat: Tensor | None, padded: Tensor, by_slot: bool, to_padded: bool) -> Tensor:
        length, cores = 1 if by_slot else self.length, runtime.vector_cores(padded.device)
        rows = len(self.slots) * length
        cells, tile_rows = streaming_grid(rows, padded.numel() // rows, cores)
        tiling = [
            *(*cells, min(tile_rows, length), length),
            *((2**31, 0) if flat is None else (len(flat), flat.stride(0))),
            *map(dtype_code, (flat, padded)),
            *(self.slot_count, self.idle_slot, by_slot, to_padded),
        ]
        tensors = [flat, padded, self.cu_seqlens, self.slots]
        runtime.launch("padding/padding", "move_sequences", cells.blocks(cores), tensors, tiling)
        return padded
