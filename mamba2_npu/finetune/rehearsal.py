"""Runs torch code without its arithmetic, to learn how much memory its tensors take.

A hollow tensor is an ordinary CPU tensor, so the code takes the paths of a real run, which it would not on meta or fake
tensors. All hollow tensors lie on the same pages of zeros, which nothing writes and which so take no memory. An op on
one only works out its results' shapes. Whole numbers, such as labels and documents' bounds, are computed as usual.
"""

import weakref
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from .. import upstream

# A router is taken to use this many experts evenly. More would keep as much in all, and take longer to rehearse.
_EXPERTS_USED = 16


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, Tensor) else []


def _signature(value: object) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return (value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else (type(value), value)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _meta_results(op: upstream.Op, args: tuple, kwargs: dict[str, object]) -> tuple[object, dict[int, int]]:
    """With the place among the arguments' tensors of each result, by its id, that the op has written in place."""
    args, kwargs = upstream.tree_map_only(Tensor, _on_meta, (args, kwargs))
    results = op(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    inputs = _tensors((*args, *kwargs.values()))
    return results, {id(x): place for place, x in enumerate(inputs) if any(x is y for y in _tensors(results))}


class Rehearsal(upstream.TorchDispatchMode):
    """size: the bytes of the tensors that were made within it and still exist. peak: the most that there were."""

    def __init__(self) -> None:
        super().__init__()
        self.size = self.peak = 0
        self._zeros = np.zeros(0, np.uint8)
        self._addresses: dict[int, np.ndarray] = {}  # of all the zeros so far, which stay so that none is reused
        self._known: dict[Hashable, tuple[object, dict[int, int]]] = {}

    def hollow(self, like: Tensor) -> Tensor:
        """With the shape, strides and dtype of a meta tensor."""
        if (size := max(like.untyped_storage().nbytes(), like.itemsize)) > len(self._zeros):
            self._zeros = np.zeros(max(size, 2**20), np.uint8)
            self._addresses[self._zeros.ctypes.data] = self._zeros
        return torch.from_numpy(self._zeros[:size]).view(like.dtype).as_strided(like.shape, like.stride())

    def count(self, size: int) -> None:
        self.size += size
        self.peak = max(self.peak, self.size)

    def _without_arithmetic(self, op: upstream.Op, args: tuple, kwargs: dict[str, object]) -> object:
        # Meta kernels are slow, and a model's layers and experts repeat the same few calls.
        if (key := (op, _signature((args, *kwargs.items())))) not in self._known:
            self._known[key] = _meta_results(op, args, kwargs)
        results, places = self._known[key]

        def on_cpu(result: Tensor) -> Tensor:
            if id(result) in places:
                return _tensors((*args, *kwargs.values()))[places[id(result)]]
            if result.is_floating_point():
                return self.hollow(result)
            if op is torch.ops.aten.topk.default:
                used = min(args[0].shape[-1], max(result.shape[-1], _EXPERTS_USED))
                return (torch.arange(result.numel()) % used).view(result.shape)
            return torch.zeros(result.shape, dtype=result.dtype)

        if isinstance(results, Tensor) and results.is_floating_point():
            return on_cpu(results)
        if upstream.aliased_arguments(op, args, kwargs) or any(map(Tensor.is_floating_point, _tensors(results))):
            return upstream.tree_map_only(Tensor, on_cpu, results)
        return op(*args, **kwargs)

    def __torch_dispatch__(
        self, op: upstream.Op, types: Sequence[type], args: tuple = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        if any(kind is not Tensor for kind in types):  # a quantised weight turns the op into ops on its parts
            return NotImplemented
        options = dict(kwargs or {})
        if op.is_view or torch.Tag.inplace_view in op.tags or op is upstream.UNSAFE_VIEW:
            return op(*args, **options)
        known = [tensor.untyped_storage() for tensor in _tensors((*args, *options.values()))]
        is_hollow = any(storage.data_ptr() in self._addresses for storage in known)
        is_real = not is_hollow or torch.Tag.data_dependent_output in op.tags
        results = op(*args, **options) if is_real else self._without_arithmetic(op, args, options)
        for storage in (tensor.untyped_storage() for tensor in _tensors(results)):
            if not any(storage is each for each in known):
                self.count(storage.nbytes())
                weakref.finalize(storage, self.count, -storage.nbytes())
        return results
