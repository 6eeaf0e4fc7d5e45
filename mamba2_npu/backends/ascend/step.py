"""Launches kernels/ascend/step. Any batch, heads and head size fit, with d_state up to MAX_D_STATE."""

from torch import Tensor

from . import runtime
from .causal_conv import strip_width, taps_refusal
from .tiling import (
    TILE_ELEMENTS,
    ceil_div,
    contiguous,
    dtype_code,
    dtype_refusal,
    empty_fp32,
    grid,
    pitch,
    with_dense_rows,
)

MAX_D_STATE = TILE_ELEMENTS  # one channel's state fills a tile

_SOURCE = "step/step"
_LEAST_ELEMENTS_PER_CORE = 1024  # below that, starting a core costs more than it saves


def refusal(kernel: str, args: tuple) -> str | None:
    d_state = args[3].shape[3]
    if d_state > MAX_D_STATE:
        return f"d_state is {d_state}; the kernel takes up to {MAX_D_STATE}"
    return dtype_refusal(args) or taps_refusal(args[4])


def _convolve(xBC: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, slots: Tensor | None) -> Tensor:
    batch, width = xBC.shape
    cores = runtime.vector_cores(xBC.device)
    # Transposing the weights is most of the work for a small batch, so then each core takes a strip of its own.
    strip = min(strip_width(weight), max(16, ceil_div(batch * width, cores)))
    cells = grid(batch, width, strip, cores, setup_rows=3)
    convolved = empty_fp32(xBC, batch, width)
    tensors = [xBC, state, weight.contiguous(), contiguous(bias), slots, convolved]
    tiling = [*cells, len(state), weight.shape[1], *map(dtype_code, (xBC, weight, bias)), xBC.stride(0)]
    runtime.launch(_SOURCE, "step_conv", cells.blocks(cores), tensors, tiling)
    return convolved


def step(
    xBC: Tensor,
    dt: Tensor,
    conv_state: Tensor,
    ssm_state: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    A_log: Tensor,
    dt_bias: Tensor,
    D: Tensor | None,
    slots: Tensor | None,
    dt_min: float,
    dt_max: float,
) -> Tensor:
    slot_count, heads, headdim, d_state = ssm_state.shape
    batch, width = xBC.shape
    slots, dt = contiguous(slots), with_dense_rows(dt)
    convolved = _convolve(with_dense_rows(xBC), conv_state, conv_weight, conv_bias, slots)

    y = xBC.new_empty(batch, heads * headdim)
    groups = (width - heads * headdim) // (2 * d_state)
    tiling = [
        *(batch, slot_count, heads, headdim, groups, d_state, min(headdim, TILE_ELEMENTS // pitch(d_state))),
        *map(dtype_code, (dt, A_log, dt_bias, D, y)),
        dt.stride(0),
        D is not None and D.dim() == 2,
        *(float(dt_min), float(dt_max)),
    ]
    blocks = min(runtime.vector_cores(xBC.device), ceil_div(y.numel() * d_state, _LEAST_ELEMENTS_PER_CORE))
    tensors = [convolved, dt, ssm_state, *map(contiguous, (A_log, dt_bias, D)), slots, y]
    runtime.launch(_SOURCE, "step_scan", blocks, tensors, tiling)
    return y
