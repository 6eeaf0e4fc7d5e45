"""Writes a config as its publisher spelled it. transformers renames keys and values that other programs look for."""

import copy
import json
from collections.abc import Mapping
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING

from . import formats
from .published import Published, code_file

# transformers' key for a list of layers -> Nemotron's, which has a letter for each.
_PATTERNS = {"layers_block_type": "hybrid_override_pattern", "mtp_layers_block_type": "mtp_hybrid_override_pattern"}
_GRANITE_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}
_ABSENT = object()


def _normalized(config: Mapping[str, Any]) -> dict[str, Any]:
    """What transformers saves after it has read this config."""

    def special_float(values: dict[str, Any]) -> Any:
        return float(values["__float__"]) if values.keys() == {"__float__"} else values

    values = json.loads(json.dumps(config), object_hook=special_float)
    return json.loads(CONFIG_MAPPING[config["model_type"]].from_dict(values).to_json_string())


def _respelled(key: str, value: Any, published: Mapping[str, Any], as_read: Mapping[str, Any]) -> dict[str, Any]:
    """The published config's keys for a value that has changed. as_read: transformers' spelling of that config."""
    if key == "dtype":
        return {name: value for name in ("dtype", "torch_dtype") if name in published} or {key: value}
    if key == "rope_parameters" and key not in published:
        scaling = {name: each for name, each in value.items() if name != "rope_theta"}
        return {"rope_theta": value["rope_theta"], "rope_scaling": None if value["rope_type"] == "default" else scaling}
    if key in ("layer_types", *_PATTERNS):
        changes: dict[str, Any] = {}
        if "num_hidden_layers" in published and "mtp" not in key:
            changes["num_hidden_layers"] = len(value)
        for name in {key, _PATTERNS.get(key, key)} & published.keys():
            words = dict(zip(as_read[key], published[name], strict=False))
            layers = [words.get(layer, layer) for layer in value]
            changes[name] = layers if name == key else "".join(layers)
        return changes
    return {key: value}


def _with_changes(saved: Mapping[str, Any], published: dict[str, Any]) -> dict[str, Any]:
    as_read, wanted, result = _normalized(published), _normalized(saved), copy.deepcopy(published)
    for key in as_read.keys() - wanted.keys():
        result.pop(key, None)
    for key, value in wanted.items():
        if value != as_read.get(key, _ABSENT):
            result |= _respelled(key, value, published, as_read)
    return result if _normalized(result) == wanted else dict(saved)


def as_published(saved: Mapping[str, Any], published: Published) -> dict[str, Any]:
    """The published config with the values that differ in `saved`, which is as transformers has written it.

    If those cannot be spelled so that transformers reads the same, it is `saved`.
    """
    stale = (*formats.KEYS, "transformers_weights")
    try:
        result = _with_changes(saved, {key: value for key, value in published.config.items() if key not in stale})
    except (StrictDataclassError, ValueError, KeyError, TypeError):  # transformers cannot read that spelling
        result = dict(saved)
    if classes := result.pop("auto_map", None):  # a class whose file is missing would fail those who trust the code
        present = (None, *published.files)
        kept = {key: name for key, name in classes.items() if not isinstance(name, str) or code_file(name) in present}
        result |= {"auto_map": kept} if kept else {}
    return result


def without_published(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The config of a model that came from no such folder, as llama.cpp's converter needs it."""
    config = dict(saved)
    if config["model_type"] == "granitemoehybrid":
        config["layer_types"] = [_GRANITE_LAYERS.get(layer, layer) for layer in config["layer_types"]]
    if config.get("num_nextn_predict_layers"):  # it has no mtp.* tensors
        config["num_nextn_predict_layers"] = 0
    return config
