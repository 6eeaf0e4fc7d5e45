"""What the back ends' graphs have in common. A graph is a step's kernel calls, recorded once and replayed."""

from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor

Outputs = TypeVar("Outputs", covariant=True)


class CannotCapture(Exception):
    """The step does something that a replay would not repeat."""


class Graph(Protocol[Outputs]):
    def replay(self, then: Callable[[], object] | None = None) -> Outputs:
        """Run the step on what its inputs now hold, and call `then`. The outputs are valid until the next replay."""


@runtime_checkable
class HoldsAddresses(Protocol):
    """A graph that knows which memory it reads."""

    def disown(self, addresses: Set[int]) -> set[int]:
        """Leave it to the caller that the storages at these addresses are there for a replay. Returns the others'."""


class Capture(Protocol):
    """Makes graphs, which may share memory, so only one of them may run at a time."""

    def __call__(self, step: Callable[[], Outputs]) -> Graph[Outputs]: ...


class Recorder(Protocol):
    """Takes the kernel calls of a back end whose device cannot record them itself."""

    def scratch(self, like: Tensor) -> Tensor: ...

    def kernel(self, name: str, args: Sequence[object]) -> None: ...


recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


@contextmanager
def recording(into: Recorder | None) -> Iterator[None]:
    outer = recorder.set(into)
    try:
        yield
    finally:
        recorder.reset(outer)


def is_recording() -> bool:
    """Then tensors have no values yet, and torch's own ops would be left out of the graph."""
    return not torch.compiler.is_compiling() and recorder.get() is not None


def refuse_capture(reason: str) -> None:
    """For code that is about to run torch's own ops."""
    if is_recording():
        raise CannotCapture(reason)
