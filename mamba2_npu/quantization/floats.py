"""Float weights on their way to being rounded, which are read a few rows at a time from a model or from a file."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import upstream
from ..backends import select

# An expert's number if the weight is a stack, and then a range of rows, which may run past the last.
Rows = tuple[int | slice, ...]
UNREAD = "unread"  # in place of a type, it has the loader leave an `UnreadWeight` for each weight that `quantize` takes
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
aten = torch.ops.aten


class Floats(Protocol):
    """A weight [O, I] or [E, O, I]."""

    name: str
    shape: torch.Size

    def part(self, at: Rows, /) -> Tensor:
        """Some rows, on the CPU."""


@dataclass
class _InMemory:
    name: str
    shape: torch.Size
    weight: Tensor

    def part(self, at: Rows) -> Tensor:
        return self.weight[at].detach().cpu()


class UnreadWeight(Tensor):
    """Holds the place of a weight that is still in its file, so that a model can be calibrated in little memory."""

    source: Floats

    def __new__(cls, source: Floats, dtype: torch.dtype) -> Any:
        return upstream.wrapper_tensor(cls, source.shape, dtype, torch.device("cpu"))

    def __init__(self, source: Floats, dtype: torch.dtype) -> None:
        self.source = source

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and args[1] is ...:
            return args[0]
        with upstream.without_subclass_functions():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (aten.detach.default, aten.alias.default, upstream.TO_COPY):
            return cls(args[0].source, (kwargs or {}).get("dtype") or args[0].dtype)
        raise RuntimeError(f"{func} was given a weight that has not been read yet")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"UnreadWeight({self.source.name}, shape={list(self.shape)}, dtype={self.dtype})"


def rows_of(weight: Floats, at: Rows) -> Tensor:
    """In their own dtype if the kernels take that, and else in fp32."""
    rows = weight.part(at)
    return rows if rows.dtype in _KERNEL_DTYPES else rows.float()


def run_kernel(name: str, *args: object) -> Tensor:
    """One of those for rounding and packing, which are done on the CPU."""
    return select(name, args, "cpu", "auto")(*args)


def floats_of(name: str, weight: Tensor) -> Floats:
    return weight.source if type(weight) is UnreadWeight else _InMemory(name, weight.shape, weight)
