"""Loading and calling the compiled extension."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from typing import Any

import torch

from .. import outputs

native: Any = None
instruction_set = _failure = ""
is_amd = False
try:
    # torch is loaded already, so the extension binds to torch's OpenMP runtime and shares its threads.
    native = import_module("._native", __package__)
    instruction_set, is_amd = native.INSTRUCTION_SETS[0], native.IS_AMD
except ImportError as error:
    _failure = f"its kernels were not built or do not load ({error}); install again with a C++17 compiler on PATH"


# While a `graph.CpuGraph` is captured, this takes the kernel calls.
recorder: ContextVar[Any] = ContextVar("recorder", default=None)


@contextmanager
def recording(into: Any) -> Iterator[None]:
    outer = recorder.set(into)
    try:
        yield
    finally:
        recorder.reset(outer)


def is_recording() -> bool:
    return not torch.compiler.is_compiling() and recorder.get() is not None


def unavailable() -> str | None:
    return _failure or None


def describe() -> list[str]:
    if native is None:
        return []
    threads = "torch's OpenMP threads" if native.THREADED else "one thread (built without OpenMP)"
    return [f"{instruction_set} on {threads}; this processor runs {', '.join(native.INSTRUCTION_SETS)}"]


def run(
    name: str, inputs: tuple[Any, ...], results: tuple[torch.Tensor, ...], then: Callable[[], object] | None = None
) -> None:
    """Run a kernel. If `then` is a built-in function, Ctrl-C cannot come between the kernel and the call of it."""
    arguments = (instruction_set, name, torch.get_num_threads(), inputs, results)
    if (graph := recorder.get()) is not None:
        graph.kernel(name, inputs + results)
    elif then is None:
        native.run(*arguments)
    else:  # Python handles signals only between bytecodes, and this loop has none
        calls: Any = partial(native.run, *arguments), then
        list(map(operator.call, calls))


def kernel(name: str) -> Callable[..., Any]:
    """The back end function for the compiled kernel of this name."""
    allocate = getattr(outputs, name)

    def call(*args: Any) -> Any:
        results = allocate(*args)
        run(name, args, results if isinstance(results, tuple) else (results,))
        return results

    return call


def on_huge_pages(fresh: torch.Tensor) -> torch.Tensor:
    """Spares most page faults on a tensor that torch is about to fill; `run` does this for its own results."""
    native.prefer_huge_pages(fresh.data_ptr(), fresh.nbytes)
    return fresh
