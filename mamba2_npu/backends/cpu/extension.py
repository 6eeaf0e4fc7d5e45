"""Loading and calling the compiled extension."""

import logging
import os
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from ... import upstream
from .. import outputs
from ..graphs import recorder


def _cause(error: ImportError) -> str:
    log = Path(__file__).with_name("_native.log")  # setup.py leaves it where the build fails
    if log.exists():
        cause = log.read_text(encoding="utf-8").partition("\n")[0]
        return f"its kernels failed to build ({cause}; all output is in {log})"
    if isinstance(error, ModuleNotFoundError):
        return f"its kernels were not built, since {log.parents[2]} was not installed by pip"
    return f"its kernels do not load ({error})"


native: Any = None
instruction_set = _failure = ""
is_intel = False
_openmp: str | None = None
try:
    native = import_module("._native", __package__)
except ImportError as error:
    _failure = f"{_cause(error)}; install again with GCC 9 or Clang 14, or later"
    # This module is imported at the first op on a CPU. pip hides a build's output, so nobody has been told yet.
    logging.getLogger("mamba2_npu").warning("mamba2_npu is using plain torch on the CPU, which is slower: %s", _failure)
else:
    instruction_set, is_intel = native.INSTRUCTION_SETS[0], native.IS_INTEL
    _openmp = native.use_openmp_of(os.fsencode(upstream.torch_library()))


def unavailable() -> str | None:
    return _failure or None


def describe() -> list[str]:
    if native is None:
        return []
    threads = f"torch's OpenMP threads ({Path(_openmp).name})" if _openmp else "one thread (torch has no OpenMP)"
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
