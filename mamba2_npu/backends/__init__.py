"""The choice of back end for each kernel call.

A back end is a package with one function per kernel, and:
    unavailable() -> why it cannot run on this machine at all, or None
    refusal(kernel, args) -> why it cannot run this call, or None
    describe() -> lines for `mamba2-npu info`
One whose kernels may lose to torch's ops also has:
    fastest(kernel, args) -> the function that `auto` runs
"""

import inspect
import os
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from . import portable

NAMES = ("auto", "portable", "cpu", "ascend")
NATIVE_FOR_DEVICE = {"cpu": "cpu", "npu": "ascend"}
CHUNK_LENGTH = {"cpu": 32, "npu": 128}


def chunk_length(device: torch.device, backend: str, head_state_size: int) -> int:
    """The scan's chunk length that suits these kernels; results depend on it only by rounding."""
    if backend == "portable":
        return 64
    if device.type == "cpu" and head_state_size <= 1024:  # the work within a chunk would outweigh that on the state
        return 16
    return CHUNK_LENGTH.get(device.type, 64)


def checked_name(backend: str | None) -> str:
    """`backend`, or the default from MAMBA2_NPU_BACKEND."""
    name = backend if backend is not None else os.environ.get("MAMBA2_NPU_BACKEND") or "auto"
    if name not in NAMES:
        source = "MAMBA2_NPU_BACKEND" if backend is None else "backend"
        raise ValueError(f"{source} is {name!r}; expected one of {', '.join(NAMES)}")
    return name


@cache
def load(name: str) -> ModuleType:
    return import_module(f".{name}", __name__)


@cache
def activation_index(kernel: str) -> int:
    """The position of x or dt, or else of the first argument. Its device, dtype and size stand for the call's."""
    names = inspect.signature(getattr(portable, kernel)).parameters
    return next((index for index, name in enumerate(names) if name in ("x", "dt", "xBC")), 0)


def runs_on_cpu_kernels(device: torch.device, dtype: torch.dtype, backend: str) -> bool:
    """Whether `select` gives the native CPU kernels for such tensors, so that a caller may reach them directly."""
    is_chosen = device.type == "cpu" and backend in ("auto", "cpu")
    return is_chosen and dtype != torch.float64 and not load("cpu").unavailable()


def select(kernel: str, args: Sequence[Any], device_type: str, backend: str) -> Callable[..., Any]:
    """The function that runs this call. Only `auto` falls back; a named back end raises."""
    if backend == "portable":
        return getattr(portable, kernel)
    native = NATIVE_FOR_DEVICE.get(device_type)
    if native is None or backend not in ("auto", native):
        reason = f"the tensors are on a {device_type!r} device"
    else:
        module = load(native)
        if backend == "auto" and hasattr(module, "fastest"):
            return module.fastest(kernel, args)
        reason = module.unavailable() or module.refusal(kernel, args)
        if reason is None:
            return getattr(module, kernel)
    if backend != "auto":
        raise RuntimeError(f"backend={backend!r} cannot run {kernel}: {reason}")
    return getattr(portable, kernel)
