"""Chooses what LoRA trains, and says what it leaves out."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import peft
from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn
from transformers import PreTrainedModel

from ..families import FAMILIES
from ..quantization import QuantizedWeight
from .recipe import Recipe, check_arguments

Say = Callable[[str], object]


def lora_config(recipe: Recipe) -> peft.LoraConfig:
    given = recipe.lora or {}
    check_arguments(given, peft.LoraConfig, "lora")
    # PEFT's own default targets are a hybrid's attention layers only.
    options: dict[str, Any] = {"task_type": "CAUSAL_LM", "target_modules": "all-linear"} | given
    if isinstance(targets := options["target_modules"], str) and targets.isidentifier():
        options["target_modules"] = [targets]  # PEFT would match a string against the whole path
    config = peft.LoraConfig(**options)
    if config.init_lora_weights not in (True, False, "gaussian", "orthogonal"):
        raise ValueError(
            f"lora.init_lora_weights is {config.init_lora_weights!r}, which changes the base model or needs data of its"
            " own; expected true, gaussian or orthogonal"
        )
    for key in ("lora_bias", "alora_invocation_tokens"):
        if recipe.merge and given.get(key):
            raise ValueError(f"an adapter with lora.{key} cannot be merged; leave out one of that and merge")
    return config


def tied_parameters(model: nn.Module) -> set[nn.Parameter]:
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    return {parameter for parameter, count in uses.items() if count > 1}


def _unadaptable_modules(model: PreTrainedModel) -> dict[str, str]:
    """The modules that LoRA cannot adapt, each with the reason."""
    tied, reasons = tied_parameters(model), {}
    for name, module in model.named_modules():
        if getattr(module, "weight", None) in tied:
            reasons[name] = "its weight is tied to another's, so the adapter could not be merged"
        elif isinstance(module, nn.Conv1d):
            reasons[name] = "PEFT cannot merge an adapter into a depthwise convolution"
        elif (
            name.endswith(".out_proj")
            and not FAMILIES.get(model.config.model_type, FAMILIES["mamba2"]).lora_on_out_proj
        ):
            reasons[name] = f"PEFT refuses it in {model.config.model_type} models"
    return reasons


def _by_kind(names: Iterable[str]) -> str:
    names = (re.sub(r"(\.\d+)+$", "", name) for name in names)  # Zamba2 keeps layers in lists of lists
    kinds = Counter(".".join(re.sub(r"^.*\.\d+\.(?=\D)", "", name).split(".")[-2:]) for name in names)
    return ", ".join(f"{count} x {kind}" for kind, count in kinds.items())


def base_name(recipe: Recipe) -> str:
    """The name by which an adapter finds its base from any working folder."""
    assert recipe.model is not None
    return os.path.abspath(recipe.model) if os.path.exists(recipe.model) else recipe.model


def _routed_experts(model: nn.Module) -> list[str]:
    """The experts' weights are stacked, [experts, out, in], and belong to no nn.Linear."""
    return [name for name, parameter in model.named_parameters() if parameter.ndim == 3 and "conv1d" not in name]


def _target_experts(model: PreTrainedModel, config: peft.LoraConfig, say: Say) -> None:
    experts = [
        name
        for name in _routed_experts(model)
        if check_target_module_exists(dataclasses.replace(config, target_modules=".*"), name.rpartition(".")[0])
    ]
    refused = [key for key in ("lora_dropout", "lora_bias", "use_dora") if getattr(config, key)]
    if experts and refused:
        say(f"LoRA leaves out the routed experts, {_by_kind(experts)}: PEFT cannot adapt them with {refused[0]}")
    elif experts:
        config.target_parameters = experts


def _target_tokens(model: PreTrainedModel, config: peft.LoraConfig, tokens: list[int]) -> None:
    """Train these rows of the embeddings and, if it has its own, of the head."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    modules = [embeddings] if head is None or head.weight is embeddings.weight else [embeddings, head]
    given = config.trainable_token_indices or []
    indices = dict(given) if isinstance(given, dict) else {}
    for name, module in model.named_modules():
        if module in modules and not name.endswith(tuple(config.modules_to_save or ())):
            key = next((key for key in indices if name.endswith(key)), name)
            indices[key] = sorted({*tokens, *(indices.get(key, ()) if isinstance(given, dict) else given)})
    config.trainable_token_indices = indices or None


def _describe(adapted: Any, config: peft.LoraConfig, say: Say) -> None:
    tuner = adapted.base_model
    say(f"LoRA adapts {_by_kind([*tuner.targeted_module_names, *tuner.targeted_parameter_names])}")
    prefix = "base_model.model."
    if tokens := config.trainable_token_indices:
        for name, indices in tokens.items() if isinstance(tokens, dict) else [("the embeddings", tokens)]:
            say(f"Also trained: the rows of {len(indices)} tokens in {name}")
    whole, frozen = [], []
    for name, parameter in adapted.named_parameters():
        if parameter.requires_grad and not re.search(r"\.(lora_|trainable_tokens_)", name):
            whole.append(re.sub(r"\.modules_to_save\.default|\.base_layer", "", name).removeprefix(prefix))
        elif not parameter.requires_grad and not re.search(r"\.(base_layer|original_module)\.", name):
            frozen.append(name.removeprefix(prefix))
    for title, names in (("Also trained", whole), ("Frozen, with no adapter", frozen)):
        if names:
            say(f"{title}: {_by_kind(name.removesuffix('.weight') for name in names)}")


def add_adapters(model: PreTrainedModel, recipe: Recipe, new_tokens: list[int], say: Say) -> peft.PeftModel:
    config = lora_config(recipe)
    if not model.can_generate():
        config.task_type = "SEQ_CLS"
    if config.target_modules == "all-linear" and config.target_parameters is None:
        _target_experts(model, config, say)
    if new_tokens:
        _target_tokens(model, config, new_tokens)
    reasons = _unadaptable_modules(model)
    if config.target_modules == "all-linear":
        head = model.get_output_embeddings() if model.can_generate() else model.score
        linear = [
            name for name, module in model.named_modules() if isinstance(module, nn.Linear) and module is not head
        ]
        if left_out := [name for name in linear if name in reasons]:
            config.target_modules = [name for name in linear if name not in reasons]
            for reason in dict.fromkeys(map(reasons.get, left_out)):
                say(f"LoRA leaves out {_by_kind(name for name in left_out if reasons[name] == reason)}: {reason}")
    else:
        for name in reasons:
            if check_target_module_exists(config, name):
                raise ValueError(f"LoRA cannot adapt {name}: {reasons[name]}")
    for name in reasons:
        if name.endswith(tuple(config.modules_to_save or ())):
            raise ValueError(f"lora.modules_to_save cannot hold {name}; fine-tune without LoRA to train it")
    adapted: Any = peft.get_peft_model(model, config, revision=recipe.revision)
    for parameter in adapted.parameters():
        if parameter.requires_grad:  # PEFT leaves `modules_to_save` in the base model's dtype, or quantised
            parameter.data = (parameter.dequantize() if type(parameter) is QuantizedWeight else parameter.data).float()
    config.base_model_name_or_path = base_name(recipe)
    _describe(adapted, config, say)
    return adapted
