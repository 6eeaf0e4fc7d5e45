"""What torch's `FlopCounterMode` counts for each kernel: two operations per multiply-add of its formula."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from ..backends.packing import GROUP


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


def _register(name: str, count: Callable[..., int], skipped: int = 0, times: int = 1) -> None:
    register_flop_formula(getattr(torch.ops.mamba2_npu, name))(lambda *args, **_: times * count(*args[skipped:]))


def register() -> None:
    for name, (count, gradients) in _FORWARDS.items():
        _register(f"{name}_fwd", count)
        _register(f"{name}_bwd", count, gradients, times=2)
    _register("linear_fwd", lambda x, weight, *_: 2 * x[0] * prod(weight))
    _register("linear_bwd", lambda dy, x, weight, need_dx, need_dw, _: 2 * x[0] * prod(weight) * (need_dx + need_dw))
    _register("quantized_linear_fwd", lambda x, packed, scales, bias, outputs, _: 2 * prod(x) * outputs)
    _register("quantized_linear_bwd", lambda dy, packed, scales, _: 2 * prod(dy) * scales[1] * GROUP)
    _register("step", lambda xBC, dt, conv, ssm, weight, *_: xBC[0] * (2 * prod(weight) + 4 * prod(ssm[1:])))
