"""What runs each call: ATB, one of our kernels, or torch's own op. Only what passed the self-check is used."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import portable
from . import atb, build, runtime
from .machine import Unavailable

LAUNCHERS: dict[str, ModuleType] = {
    kernel: import_module(f".{op}", __package__)
    for op in ("chunk_cumsum", "causal_conv", "scan", "gated_norm", "step")
    for kernel in ([op] if op == "step" else [f"{op}_fwd", f"{op}_bwd"])
}


@cache
def verdicts() -> dict[str, str | None]:
    return build.current().verdicts()


@cache
def unavailable() -> str | None:
    try:
        verdicts()
        runtime.binding()
    except (Unavailable, OSError) as error:
        return str(error)
    return None


def forget() -> None:
    """Look at the build again, after it has been made or checked."""
    verdicts.cache_clear()
    unavailable.cache_clear()


def _strided(values: Sequence[Any]) -> bool:
    return runtime.binding().all_strided.default([value for value in values if isinstance(value, Tensor)])


def _atb_usable(operation: str, *tensors: Tensor | None, dtype: torch.dtype) -> bool:
    return verdicts()[atb.check_name(operation, dtype)] is None and _strided(tensors)


def _atb_takes_norm(x: Tensor, z: Tensor | None, weight: Tensor | None, eps: float, group_size: int, _: bool) -> bool:
    if z is not None or weight is None or group_size != x.shape[1]:
        return False
    return atb.takes_rms_norm(x, weight, eps) and _atb_usable("rms_norm", x, weight, dtype=x.dtype)


def _atb_takes_product(a: Tensor, b: Tensor, bias: Tensor | None, transpose_a: bool, transpose_b: bool) -> bool:
    return atb.takes_product(a, b, bias, transpose_a, transpose_b) and _atb_usable("linear", a, b, bias, dtype=a.dtype)


def refusal(kernel: str, args: Sequence[Any]) -> str | None:
    if kernel.startswith("linear") or (kernel == "gated_norm_fwd" and _atb_takes_norm(*args)):
        return None
    if (failure := verdicts()[kernel]) is not None:
        return f"it failed its self-check: {failure}"
    if any(isinstance(arg, Tensor) and arg.dtype == torch.float64 for arg in args):
        return "the vector cores have no float64"
    if not _strided(args):
        return "a tensor is in one of the chip's private formats"
    return LAUNCHERS[kernel].refusal(kernel, args)


def describe() -> list[str]:
    if unavailable() is not None:
        return []
    return [
        str(build.current().machine),
        *(f"{name}: " + ("passed" if why is None else f"not used: {why}") for name, why in verdicts().items()),
    ]


def gated_norm_fwd(
    x: Tensor, z: Tensor | None, weight: Tensor | None, eps: float, group_size: int, norm_before_gate: bool
) -> Tensor:
    if weight is not None and _atb_takes_norm(x, z, weight, eps, group_size, norm_before_gate):
        return atb.rms_norm(x, weight, eps)
    return LAUNCHERS["gated_norm_fwd"].gated_norm_fwd(x, z, weight, eps, group_size, norm_before_gate)


def linear_fwd(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _atb_takes_product(x, weight, bias, False, True):
        return atb.product(x, weight, bias, False, True)
    return portable.linear_fwd(x, weight, bias)


def linear_bwd(dy: Tensor, x: Tensor, weight: Tensor, need_dx: bool, need_dweight: bool) -> tuple[Tensor, Tensor]:
    def gradient(needed: bool, other: Tensor, transpose: bool) -> Tensor:
        if not needed:
            return x.new_empty(0)
        if _atb_takes_product(dy, other, None, transpose, False):
            return atb.product(dy, other, None, transpose, False)
        return (dy.T if transpose else dy).mm(other)

    return gradient(need_dx, weight, False), gradient(need_dweight, x, True)
