"""Launches kernels/ascend/causal_conv. Any batch size, length and width fits, with up to MAX_TAPS taps."""

from torch import Tensor

from . import runtime
from .tiling import (
    TILE_ELEMENTS,
    Grid,
    contiguous,
    dtype_code,
    dtype_refusal,
    empty_fp32,
    even_strips,
    grid,
    pitch,
    with_dense_rows,
)

MAX_TAPS = 64
_FILTER_ELEMENTS = 1024  # taps * channels of a strip


def taps_refusal(weight: Tensor) -> str | None:
    if weight.shape[1] > MAX_TAPS:
        return f"the convolution has {weight.shape[1]} taps; the kernel takes up to {MAX_TAPS}"
    return None


def refusal(kernel: str, args: tuple) -> str | None:
    return dtype_refusal(args) or taps_refusal(args[1 if kernel == "causal_conv_fwd" else 3])


def strip_width(weight: Tensor) -> int:
    """The channels that a core takes at once: up to 256, which are 512 bytes a row in 16-bit types."""
    width, taps = weight.shape
    return even_strips(width, min(256, _FILTER_ELEMENTS // taps // 16 * 16))


def _grid(x: Tensor, weight: Tensor) -> Grid:
    batch, length, width = x.shape
    # A cell starts by transposing its weights and reading the tokens next to it.
    return grid(batch * length, width, strip_width(weight), runtime.vector_cores(x.device), 4 * weight.shape[1])


def conv_tiling(
    cells: Grid, tile_rows: int, x: Tensor, weight: Tensor, bias: Tensor | None, dy: Tensor | None, silu: bool
) -> list[int]:
    """`ConvTiling` in window.h."""
    strides = *x.stride()[:2], *((0, 0) if dy is None else dy.stride()[:2])
    return [*cells, x.shape[1], weight.shape[1], tile_rows, *map(dtype_code, (x, weight, bias)), *strides, silu]


def _launch(
    entry: str,
    cells: Grid,
    inputs: tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, bool],
    others: list[Tensor | None],
    dy: Tensor | None = None,
) -> None:
    x, weight, bias, state, seq_idx, lengths, silu = inputs
    x = with_dense_rows(x)
    tile_rows = min(x.shape[1] + weight.shape[1] - 1, TILE_ELEMENTS // pitch(cells.strip_width))
    tiling = conv_tiling(cells, tile_rows, x, weight, bias, dy, silu)
    tensors = [x, *map(contiguous, (weight, bias, state, seq_idx, lengths)), *others]
    runtime.launch("causal_conv/causal_conv", entry, cells.blocks(runtime.vector_cores(x.device)), tensors, tiling)


def causal_conv_fwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    seq_idx: Tensor | None,
    lengths: Tensor | None,
    silu: bool,
) -> tuple[Tensor, Tensor]:
    width, taps = weight.shape
    y, final_state = x.new_empty(x.shape), empty_fp32(x, x.shape[0], taps - 1, width)
    _launch("causal_conv_fwd", _grid(x, weight), (x, weight, bias, state, seq_idx, lengths, silu), [y, final_state])
    return y, final_state


def causal_conv_bwd(
    dy: Tensor,
    d_final: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    seq_idx: Tensor | None,
    lengths: Tensor | None,
    silu: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    width, taps = weight.shape
    cells = _grid(x, weight)
    dy, dx = with_dense_rows(dy), x.new_empty(x.shape)
    d_weight = empty_fp32(x, cells.parts, taps, width)
    d_bias = None if bias is None else empty_fp32(x, cells.parts, width)
    d_state = None if state is None else empty_fp32(x, *state.shape)
    others = [dy, contiguous(d_final), dx, d_weight, d_bias, d_state]
    _launch("causal_conv_bwd", cells, (x, weight, bias, state, seq_idx, lengths, silu), others, dy)
    return (
        dx,
        empty_fp32(x, width, taps).copy_(d_weight.sum(0).T),
        empty_fp32(x, 0) if d_bias is None else d_bias.sum(0),
        empty_fp32(x, 0) if d_state is None else d_state,
    )
