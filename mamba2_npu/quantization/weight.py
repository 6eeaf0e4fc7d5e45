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
from ..backends.encoding import GROUP, Encoding
from ..backends.packing import PANEL
from ..ops import quantized_linear
from ..ops.checks import FLOATS, check_tensor, check_values
from ..ops.embedding import embedding
from ..ops.library import allows_kernels
from ..ops.linear import autocast_dtype, may_skip_ops
from . import memory
from .floats import run_kernel

BLOCK_ELEMENTS = 1 << 21  # read at a time. With fewer, Python takes most of the time; more only take memory
aten = torch.ops.aten


class QuantizedWeight(Tensor):
    """A frozen weight [O, I], or a stack [E, O, I] of them, in the layout of `backends.packing`.

    Its dtype is the model's. `F.linear` and `F.embedding` run on the codes. Any other operation reads a float copy,
    and one that would write to the weight is refused.
    """

    packed: Tensor
    scales: Tensor
    outputs: int
    backend: str
    number: int = 0  # of its encoding

    def __new__(
        cls,
        packed: Tensor,
        scales: Tensor,
        outputs: int,
        dtype: torch.dtype,
        backend: str | None = None,
        number: int = 0,
    ) -> Any:
        shape = (*scales.shape[:-3], outputs, packing.in_features(packed.shape, scales.shape, number))
        return upstream.wrapper_tensor(cls, shape, dtype, packed.device)

    def __init__(
        self,
        packed: Tensor,
        scales: Tensor,
        outputs: int,
        dtype: torch.dtype,
        backend: str | None = None,
        number: int = 0,
    ) -> None:
        self.packed, self.scales, self.outputs, self.backend = packed, scales, outputs, checked_name(backend)
        self.number = number

    @classmethod
    def from_rows(
        cls, shape: Sequence[int], encoding: Encoding, dtype: torch.dtype, read: Callable[[tuple], Sequence[Tensor]]
    ) -> "QuantizedWeight":
        """Packs, on the CPU, the words and scale lines that `read(index)` gives for a few rows at a time."""
        *stack, outputs, inputs = shape
        if inputs % GROUP:
            raise ValueError(f"the weight has {inputs} inputs; expected a multiple of {GROUP}")
        panels, step = -(-outputs // PANEL), max(1, BLOCK_ELEMENTS // (inputs * PANEL))
        forms = encoding.words(inputs), encoding.lines(inputs)
        packed, scales = (memory.empty((*stack, panels, length, PANEL), kind) for length, kind in forms)
        for *expert, first in itertools.product(*map(range, stack), range(0, panels, step)):
            rows = read((*expert, slice(first * PANEL, (first + step) * PANEL)))
            place: Any = (*expert, slice(first, first + step))
            for whole, part, form in zip((packed, scales), rows, forms, strict=True):
                if (part.shape[-1], part.dtype) != form:
                    raise ValueError(f"a row has {part.shape[-1]} of {part.dtype}; {encoding} expects {form}")
                run_kernel("write_panels", part, whole[place])
        return cls(packed, scales, outputs, dtype, number=encoding.number)

    @property
    def encoding(self) -> Encoding:
        return packing.encoding_of(self.packed, self.scales, self.number)

    @property
    def bits(self) -> int:
        return self.encoding.bits

    def to_rows(self) -> tuple[Tensor, Tensor]:
        """The words and scale lines, on the CPU, as `from_rows` read them."""
        return packing.to_rows(self.packed.cpu(), self.scales.cpu(), self.outputs, self.number)

    def dequantize(self) -> Tensor:
        return packing.dequantize(self.packed, self.scales, self.outputs, self.dtype, self.number)

    def linear(self, x: Tensor, bias: Tensor | None, backend: str) -> Tensor:
        """`F.linear`, autocast included. x: [..., I]. bias: [O]."""
        inputs, outputs = packing.in_features(self.packed.shape, self.scales.shape, self.number), self.outputs
        is_simple = may_skip_ops() and bias is None and type(x) is Tensor and x.is_cpu and self.packed.is_cpu
        # In a decode step, the op and its checks would cost as much as the GEMM.
        if is_simple and x.shape[-1:] == (inputs,) and x.dtype in FLOATS and x.numel():
            args = (x.reshape(-1, inputs), self.packed, self.scales, None, outputs, self.number)
            return select("quantized_linear_fwd", args, "cpu", backend)(*args).view(*x.shape[:-1], outputs)
        check_tensor("x", x, (*["..."] * (x.dim() - 1), inputs), device=self.packed.device)
        if bias is not None:
            check_tensor("bias", bias, (outputs,), device=x.device)
        self._check_frozen()
        rows = x.to(autocast_dtype(x)).reshape(-1, inputs)
        bias = None if bias is None else bias.to(rows.dtype)
        y = quantized_linear.differentiable(rows, self.packed, self.scales, bias, outputs, self.number, backend)
        return y.view(*x.shape[:-1], outputs)

    def embedding(self, ids: Tensor) -> Tensor:
        """[...] -> [..., I]"""
        self._check_frozen()
        try:  # the last panel may have rows to spare
            check_values("the indices", ids, (ids >= 0) & (ids < self.outputs), f"values below {self.outputs}")
        except ValueError as error:
            raise IndexError(error) from None
        args = ids.reshape(-1).int(), self.packed, self.scales, self.number, self.outputs, None, None, self.dtype
        rows = embedding(*args, self.backend) if allows_kernels() else portable.embedding(*args)
        return rows.view(*ids.shape, rows.shape[1])

    def _check_frozen(self) -> None:
        if torch.is_grad_enabled() and self.requires_grad:
            raise RuntimeError("a quantised weight has requires_grad set, but cannot be trained; use LoRA on it")

    def _with(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        return QuantizedWeight(
            change(self.packed), change(self.scales), self.outputs, self.dtype, self.backend, self.number
        )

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
        if func == _SET_DATA:  # torch's own would keep the old codes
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
            if first.bits == 16 and device.type not in ("cpu", "meta"):  # only a CPU has kernels for these
                return first.dequantize().to(device, dtype)
            parts = packing.to_device(first.packed, first.scales, first.outputs, device, dtype, first.number)
            return cls(*parts, first.outputs, dtype, first.backend, first.number)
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
            return cls(packed, scales, first[0].outputs, first[0].dtype, number=first[0].number)
        if func is aten.cat.default and _can_join(first, *args[1:], **kwargs):
            return _joined(first)
        # A write to the float copy, or to a view of it, would be lost.
        if cls in map(type, upstream.tree_leaves(upstream.aliased_arguments(func, args, kwargs))):
            raise RuntimeError(f"{func} could change a quantised weight, which is frozen; use its dequantize()")
        args, kwargs = upstream.tree_map_only(cls, cls.dequantize, (args, kwargs))
        return func(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], tuple]:
        return ["packed", "scales"], (self.outputs, self.dtype, self.backend, self.number)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], rest: tuple, *_: Any) -> "QuantizedWeight":
        return QuantizedWeight(parts["packed"], parts["scales"], *rest)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"QuantizedWeight({self.encoding.code}, shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"
        )


