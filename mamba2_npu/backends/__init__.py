"""The choice of back end for each kernel call.

A back end is a package with one function per kernel, and:
    unavailable() -> why it cannot run on this machine at all, or None
    refusal(kernel, args) -> why it cannot run this call, or None
    describe() -> lines for `mamba2-npu info`
    graph_capture(device) -> what makes its graphs
One whose kernels may lose to torch's ops also has:
    fastest(kernel, args) -> the function that `auto` runs
One that has several ways to run a decoder's op, each within its limits, also has:
    offered(kernel, args) -> the function that takes this call, or None
Where a native back end has no kernel for one of the decoder's ops, that op's portable form runs on it.
"""

import inspect
import os
import threading
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from . import portable
from .graphs import Capture, refuse_capture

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


def graph_capture(device: torch.device) -> Capture | None:
    """What makes graphs on this device, if it has them. On a CPU, they need `runs_on_cpu_kernels`."""
    return load(NATIVE_FOR_DEVICE.get(device.type, "portable")).graph_capture(device)


# The thread that forked still counts on OpenMP threads that stayed in the parent, and would wait for them for ever.
_this_thread = threading.local()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_this_thread, "has_forked", True))


def release_threads() -> None:
    """End the OpenMP threads that wait for this thread's next parallel op, which will start them again.

    Once a process has more such threads than cores, OpenMP puts all of them to sleep after every op, and waking them
    takes up to half the time of another thread's small ops.
    """
    if not getattr(_this_thread, "has_forked", False):
        load("cpu").release_threads()


def native_kernel(kernel: str, args: Sequence[Any], device_type: str, backend: str) -> Callable[..., Any] | None:
    """A native back end's function for this call, or None. Only `auto` falls back; a named back end raises."""
    native, reason = NATIVE_FOR_DEVICE.get(device_type), None
    if native is None or backend not in ("auto", native):
        reason = None if backend == "portable" else f"the tensors are on a {device_type!r} device"
    elif hasattr(module := load(native), "offered") and (run := module.offered(kernel, args)) is not None:
        return run
    elif hasattr(module, kernel):
        if backend == "auto" and hasattr(module, "fastest"):
            return module.fastest(kernel, args)
        if (reason := module.unavailable() or module.refusal(kernel, args)) is None:
            return getattr(module, kernel)
    if reason is not None and backend != "auto":
        raise RuntimeError(f"backend={backend!r} cannot run {kernel}: {reason}")
    refuse_capture(f"no native kernel takes this call of {kernel}")
    return None


def select(kernel: str, args: Sequence[Any], device_type: str, backend: str) -> Callable[..., Any]:
    """The function that runs this call."""
    return native_kernel(kernel, args, device_type, backend) or getattr(portable, kernel)
