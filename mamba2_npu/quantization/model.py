"""`quantize`: which of a model's weights it takes, and putting the quantised ones in their place."""

import re
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..backends import release_threads
from ..backends.packing import GROUP
from ..families import FAMILIES
from ..utils.dtypes import QUANTIZED_BITS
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
    bits = min((weight.bits for weight in model.parameters() if type(weight) is QuantizedWeight), default=None)
    return next((kind for kind in QUANTIZED_BITS if QUANTIZED_BITS[kind] == bits), None)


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


def _quantized(weight: Tensor, bits: int) -> Tensor:
    packed = QuantizedWeight.from_rows(weight.shape, bits, weight.dtype, lambda at: round_rows(weight[at].cpu(), bits))
    return nn.Parameter(packed.to(weight.device), requires_grad=False)


@torch.no_grad()
def quantize(model: Model, kind: str, /) -> Model:
    """Give the model "int8" or "int4" weights, in place, and return it. If it is refused, it is left unchanged.

    This takes projections, experts, embeddings and the head, in groups of 32 inputs with one fp16 scale each.
    Embeddings and the head get 8 bits in either type. A weight whose rows are no whole number of groups stays as it is.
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

    for bits, names in chosen.values():  # each float weight is freed before the next is rounded
        weight = _quantized(model.get_parameter(names[0]), bits)  # type: ignore[assignment]
        for name in names:
            path, _, key = name.rpartition(".")
            setattr(model.get_submodule(path), key, weight)
    release_threads()  # the model may well run on another thread
    return prepare(model)
