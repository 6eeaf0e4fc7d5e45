"""`quantize`: which of a model's weights it takes, and putting the quantised ones in their place."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..backends import release_threads
from ..backends.encoding import PLAIN
from ..backends.packing import GROUP, has_npu_groups, npu_group
from ..families import FAMILIES
from ..utils.dtypes import FOR_NPU, QUANTIZED_BITS
from .calibration import Waiting, calibrate, checked_ids
from .floats import Floats, Rows, UnreadWeight, floats_of
from .importance import values_beside
from .rounding import check_range, rounding
from .weight import QuantizedWeight

Model = TypeVar("Model", bound=nn.Module)

# By name, so that the same rule serves a model and its checkpoint. Routers, adapters and a classifier's head stay.
_VOCABULARY = "embeddings?|embed_tokens|lm_head"
_PROJECTIONS = "|".join({re.escape(name) for family in FAMILIES.values() for name in family.projections.split()})
_WEIGHT = re.compile(rf"(?:.*\.)?(?:({_VOCABULARY})|{_PROJECTIONS})(?:\.base_layer)*(?:\.weight)?")
# The int4 types as earlier versions rounded them, for the adapters that those saved.
_UNWEIGHTED = {"int4": "int4-unweighted", f"int4{FOR_NPU}": f"int4-unweighted{FOR_NPU}"}
_IS_UNWEIGHTED = "is_unweighted_int4"  # marks such a model's modules, since its weights look like any others


def released_kind(kind: str) -> str:
    """The type that gives the integers which `kind` gave before int4 weighted its errors."""
    return _UNWEIGHTED.get(kind, kind)


def checked_bits(kind: str) -> int:
    if kind in _UNWEIGHTED.values():
        return 4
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
    weights = [weight for weight in model.parameters() if type(weight) is QuantizedWeight]
    if not weights or any(weight.number for weight in weights):  # a publisher's encoding is none of our types
        return None
    is_long = any(npu_group(weight.shape[-1], weight.bits) > GROUP for weight in weights)
    for_npu = is_long and all(has_npu_groups(weight.packed, weight.scales) for weight in weights)
    kind = f"int{min(weight.bits for weight in weights)}{FOR_NPU if for_npu else ''}"
    return released_kind(kind) if any(_IS_UNWEIGHTED in vars(module) for module in model.modules()) else kind


def _use_eager_experts(model: nn.Module, quantized_shapes: list[torch.Size]) -> None:
    if any(len(shape) == 3 for shape in quantized_shapes):
        for module in model.modules():
            if hasattr(type(module), "set_experts_implementation"):
                module.set_experts_implementation("eager")  # type: ignore[operator]


def prepare(model: Model) -> Model:
    """Freeze the model's quantised weights, and have its experts take theirs one at a time."""
    weights: list[Any] = [weight for weight in model.parameters() if type(weight) is QuantizedWeight]
    backend = next((vars(module)["backend"] for module in model.modules() if "backend" in vars(module)), None)
    for weight in weights:
        weight.requires_grad_(False)
        weight.backend = backend or weight.backend
    _use_eager_experts(model, [weight.shape for weight in weights])
    return model


def rounded_rows(name: str, weights: Mapping[str, Floats], kind: str) -> Callable[[Rows], tuple[Tensor, Tensor]]:
    """The `read` of `QuantizedWeight.from_rows` for one of a model's float weights, without calibration."""
    weight = weights[name]
    bits = 8 if is_vocabulary(name) else checked_bits(kind)
    values = weights.get(values_beside(name), weight)
    if values.shape[:-2] != weight.shape[:-2] or values.shape[-1] != weight.shape[-1]:
        values = weight
    is_weighted = bits == 4 and kind not in _UNWEIGHTED.values()
    return rounding(weight, bits, kind.endswith(FOR_NPU), values if is_weighted else None)


