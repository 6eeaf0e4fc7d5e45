"""base_model.json: what an adapter needs to know of its base, and PEFT does not record."""

import json
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from ...quantization import QuantizedWeight, quantized_kind
from .origin import ADAPTER_WEIGHTS, is_packed, plain_name, weights_digest
from .weights import open_weights

BASE_RECORD = "base_model.json"
# Keys of a config that change no logit, or that an adapter and its trainer set themselves.
_FREE_SETTINGS = re.compile(
    r"architectures|dtype|model_type|transformers_version|vocab_size|id2label|label2id|problem_type|return_dict"
    r"|_.*|output_.*|use_cache|use_mamba_kernels|use_mem_eff_path|num_logits_to_keep|mtp_.*|num_nextn_predict_layers"
    r"|initializer_range|rescale_prenorm_residual|time_step_(max|floor)|.*(_token_id|dropout|chunk_size.*|_loss_coef.*)"
)
_VOCABULARY = re.compile(r"embed|lm_head")  # under whatever PEFT wraps them in. An adapter may resize them
_SAMPLED_WEIGHTS, _SAMPLED_VALUES = 8, 64
_SAME_ROUNDING = 0.03  # 16-bit dtypes move the values by 0.002, and two ways of making int4 differ by about 0.1


def _settings(config: PreTrainedConfig) -> dict[str, Any]:
    """The values that decide what the model computes, as JSON holds them."""
    known = vars(type(config)()).keys()
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default") == "default":
        known -= {"max_position_embeddings"}  # type: ignore[assignment]
    values = json.loads(config.to_json_string(use_diff=False))
    return {key: value for key, value in values.items() if key in known and not _FREE_SETTINGS.fullmatch(key)}


@torch.no_grad()
def _quantized_sample(model: nn.Module) -> Tensor:
    """[weights, values]: from the first rows of a few quantised projections."""
    weights = [
        weight
        for name, weight in model.named_parameters()
        if type(weight) is QuantizedWeight and not _VOCABULARY.search(name)
    ]
    rows = []
    for weight in weights[:: max(1, len(weights) // _SAMPLED_WEIGHTS)][:_SAMPLED_WEIGHTS]:
        first = torch.zeros(1, dtype=torch.long, device=weight.device)
        row = F.embedding(first, weight[0] if weight.dim() == 3 else weight)[0].float().cpu()
        rows.append(row[torch.arange(_SAMPLED_VALUES) * len(row) // _SAMPLED_VALUES])
    return torch.stack(rows) if rows else torch.empty(0, _SAMPLED_VALUES)


def _rounding(model: nn.Module) -> dict[str, object]:
    if not (kind := quantized_kind(model)):
        return {}
    sample = [[float(f"{value:.4g}") for value in row] for row in _quantized_sample(model).tolist()]
    return {"quantize": kind, "quantized_sample": sample}


def remember_rounding(base: nn.Module) -> None:
    """For a base whose codes are about to be sharded, after which no process can read them."""
    vars(base)["rounding_record"] = _rounding(base)


def _has_unsaved_edits(model: Any, adapter: Path) -> bool:
    """An adapter may hold whole weights, such as biases and embeddings, which then need not be the base's."""
    model.origin.note_edits(model)
    if not model.origin.edited:
        return False
    saved = open_weights(str(path) for name in ADAPTER_WEIGHTS if (path := adapter / name).exists())
    return bool(model.origin.edited - {plain_name(tensor.name) for tensor in saved.values()})


def record_base(staging: Path, destination: Path, model: Any) -> None:
    """If `staging` holds an adapter of `model`, write its record. `destination` is where the adapter will lie."""
    if not (path := staging / ADAPTER_CONFIG_NAME).exists():
        return
    config, origin = json.loads(path.read_bytes()), getattr(model, "origin", None)
    base = config.get("base_model_name_or_path") or ""
    rounding = model.rounding_record if hasattr(model, "rounding_record") else _rounding(model)
    record: dict[str, Any] = {"config": _settings(model.config), **rounding}
    if hasattr(model, "score"):
        record["labels"] = [label for _, label in sorted((model.config.id2label or {}).items())]
    if os.path.isabs(base):
        relative = os.path.relpath(os.path.realpath(base), os.path.realpath(destination))
        if relative == "." and not (destination / CONFIG_NAME).exists():
            raise ValueError(f"{base} holds the adapter that this one was trained on; save it in another folder")
        if relative == "." and (kind := rounding.get("quantize")) and not is_packed(base, {}):
            raise ValueError(f"{base} holds the float weights of this adapter's {kind} base; save it in another folder")
        record["relative_path"] = relative
    if origin is not None and origin.commit and origin.name == base and not config.get("revision"):
        config["revision"] = origin.commit  # which PEFT obeys too
        path.write_text(json.dumps(config, indent=2))
    if os.path.isabs(base) or (origin is not None and config.get("revision")):
        record["weights_sha256"] = None if origin is None or _has_unsaved_edits(model, staging) else origin.digest()
    if origin is not None and record.get("weights_sha256", "") is None:
        warnings.warn(
            f"{base} does not hold the weights under this adapter. Save those too, and give their folder as `base` "
            "when you load the adapter",
            stacklevel=2,
        )
    record["adapter_sha256"] = weights_digest(str(staging), is_adapter=True)
    (staging / BASE_RECORD).write_text(json.dumps(record, indent=2) + "\n")


def check_config(adapter: str, record: Mapping[str, Any], model: Any) -> None:
    """Refuse a base whose config makes it compute something else than it did under the adapter."""
    if "config" not in record:
        return
    now = _settings(model.config)
    then = {key: value for key, value in record["config"].items() if key in now}
    # Layers are compared through the config's class, since transformers renames their types now and then.
    for key in then.keys() & {"layer_types", "layers_block_type"}:
        if then[key] != now[key] and len(then[key]) == len(now[key]):
            then[key] = getattr(type(model.config).from_dict(model.config.to_dict() | {key: then[key]}), key)
    if changed := [f"{key} was {value} and is now {now[key]}" for key, value in then.items() if value != now[key]]:
        raise ValueError(
            f"the config of {model.name_or_path} is not the one that {adapter} was trained with: {'; '.join(changed)}. "
            f"Put that back in its {CONFIG_NAME}, or give such a copy as `base` (--base in a command)"
        )


def check_rounding(adapter: str, record: Mapping[str, Any], model: Any) -> None:
    """Refuse a base whose quantised weights have other values than they had under the adapter."""
    if not record.get("quantized_sample"):
        return
    then, now = torch.tensor(record["quantized_sample"]), _quantized_sample(model)
    if then.shape == now.shape:
        errors = (now - then).square().sum(1) / then.square().sum(1).clamp(min=torch.finfo().tiny)
        if errors.mean().sqrt() <= _SAME_ROUNDING:
            return
    raise ValueError(
        f"{adapter} was trained on {record['quantize']} weights that {model.name_or_path} does not give, such as "
        "calibrated ones; save that quantised model, and give its folder as `base` (--base in a command)"
    )
