"""torch's small ops as calls of the native kernels, for a captured graph."""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

Call = tuple[str, tuple[Any, ...]]  # a kernel's name, and its arguments with the output last


class Operation(IntEnum):
    """In the order of `kernels/cpu/pointwise.h`."""

    COPY = 0
    ADD = 1
    MULTIPLY = 2
    DIVIDE = 3
    SILU = 4
    RELU = 5
    INVERSE_ROOT = 6


def _apply(operation: Operation, y: Tensor, a: Any, b: Any = None) -> list[Call]:
    a, b = (each.expand(y.shape) if isinstance(each, Tensor) else each for each in (a, b))
    return [("pointwise", (operation.value, a, b, y))]


def _cat(y: Tensor, parts: Sequence[Tensor], dim: int = 0) -> list[Call]:
    places = y.split([part.shape[dim] for part in parts], dim)
    return [call for place, part in zip(places, parts, strict=True) for call in _apply(Operation.COPY, place, part)]


def _mean(y: Tensor, x: Tensor, dims: Sequence[int] | None, keepdim: bool = False, **_: Any) -> list[Call]:
    return [("row_mean", (x, y))] if keepdim and list(dims or ()) in ([-1], [x.dim() - 1]) else []


# Each takes the output and then the op's arguments. The output's dtype and layout stand for the options that set them.
_CALLS: dict[Any, Callable[..., list[Call]]] = {
    aten.add.Tensor: lambda y, a, b, alpha=1: _apply(Operation.ADD, y, a, b) if alpha == 1 else [],
    aten.mul.Tensor: lambda y, a, b: _apply(Operation.MULTIPLY, y, a, b),
    aten.mul_.Tensor: lambda y, a, b: _apply(Operation.MULTIPLY, y, a, b),
    aten.div.Tensor: lambda y, a, b: _apply(Operation.DIVIDE, y, a, b),
    aten.neg.default: lambda y, a: _apply(Operation.MULTIPLY, y, a, -1),
    aten.pow.Tensor_Scalar: lambda y, a, power: _apply(Operation.MULTIPLY, y, a, a) if power == 2 else [],
    aten.silu.default: lambda y, a: _apply(Operation.SILU, y, a),
    aten.relu.default: lambda y, a: _apply(Operation.RELU, y, a),
    aten.rsqrt.default: lambda y, a: _apply(Operation.INVERSE_ROOT, y, a),
    aten.clone.default: lambda y, a, **_: _apply(Operation.COPY, y, a),
    aten._to_copy.default: lambda y, a, **_: _apply(Operation.COPY, y, a),
    aten.cat.default: _cat,
    aten.mean.dim: _mean,
}


def tensors_in(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


def is_covered(op: Any, y: Any, args: Sequence[Any]) -> bool:
    """Whether the kernels may have this op, with these arguments and an output like y."""
    return op in _CALLS and all(
        each.is_cpu and each.dtype in _DTYPES and 1 <= each.dim() <= 4 and each.numel()
        for each in tensors_in([y, args])
    )


def kernel_calls(op: Any, y: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Call]:
    """The calls that write a covered op's result to y, or none if they lack one of its options."""
    return _CALLS[op](y, *args, **kwargs) if y.stride(-1) == 1 else []
