"""What the launchers share: how a matrix is dealt out to the cores, and how a kernel is told about a tensor."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

# 16 KiB of fp32, the size from which copies use the memory's bandwidth well. The 183 KiB of unified buffer hold 11.
TILE_ELEMENTS = 4096
MOST_PITCH = 65535  # of the rows that a cube core loads
SUFFIXES = {torch.bfloat16: "bf16", torch.float16: "fp16"}  # of the kernels that have an entry for each

_DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # as in kernels/ascend/common/transfer.h


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def pitch(columns: int) -> int:
    """The elements that a tile's row takes up."""
    return ceil_div(columns, 16) * 16


def dtype_code(tensor: Tensor | None) -> int:
    return 0 if tensor is None else _DTYPE_CODES[tensor.dtype]


def dtype_refusal(args: tuple) -> str | None:
    for value in args:
        if isinstance(value, Tensor) and value.is_floating_point() and value.dtype not in _DTYPE_CODES:
            return f"the kernels take fp32, fp16 and bf16, not {value.dtype}"
    return None


def with_dense_rows(tensor: Tensor) -> Tensor:
    """`tensor`, copied only if its last dimension is not consecutive in memory. Other strides reach the kernel."""
    return tensor if tensor.stride(-1) == 1 or tensor.shape[-1] == 1 else tensor.contiguous()


def as_matrix(activation: Tensor) -> Tensor:
    """`activation` [batch, length, ...], copied only if a cube core cannot load its tokens where they lie."""
    fits = activation.stride(-1) == 1 and 1 <= activation.stride(1) <= MOST_PITCH
    return activation if fits else activation.clone(memory_format=torch.contiguous_format)


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def empty_fp32(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def even_strips(columns: int, widest: int) -> int:
    """The width of the fewest strips, none wider than `widest` (a multiple of 16), that cover `columns` evenly."""
    return min(columns, pitch(ceil_div(columns, ceil_div(columns, widest))))


class Grid(NamedTuple):
    """A matrix cut into strips of columns, and each strip into `parts` runs of rows: `Grid` in common/work.h."""

    rows: int
    columns: int
    strip_width: int
    parts: int

    @property
    def cells(self) -> int:
        return ceil_div(self.columns, self.strip_width) * self.parts

    def blocks(self, cores: int) -> int:
        return min(cores, self.cells)

    def busiest_core_rows(self, cores: int, setup_rows: float = 0) -> float:
        return ceil_div(self.cells, cores) * (ceil_div(self.rows, self.parts) + setup_rows)


@lru_cache(maxsize=1024)
def grid(rows: int, columns: int, strip_width: int, cores: int, setup_rows: float) -> Grid:
    """The grid whose busiest core finishes first, if starting on a cell costs as much as `setup_rows` rows."""
    grids = (Grid(rows, columns, strip_width, parts) for parts in range(1, min(rows, cores) + 1))
    return min(grids, key=lambda candidate: candidate.busiest_core_rows(cores, setup_rows))


def streaming_grid(rows: int, columns: int, cores: int) -> tuple[Grid, int]:
    """For a kernel that treats all elements alike: its grid, and the rows of a tile. Few rows get narrow strips."""
    widest = min(TILE_ELEMENTS, max(512, pitch(ceil_div(rows * columns, cores))))
    cells = grid(rows, columns, even_strips(columns, widest), cores, setup_rows=1)
    return cells, min(ceil_div(rows, cells.parts), TILE_ELEMENTS // pitch(cells.strip_width))