_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
torch.serialization.add_safe_globals([QuantizedWeight])


def _are_alike(weights: Sequence[Any]) -> bool:
    return all(type(w) is QuantizedWeight for w in weights) and len({(w.shape, w.encoding) for w in weights}) == 1


def _form(weight: QuantizedWeight) -> tuple[torch.Size, torch.dtype]:
    return weight.scales.shape, weight.scales.dtype


def _can_stack(weights: Sequence[QuantizedWeight]) -> bool:
    return _are_alike(weights) and weights[0].dim() == 2 and len(set(map(_form, weights))) == 1


def _can_join(weights: Sequence[Any], dim: int = 0) -> bool:
    """Along the outputs, as transformers joins the experts' gates and values."""
    if not all(type(w) is QuantizedWeight for w in weights):
        return False
    kinds = {(w.shape[:-2], w.shape[-1], w.encoding, w.dtype, w.device) for w in weights}
    return len(kinds) == 1 and dim in (-2, weights[0].dim() - 2)


def _joined(weights: Sequence[QuantizedWeight]) -> Tensor:
    first, outputs = weights[0], sum(w.outputs for w in weights)
    if all(packing.is_in_panels(w.scales) and w.outputs % PANEL == 0 for w in weights):
        packed, scales = torch.cat([w.packed for w in weights], -3), torch.cat([w.scales for w in weights], -3)
    else:
        rows = zip(*(w.to_rows() for w in weights), strict=True)
        packed, scales = (packing.to_panels(torch.cat(parts, -2)) for parts in rows)
    return QuantizedWeight(packed, scales, outputs, first.dtype, first.backend, first.number).to(first.device)
