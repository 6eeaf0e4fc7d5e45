"""The one loader behind the commands, the trainer and the engine."""

import os
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    GenerationConfig,
)

from .. import quantization
from ..backends import release_threads
from ..backends.precision import lacks_bf16
from ..nn.mixer import RECURRENCE_PARAMETERS
from ..quantization.floats import UNREAD
from ..utils.dtypes import torch_name
from ..utils.resources import data_dir
from .checkpoints.adapters import Adapter, note_source
from .checkpoints.checkpoint import Checkpoint
from .checkpoints.layouts import has_other_layers, translate_config
from .checkpoints.sources import checked_source, pinned, read_config
from .checkpoints.weights import is_classifier, open_weights, refuse_misfit, weight_files
from .fit import Check, check_checkpoint, refuse_too_large
from .hybrids import convert, mamba2_mixers
from .model.backbone import Mamba2Model
from .model.config import Mamba2Config
from .model.heads import Mamba2ForCausalLM, Mamba2ForSequenceClassification
from .tokenizers.tokenizer import byte_tokenizer, load_tokenizer

__all__ = ["byte_tokenizer", "load_model", "load_tokenizer", "model_config", "new_model", "pick_device"]

# PEFT's task type -> our class, and transformers' for a hybrid.
_TASKS: dict[str, tuple[Any, Any]] = {
    "CAUSAL_LM": (Mamba2ForCausalLM, AutoModelForCausalLM),
    "SEQ_CLS": (Mamba2ForSequenceClassification, AutoModelForSequenceClassification),
    "FEATURE_EXTRACTION": (Mamba2Model, AutoModel),
}
_CLASSES: dict[type, Any] = {
    AutoModelForCausalLM: MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForSequenceClassification: MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModel: MODEL_MAPPING,
}
_NEW_MODEL_DEFAULTS = {
    "expand": 2,
    "head_dim": 64,
    "n_groups": 1,
    "tie_word_embeddings": True,
    "initializer_range": 0.02,
    "rescale_prenorm_residual": True,
}


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or by default an NPU or GPU if there is one, else the CPU."""
    if name is None or name == "auto":
        present = (kind for kind in ("npu", "cuda") if hasattr(torch, kind) and getattr(torch, kind).is_available())
        return torch.device(next(present, "cpu"))
    kind, _, index = str(name).partition(":")
    if kind == "cpu":
        return torch.device(name)
    module = getattr(torch, kind, None)
    count = module.device_count() if hasattr(module, "device_count") and module.is_available() else 0  # type: ignore[union-attr]
    if not (index or "0").isdigit() or int(index or 0) >= count:
        raise ValueError(f"device is {str(name)!r}, but this machine has {count} of that kind; see `mamba2-npu info`")
    return torch.device(name)


def _dtype_on(device: torch.device, dtype: torch.dtype | str | None) -> torch.dtype | str:
    """The dtype to load in, by torch's name if it was given by a name. "auto" is the stored one."""
    chosen = torch_name(dtype or (torch.float32 if device.type == "cpu" else "auto"))
    if chosen in ("bfloat16", torch.bfloat16) and lacks_bf16(device):
        raise ValueError(f"dtype is bf16, which {torch.get_device_module(device).get_device_name()} lacks; use fp16")
    return torch.float16 if chosen == "auto" and lacks_bf16(device) else chosen


def _read_hybrid(auto_class: Any, checkpoint: Checkpoint, quantize: str | None, **options: Any) -> tuple[Any, Any]:
    """The model and transformers' report on loading it.

    It reads only other libraries' quantised weights itself. Floats it would leave mapped, to change with their file.
    """
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True, "use_kernels": False}
    if checkpoint.quantization and not checkpoint.needs_our_reader:
        # With a hub id, the Auto classes ask the hub for an adapter's config even under local_files_only.
        source = checkpoint.path if checkpoint.options.get("local_files_only") else checkpoint.source
        return auto_class.from_pretrained(source, trust_remote_code=False, **checkpoint.options, **options)
    config, options["dtype"] = checkpoint.hybrid_config(), checkpoint.chosen_dtype(options["dtype"])
    if "num_labels" in options:
        config.num_labels = options.pop("num_labels")
    if (kind := _CLASSES[auto_class].get(type(config), None)) is None:
        raise ValueError(f"transformers has no {auto_class.__name__} for the model type {config.model_type}")
    settings = checkpoint.generation_config(config) if kind.can_generate() else None
    tensors = checkpoint.tensors(options["dtype"], quantize)
    model, info = kind.from_pretrained(None, config=config, state_dict=tensors, **options)
    if settings is not None:  # from_pretrained would make a copy, which is not saved if transformers warns of it
        model.generation_config = settings
    return model, info


