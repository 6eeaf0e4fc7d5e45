"""Launches kernels/ascend/gated_norm. Any number of rows and groups fits, with groups of up to MAX_GROUP_SIZE.

A group is read once if it has up to 8192 elements in the forward and 5120 in the backward, and else twice.
"""

from torch import Tensor

from . import runtime
from .tiling import (
    TILE_ELEMENTS,
    Grid,
    ceil_div,
    dtype_code,
    dtype_refusal,
    empty_fp32,
    even_strips,
    grid,
    pitch,
    with_dense_rows,
)

MAX_GROUP_SIZE = 16384  # the backward keeps a group's weight gradient in the unified buffer

WIDEST_FORWARD = 8192  # 4 tiles
_WIDEST_BACKWARD = 5120  # 7 tiles
_PIECE = 2048  # of a group that is wider


def refusal(kernel: str, args: tuple) -> str | None:
    weight, _, group_size, _ = args[-4:]
    if weight is not None and group_size > MAX_GROUP_SIZE:
        return f"the norm's groups have {group_size} elements; the kernel takes up to {MAX_GROUP_SIZE}"
    return dtype_refusal(args)


def _grid(x: Tensor, weight: Tensor | None, group_size: int) -> Grid:
    rows, width = x.shape
    strip = even_strips(width, 512) if weight is None else group_size
    return grid(rows, width, strip, runtime.vector_cores(x.device), setup_rows=1)


def _tiling(
    cells: Grid,
    x: Tensor,
    z: Tensor | None,
    weight: Tensor | None,
    dy: Tensor | None,
    eps: float,
    norm_before_gate: bool,
) -> list[int | float]:
    widest = WIDEST_FORWARD if dy is None else _WIDEST_BACKWARD
    tile_cols = cells.strip_width if cells.strip_width <= widest else _PIECE
    tile_rows = max(1, min(ceil_div(cells.rows, cells.parts), TILE_ELEMENTS // pitch(cells.strip_width), 128))
    # A copy takes a whole tile, but for a long row, which leaves less room.
    elements = tile_rows * pitch(tile_cols)
    copy_elements = elements if tile_rows > 1 or (dy is None and elements <= TILE_ELEMENTS) else min(elements, 2048)
    return [
        *cells,
        *(tile_rows, tile_cols, copy_elements),
        *map(dtype_code, (x, z, weight)),
        *(0 if t is None else t.stride(0) for t in (x, z, dy)),
        norm_before_gate and weight is not None,
        *(float(eps), 1 / cells.strip_width),
    ]


def _launch(
    direction: str,
    cells: Grid,
    inputs: tuple[Tensor, Tensor | None, Tensor | None, float, bool],
    dy: Tensor | None,
    outputs: list[Tensor | None],
) -> None:
    x, z, weight, eps, norm_before_gate = inputs
    x, z, dy = with_dense_rows(x), *(None if t is None else with_dense_rows(t) for t in (z, dy))
    tiling = _tiling(cells, x, z, weight, dy, eps, norm_before_gate)
    tensors = [x, z, *([] if weight is None else [weight.contiguous()]), *([] if dy is None else [dy]), *outputs]
    entry = f"{'gate' if weight is None else 'gated_norm'}_{direction}"
    runtime.launch("gated_norm/gated_norm", entry, cells.blocks(runtime.vector_cores(x.device)), tensors, tiling)


def gated_norm_fwd(
    x: Tensor, z: Tensor | None, weight: Tensor | None, eps: float, group_size: int, norm_before_gate: bool
) -> Tensor:
    y = x.new_empty(x.shape)
    _launch("fwd", _grid(x, weight, group_size), (x, z, weight, eps, norm_before_gate), None, [y])
    return y


def add_two_rms_norm(
    x: Tensor,
    x_scale: float,
    other: Tensor | None,
    other_scale: float,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    residual_in_fp32: bool,
    round_input: bool,
) -> tuple[Tensor, Tensor]:
    """For rows of up to WIDEST_FORWARD."""
    x, addends = with_dense_rows(x), [None if t is None else with_dense_rows(t) for t in (other, residual)]
    y, total = x.new_empty(x.shape), empty_fp32(x, *x.shape) if residual_in_fp32 else x.new_empty(x.shape)
    cells = _grid(x, weight, x.shape[1])
    tiling = [
        *_tiling(cells, x, None, weight, None, eps, False),
        dtype_code(total),
        *(0 if t is None else t.stride(0) for t in addends),
        round_input or not residual_in_fp32,
        *(float(x_scale), float(other_scale)),
    ]
    tensors, blocks = [x, *addends, weight.contiguous(), y, total], cells.blocks(runtime.vector_cores(x.device))
    runtime.launch("gated_norm/gated_norm", "add_rms_norm", blocks, tensors, tiling)
    return y, total


def gated_norm_bwd(
    dy: Tensor, x: Tensor, z: Tensor | None, weight: Tensor | None, eps: float, group_size: int, norm_before_gate: bool
) -> tuple[Tensor, Tensor, Tensor]:
    cells, inputs = _grid(x, weight, group_size), (x, z, weight, eps, norm_before_gate)
    dx, dz = x.new_empty(x.shape), empty_fp32(x, 0) if z is None else z.new_empty(z.shape)
    if weight is None:
        _launch("bwd", cells, inputs, dy, [dx, dz])
        return dx, dz, empty_fp32(x, 0)
    d_weight = empty_fp32(x, cells.parts, cells.columns)
    _launch("bwd", cells, inputs, dy, [dx, dz, d_weight])
    return dx, dz, d_weight.sum(0)
