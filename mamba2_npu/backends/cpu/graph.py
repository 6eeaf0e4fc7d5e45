"""A CPU's counterpart of a CUDA graph: a step's kernel calls, recorded once and replayed without Python.

Decoding streams the weights, which flushes the caches, so Python between the kernels runs several times slower than it
otherwise would. A hybrid's own code would take most of a token's time.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .. import select
from . import extension, pointwise
from .pointwise import tensors_in

aten = torch.ops.aten
Result = TypeVar("Result")

_KERNELS = ("gated_norm_fwd", "linear_fwd", "quantized_linear_fwd", "step")
_ALLOCATIONS = (aten.empty.memory_format, aten.new_empty.default)
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class CannotCapture(Exception):
    """The step does something that a replay would not repeat."""


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _NativeCalls:
    """Consecutive kernel calls, and which of a replay's inputs they take."""

    def __init__(self) -> None:
        self.calls = extension.native.new_calls()
        self.inputs: list[int] = []

    def __call__(self, inputs: Sequence[Tensor]) -> None:
        extension.native.replay(self.calls, torch.get_num_threads(), tuple(inputs[index] for index in self.inputs))


class _Recorder:
    """Notes calls in place of running them, so that capturing changes no state."""

    def __init__(self, inputs: Sequence[Tensor], max_bytes: float) -> None:
        self.bytes, self._max_bytes = 0, max_bytes
        self.parts: list[Callable[[Sequence[Tensor]], None]] = []
        self.memory: dict[int, object] = {}  # all that the calls point to, by address
        self._written: set[int] = set()  # the part of it that each replay fills anew
        self._free: defaultdict[int, list[Any]] = defaultdict(list)
        self._inputs = {id(tensor): index for index, tensor in enumerate(inputs)}
        self._input_addresses = set(map(_address, inputs))

    def _count(self, size: int) -> None:
        self.bytes += size
        if self.bytes > self._max_bytes:
            raise CannotCapture("its intermediate results take too much memory")

    def scratch(self, like: Tensor) -> Tensor:
        """Its memory goes to another tensor once the step has dropped this one, so a replay stays in the cache."""
        free = self._free[like.nbytes]
        self._count(0 if free else like.nbytes)
        block = free.pop() if free else torch.zeros(like.nbytes, dtype=torch.uint8, device="cpu").numpy()
        self.memory[block.ctypes.data] = block
        self._written.add(block.ctypes.data)
        lease = block[:]
        weakref.finalize(lease, free.append, block).atexit = False
        return torch.frombuffer(lease, dtype=like.dtype).view(like.shape)

    def _keep(self, tensor: Tensor) -> None:
        if type(tensor) not in (Tensor, nn.Parameter):
            raise CannotCapture(f"it has a {type(tensor).__name__}")
        if (address := _address(tensor)) in self._input_addresses:
            raise CannotCapture("it uses an input outside a kernel")
        self.memory.setdefault(address, tensor.untyped_storage())

    def kernel(self, name: str, args: Sequence[Any]) -> None:
        if not self.parts or not isinstance(calls := self.parts[-1], _NativeCalls):
            self.parts.append(calls := _NativeCalls())
        with torch._C.DisableTorchFunction():  # or the mode would see each shape that is read
            args = list(args)
            for place, arg in enumerate(args):
                if id(arg) in self._inputs:
                    calls.inputs.append(self._inputs[id(arg)])
                    args[place] = ...
                elif isinstance(arg, Tensor):
                    self._keep(arg)
            extension.native.add_call(calls.calls, extension.instruction_set, name, tuple(args))

    def python(self, function: Callable[..., Result], args: Sequence[Any], kwargs: dict[str, Any]) -> Result:
        """Each replay calls the function again, and copies what it gives into the results of this call."""
        for tensor in tensors_in([*args, *kwargs.values()]):
            self._keep(tensor)
        with extension.recording(None):
            results = function(*args, **kwargs)
        places = list(tensors_in([results]))
        self._count(sum(place.nbytes for place in places))
        self._written.update(map(_address, places))

        def call_again(_: Sequence[Tensor]) -> None:
            for place, value in zip(places, tensors_in([function(*args, **kwargs)]), strict=True):
                place.copy_(value)

        self.parts.append(call_again)
        return results

    def op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """One of torch's ops that makes or changes a tensor."""
        if op in _ALLOCATIONS:
            return self.scratch(empty) if (empty := op(*args, **kwargs)).numel() else empty
        if _READS_VALUES.intersection(op.tags):
            raise CannotCapture(f"{op} depends on a tensor's values")
        in_place = op._schema.is_mutable
        if in_place and not (isinstance(args[0], Tensor) and _address(args[0]) in self._written):
            raise CannotCapture(f"{op} changes a tensor that outlives the step")
        y = args[0] if in_place else op(*args, **kwargs)
        if pointwise.is_covered(op, y, args):
            y = y if in_place else self.scratch(y)
            if calls := pointwise.kernel_calls(op, y, args, kwargs):
                for name, arguments in calls:
                    self.kernel(name, arguments)
                return y
        if in_place:
            raise CannotCapture(f"{op} has no kernel")
        return self.python(op, args, kwargs)


@cache
def _is_composite(op: Any) -> bool:
    return op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)


class _Ops(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, recorder = kwargs or {}, extension.recorder.get()
        if recorder is None:
            return op(*args, **kwargs)
        if _is_composite(op):  # inference tensors bring these here, and one that says it is a view may still copy
            with self:
                return op.decompose(*args, **kwargs)
        if op.is_view or op is aten._unsafe_view.default:
            return op(*args, **kwargs)
        if op.namespace != "mamba2_npu":
            with torch._C.DisableTorchFunction():
                return recorder.op(op, args, kwargs)
        if (name := op.overloadpacket.__name__) not in _KERNELS:
            raise CannotCapture(f"{op} is not for decoding")
        with self:
            return select(name, args[:-1], "cpu", args[-1])(*args[:-1])


class _NoValues(TorchFunctionMode):
    """These read a CPU tensor's values without any op."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and extension.recorder.get() is not None:
            raise CannotCapture(f"{func.__name__} reads a tensor's values")
        return func(*args, **kwargs or {})


def uncaptured(function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Call a function of tensors that a replay must call too, since its work depends on their values."""
    recorder = extension.recorder.get()
    return function(*args, **kwargs) if recorder is None else recorder.python(function, args, kwargs)


class CpuGraph(Generic[Result]):
    """`step()`, which is not run yet. A replay reads the memory that it would have read, and fills `outputs`.

    inputs: tensors that go straight to kernels, and in whose place each replay brings others.
    max_bytes: the limit of `bytes`, the memory that it keeps for intermediate results.
    """

    def __init__(self, step: Callable[[], Result], inputs: Sequence[Tensor] = (), max_bytes: float = math.inf) -> None:
        recorder = _Recorder(inputs, max_bytes)
        with torch.no_grad(), extension.recording(recorder), _NoValues(), _Ops():
            self.outputs = step()
        self._parts, self._memory, self.bytes = recorder.parts, recorder.memory, recorder.bytes

    def replay(self, inputs: Sequence[Tensor] = ()) -> Result:
        with torch.no_grad():
            for part in self._parts:
                part(inputs)
        return self.outputs