def _float_weights(model: nn.Module, kind: str) -> list[tuple[int, list[str]]]:
    """The bits and the names of each weight that is to be rounded, which may be tied."""
    chosen: dict[int, tuple[int, list[str]]] = {}
    found = False
    for name, weight in model.named_parameters(remove_duplicate=False):
        if (bits := bits_for(name, weight.shape, kind)) is None:
            continue
        found = True
        if type(weight) is QuantizedWeight:
            if weight.number:
                raise ValueError(f"the model is quantised already, by its publisher; make {kind} from float weights")
            if weight.bits != bits:
                raise ValueError(f"the model is int{weight.bits} already; make {kind} from its float weights")
            if kind.endswith(FOR_NPU) and not has_npu_groups(weight.packed, weight.scales):
                raise ValueError(f"the model has groups of {GROUP} already; make {kind} from its float weights")
            continue
        if type(weight) is not UnreadWeight:
            if type(weight) is not nn.Parameter or weight.is_meta or not weight.is_floating_point():
                raise ValueError(f"{name} is sharded, offloaded or quantised by another tool; expected a plain weight")
            check_range(name, weight)
        chosen[id(weight)] = bits, []
    if not found:
        raise ValueError(f"the model has no projection whose number of inputs is a multiple of {GROUP}")
    for name, weight in model.named_parameters(remove_duplicate=False):
        if id(weight) in chosen:
            chosen[id(weight)][1].append(name)
    return list(chosen.values())


def _waiting(model: nn.Module, kind: str, for_npu: bool) -> tuple[list[Waiting], list[Waiting]]:
    """The float weights of the embeddings and the head, and those of the projections."""
    chosen = {names[0].replace(".base_layer", ""): (bits, names) for bits, names in _float_weights(model, kind)}
    kind = kind.removesuffix(FOR_NPU) + FOR_NPU if for_npu else kind
    floats = {name: floats_of(name, model.get_parameter(names[0])) for name, (_, names) in chosen.items()}
    vocabulary: list[Waiting] = []
    projections: list[Waiting] = []
    for name, (bits, names) in chosen.items():
        places = [(model.get_submodule(path), key) for path, _, key in (each.rpartition(".") for each in names)]
        waiting = Waiting(floats[name], bits, kind.endswith(FOR_NPU), places, rounded_rows(name, floats, kind))
        (vocabulary if is_vocabulary(name) else projections).append(waiting)
    return vocabulary, projections


def _round_without_data(weights: list[Waiting]) -> None:
    while weights:  # each float weight is freed as soon as it can be
        waiting = weights.pop()
        shape, dtype = waiting.floats.shape, waiting.weight.dtype
        waiting.replace(QuantizedWeight.from_rows(shape, PLAIN[waiting.bits], dtype, waiting.without_data))


@torch.no_grad()
def quantize(
    model: Model, kind: str, /, *, calibration: Tensor | None = None, device: torch.device | str | None = None
) -> Model:
    """Give the model "int8" or "int4" weights, in place, and return it. If it is refused, it is left unchanged.

    This takes projections, experts, embeddings and the head, in groups of 32 inputs with one fp16 scale each.
    Embeddings and the head get 8 bits in either type. A weight whose rows are no whole number of groups stays as it is.
    "int8-npu" and "int4-npu" have the longer groups that an NPU's fast GEMMs take, and run on every device.
    calibration: the token ids [rows, T] of some typical text. The projections are then rounded for the inputs that they
    get from it, which is slower and more exact.
    device: where the model will run, by default where it is; it is not moved. On an NPU, "int8" and "int4" stand for
    those two, unless the model is quantised already.
    """
    checked_bits(kind)
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a {type(model).__name__}; expected an nn.Module, such as that of load_model")
    if getattr(model, "is_quantized", False):
        raise ValueError("the model is quantised already, by another tool; start from its float weights")
    if calibration is not None:
        if is_quantized(model):
            raise ValueError("the model is quantised already; calibration needs its float weights")
        calibration = checked_ids(model, calibration)
    device = next(model.parameters(), torch.empty(0)).device if device is None else torch.device(device)
    for_npu = (quantized_kind(model) or kind_on(device, kind)).endswith(FOR_NPU)
    vocabulary, projections = _waiting(model, kind, for_npu)
    if (origin := getattr(model, "origin", None)) is not None:  # once rounded, they cannot be compared with its files
        origin.note_edits(model)
    _round_without_data(vocabulary)
    if calibration is not None:
        _use_eager_experts(model, [waiting.floats.shape for waiting in projections])
        calibrate(model, calibration, projections)
    _round_without_data(projections)
    if kind in _UNWEIGHTED.values():
        for module in model.modules():
            vars(module)[_IS_UNWEIGHTED] = True
    release_threads()  # the model may well run on another thread
    return prepare(model)
