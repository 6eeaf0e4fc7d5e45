"""A model's decode graph between two calls of `generate`. Capturing it takes as long as several small tokens.

Each call reads the model anew, and takes the graph only if it would capture the same one. The graph does not keep the
model's weights alive, so those that `to` or `quantize` replace are freed.
"""

from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from functools import partial
from itertools import chain
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..backends.graphs import HoldsAddresses
from .decoder import Decoder
from .projections import stored

Kept = TypeVar("Kept")


def _leaves(value: object, found: list[object]) -> list[object]:
    """The classes, settings and plain tensors of a decoder or of a part of it."""
    parts: Iterable[object] = ()
    if value is None or type(value) in (str, float, int, bool):
        found.append(value)
    elif isinstance(value, Tensor):
        found += value.shape, *stored(value)
    elif isinstance(value, tuple | list):
        found.append((type(value), len(parts := value)))
    elif isinstance(value, dict):
        parts = value.items()
    elif isinstance(value, partial):
        parts = value.func, value.args, value.keywords
    elif isinstance(value, Decoder) or is_dataclass(value):
        found.append(type(value))
        parts = vars(value).values()
    else:
        found.append(value)
    for part in parts:
        _leaves(part, found)
    return found


def _storages(tensors: Iterable[object]) -> Iterator[int]:
    return (each.untyped_storage().data_ptr() for each in tensors if isinstance(each, Tensor))


class Reading:
    """All that a graph of the decoder depends on, with `more` of the caller's."""

    def __init__(self, decoder: Decoder, *more: object) -> None:
        leaves = _leaves((decoder, more, torch.is_inference_mode_enabled()), [])
        self.tensors = dict(enumerate(each for each in leaves if isinstance(each, Tensor)))
        self.addresses = [each.data_ptr() for each in self.tensors.values()]
        self.form = [(x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in leaves]

    def serves(self, new: "Reading") -> bool:
        """The model's own tensors must lie where they lay. A copy, such as of an adapter, must have its values."""
        return self.form == new.form and all(
            torch.equal(self.tensors[index], new.tensors[index]) if index in self.tensors else old == address
            for index, (old, address) in enumerate(zip(self.addresses, new.addresses, strict=True))
        )

    def disown(self, model: nn.Module, graph: HoldsAddresses, buffers: Iterable[Tensor]) -> bool:
        """Let go of the model's own tensors. False if the graph reads any that are neither here nor in `buffers`."""
        weights = (part for each in chain(model.parameters(), model.buffers()) for part in stored(each))
        own, places = set(_storages(weights)), _storages(self.tensors.values())
        self.tensors = {i: x for (i, x), place in zip(self.tensors.items(), places, strict=True) if place not in own}
        return graph.disown(own) <= {0, *_storages(chain(self.tensors.values(), buffers))}


class Shelf(Generic[Kept]):
    """One entry for each model. Whoever takes it has it alone."""

    def __init__(self) -> None:
        self._entries: WeakKeyDictionary[nn.Module, tuple[Reading, Kept]] = WeakKeyDictionary()

    def put(self, model: nn.Module, reading: Reading, kept: Kept) -> None:
        self._entries[model] = reading, kept

    def take(self, model: nn.Module, reading: Reading) -> tuple[Reading, Kept] | None:
        entry = self._entries.pop(model, None)
        return entry if entry is not None and entry[0].serves(reading) else None
