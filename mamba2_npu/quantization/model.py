"""`quantize`: which of a model's weights it takes, and putting the quantised ones in their place."""

import re
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..backends import release_threads
from ..backends.encoding import PLAIN
from ..backends.packing import GROUP, has_npu_groups, npu_group
from ..families import FAMILIES
from ..utils.dtypes import FOR_NPU, QUANTIZED_BITS
from .rounding import check_range, round_rows
from .weight import QuantizedWeight

Model = TypeVar("Model", bound=nn.Module)

# By name, so that the same rule serves a model and its checkpoint. Routers, adapters and a classifier's head stay.
_VOCABULARY = "embeddings?|embed_tokens|lm_head"
_PROJECTIONS = "|".join({re.escape(name) for family in FAMILIES.values() for name in family.projections.split()})
_WEIGHT = re.compile(rf"(?:.*\.)?(?:({_VOCABULARY})|{_PROJECTIONS})(?:\.base_layer)*(?:\.weight)?")


def checked_bits(kind: str) -> int:
    if not isinstance(kind, str) or kind not in QUANTIZED_BITS:
        raise ValueError(f"the quantised type is {kind!r}; expected {' or '.join(map(repr, QUANTIZED_BITS))}")
    return QUANTIZED_BITS[kind]


def kind_on(device: torch.device, kind: str) -> str:
    """The type that `kind` stands for on this device."""
    checked_bits(kind)
    return kind.removesuffix(FOR_NPU) + FOR_NPU if device.type == "npu" else kind


def is_vocabulary(name: str) -> bool:
    """Whether this names the weight of the embeddings or the head."""
    return (match := _WEIGHT.fullmatch(name)) is not None and match[1] is not None


def bits_for(name: str, shape: Sequence[int], kind: str) -> int | None:
    """The bits of this weight in a model of this type, or None if it keeps its precision."""
    if not _WEIGHT.fullmatch(name) or len(shape) not in (2, 3) or shape[-1] % GROUP or 0 in shape:
        return None
    return 8 if is_vocabulary(name) else checked_bits(kind)  # the head's errors reach the logits undamped


def is_quantized(model: Any) -> bool:
    """By `quantize`, or by a tool that transformers knows."""
    return getattr(model, "is_quantized", False) or any(type(p) is QuantizedWeight for p in model.parameters())


def quantized_kind(model: Any) -> str | None:
    """The type that `quantize` gave the model, if any."""
    if not (weights := [weight for weight in model.parameters() if type(weight) is QuantizedWeight]):
        return None
    is_long = any(npu_group(weight.shape[-1], weight.bits) > GROUP for weight in weights)
    for_npu = is_long and all(has_npu_groups(weight.packed, weight.scales) for weight in weights)
    return f"int{min(weight.bits for weight in weights)}{FOR_NPU if for_npu else ''}"


def prepare(model: Model) -> Model:
    """Freeze the model's quantised weights, and have its experts take theirs one at a time."""
    weights: list[Any] = [weight for weight in model.parameters() if type(weight) is QuantizedWeight]
    backend = next((vars(module)["backend"] for module in model.modules() if "backend" in vars(module)), None)
    for weight in weights:
        weight.requires_grad_(False)
        weight.backend = backend or weight.backend
    if any(weight.dim() == 3 for weight in weights):
        for module in model.modules():
            if hasattr(type(module), "set_experts_implementation"):
                module.set_experts_implementation("eager")  # type: ignore[operator]
    return model


def _quantized(weight: Tensor, bits: int, for_npu: bool) -> Tensor:
    packed = QuantizedWeight.from_rows(
        weight.shape, PLAIN[bits], weight.dtype, lambda at: round_rows(weight[at].cpu(), bits, for_npu)
    )
    return nn.Parameter(packed.to(weight.device), requires_grad=False)


@torch.no_grad()
def quantize(model: Model, kind: str, /, *, device: torch.device | str | None = None) -> Model:
    """Give the model "int8" or "int4" weights, in place, and return it. If it is refused, it is left unchanged.

    This takes projections, experts, embeddings and the head, in groups of 32 inputs with one fp16 scale each.
    Embeddings and the head get 8 bits in either type. A weight whose rows are no whole number of groups stays as it is.
    "int8-npu" and "int4-npu" have the longer groups that an NPU's fast GEMMs take, and run on every device.
    device: where the model will run, by default where it is; it is not moved. On an NPU, "int8" and "int4" stand for
    those two, unless the model is quantised already.
    """
    checked_bits(kind)
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a {type(model).__name__}; expected an nn.Module, such as that of load_model")
    if getattr(model, "is_quantized", False):
        raise ValueError("the model is quantised already, by another tool; start from its float weights")
    chosen: dict[int, tuple[int, list[str]]] = {}  # the bits and the names of each float weight, which may be tied
    found = False
    for name, weight in model.named_parameters(remove_duplicate=False):
        if (bits := bits_for(name, weight.shape, kind)) is None:
            continue
        found = True
        if type(weight) is QuantizedWeight:
            if weight.bits != bits:
                raise ValueError(f"the model is int{weight.bits} already; make {kind} from its float weights")
            if kind.endswith(FOR_NPU) and not has_npu_groups(weight.packed, weight.scales):
                raise ValueError(f"the model has groups of {GROUP} already; make {kind} from its float weights")
        elif type(weight) is not nn.Parameter or weight.is_meta or not weight.is_floating_point():
            raise ValueError(f"{name} is sharded, offloaded or quantised by another tool; expected a plain weight")
        else:
            check_range(name, weight)
            chosen[id(weight)] = bits, []
    if not found:
        raise ValueError(f"the model has no projection whose number of inputs is a multiple of {GROUP}")
    for name, weight in model.named_parameters(remove_duplicate=False):
        if id(weight) in chosen:
            chosen[id(weight)][1].append(name)

    device = next(model.parameters()).device if device is None else torch.device(device)
    for_npu = kind.endswith(FOR_NPU) or (quantized_kind(model) or kind_on(device, kind)).endswith(FOR_NPU)
    for bits, names in chosen.values():  # each float weight is freed before the next is rounded
        weight = _quantized(model.get_parameter(names[0]), bits, for_npu)  # type: ignore[assignment]
        for name in names:
            path, _, key = name.rpartition(".")
            setattr(model.get_submodule(path), key, weight)
    release_threads()  # the model may well run on another thread
    return prepare(model)
