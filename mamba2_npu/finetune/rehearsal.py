"""Runs torch code without its arithmetic, to learn how much memory its tensors take.

A hollow tensor is an ordinary CPU tensor, so the code takes the paths of a real run, which it would not on meta or fake
tensors. All hollow tensors lie on the same pages of zeros, which nothing writes and which so take no memory. An op on
one only works out its results' shapes. Whole numbers, such as labels and documents' bounds, are computed as usual.
"""

import weakref
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from .. import upstream


def _tensors(values: object) -> list[Tensor]:
    return [value for value in upstream.tree_leaves(values) if isinstance(value, Tensor)]


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class Rehearsal(upstream.TorchDispatchMode):
    """size: the bytes of the tensors that were made within it and still exist. peak: the most that there were."""

    def __init__(self) -> None:
        super().__init__()
        self.size = self.peak = 0
        self._zeros = [np.zeros(2**20, np.uint8)]

    def hollow(self, like: Tensor) -> Tensor:
        """With the shape, strides and dtype of a meta tensor."""
        if (size := max(like.untyped_storage().nbytes(), like.itemsize)) > len(self._zeros[-1]):
            self._zeros.append(np.zeros(size, np.uint8))
        return torch.from_numpy(self._zeros[-1][:size]).view(like.dtype).as_strided(like.shape, like.stride())

    def count(self, size: int) -> None:
        self.size += size
        self.peak = max(self.peak, self.size)

    def _is_hollow(self, tensor: Tensor) -> bool:
        return any(tensor.untyped_storage().data_ptr() == zeros.ctypes.data for zeros in self._zeros)

    def _without_arithmetic(self, op: upstream.Op, args: tuple, kwargs: dict[str, object]) -> object:
        meta_args, meta_kwargs = upstream.tree_map_only(Tensor, _on_meta, (args, kwargs))
        results = op(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        given = dict(zip(map(id, _tensors((meta_args, meta_kwargs))), _tensors((args, kwargs)), strict=True))

        def on_cpu(result: Tensor) -> Tensor:
            if id(result) in given:  # the op works in place
                return given[id(result)]
            if result.is_floating_point():
                return self.hollow(result)
            if op is torch.ops.aten.topk.default:  # a router, which is taken to use its experts evenly
                return (torch.arange(result.numel()) % args[0].shape[-1]).view(result.shape)
            return torch.zeros(result.shape, dtype=result.dtype)

        if upstream.aliased_arguments(op, args, kwargs) or any(map(Tensor.is_floating_point, _tensors(results))):
            return upstream.tree_map_only(Tensor, on_cpu, results)
        return op(*args, **kwargs)

    def __torch_dispatch__(
        self, op: upstream.Op, types: Sequence[type], args: tuple = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        if any(kind is not Tensor for kind in types):  # a quantised weight turns the op into ops on its parts
            return NotImplemented
        options = dict(kwargs or {})
        inputs = _tensors((args, options))
        is_view = op.is_view or torch.Tag.inplace_view in op.tags or op is upstream.UNSAFE_VIEW
        is_real = is_view or torch.Tag.data_dependent_output in op.tags or not any(map(self._is_hollow, inputs))
        results = op(*args, **options) if is_real else self._without_arithmetic(op, args, options)
        known = [tensor.untyped_storage() for tensor in inputs]
        for storage in (tensor.untyped_storage() for tensor in _tensors(results)):
            if not any(storage is each for each in known):
                self.count(storage.nbytes())
                weakref.finalize(storage, self.count, -storage.nbytes())
        return results
