"""Traces of a stretch of work, on any device."""

import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from . import backends, upstream


class Steps:
    """Marks the steps of a trace, as ranges named `step 0`, `step 1` and so on."""

    def __init__(self) -> None:
        self._index = 0
        self._range = ExitStack()

    def _open(self) -> None:
        self._range.enter_context(torch.profiler.record_function(f"step {self._index}"))

    def step(self) -> None:
        """End the current step and begin the next."""
        self._range.close()
        self._index += 1
        self._open()


def _has_npu() -> bool:
    return "torch_npu" in sys.modules and torch.get_device_module("npu").is_available()


@contextmanager
def _npu_profiler(folder: Path) -> Iterator[None]:
    profiler = import_module("torch_npu.profiler")
    with profiler.profile(
        activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
        schedule=profiler.schedule(wait=0, warmup=1, active=1, repeat=1),  # an empty warm-up, then the whole block
        experimental_config=upstream.npu_kernel_details(profiler),
        on_trace_ready=profiler.tensorboard_trace_handler(str(folder)),
        record_shapes=True,
    ) as session:
        session.step()
        yield
        torch.get_device_module("npu").synchronize()
        session.step()


def _torch_profiler(folder: Path) -> Any:
    trace = folder / f"{socket.gethostname()}_{os.getpid()}_{time.time_ns()}.pt.trace.json"
    return torch.profiler.profile(on_trace_ready=lambda done: done.export_chrome_trace(str(trace)), record_shapes=True)


@contextmanager
def profile(folder: str | os.PathLike[str], *, dump_arguments: bool = False) -> Iterator[Steps]:
    """Write a trace of the block into `folder`, with a range for each op; `.step()` on the result marks a step.

    With an NPU the trace is torch_npu's, which has the device's timeline too; elsewhere it is torch's.
    dump_arguments: have CANN also write each kernel's arguments, into `folder`/arguments.
    """
    path = Path(folder).expanduser().resolve()
    with ExitStack() as stack:
        if dump_arguments:
            ascend = backends.load("ascend")
            if (reason := ascend.unavailable()) is not None:
                raise RuntimeError(f"dump_arguments needs the Ascend back end: {reason}")
            stack.enter_context(ascend.runtime.dump_arguments(path / "arguments"))
        path.mkdir(parents=True, exist_ok=True)
        if not os.access(path, os.W_OK):  # the profilers would only log this, after all the work
            raise PermissionError(f"cannot write a trace into {path}")
        stack.enter_context(_npu_profiler(path) if _has_npu() else _torch_profiler(path))
        steps = Steps()
        steps._open()
        stack.enter_context(steps._range)
        yield steps
