"""Loading and calling the compiled extension."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from .. import outputs
from ..graphs import recorder

native: Any = None
instruction_set = _failure = ""
is_amd = False
try:
    # torch is loaded already, so the extension binds to torch's OpenMP runtime and shares its threads.
    native = import_module("._native", __package__)
    instruction_set, is_amd = native.INSTRUCTION_SETS[0], native.IS_AMD
except ImportError as error:
    _failure = f"its kernels were not built or do not load ({error}); install again with a C++17 compiler on PATH"


def unavailable() -> str | None:
    return _failure or None


def describe() -> list[str]:
    if native is None:
        return []
    threads = "torch's OpenMP threads" if native.THREADED else "one thread (built without OpenMP)"
    return [f"{instruction_set} on {threads}; this processor runs {', '.join(native.INSTRUCTION_SETS)}"]


def run(name: str, inputs: tuple[Any, ...], results: tuple[torch.Tensor, ...]) -> None:
    if (graph := recorder.get()) is not None:
        graph.kernel(name, inputs + results)
    else:
        native.run(instruction_set, name, torch.get_num_threads(), inputs, results)


def kernel(name: str, takes_dtype: bool = False) -> Callable[..., Any]:
    """The back end function for the compiled kernel of this name. takes_dtype: its last argument is its output's."""
    allocate = getattr(outputs, name)

    def call(*args: Any) -> Any:
        allocated = allocate(*args)
        results = allocated if isinstance(allocated, tuple) else (allocated,)
        if (graph := recorder.get()) is not None:
            results = tuple(map(graph.scratch, results))
        run(name, args[:-1] if takes_dtype else args, results)
        return results if isinstance(allocated, tuple) else results[0]

    return call


def release_threads() -> None:
    if native is not None:
        native.release_threads()


def on_huge_pages(fresh: torch.Tensor) -> torch.Tensor:
    """Spares most page faults on a tensor that torch is about to fill; `run` does this for its own results."""
    native.prefer_huge_pages(fresh.data_ptr(), fresh.nbytes)
    return fresh
