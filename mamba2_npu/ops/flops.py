"""What torch's `FlopCounterMode` counts for each kernel: two operations per multiply-add of its formula."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from ..backends.packing import filled_outputs, in_features

Shape = tuple[int, ...]


def _scan(x: Any, dt: Any, dacs: Any, A: Any, B: Any, *_: Any) -> int:
    """The chunked form's four GEMMs: C against B, their mix with x, and writing and reading the states."""
    (batch, length, heads, headdim), (groups, d_state), size = x, B[2:], min(dt[2], x[1])
    return 2 * batch * length * (size * (groups * d_state + heads * headdim) + 2 * heads * headdim * d_state)


# Each takes its kernel's arguments, with shapes in place of tensors, and how many gradients its backward takes first.
_FORWARDS: dict[str, tuple[Callable[..., int], int]] = {
    "scan": (_scan, 2),
    "fused_scan": (_scan, 2),
    "selective_scan": (lambda x, dt, A, *_: 6 * prod(x) * A[1], 2),  # each state element decays, is written and read
    "causal_conv": (lambda x, weight, *_: 2 * prod(x) * weight[1], 2),
    "chunk_cumsum": (lambda A, dt, *_: 2 * prod(dt), 3),
    "gated_norm": (lambda x, z, weight, *_: prod(x) * ((z is not None) + 4 * (weight is not None)), 1),
}


def _experts(x: Shape, weights: Shape, ids: Shape, *args: Any) -> int:
    (up_lora_down, up_lora_up), (down, scales, down_lora_down, down_lora_up, encoding) = args[2:4], args[6:11]
    inner = down[2] if scales is None else in_features(down, scales, encoding)
    adapters = sum(prod(each[1:]) for each in (up_lora_down, up_lora_up, down_lora_down, down_lora_up) if each)
    return 2 * prod(ids) * (x[1] * inner * (3 if args[13] else 2) + adapters)


def _linears(x: Shape, weights: list[Shape], scales: list[Shape], *_: object) -> int:
    return 2 * prod(x) * sum(map(filled_outputs, scales) if scales else (weight[0] for weight in weights))


def _paged_attention(query: Shape, key: Shape, value: Shape, cache: Shape, _: Shape, tables: Shape, *__: object) -> int:
    """As if each token saw all of its sequence's pages, since the counter has no values."""
    return 4 * prod(query) * tables[1] * cache[2]


def _step(xBC: Shape, dt: Shape, conv: Shape, ssm: Shape, weight: Shape, *_: object) -> int:
    return xBC[0] * (2 * prod(weight) + 4 * prod(ssm[1:]))


# The ops without a gradient. Those that only copy count nothing.
_INFERENCE: dict[str, Callable[..., int]] = {
    "activation": lambda x, other, *_: prod(x) * (1 + (other is not None)),
    "add_rms_norm": lambda x, residual, *_: prod(x) * (5 + (residual is not None)),
    "add_two_rms_norm": lambda x, scale, other, other_scale, residual, *_: prod(x) * (7 + (residual is not None)),
    "causal_conv_varlen": lambda x, state, weight, *_: 2 * prod(x) * weight[1],
    "experts": _experts,
    "linears": _linears,
    "lora": lambda x, down, up, *_: 2 * x[0] * (prod(down) + prod(up)),
    "paged_attention": _paged_attention,
    "rope": lambda query, key, positions, inv_freq, *_: 6 * query[0] * (query[1] + key[1]) * inv_freq[0],
    "route": lambda x, weight, *_: 2 * x[0] * prod(weight),
    "scaled_add": lambda x, scale, gains, other, *_: prod(x) * (1 + (gains is not None) + (other is not None)),
    "ssd_varlen": lambda x, state, *_: 4 * prod(x) * state[3],
    "step": _step,
    "step_varlen": _step,
}


def _register(name: str, count: Callable[..., int], skipped: int = 0, times: int = 1) -> None:
    register_flop_formula(getattr(torch.ops.mamba2_npu, name))(lambda *args, **_: times * count(*args[skipped:]))


def register() -> None:
    for name, (count, gradients) in _FORWARDS.items():
        _register(f"{name}_fwd", count)
        _register(f"{name}_bwd", count, gradients, times=2)
    for name, count in _INFERENCE.items():
        _register(name, count)
    _register("linear_fwd", lambda x, weight, *_: 2 * x[0] * prod(weight))
    _register("linear_bwd", lambda dy, x, weight, need_dx, need_dw, _: 2 * x[0] * prod(weight) * (need_dx + need_dw))
    _register("quantized_linear_fwd", lambda x, packed, scales, bias, outputs, *_: 2 * prod(x) * outputs)
    _register(
        "quantized_linear_bwd",
        lambda dy, packed, scales, encoding, _: 2 * prod(dy) * in_features(packed, scales, encoding),
    )