def _load_hybrid(auto_class: Any, checkpoint: Checkpoint, quantize: str | None, **options: Any) -> Any:
    model, info = _read_hybrid(auto_class, checkpoint, quantize, **options)
    missing = set(info["missing_keys"])
    if not is_classifier(model.config.architectures):
        missing.discard("score.weight")  # an adapter brings its own head
    extra = [name for name in info["unexpected_keys"] if name != "lm_head.weight"]
    refuse_misfit(checkpoint.source, missing, extra, info["mismatched_keys"])
    if model.dtype.itemsize == 2:  # transformers has rounded the recurrence's parameters too, so read them again
        stored = {name.partition("layers.")[2]: tensor for name, tensor in checkpoint.tensors(model.dtype).items()}
        for path, mixer in mamba2_mixers(model).items():
            for name in RECURRENCE_PARAMETERS:
                parameter = getattr(mixer, name)
                parameter.data = stored[f"{path.partition('layers.')[2]}.{name}"][...].to(
                    parameter.device, torch.float32
                )
    note_source(model, checkpoint.source, checkpoint.path, checkpoint.options)
    return quantization.prepare(convert(model))


def _checkpoint_task(source: str, revision: str | None) -> str:
    return "SEQ_CLS" if is_classifier(read_config(source, revision=revision)[0].get("architectures")) else "CAUSAL_LM"


def _adapter_task(adapter: Adapter) -> str:
    """The task that the adapter records, or else the one that the class of its base shows."""
    trained_on = (adapter.config.get("auto_mapping") or {}).get("base_model_class", "ForCausalLM")
    endings = {"ForCausalLM": "CAUSAL_LM", "ForSequenceClassification": "SEQ_CLS", "Model": "FEATURE_EXTRACTION"}
    task = adapter.config.get("task_type") or next((endings[end] for end in endings if trained_on.endswith(end)), None)
    if task not in _TASKS:
        raise ValueError(f"{adapter.source} is an adapter for {task or trained_on}; expected {' or '.join(_TASKS)}")
    return task


def load_model(
    name_or_path: str | os.PathLike,
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    revision: str | None = None,
    base: str | os.PathLike | None = None,
    quantize: str | None = None,
    calibration: torch.Tensor | None = None,
) -> Any:
    """A Mamba2 checkpoint in any layout, a hybrid (converted), or a PEFT adapter (merged, where that is exact).

    The checkpoint may be quantised by ModelOpt or compressed-tensors, a GGUF file, or a multimodal Nemotron's.
    It is a language model, unless it was saved as a classifier or is an adapter for another task.
    By default the dtype is fp32 on a CPU, where 16-bit GEMMs are often far slower, and the stored one elsewhere.
    base: for an adapter, the place to which its base model has moved.
    quantize: a type of `quantize`. A checkpoint is quantised while it is read, an adapter after merging.
    calibration: token ids [rows, T] for `quantize`. That runs on the CPU, and reads one float matrix at a time.
    A model that the device has no room for is refused before it is read, with what would fit.
    """
    return _load(name_or_path, dtype, device, revision, base, quantize, None, calibration)


def _opener(
    task: str,
    adapter: Adapter | None,
    dtype: torch.dtype | str | None,
    device: torch.device,
    quantize: str | None = None,
    check: Check | None = None,
) -> Callable[[str, str | None, str | None], Any]:
    """What opens a checkpoint that is no adapter, from its source, its revision and the type to read it as."""
    ours, auto_class = _TASKS[task]
    options: dict[str, Any] = {"dtype": _dtype_on(device, dtype)}
    if adapter is not None and ours is Mamba2ForSequenceClassification and (shape := adapter.shape_of("score")):
        options["num_labels"] = shape[0]

    def load(source: str, revision: str | None, kind: str | None) -> Any:
        checkpoint = Checkpoint(source, {"revision": revision})
        if quantize is not None:
            checkpoint.refuse_rounding_again()
        if device.type != "cpu":
            needs = check if ours is Mamba2ForCausalLM else None
            final = quantize if kind in (None, UNREAD) else kind
            check_checkpoint(source, revision, (ours, auto_class), options["dtype"], final, device, needs)
        if checkpoint.is_hybrid:
            return _load_hybrid(auto_class, checkpoint, kind, **options)
        return ours.from_checkpoint(source, revision, kind, **options)

    return load


def load_base(adapter: Adapter, dtype: torch.dtype | str) -> Any:
    """The model that the adapter goes on, on the CPU."""
    return adapter.load_base(_opener(_adapter_task(adapter), adapter, dtype, torch.device("cpu")))


