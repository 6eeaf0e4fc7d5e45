"""Launches kernels/ascend/selective_scan, whose states have d_state first, filled up to a multiple of 16."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..precision import new_gradient
from . import runtime
from .sum_parts import sum_parts
from .tiling import ceil_div, contiguous, dtype_code, dtype_refusal, empty_fp32, pitch, with_dense_rows

_SOURCE = "selective_scan/selective_scan"
_STATE_FLOATS, _CHUNK_ROWS = 1024, 128  # as in recurrence.h
_SPAN_CHUNKS = 512  # a longer row costs the backward one more pass over its states
MAX_D_STATE = 64


def refusal(kernel: str, args: tuple) -> str | None:
    d_state = args[2 if kernel == "selective_scan_fwd" else 4].shape[1]
    return (
        f"d_state is {d_state}; the kernel takes up to {MAX_D_STATE}" if d_state > MAX_D_STATE else dtype_refusal(args)
    )


@lru_cache(maxsize=1024)
def _fewest_parts(groups: int, strips: int, cores: int) -> int:
    """Into how many tasks to cut each group's strips, so that the busiest core finishes first."""
    return min(range(1, min(strips, cores) + 1), key=lambda n: ceil_div(groups * n, cores) * ceil_div(strips, n))


def _filled(values: Tensor) -> Tensor:
    missing = -values.shape[-1] % 16
    return F.pad(values, (0, missing)) if missing else values


def _by_state(values: Tensor | None) -> Tensor | None:
    """[..., W, N] -> fp32 [..., N filled up, W]"""
    return None if values is None else _filled(values).mT.float().contiguous()


def _by_channel(values: Tensor, d_state: int) -> Tensor:
    return values[..., :d_state, :].mT.contiguous()


class _Call(NamedTuple):
    """What both kernels take first."""

    tensors: list[Tensor | None]
    sizes: list[int]
    blocks: int
    parts: int
    chunks: int


def _call(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    state: Tensor | None,
    dt_mask: Tensor | None,
    seq_idx: Tensor | None,
    softplus: bool,
) -> _Call:
    x, dt, B, C = map(with_dense_rows, (x, dt, _filled(B), _filled(C)))
    z = None if z is None else with_dense_rows(z)
    (batch, length, groups, d_state), cores = B.shape, runtime.vector_cores(x.device)
    group_size, strip_width, chunk_length = x.shape[2] // groups, _STATE_FLOATS // d_state & -16, _CHUNK_ROWS // d_state
    parts = _fewest_parts(batch * groups, ceil_div(group_size, strip_width), cores)
    sizes = [
        *(batch, length, groups, group_size, d_state, strip_width, chunk_length, parts),
        *(dtype_code(x), dtype_code(D), dtype_code(dt_bias), int(softplus)),
        *(*x.stride()[:2], *dt.stride()[:2], *((0, 0) if z is None else z.stride()[:2])),
        *(*B.stride()[:3], *C.stride()[:3]),
    ]
    tensors = [x, dt, _by_state(A), B, C, contiguous(D), z, contiguous(dt_bias), _by_state(state)]
    tensors += map(contiguous, (dt_mask, seq_idx))
    return _Call(tensors, sizes, min(cores, batch * groups * parts), parts, ceil_div(length, chunk_length))


def selective_scan_fwd(x: Tensor, dt: Tensor, A: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    call = _call(x, dt, A, *others)
    y, last = x.new_empty(x.shape), empty_fp32(x, len(x), pitch(A.shape[1]), len(A))
    runtime.launch(_SOURCE, "selective_scan_fwd", call.blocks, [*call.tensors, y, last], [*call.sizes, 0, 0, 0, 0])
    return y, _by_channel(last, A.shape[1])


def selective_scan_bwd(dy: Tensor, d_final: Tensor | None, *operands: Any) -> tuple[Tensor, ...]:
    x, _, A, B, _, D, z, dt_bias, state = operands[:9]
    call, dy, (batch, length, width), d_state = _call(*operands), with_dense_rows(dy), x.shape, A.shape[1]
    span_chunks = min(call.chunks, _SPAN_CHUNKS)
    spans, state_shape = ceil_div(call.chunks, span_chunks), (batch, pitch(d_state), width)
    scratch = empty_fp32(x, call.blocks, spans + span_chunks, _STATE_FLOATS)
    dx, d_dt, dz = (
        x.new_empty(x.shape),
        x.new_empty(x.shape),
        new_gradient(None, x) if z is None else x.new_empty(x.shape),
    )
    dA, d_first = empty_fp32(x, *state_shape), None if state is None else empty_fp32(x, *state_shape)
    dBC = empty_fp32(x, 2, call.parts, batch, B.shape[2], length, pitch(d_state))
    dD, d_bias = (empty_fp32(x, batch, width) for _ in range(2))
    tensors = [*call.tensors, dy, _by_state(d_final), scratch, dx, d_dt, dA, dBC, dD, dz, d_bias, d_first]
    tiling = [*call.sizes, *dy.stride()[:2], span_chunks, spans]
    runtime.launch(_SOURCE, "selective_scan_bwd", call.blocks, tensors, tiling)
    dB, dC = (each[..., :d_state].transpose(1, 2).contiguous() for each in sum_parts(dBC.unbind(), [x.dtype] * 2))
    dA, dD, d_bias = sum_parts([dA, dD, d_bias])
    dD, d_bias = (new_gradient(None, x) if given is None else each for given, each in ((D, dD), (dt_bias, d_bias)))
    d_first = new_gradient(None, x) if d_first is None else _by_channel(d_first, d_state)
    return dx, d_dt, _by_channel(dA, d_state), dB, dC, dD, dz, d_bias, d_first
