"""Launches kernels/ascend/step, which work in place on the slots of their states.

The convolution takes sequences of any length, and the scan short ones. Any batch, heads and head size fit.
"""

from torch import Tensor

from . import runtime
from .causal_conv import strip_width, taps_refusal
from .sequences import Sequences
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
MAX_STEP_TOKENS = 16

_USUAL_TAPS, _USUAL_D_STATE = 4, 128  # a decode step of these sizes has entries of its own
_LEAST_ELEMENTS_PER_CORE = 1024  # below that, starting a core costs more than it saves


def refusal(kernel: str, args: tuple) -> str | None:
    d_state = args[3].shape[3]
    if d_state > MAX_D_STATE:
        return f"d_state is {d_state}; the kernel takes up to {MAX_D_STATE}"
    return dtype_refusal(args) or taps_refusal(args[4])


def longest_recurrence(d_state: int) -> int:
    """A sequence's B must fit in one tile."""
    return min(MAX_STEP_TOKENS, TILE_ELEMENTS // pitch(d_state))


def _launch(name: str, blocks: int, tensors: list, sequences: Sequences, is_usual: bool, tiling: list) -> None:
    if is_usual and sequences.is_plain_step:
        runtime.launch(f"step/{name}", f"step_{name}", blocks, [*tensors, sequences.slots], tiling)
    else:
        runtime.launch(f"step/{name}", f"varlen_{name}", blocks, [*tensors, *sequences.tensors], tiling)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, sequences: Sequences, y: Tensor) -> Tensor:
    """x, y: [T, W]. Fills y, which is contiguous, and returns it."""
    (tokens, width), taps, x = x.shape, weight.shape[1], with_dense_rows(x)
    cores = runtime.vector_cores(x.device)
    # Transposing the weights is most of the work for a few tokens, so then each core takes a strip of its own.
    strip = min(strip_width(weight), max(16, ceil_div(tokens * width, cores)))
    cells = grid(tokens, width, strip, cores, setup_rows=3)
    tiling = [
        *(*cells, *sequences.tiling, taps, min(sequences.longest, TILE_ELEMENTS // pitch(strip))),
        *(*map(dtype_code, (x, weight, bias, y)), x.stride(0), silu),
    ]
    tensors = [x, sequences.state, weight.contiguous(), contiguous(bias), y]
    _launch("conv", cells.blocks(cores), tensors, sequences, taps == _USUAL_TAPS, tiling)
    return y


def recur(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    dt_limit: tuple[float, float],
    sequences: Sequences,
    y: Tensor,
    is_A_log: bool = False,
) -> Tensor:
    """x: [T, H * P]. B, C: [T, G * N]. Fills y, which is contiguous, and returns it."""
    heads, headdim, d_state = sequences.state.shape[1:]
    x, dt, B, C = map(with_dense_rows, (x, dt, B, C))
    tiling = [
        *sequences.tiling,
        *(heads, headdim, B.shape[1] // d_state, d_state, min(headdim, TILE_ELEMENTS // pitch(d_state))),
        *map(dtype_code, (x, dt, A, dt_bias, D, y)),
        *(each.stride(0) for each in (x, B, C, dt)),
        *(D is not None and D.dim() == 2, is_A_log, *map(float, dt_limit)),
    ]
    blocks = min(runtime.vector_cores(x.device), ceil_div(y.numel() * d_state, _LEAST_ELEMENTS_PER_CORE))
    tensors = [x, sequences.state, dt, A.contiguous(), B, C, contiguous(D), contiguous(dt_bias), y]
    _launch("scan", blocks, tensors, sequences, d_state == _USUAL_D_STATE, tiling)
    return y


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
    cu_seqlens: Tensor | None = None,
    num_accepted: Tensor | None = None,
    max_seqlen: int = 1,
) -> Tensor:
    """The last three are for `step_varlen`."""
    (tokens, width), inner = xBC.shape, ssm_state.shape[1] * ssm_state.shape[2]
    of_conv, of_scan = (
        Sequences(state, tokens, cu_seqlens, slots, None, num_accepted, longest=max(1, min(max_seqlen, tokens)))
        for state in (conv_state, ssm_state)
    )
    convolved = convolve(xBC, conv_weight, conv_bias, True, of_conv.dense(), empty_fp32(xBC, tokens, width))
    x, B, C = convolved.split([inner, *[(width - inner) // 2] * 2], dim=1)
    y = xBC.new_empty(tokens, inner)
    return recur(x, dt, A_log, B, C, D, dt_bias, (dt_min, dt_max), of_scan.dense(), y, is_A_log=True)
