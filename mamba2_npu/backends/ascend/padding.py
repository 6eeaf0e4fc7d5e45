"""Launches kernels/ascend/padding: flat tokens as one row of chunks, of which each sequence starts one."""

from typing import NamedTuple

from torch import Tensor

from . import runtime
from .sequences import Sequences
from .tiling import dtype_code, empty_fp32, streaming_grid, with_dense_rows


class Chunks(NamedTuple):
    """Each sequence is padded by less than two chunks of `length`, however long the others are."""

    sequences: Sequences
    length: int

    @property
    def rows(self) -> int:
        return (self.sequences.tokens + (self.length - 1) * self.sequences.size) // self.length * self.length

    def take(self, flat: Tensor) -> Tensor:
        """[T, ...] -> [1, rows, ...], with zeros for padding."""
        return self._move(with_dense_rows(flat.flatten(1)), flat.new_empty(1, self.rows, *flat.shape[1:]), True)

    def mask(self) -> Tensor:
        """fp32 [1, rows]: 1 for a token, and 0 for padding."""
        return self._move(None, empty_fp32(self.sequences.state, 1, self.rows), True)

    def put(self, padded: Tensor) -> Tensor:
        """[1, rows, ...] -> [T, ...], with zeros for idle tokens."""
        flat = padded.new_zeros(self.sequences.tokens, *padded.shape[2:])
        self._move(flat.view(len(flat), -1), padded.contiguous(), False)
        return flat

    def _move(self, flat: Tensor | None, padded: Tensor, to_padded: bool) -> Tensor:
        cores = runtime.vector_cores(padded.device)
        cells, tile_rows = streaming_grid(self.rows, padded.numel() // self.rows, cores)
        tiling = [
            *(*cells, *self.sequences.tiling, min(tile_rows, self.length), self.length),
            *(0 if flat is None else flat.stride(0), dtype_code(flat), dtype_code(padded), to_padded),
        ]
        tensors = [flat, padded, self.sequences.cu_seqlens, self.sequences.slots]
        runtime.launch("padding/padding", "move_sequences", cells.blocks(cores), tensors, tiling)
        return padded
