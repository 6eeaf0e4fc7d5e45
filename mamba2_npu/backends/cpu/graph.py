"""A CPU's counterpart of a CUDA graph: a step's kernel calls, recorded once and replayed without Python.

Decoding streams the weights, which flushes the caches, so Python between the kernels runs several times slower than it
otherwise would. And the threads stay awake for a whole replay, however many others the process has.
"""

import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from functools import partial
from typing import Generic

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..graphs import Outputs, recording
from . import extension


class _Recorder:
    """Notes calls in place of running them, so that capturing changes no state."""

    def __init__(self) -> None:
        self.calls = extension.native.new_calls()
        self.memory: list[object] = []  # all that the calls point to
        self._scratch: dict[int, Tensor] = {}  # by address
        self._leases: defaultdict[int, dict[int, weakref.ref[NDArray[np.uint8]]]] = defaultdict(dict)  # by size

    def scratch(self, like: Tensor) -> Tensor:
        """Its memory goes to another tensor once the step has dropped this one, so a replay stays in the cache."""
        leases = self._leases[like.nbytes]
        # The leases are polled, since Python drops a Ctrl-C that comes inside a finalizer.
        free = [address for address, held in leases.items() if held() is None]
        if free:
            address = free[0]
        else:
            fresh = extension.on_huge_pages(torch.empty(like.nbytes, dtype=torch.uint8, device="cpu"))
            address = fresh.data_ptr()
            self._scratch[address] = fresh
            self.memory.append(fresh)
        lease = self._scratch[address].numpy()
        leases[address] = weakref.ref(lease)
        return torch.frombuffer(lease, dtype=like.dtype).view(like.shape)

    def kernel(self, name: str, args: Sequence[object]) -> None:
        storages = (arg.untyped_storage() for arg in args if isinstance(arg, Tensor))
        self.memory += [storage for storage in storages if storage.data_ptr() not in self._scratch]
        extension.native.add_call(self.calls, extension.instruction_set, name, tuple(args))


class CpuGraph(Generic[Outputs]):
    """`step()`, which is not run yet. It may only call our kernels and take views of tensors."""

    def __init__(self, step: Callable[[], Outputs]) -> None:
        recorder = _Recorder()
        with torch.no_grad(), recording(recorder):
            self._outputs = step()
        self._calls, self._memory = recorder.calls, recorder.memory

    def replay(self, then: Callable[[], object] | None = None) -> Outputs:
        """If `then` is a built-in function, Ctrl-C cannot come between the step and the call of it."""
        calls: list[Callable[[], object]] = [partial(extension.native.replay, self._calls, torch.get_num_threads())]
        # Python handles signals only between bytecodes, and this loop has none.
        list(map(operator.call, calls if then is None else [*calls, then]))
        return self._outputs

    def disown(self, addresses: Set[int]) -> set[int]:
        storages = [each for each in self._memory if isinstance(each, torch.UntypedStorage)]
        others = [each for each in storages if each.data_ptr() not in addresses]
        self._memory = [each for each in self._memory if not isinstance(each, torch.UntypedStorage)] + [*others]
        return {each.data_ptr() for each in others}


def graph_capture(device: torch.device) -> type[CpuGraph]:
    return CpuGraph