def _load(
    name_or_path: str | os.PathLike,
    dtype: torch.dtype | str | None,
    device: torch.device | str | None,
    revision: str | None,
    base: str | os.PathLike | None,
    quantize: str | None,
    check: Check | None,
    calibration: torch.Tensor | None = None,
) -> Any:
    if quantize is not None:
        quantization.checked_bits(quantize)
    elif calibration is not None:
        raise ValueError("calibration was given without quantize; name a type, such as quantize='int4'")
    source, device = checked_source(name_or_path), pick_device(device)
    revision = pinned(source, {"revision": revision})
    adapter = Adapter.at(source, {"revision": revision}, base)
    task = _checkpoint_task(source, revision) if adapter is None else _adapter_task(adapter)
    load = _opener(task, adapter, dtype, device, quantize, check)
    if adapter is not None:
        model = adapter.apply(adapter.load_base(load))
    elif calibration is not None:
        model = load(source, revision, UNREAD)
    else:
        model = load(source, revision, None if quantize is None else quantization.kind_on(device, quantize))
    if quantize is not None:
        quantization.quantize(model, quantize, calibration=calibration, device=device)
    model = model.to(device)
    release_threads()  # the model may well run on another thread
    return model


def _load_drop_in(
    source: str,
    dtype: torch.dtype | str | None,
    device: torch.device | str | None,
    quantize: str | None,
    check: Check | None,
) -> nn.Module:
    from ..compat.model import MambaConfig, MambaLMHeadModel

    device = pick_device(device)
    if (name := _dtype_on(device, dtype)) == "auto":
        name = next(iter(open_weights(weight_files(source, {})).values())).dtype
    chosen = getattr(torch, name) if isinstance(name, str) else name
    if device.type != "cpu":
        known = {field.name for field in fields(MambaConfig)}
        config = MambaConfig(**{key: value for key, value in read_config(source)[0].items() if key in known})
        refuse_too_large(source, MambaLMHeadModel(config, device="meta"), chosen, quantize, device, check)
    model = MambaLMHeadModel.from_pretrained(source, dtype=chosen).eval()
    model.config.vocab_size = model.lm_head.out_features
    vars(model)["generation_config"] = GenerationConfig(
        bos_token_id=0, eos_token_id=0
    )  # as for the layout's other models
    return (model if quantize is None else quantization.quantize(model, quantize, device=device)).to(device)


def load_language_model(
    name_or_path: str | os.PathLike,
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    revision: str | None = None,
    base: str | os.PathLike | None = None,
    quantize: str | None = None,
    check: Check | None = None,
) -> nn.Module:
    """`load_model` for the engine, which also runs state-spaces checkpoints with attention or MLP layers.

    check: on an NPU or GPU, of what the engine needs beside the weights.
    """
    source = checked_source(name_or_path)
    revision = pinned(source, {"revision": revision})
    is_model = Adapter.at(source, {"revision": revision}, base) is None
    if is_model and has_other_layers(read_config(source, revision=revision)[0]):
        files = weight_files(source, {"revision": revision})  # the drop-in takes no revision, so it gets their folder
        return _load_drop_in(os.path.dirname(files[0]) if files else source, dtype, device, quantize, check)
    model = _load(name_or_path, dtype, device, revision, base, quantize, check)
    if not model.can_generate():
        raise ValueError(f"{name_or_path} holds a {type(model).__name__}; expected a language model")
    return model


def model_config(spec: str | os.PathLike | Mapping[str, Any], **overrides: Any) -> Mamba2Config:
    """The config of a published size (a name in configs/models), of a file in any layout, or of transformers' keys.

    Keys that are left out take mamba_ssm's defaults, and `num_heads` follows from the sizes.
    """
    if isinstance(spec, Mapping):
        values: dict[str, Any] = _NEW_MODEL_DEFAULTS | dict(spec)
        if unknown := values.keys() - Mamba2Config().to_dict().keys():
            if values.get("model_type") not in (None, "mamba2"):
                translate_config(values)  # its refusal of the type is the clearer one
            raise ValueError(f"the model config has the unknown key {min(unknown)!r}; expected those of Mamba2Config")
    else:
        published = {path.stem: path for path in (data_dir("configs") / "models").glob("*.json")}
        path = published.get(str(spec), Path(spec))
        if not path.is_file():
            raise ValueError(
                f"the model config is {str(spec)!r}; expected a file or one of {', '.join(sorted(published))}"
            )
        values = read_config(path)[0]
    values = {"expand": 2, "head_dim": 64} | translate_config(values) | overrides
    width, head_dim = values["expand"] * values["hidden_size"], values["head_dim"]
    if width % head_dim:
        raise ValueError(f"head_dim is {head_dim}; expected a divisor of expand * hidden_size = {width}")
    if overrides.keys() & {"expand", "hidden_size", "head_dim"} and "num_heads" not in overrides:
        values.pop("num_heads", None)
    values.setdefault("num_heads", width // head_dim)
    return Mamba2Config(**values)


def new_model(spec: str | os.PathLike | Mapping[str, Any], **overrides: Any) -> Mamba2ForCausalLM:
    """A randomly initialised model of `model_config(spec, **overrides)`."""
    return Mamba2ForCausalLM(model_config(spec, **overrides))
