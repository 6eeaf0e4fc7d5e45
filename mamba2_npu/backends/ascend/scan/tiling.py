"""How the scan's work is cut up. The structs and sizes mirror kernels/ascend/scan/geometry.h."""

from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from ..tiling import TILE_ELEMENTS, ceil_div, dtype_code, even_strips, pitch

TERMS = 4  # per token and head: dt, the log decay, the decay to the chunk's end and that from its start

MAX_CHUNK_LENGTH = TILE_ELEMENTS // 16  # a tile holds 16 columns of a [chunk, chunk] matrix
MAX_HEADDIM = TILE_ELEMENTS // 8  # and 8 tokens of a head
_MAX_SLICES = TILE_ELEMENTS // 16  # and a number from each slice of 16 heads' states
MAX_D_STATE = _MAX_SLICES * TILE_ELEMENTS // MAX_HEADDIM

# What starting on a tile costs, in floats processed: it keeps tiles large unless smaller ones share out better.
_TILE_OVERHEAD = 256


class Geometry(NamedTuple):
    batch: int
    length: int
    heads: int
    headdim: int
    groups: int
    d_state: int
    chunk: int  # tokens in a chunk
    chunks: int
    steps: int  # positions in a row of dt, at least `length`
    dtype: int  # of x, B, C, y and their gradients
    operand_dtype: int  # of what `bmm` takes and gives
    group_heads: int
    group_width: int
    head_rows: int  # tokens of one head in a tile
    run_heads: int  # heads whose per-token terms are transposed together


def geometry(x: Tensor, dt: Tensor, B: Tensor, operand: Tensor) -> Geometry:
    """`operand` is any tensor of the dtype that the products use."""
    batch, length, heads, headdim = x.shape
    groups, d_state = B.shape[2:]
    chunk = min(dt.shape[2], length)
    return Geometry(
        batch=batch,
        length=length,
        heads=heads,
        headdim=headdim,
        groups=groups,
        d_state=d_state,
        chunk=chunk,
        chunks=ceil_div(length, chunk),
        steps=dt.shape[1] * dt.shape[2],
        dtype=dtype_code(x),
        operand_dtype=dtype_code(operand),
        group_heads=heads // groups,
        group_width=heads // groups * headdim,
        head_rows=TILE_ELEMENTS // pitch(headdim) // 8 * 8,
        run_heads=min(16, TILE_ELEMENTS // 2 // pitch(chunk)),
    )


@lru_cache(maxsize=1024)
def _fastest(sizes: range, total: int, depth: int, count: int, cores: int) -> int:
    """The piece size that leaves the busiest core least to do, for `count` things of `total` by `depth` floats."""
    return min(sizes, key=lambda size: ceil_div(count * ceil_div(total, size), cores) * (size * depth + _TILE_OVERHEAD))


def strip_width(chunk: int) -> int:
    """How many columns of a [chunk, chunk] matrix a core takes at a time: a narrow strip needs as many instructions."""
    return even_strips(pitch(chunk), TILE_ELEMENTS // chunk // 16 * 16)


def head_parts(group_heads: int, strips: int, cores: int) -> int:
    """Into how many parts to cut a group's heads. Strips differ in length, so a core should get about six."""
    return max(1, min(ceil_div(6 * cores, strips), group_heads // 4))  # four heads repay reading the scores again


def slice_size(state_size: int, states: int, cores: int) -> int:
    """How many elements of a head's state a core carries through the chunks."""
    return _fastest(
        range(64 * ceil_div(state_size, 64 * _MAX_SLICES), TILE_ELEMENTS + 1, 64), state_size, 1, states, cores
    )


def block_rows(chunk: int, width: int, matrices: int, cores: int) -> int:
    """How many rows of a [chunk, width] matrix a core takes at a time."""
    return _fastest(range(1, min(chunk, TILE_ELEMENTS // pitch(width)) + 1), chunk, pitch(width), matrices, cores)
