"""Builds the model that a recipe trains: new, pretrained or from a checkpoint, with or without adapters."""

from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
from accelerate import PartialState, init_empty_weights
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase, set_seed

from ..families import HYBRIDS
from ..hf import Mamba2ForCausalLM, Mamba2ForSequenceClassification, convert
from ..hf.checkpoints.adapters import Adapter, name_classes
from ..hf.checkpoints.checkpoint import Checkpoint
from ..hf.checkpoints.sources import checked_source, read_config
from ..hf.hybrids.modules import stock_class
from ..hf.loading import load_model, model_config, new_model
from ..quantization import kind_on
from .arguments import RecipeArguments
from .broadcast import broadcast_buffers, broadcast_parameters
from .folder import manifest_of_model
from .lora import add_adapters
from .processes import on_main, say
from .recipe import Recipe

_OURS = (Mamba2ForCausalLM, Mamba2ForSequenceClassification)


class Inputs(NamedTuple):
    """What the data asks of the model."""

    tokenizer: PreTrainedTokenizerBase
    new_tokens: list[int]  # the ids that the base model has not been trained on
    labels: list[str]  # a classifier's classes


def new_trained_model(spec: str | dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> Any:
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    keys = dict(spec) if isinstance(spec, dict) else read_config(spec)[0] if Path(spec).is_file() else {}
    is_hybrid = keys.get("model_type") in HYBRIDS
    vocab_size = keys.get("vocab_size", 0) if is_hybrid or isinstance(spec, dict) else model_config(spec).vocab_size
    padded = 0 <= vocab_size - len(tokenizer) < 128  # the same vocabulary, rounded up for faster GEMMs
    overrides = ids | {"vocab_size": vocab_size if padded else len(tokenizer)}
    if not is_hybrid:
        return new_model(spec, **overrides)
    config = AutoConfig.for_model(keys.pop("model_type"), **keys | overrides)
    # transformers keeps a key that it does not know. A published file may have some, but a recipe's would be a typo.
    if isinstance(spec, dict) and (unknown := keys.keys() & vars(config).keys() - vars(type(config)()).keys()):
        raise ValueError(
            f"the model config has the unknown key {min(unknown)!r}; expected those of {type(config).__name__}"
        )
    return convert(AutoModelForCausalLM.from_config(config, dtype=torch.float32))


def load_trained(
    name: str, dtype: torch.dtype | None = None, revision: str | None = None, quantize: str | None = None
) -> Any:
    """A language model, a classifier or an adapter of either, on the CPU."""
    model = load_model(name, dtype=dtype, device="cpu", revision=revision, quantize=quantize)
    if not model.can_generate() and (labels := manifest_of_model(name).get("results", {}).get("labels")):
        name_classes(model.config, labels)  # older adapters do not record them
    return model


def classifier(base: Any, labels: list[str], lora: bool) -> Mamba2ForSequenceClassification:
    """The base's backbone under a new head, which keeps the rows of the classes that the base knows."""
    config = base.config
    if not isinstance(base, _OURS):
        raise ValueError(
            f"the data has labels, and a classifier needs a Mamba2 language model or classifier to start from, not a"
            f" {type(base).__name__}; --columns '{{text: text}}' trains on the texts alone"
        )
    head: Any = getattr(base, "score", None)
    known = {} if head is None else {name: head.weight[i] for i, name in config.id2label.items()}
    if lora and known and len(known) != len(labels):
        raise ValueError(
            f"the model has {len(known)} classes and the data {len(labels)}, and an adapter cannot change their number;"
            " train without lora"
        )
    name_classes(config, labels)
    with init_empty_weights():
        model: Any = Mamba2ForSequenceClassification(config)
    model.backbone, model.score = base.backbone, nn.Linear(config.hidden_size, len(labels), bias=False)
    nn.init.normal_(model.score.weight, std=0.02)
    for label in known.keys() & labels:
        model.score.weight.data[config.label2id[label]] = known[label].data
    vars(model).update({key: value for key, value in vars(base).items() if key in ("origin", "published")})
    return model.to(base.device)


def weights_dtype(recipe: Recipe, dtype: torch.dtype) -> torch.dtype:
    """Weights that are trained stay fp32, or small updates would be rounded away."""
    return torch.float32 if recipe.lora is None else dtype


def _quantized_type(recipe: Recipe, checkpoint: Path | None, device: torch.device) -> str | None:
    """The one that suits the device, unless the files have their groups already, or a resumed adapter has its own."""
    if recipe.model is None or recipe.quantize is None:
        return None
    if checkpoint is not None and (adapter := Adapter.at(str(checkpoint), {})) is not None:
        return adapter.quantized_kind or recipe.quantize
    is_model = Adapter.at(source := checked_source(recipe.model), {"revision": recipe.revision}) is None
    is_packed = is_model and Checkpoint(source, {"revision": recipe.revision}).quantization
    return recipe.quantize if is_packed else kind_on(device, recipe.quantize)


def _base_model(
    recipe: Recipe, inputs: Inputs, checkpoint: Path | None, dtype: torch.dtype, device: torch.device
) -> Any:
    if checkpoint is not None and recipe.lora is None:
        return load_trained(str(checkpoint), dtype)
    if recipe.model is None:
        assert recipe.architecture is not None
        model = new_trained_model(recipe.architecture, inputs.tokenizer)
    else:
        model = load_trained(recipe.model, dtype, recipe.revision, _quantized_type(recipe, checkpoint, device))
        if not (inputs.labels or model.can_generate()):
            raise ValueError(f"{recipe.model} is not a language model, so the data needs text and label columns")
        if getattr(model, "peft_config", None):
            raise ValueError(f"{recipe.model} is an adapter that cannot be merged, so it cannot be trained further")
    size, rows = len(inputs.tokenizer), len(model.get_input_embeddings().weight)
    if size - len(inputs.new_tokens) > rows:
        raise ValueError(f"the tokenizer has {size} tokens but the model only {rows}; give its own tokenizer")
    if size > rows:
        model.resize_token_embeddings(size)
    return classifier(model, inputs.labels, recipe.lora is not None) if inputs.labels else model


def _meta_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Under all their names. A config may call weights tied that its files hold apart, so the ties come from here."""
    blank = {p: nn.Parameter(torch.empty(p.shape, dtype=p.dtype, device="meta")) for p in model.parameters()}
    return {name: blank[p] for name, p in model.named_parameters(remove_duplicate=False)}


def _meta_model(kind: type, config: Any, parameters: dict[str, nn.Parameter], buffers: dict[str, torch.dtype]) -> Any:
    config.name_or_path = ""  # or `convert` would take it for a model that transformers has read from those files
    with init_empty_weights():
        model = kind(config)
    for name, parameter in parameters.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, parameter)
    for name, buffer in model.named_buffers():
        buffer.data = buffer.data.to(buffers[name])
    return model if isinstance(model, _OURS) else convert(model)


def build_model(
    recipe: Recipe, inputs: Inputs, checkpoint: Path | None, args: RecipeArguments
) -> PreTrainedModel | peft.PeftModel:
    """Only the main process loads weights. Under DDP it sends them on; under FSDP the others keep meta tensors."""
    set_seed(recipe.seed)
    dtype, is_main = weights_dtype(recipe, args.dtype), PartialState().is_main_process
    model: Any = _base_model(recipe, inputs, checkpoint, dtype, args.device) if is_main else None
    is_foreign = on_main(lambda: getattr(model, "is_quantized", False))  # we cannot send another library's tensors
    if is_foreign and not is_main:
        model = _base_model(recipe, inputs, checkpoint, dtype, args.device)
    elif not is_foreign and args.world_size > 1:
        kind, config, parameters = on_main(lambda: (stock_class(type(model)), model.config, _meta_parameters(model)))
        buffers = on_main(lambda: {name: buffer.dtype for name, buffer in model.named_buffers()})
        model = model if is_main else _meta_model(kind, config, parameters, buffers)
    if recipe.lora is not None:
        model = add_adapters(model, recipe, inputs.new_tokens, say)
        if checkpoint is not None and is_main:
            peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(checkpoint), device="cpu"))
    if args.world_size > 1 and not (args.sharded or is_foreign):
        broadcast_buffers(model, args.device)
        broadcast_parameters(model.parameters(), args.device)
    return model
