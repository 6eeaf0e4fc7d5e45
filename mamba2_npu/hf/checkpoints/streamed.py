"""Weights that are put together from a checkpoint's tensors a few rows at a time, and ways to rearrange them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType

import torch
from torch import Tensor

from ...backends.encoding import Encoding
from ...quantization.weight import BLOCK_ELEMENTS, QuantizedWeight
from .weights import StoredTensor

# An expert's number if the weight is a stack, and then a range of rows, which may run past the last.
Rows = tuple[int | slice, ...]


@dataclass
class StoredWeight:
    """Like a `StoredTensor` [O, I] or [E, O, I]. Reading it gives a `QuantizedWeight`, or without an encoding floats.

    read: gives the words and scale lines of some rows, or their floats alone.
    """

    name: str
    shape: torch.Size
    encoding: Encoding | None
    dtype: torch.dtype
    read: Callable[[Rows], Sequence[Tensor]]

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def part(self, at: Rows) -> Tensor:
        """Some rows as floats."""
        return self.read(at)[0] if self.encoding is None else self.encoding.dequantize(*self.read(at))

    def __getitem__(self, index: EllipsisType | int | slice | Rows) -> Tensor:
        if self.encoding is not None:
            return QuantizedWeight.from_rows(self.shape, self.encoding, self.dtype, self.read)[index]
        *stack, outputs, inputs = self.shape
        values, step = torch.empty(self.shape, dtype=self.dtype, device="cpu"), max(1, BLOCK_ELEMENTS // inputs)
        for expert, first in itertools.product(itertools.product(*map(range, stack)), range(0, outputs, step)):
            at: Rows = (*expert, slice(first, first + step))
            values[at] = self.part(at)
        return values[index]


Stored = StoredTensor | StoredWeight


def encoding_of(weight: object) -> Encoding | None:
    return weight.encoding if isinstance(weight, StoredWeight) else None


def row_range(at: Rows, outputs: int) -> range:
    assert isinstance(at[-1], slice)
    return range(outputs)[at[-1]]


def as_floats(weight: Stored) -> StoredWeight:
    return StoredWeight(weight.name, weight.shape, None, weight.dtype, lambda at: (weight.part(at),))


def _alike(weights: Sequence[Stored]) -> list[StoredWeight]:
    """One tensor has one encoding, so parts that differ become floats, which loses nothing."""
    if odd := [weight for weight in weights if weight.shape != weights[0].shape]:
        raise ValueError(f"{odd[0].name} is {odd[0].get_shape()}; expected the shape of {weights[0].name}")
    is_mixed = len(set(map(encoding_of, weights))) > 1
    return [each if isinstance(each, StoredWeight) and not is_mixed else as_floats(each) for each in weights]


def stacked(experts: Sequence[Stored]) -> StoredWeight:
    """E times [O, I] -> [E, O, I]"""
    parts = _alike(experts)

    def read(at: Rows) -> Sequence[Tensor]:
        assert isinstance(at[0], int)
        return parts[at[0]].read(at[1:])

    return replace(parts[0], shape=torch.Size((len(parts), *parts[0].shape)), read=read)


def unstacked(stack: StoredWeight, expert: int) -> StoredWeight:
    return replace(stack, shape=stack.shape[1:], read=lambda at: stack.read((expert, *at)))


def joined(gate: Stored, up: Stored) -> StoredWeight:
    """Twice [..., O, I] -> [..., 2 O, I]"""
    halves = _alike([gate, up])
    *stack, outputs, inputs = gate.shape

    def read(at: Rows) -> Sequence[Tensor]:
        rows = row_range(at, 2 * outputs)
        spans = ((max(rows.start - first, 0), min(rows.stop - first, outputs)) for first in (0, outputs))
        parts = [half.read((*at[:-1], slice(a, b))) for half, (a, b) in zip(halves, spans, strict=True) if a < b]
        return parts[0] if len(parts) == 1 else [torch.cat(pair) for pair in zip(*parts, strict=True)]

    return replace(halves[0], shape=torch.Size((*stack, 2 * outputs, inputs)), read=read)


def reordered(weight: StoredWeight, order: Tensor) -> StoredWeight:
    """Row i is the stored row order[i]. What lies between those is read too, so they should be close."""

    def read(at: Rows) -> Sequence[Tensor]:
        rows = order[at[-1]]
        first, last = int(rows.min()), int(rows.max())
        return [part[rows - first] for part in weight.read((*at[:-1], slice(first, last + 1)))]

    return replace(weight, read=read)
