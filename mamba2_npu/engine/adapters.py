"""Loads the adapters that an engine mixes. PEFT reads each onto a twin of the model, so the model stays as it is."""

import copy
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..decoder import adapters as layers
from ..decoder.mixed import Factors, MixedAdapters, Updates
from ..decoder.reader import Checked
from ..hf.checkpoints.adapters import Adapter
from ..hf.checkpoints.sources import checked_source
from ..hf.checkpoints.weights import refuse_misfit
from ..quantization import QuantizedWeight

if TYPE_CHECKING:
    from peft import PeftConfig

Sources = Mapping[str, str | os.PathLike[str]]
_NAME = "default"
# The values of a config that leave the base's weights as they are.
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "orthogonal", "eva"),
    "modules_to_save": (None, []),
    "layer_replication": (None, []),
}
_SAME, _SAME_IF_QUANTIZED = 0.01, 0.25  # of a row's length


def open_adapters(sources: Sources | None) -> dict[str, Adapter]:
    """Find them, which is quick, and refuse those whose configs show that they cannot be mixed."""
    if not isinstance(sources, Mapping | None):
        raise TypeError(f"adapters is of type {type(sources).__name__}; expected a dict from names to folders")
    opened = {}
    for name, source in (sources or {}).items():
        if not isinstance(name, str) or not isinstance(source, str | os.PathLike):
            raise TypeError(f"adapters has {name!r}: {source!r}; expected a name, and a folder or a hub id")
        if (adapter := Adapter.at(checked_source(source), {})) is None:
            raise ValueError(f"{os.fspath(source)} is not an adapter: it has no adapter_config.json")
        config = adapter.config
        for key, values in _ALLOWED.items():
            if config.get(key, values[0]) not in values:
                raise _cannot_mix(adapter, f"has {key}={config[key]!r}")
        opened[name] = adapter
    return opened


def _cannot_mix(adapter: Adapter, problem: str) -> ValueError:
    return ValueError(
        f"{adapter.source} {problem}, so it cannot share a model with other adapters; run it as a model of its own"
    )


@torch.no_grad()
def load_adapters(model: nn.Module, opened: Mapping[str, Adapter]) -> MixedAdapters:
    mixed = MixedAdapters({name: number for number, name in enumerate(opened, 1)})
    for name, adapter in opened.items():
        if any(map(layers.is_pefts, model.modules())):
            raise ValueError("the model has an unmerged adapter of its own; give its base, and that one in adapters")
        twin = _twin(model)
        adapter.check_base(model)  # type: ignore[arg-type]
        with torch.random.fork_rng(devices=[]):  # PEFT draws first values
            _load_onto(twin, adapter)
        for path, layer in _outermost(twin):
            _gather(mixed, mixed.ids[name], adapter, path, layer)
    return mixed


def _twin(model: nn.Module) -> nn.Module:
    """Other modules and parameters, over the same memory."""
    shared: dict[int, object] = {id(each): nn.Parameter(each.detach(), False) for each in model.parameters()}
    shared |= {id(each): each for each in model.buffers()}
    twin = copy.deepcopy(model, shared)
    vars(twin).pop("origin", None)  # it is never saved
    return twin


def _load_onto(twin: nn.Module, adapter: Adapter) -> None:
    import peft

    config: PeftConfig = peft.PeftConfig.from_pretrained(adapter.folder)
    config.task_type, config.base_model_name_or_path = None, vars(twin).get("name_or_path")
    weights, stored = dict(twin.named_parameters(remove_duplicate=False)), {}
    for key, value in peft.load_peft_weights(os.path.dirname(adapter.weights()), device="cpu").items():
        if not value.isfinite().all():  # as zeros times it, it would reach other requests
            raise ValueError(f"{key} in {adapter.source} is not finite")
        path = key.removeprefix("base_model.model.").replace(".token_adapter", "").replace(".base_layer", "")
        if "lora_" in key or "trainable_tokens_" in key:
            stored[key] = value
        elif path not in weights or not _is_same(value, weights[path]):  # PEFT may save the embeddings with it
            raise _cannot_mix(adapter, f"has a {path} of its own")
    try:
        adapted: Checked = peft.get_peft_model(twin, config, _NAME)
        result: Checked = peft.set_peft_model_state_dict(adapted, stored, _NAME)
    except (ValueError, RuntimeError, KeyError, IndexError) as error:
        raise ValueError(f"{adapter.source} does not fit the model: {str(error)[:500]}") from error
    tied = dict(adapted.named_parameters(remove_duplicate=False)).keys() - dict(adapted.named_parameters()).keys()
    missing = [key for key in result.missing_keys if _NAME in key.split(".") and key not in tied]
    refuse_misfit(adapter.source, missing, result.unexpected_keys, ())


def _is_same(saved: Tensor, weight: Tensor) -> bool:
    """Apart from the rounding of another dtype."""
    if saved.shape != weight.shape:
        return False
    tolerance = _SAME_IF_QUANTIZED if isinstance(weight, QuantizedWeight) else _SAME
    difference = weight.cpu().dequantize().float() - saved
    return bool((difference.norm(dim=-1) <= tolerance * saved.float().norm(dim=-1) + 1e-6).all())


def _outermost(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """PEFT's layers, with the names of the modules that they replace."""
    for name, child in module.named_children():
        yield from [(prefix + name, child)] if layers.is_pefts(child) else _outermost(child, f"{prefix}{name}.")


def _gather(mixed: MixedAdapters, number: int, adapter: Adapter, path: str, layer: Checked) -> None:
    """Add what PEFT's `layer`, and those inside it, do to the weights of the module at `path`."""
    while layers.is_pefts(layer):
        if (inner := layers.chosen_module(layer)) is not None:
            layer = inner
            continue
        updates = mixed.updates.setdefault(f"{path}.{vars(layer).get('parameter_name', 'weight')}", Updates())
        base, variant = layer.get_base_layer(), vars(layer).get("lora_variant", {}).get(_NAME)
        if layers.is_trained_tokens(layer) and not layers.is_pefts(layer.base_layer):
            rows = layer.trainable_tokens_delta[_NAME].detach()
            updates.tokens[number] = torch.tensor(layer.token_indices[_NAME]).to(rows.device), rows
        elif layers.is_parameter_lora(layer) and type(base).__name__.endswith(("Experts", "Router")):
            ((down, up),) = layers.parameter_factors(layer)
            down, up = (down, up) if layer.num_experts > 1 or layer.parameter_name != "weight" else (down[0], up[0])
            updates.factors = Factors.joined(updates.factors, number, down.detach(), up)
        elif layers.is_lora(layer) and type(base) is nn.Embedding and variant is None:
            updates.factors = Factors.joined(updates.factors, number, *layers.embedding_factors(layer, _NAME))
        elif layers.is_lora(layer) and type(base) is nn.Linear and (variant is None or layers.is_dora(layer, _NAME)):
            updates.factors = Factors.joined(updates.factors, number, *layers.linear_factors(layer, _NAME))
            if (bias := layer.lora_B[_NAME].bias) is not None:
                updates.biases[number] = bias * layer.scaling[_NAME]
            if variant is not None:
                updates.magnitudes[number] = layer.get_parameter(f"lora_magnitude_vector.{_NAME}.weight").detach()
        else:
            raise _cannot_mix(adapter, f"changes {path} in a way that only PEFT can run")
        layer = layer.base_layer
