"""The tensor that holds a quantised weight inside an ordinary `nn.Linear`, `nn.Embedding` or stack of experts."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import upstream
from ..backends import checked_name, packing, portable, select
from ..backends.packing import GROUP, PANEL
from ..ops import quantized_linear
from ..ops.checks import FLOATS, check_tensor, check_values
from ..ops.embedding import embedding
from ..ops.library import allows_kernels
from ..ops.linear import autocast_dtype, may_skip_ops
from . import memory

_BLOCK_ELEMENTS = 1 << 17  # so that what is being packed stays in the cache, and leaves little freed memory behind
aten = torch.ops.aten


class QuantizedWeight(Tensor):
    """A frozen weight [O, I], or a stack [E, O, I] of them, in the layout of `backends.packing`.

    Its dtype is the model's. `F.linear` and `F.embedding` run on the integers. Any other operation reads a float copy,
    and one that would write to the weight is refused.
    """

    packed: Tensor
    scales: Tensor
    outputs: int
    backend: str

    def __new__(
        cls, packed: Tensor, scales: Tensor, outputs: int, dtype: torch.dtype, backend: str | None = None
    ) -> Any:
        shape = (*scales.shape[:-3], outputs, packing.in_features(packed.shape, scales.shape))
        return upstream.wrapper_tensor(cls, shape, dtype, packed.device)

    def __init__(
        self, packed: Tensor, scales: Tensor, outputs: int, dtype: torch.dtype, backend: str | None = None
    ) -> None:
        self.packed, self.scales, self.outputs, self.backend = packed, scales, outputs, checked_name(backend)

    @classmethod
    def from_rows(
        cls, shape: Sequence[int], bits: int, dtype: torch.dtype, read: Callable[[tuple], tuple[Tensor, Tensor]]
    ) -> "QuantizedWeight":
        """Packs, on the CPU, the words and scales that `read(index)` gives for a few rows at a time."""
        *stack, outputs, inputs = shape
        panels, groups = -(-outputs // PANEL), inputs // GROUP
        packed = memory.empty((*stack, panels, groups * bits, PANEL), torch.int32)
        scales = memory.empty((*stack, panels, groups, PANEL), torch.float16)
        step = max(1, _BLOCK_ELEMENTS // (inputs * PANEL))
        for *expert, first in itertools.product(*map(range, stack), range(0, panels, step)):
            rows = read((*expert, slice(first * PANEL, (first + step) * PANEL)))
            place: Any = (*expert, slice(first, first + step))
            for whole, part in zip((packed, scales), rows, strict=True):
                whole[place] = packing.to_panels(part)
        return cls(packed, scales, outputs, dtype)

    @property
    def bits(self) -> int:
        return packing.bits_of(self.packed, self.scales)

    def dequantize(self) -> Tensor:
        return packing.dequantize(self.packed, self.scales, self.outputs, self.dtype)

    def linear(self, x: Tensor, bias: Tensor | None, backend: str) -> Tensor:
        """`F.linear`, autocast included. x: [..., I]. bias: [O]."""
        inputs, outputs = packing.in_features(self.packed.shape, self.scales.shape), self.outputs
        is_simple = may_skip_ops() and bias is None and type(x) is Tensor and x.is_cpu and self.packed.is_cpu
        # In a decode step, the op and its checks would cost as much as the GEMM.
        if is_simple and x.shape[-1:] == (inputs,) and x.dtype in FLOATS and x.numel():
            args = (x.reshape(-1, inputs), self.packed, self.scales, None, outputs)
            return select("quantized_linear_fwd", args, "cpu", backend)(*args).view(*x.shape[:-1], outputs)
        check_tensor("x", x, (*["..."] * (x.dim() - 1), inputs), device=self.packed.device)
        if bias is not None:
            check_tensor("bias", bias, (outputs,), device=x.device)
        self._check_frozen()
        rows = x.to(autocast_dtype(x)).reshape(-1, inputs)
        bias = None if bias is None else bias.to(rows.dtype)
        y = quantized_linear.differentiable(rows, self.packed, self.scales, bias, outputs, backend)
        return y.view(*x.shape[:-1], outputs)

    def embedding(self, ids: Tensor) -> Tensor:
        """[...] -> [..., I]"""
        self._check_frozen()
        try:  # the last panel may have rows to spare
            check_values("the indices", ids, (ids >= 0) & (ids < self.outputs), f"values below {self.outputs}")
        except ValueError as error:
            raise IndexError(error) from None
        args = ids.reshape(-1).int(), self.packed, self.scales, self.outputs, None, None, self.dtype
        rows = embedding(*args, self.backend) if allows_kernels() else portable.embedding(*args)
        return rows.view(*ids.shape, rows.shape[1])

    def _check_frozen(self) -> None:
        if torch.is_grad_enabled() and self.requires_grad:
            raise RuntimeError("a quantised weight has requires_grad set, but cannot be trained; use LoRA on it")

    def _with(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        return QuantizedWeight(change(self.packed), change(self.scales), self.outputs, self.dtype, self.backend)

    def _index(self, index: Any) -> Tensor:
        if index is ...:
            return self
        is_number = type(index) is int or (type(index) is Tensor and index.dim() == 0 and index.dtype == torch.int64)
        if is_number and self.packed.dim() == 4:
            return self._with(operator.itemgetter(int(index)))
        return self.dequantize()[index]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and len(args) > 1 and type(weight := args[1]) is cls and weight.packed.dim() == 3:
            return weight.linear(args[0], args[2] if len(args) > 2 else kwargs.get("bias"), weight.backend)
        if func is F.embedding and kwargs.get("max_norm") is None:
            return args[1].embedding(args[0])
        if func is Tensor.__getitem__:
            return args[0]._index(args[1])
        if func == _SET_DATA:  # torch's own would keep the old integers
            return torch.utils.swap_tensors(args[0], nn.Parameter(args[1], args[0].requires_grad))
        if func is Tensor.share_memory_:  # torch's own would crash on the storage, which has no memory
            args[0].packed.share_memory_()
            args[0].scales.share_memory_()
            return args[0]
        if func is Tensor.is_shared:
            return args[0].packed.is_shared()
        if func is Tensor.storage:  # safetensors asks for it
            raise RuntimeError(
                "a quantised weight has no storage of its own; save it with torch.save, or with save_pretrained of "
                "one of our models or a converted hybrid. An adapter cannot have one in modules_to_save, "
                "and needs save_embedding_layers=False if it adapts the head or the embeddings"
            )
        with upstream.without_subclass_functions():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if func in (aten.detach.default, aten.alias.default):
            with torch.inference_mode(first.is_inference()):  # a view is of its base's kind, whatever the mode
                return first._with(Tensor.detach)
        if func is aten.clone.default:
            return first._with(Tensor.clone)
        if func is upstream.TO_COPY and kwargs.get("dtype", first.dtype) in FLOATS:
            device, dtype = kwargs.get("device") or first.device, kwargs.get("dtype", first.dtype)
            parts = packing.to_device(first.packed, first.scales, first.outputs, device, dtype)
            return cls(*parts, first.outputs, dtype, first.backend)
        if func is aten.to.dtype or func is aten.to.dtype_layout or func is aten.to.device:  # in inference mode
            return func.decompose(*args, **kwargs)
        if func is aten.copy_.default and _are_alike(args[:2]):
            source = args[1].to(first.device, first.dtype)
            if _form(source) != _form(first):
                raise RuntimeError("the weights are quantised in different groups; copy them on the CPU")
            first.packed.copy_(source.packed)
            first.scales.copy_(source.scales)
            return first
        if func is aten.stack.default and _can_stack(first) and args[1:] in ((), (0,)):
            packed, scales = torch.stack([w.packed for w in first]), torch.stack([w.scales for w in first])
            return cls(packed, scales, first[0].outputs, first[0].dtype)
        # A write to the float copy, or to a view of it, would be lost.
        if cls in map(type, upstream.tree_leaves(upstream.aliased_arguments(func, args, kwargs))):
            raise RuntimeError(f"{func} could change a quantised weight, which is frozen; use its dequantize()")
        args, kwargs = upstream.tree_map_only(cls, cls.dequantize, (args, kwargs))
        return func(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], tuple]:
        return ["packed", "scales"], (self.outputs, self.dtype, self.backend)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], rest: tuple, *_: Any) -> "QuantizedWeight":
        return QuantizedWeight(parts["packed"], parts["scales"], *rest)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight(int{self.bits}, shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"


_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
torch.serialization.add_safe_globals([QuantizedWeight])


def _are_alike(weights: Sequence[Any]) -> bool:
    return all(type(w) is QuantizedWeight for w in weights) and len({(w.shape, w.bits) for w in weights}) == 1


def _form(weight: QuantizedWeight) -> tuple[torch.Size, torch.dtype]:
    return weight.scales.shape, weight.scales.dtype


def _can_stack(weights: Sequence[QuantizedWeight]) -> bool:
    return _are_alike(weights) and weights[0].dim() == 2 and len(set(map(_form, weights))) == 1
