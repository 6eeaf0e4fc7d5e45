"""Launches kernels/ascend/causal_conv/cube_conv.cpp: the convolution of a 16-bit model, with its taps on the cube.

It takes what a prefill or a training step usually asks for, and `causal_conv` takes the rest. `blocks` keeps a call
to that many of the chip's.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from . import runtime
from .causal_conv import conv_tiling
from .sum_parts import sum_parts
from .tiling import (
    MOST_PITCH,
    SUFFIXES,
    Grid,
    as_matrix,
    ceil_div,
    contiguous,
    dtype_refusal,
    empty_fp32,
    grid,
    with_dense_rows,
)

# These mirror the kernel's.
TAPS, _ROWS, _WIDTH, _STRIP, _SLOTS = 4, 192, 64, 16, 4

LEAST_LENGTH = 128  # a tile lies in one row, so shorter rows leave it mostly empty
_SETUP_ROWS = 32  # what a cell's diagonals cost


def refusal(kernel: str, args: Sequence[Any]) -> str | None:
    x, weight, _, state, _, _, silu = args[-7:]
    if x.dtype not in SUFFIXES or weight.shape[1] != TAPS or not silu:
        return f"the cube cores convolve only bf16 and fp16, with {TAPS} taps and SiLU"
    if x.shape[2] % _STRIP or x.shape[2] > MOST_PITCH or x.shape[1] < LEAST_LENGTH:
        return (
            f"the cube cores take up to {MOST_PITCH} channels in {_STRIP}s, and rows of {LEAST_LENGTH} tokens or more"
        )
    if kernel.endswith("bwd") and (state is not None or args[1] is not None):
        return "the cube cores' backward takes neither a state nor the final state's gradient"
    return dtype_refusal(tuple(args))


def _deal(x: Tensor, blocks: int | None) -> tuple[Grid, int]:
    """The cells, and the blocks that take them."""
    batch, length, width = x.shape
    blocks = blocks or runtime.vector_cores(x.device) // 2  # a block is a cube core and two vector cores
    cells = grid(batch * length, width, _WIDTH, blocks, _SETUP_ROWS)
    return cells, cells.blocks(blocks)


def _launch(
    entry: str,
    cells: Grid,
    blocks: int,
    inputs: tuple[Tensor, Tensor, Tensor | None],
    others: Sequence[Tensor | None],
    dy: Tensor | None = None,
) -> None:
    x, weight, bias = inputs
    x, weight_parts = as_matrix(x), 1 if weight.dtype == x.dtype else 3
    diagonals = ceil_div(cells.cells, blocks) * weight_parts * TAPS * _STRIP * _WIDTH
    scratch = x.new_empty(blocks, _SLOTS * 4 * _ROWS * _WIDTH + diagonals)
    tiling = conv_tiling(cells, _ROWS // 2, x, weight, bias, dy, True)
    tensors = [x, weight.contiguous(), contiguous(bias), *others, scratch]
    entry = f"{entry}_{SUFFIXES[x.dtype]}"
    runtime.launch("causal_conv/cube_conv", entry, blocks, tensors, [*tiling, weight_parts, scratch.shape[1]])


def cube_conv_fwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    seq_idx: Tensor | None,
    lengths: Tensor | None,
    silu: bool,
    *,
    blocks: int | None = None,
) -> tuple[Tensor, Tensor]:
    y, final_state = x.new_empty(x.shape), empty_fp32(x, x.shape[0], TAPS - 1, x.shape[2])
    others = [*map(contiguous, (state, seq_idx, lengths)), y, final_state]
    _launch("cube_conv_fwd", *_deal(x, blocks), (x, weight, bias), others)
    return y, final_state


def cube_conv_bwd(
    dy: Tensor,
    d_final: None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: None,
    seq_idx: Tensor | None,
    lengths: Tensor | None,
    silu: bool,
    *,
    blocks: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    width, (cells, blocks) = x.shape[2], _deal(x, blocks)
    dy, dx = with_dense_rows(dy), x.new_empty(x.shape)
    squares = empty_fp32(x, cells.parts, TAPS, _STRIP, width // _STRIP, _STRIP)
    biases = None if bias is None else empty_fp32(x, 2 * cells.parts, width)
    others = [contiguous(seq_idx), contiguous(lengths), dy, dx, squares, biases]
    _launch("cube_conv_bwd", cells, blocks, (x, weight, bias), others, dy)
    squares, *d_bias = sum_parts([squares] if biases is None else [squares, biases])
    d_weight = empty_fp32(x, width, TAPS)
    d_weight.view(-1, _STRIP, TAPS).copy_(squares.diagonal(dim1=1, dim2=3).permute(1, 2, 0))
    return dx, d_weight, d_bias[0] if d_bias else empty_fp32(x, 0), empty_fp32(x, 0)
