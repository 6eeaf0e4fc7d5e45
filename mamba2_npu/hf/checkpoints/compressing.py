"""Writes our quantised weights in the format that `compressed` describes."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...backends.encoding import GROUP
from ...backends.packing import dequantize, slabs, to_rows
from ...quantization import QuantizedWeight, is_vocabulary
from .compressed import FORMAT, WEIGHTS

# The head, and Nemotron's for multi-token prediction, whose modules have the names of the model's own.
_IGNORED = ["lm_head", r"re:(.*\.)?mtp\..*"]


def _targets(packed: Collection[str], floats: Collection[str]) -> list[str]:
    """Patterns for the packed modules. Each is the shortest ending that no float one has.

    vLLM gives the modules above a projection other names than transformers does, and fuses those of attention.
    """
    endings = set()
    for name in packed:
        parts = [r"\d+" if part.isdigit() else re.escape(part) for part in name.split(".")]
        patterns = (r"\.".join(parts[-count:]) for count in range(1, len(parts)))
        unique = (each for each in patterns if not any(re.search(rf"\.{each}$", other) for other in floats))
        ending = next(unique, None)
        endings.add(re.escape(name) if ending is None else r".*\." + ending.replace("q_proj", "(q|qkv)_proj"))
    return sorted(f"re:{ending}$" for ending in endings)


def _quantization_config(weights: Collection[QuantizedWeight], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """tensors: all that are saved."""
    bits = {weight.bits for weight in weights}
    if len(bits) != 1:  # transformers would read them all as one type
        raise ValueError("the model's projections are not of one quantised type; quantize it as a whole")
    packed = {name.removesuffix(".weight_packed") for name in tensors if name.endswith("_packed")}
    floats = {
        name.removesuffix(".weight") for name, value in tensors.items() if name.endswith(".weight") and value.dim() == 2
    }
    group = {"targets": _targets(packed, floats), "weights": WEIGHTS | {"num_bits": bits.pop()}}
    return FORMAT | {"config_groups": {"group_0": group}, "ignore": _IGNORED}


def _is_nemotron_stack(name: str, weight: Tensor) -> bool:
    """Nemotron-H's files have a weight for each expert."""
    return ".mixer.experts." in name and weight.dim() == 3


def _packed_form(name: str, words: Tensor, scales: Tensor) -> dict[str, Tensor]:
    """words, scales: a row for each output. Each is copied, since a file holds no views."""
    shape = torch.tensor([len(scales), scales.shape[1] * GROUP])
    return {f"{name}_packed": words.clone(), f"{name}_scale": scales.clone(), f"{name}_shape": shape}


def _stored_form(name: str, weight: Any) -> dict[str, Tensor]:
    packed, scales = weight.packed.cpu(), weight.scales.cpu()
    if is_vocabulary(name):
        return {name: torch.cat([dequantize(*slab, torch.float16) for _, slab in slabs(packed, scales, len(weight))])}
    words, scales = to_rows(packed, scales, weight.outputs)
    if weight.dim() == 2:
        return _packed_form(name, words, scales)
    # vLLM reads packed experts only one by one, with the gate apart.
    path, _, stack = name.rpartition(".")
    projections = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
    # transformers cannot read Granite's so, and would fill them with random values. It refuses an empty stack.
    tensors = {} if _is_nemotron_stack(name, weight) else {name: torch.empty(0)}
    for expert in range(len(weight)):
        parts = (each[expert].chunk(len(projections)) for each in (words, scales))
        for projection, *part in zip(projections, *parts, strict=True):
            tensors |= _packed_form(f"{path}.{expert}.{projection}.weight", *part)
    return tensors


def compressed_state_dict(model: PreTrainedModel, state_dict: Any) -> tuple[Any, dict[str, Any] | None]:
    """What to save in place of `state_dict`, which is None for the model's own, and the quantization_config."""
    values = model.parameters() if state_dict is None else state_dict.values()
    if not any(type(value) is QuantizedWeight for value in values):
        return state_dict, None
    tensors = dict(model.state_dict() if state_dict is None else state_dict)
    weights = {name: value for name, value in tensors.items() if type(value) is QuantizedWeight}
    if any(weight.number or (is_vocabulary(name) and weight.bits != 8) for name, weight in weights.items()):
        raise ValueError(
            "the model is quantised as its publisher did it, which we run but do not write. Keep the published files, "
            "and save an adapter on them; `mamba2-npu merge` makes one float model of both"
        )
    for name, value in tensors.items():
        if name not in weights and _is_nemotron_stack(name, value):
            path = name.rpartition(".")[0]
            if any(other.startswith(f"{path}.") for other in weights):  # transformers would make up the float ones
                raise ValueError(
                    f"{name} is not quantised, but the experts' other weights are, which the format cannot store; "
                    "keep the float folder, and quantise it while loading"
                )
    widened: dict[int, Tensor] = {}  # by address, so that tied ones stay tied
    for name, value in tensors.items():  # a loader takes fp16 embeddings for quantised ones
        if name not in weights and is_vocabulary(name) and value.dtype == torch.float16:
            tensors[name] = widened.setdefault(value.data_ptr(), value.float())
    saved = set()
    for name in sorted(weights, key=lambda name: name in model.all_tied_weights_keys):  # of tied ones, the source
        del tensors[name]
        if (address := weights[name].packed.data_ptr()) not in saved:
            saved.add(address)
            tensors |= _stored_form(name, weights[name])
    projections = [weight for name, weight in weights.items() if not is_vocabulary(name)]
    return tensors, _quantization_config(projections, tensors) if projections else None
