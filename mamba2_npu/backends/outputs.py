"""Each kernel's outputs, uninitialised. These are the ops' fake kernels, and the CPU kernels write into them."""

from typing import Any

import torch
from torch import Tensor

from .packing import filled_outputs, in_features
from .precision import new_gradient, state_dtype


def _like(value: Tensor) -> Tensor:
    return value.new_empty(value.shape)


def chunk_cumsum_fwd(A: Tensor, dt: Tensor, *_: Any) -> tuple[Tensor, ...]:
    batch, chunks, length, heads = dt.shape
    return tuple(dt.new_empty((batch, chunks, rows, heads), dtype=state_dtype(dt)) for rows in (length, length, 1))


def chunk_cumsum_bwd(*args: Any) -> tuple[Tensor, ...]:
    A, dt, dt_bias = args[3:6]
    return new_gradient(A, dt), _like(dt), new_gradient(dt_bias, dt)


def causal_conv_fwd(x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return _like(x), x.new_empty((x.shape[0], weight.shape[1] - 1, x.shape[2]), dtype=state_dtype(x))


def causal_conv_bwd(*args: Any) -> tuple[Tensor, ...]:
    x, weight, bias, state = args[2:6]
    return _like(x), new_gradient(weight, x), new_gradient(bias, x), new_gradient(state, x)


def scan_fwd(x: Tensor, dt: Tensor, dacs: Tensor, A: Tensor, B: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return _like(x), x.new_empty((x.shape[0], *x.shape[2:], B.shape[3]), dtype=state_dtype(x))


def scan_bwd(*args: Any) -> tuple[Tensor, ...]:
    x, dt, dacs, A, B, C, D, state = args[2:10]
    dA, dD, d_state = (new_gradient(operand, x) for operand in (A, D, state))
    return _like(x), _like(dt), _like(dacs), dA, _like(B), _like(C), dD, d_state


def selective_scan_fwd(x: Tensor, dt: Tensor, A: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return _like(x), x.new_empty((x.shape[0], *A.shape), dtype=state_dtype(x))


def selective_scan_bwd(*args: Any) -> tuple[Tensor, ...]:
    x, dt, A, B, C, D, z, dt_bias, state = args[2:11]
    dA, dD, d_bias, d_state = (new_gradient(operand, x) for operand in (A, D, dt_bias, state))
    dz = new_gradient(None, x) if z is None else _like(x)
    return _like(x), _like(dt), dA, _like(B), _like(C), dD, dz, d_bias, d_state


def gated_norm_fwd(x: Tensor, *_: Any) -> Tensor:
    return _like(x)


def gated_norm_bwd(dy: Tensor, x: Tensor, z: Tensor | None, weight: Tensor | None, *_: Any) -> tuple[Tensor, ...]:
    return _like(x), new_gradient(None, x) if z is None else _like(x), new_gradient(weight, x)


def linear_fwd(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]))


def linear_bwd(dy: Tensor, x: Tensor, weight: Tensor, need_dx: bool, need_dweight: bool) -> tuple[Tensor, ...]:
    return x.new_empty(x.shape if need_dx else (0,)), x.new_empty(weight.shape if need_dweight else (0,))


def quantized_linear_fwd(
    x: Tensor, packed: Tensor, scales: Tensor, bias: Tensor | None, outputs: int, encoding: int
) -> Tensor:
    return x.new_empty((x.shape[0], outputs))


def quantized_linear_bwd(dy: Tensor, packed: Tensor, scales: Tensor, encoding: int) -> Tensor:
    return dy.new_empty((dy.shape[0], in_features(packed.shape, scales.shape, encoding)))


def step(xBC: Tensor, dt: Tensor, conv_state: Tensor, ssm_state: Tensor, *_: Any) -> Tensor:
    return xBC.new_empty((xBC.shape[0], ssm_state.shape[1] * ssm_state.shape[2]))


step_varlen = step


def _like_first(x: Tensor, *_: object) -> Tensor:
    return _like(x)


activation = causal_conv_varlen = experts = paged_attention = replace_columns = ssd_varlen = _like_first


def causal_attention_fwd(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return _like(query), query.new_empty(query.shape[:3], dtype=state_dtype(query))


def causal_attention_bwd(dy: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, ...]:
    return _like(query), _like(key), _like(value)


def rope(query: Tensor, key: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return _like(query), _like(key)


def route(x: Tensor, weight: Tensor, bias: Tensor | None, top_k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape = x.shape[0], top_k
    return x.new_empty(shape, dtype=state_dtype(x)), x.new_empty(shape, dtype=torch.int32)


def add_rms_norm(x: Tensor, *args: object) -> tuple[Tensor, Tensor]:
    residual_in_fp32 = args[4]
    return _like(x), x.new_empty(x.shape, dtype=state_dtype(x) if residual_in_fp32 else x.dtype)


def add_two_rms_norm(x: Tensor, *args: object) -> tuple[Tensor, Tensor]:
    return add_rms_norm(x, *args[2:])


def linears(x: Tensor, weights: list[Tensor], scales: list[Tensor]) -> list[Tensor]:
    widths = [filled_outputs(each.shape) for each in scales] or [weight.shape[0] for weight in weights]
    return [x.new_empty((x.shape[0], width)) for width in widths]


def lora(x: Tensor, down: Tensor, up: Tensor, base: Tensor, *_: object) -> Tensor:
    return _like(base)


def scaled_add(x: Tensor, scale: float, gains: Tensor | None, other: Tensor | None, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def concat(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty((left.shape[0], left.shape[1] + right.shape[1]))


def embedding(
    ids: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    encoding: int,
    outputs: int,
    new_ids: Tensor | None,
    new_rows: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    width = weight.shape[1] if scales is None else in_features(weight.shape, scales.shape, encoding)
    return ids.new_empty((ids.shape[0], width), dtype=dtype)


def activation_bwd(dy: Tensor, x: Tensor, other: Tensor | None, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(0 if other is None else x.shape)
