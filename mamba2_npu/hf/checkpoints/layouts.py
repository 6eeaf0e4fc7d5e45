"""The state-spaces, Mistral and flash-linear-attention checkpoint layouts, translated into transformers'."""

import math
import re
from typing import Any

MISTRAL_CONFIG = "params.json"
MISTRAL_WEIGHTS = "consolidated.safetensors"

# mamba_ssm.Mamba2's argument -> transformers' key and mamba_ssm's default.
_MIXER_KEYS: dict[str, tuple[str, Any]] = {
    "d_state": ("state_size", 128),
    "d_conv": ("conv_kernel", 4),
    "expand": ("expand", 2),
    "headdim": ("head_dim", 64),
    "ngroups": ("n_groups", 1),
    "dt_min": ("time_step_min", 0.001),
    "dt_max": ("time_step_max", 0.1),
    "dt_init_floor": ("time_step_floor", 1e-4),
    "dt_limit": ("time_step_limit", (0.0, math.inf)),
    "bias": ("use_bias", False),
    "conv_bias": ("use_conv_bias", True),
    "chunk_size": ("chunk_size", 256),
}
# transformers' layout cannot express any other value of these.
_FIXED_MIXER_KEYS = {"d_ssm": None, "D_has_hdim": False, "rmsnorm": True, "norm_before_gate": False}
# flash-linear-attention saves transformers' layout, with its own names for these keys.
FLA_KEYS = {"norm_eps": "layer_norm_epsilon"} | {
    key: _MIXER_KEYS[key][0] for key in ("dt_min", "dt_max", "dt_init_floor", "dt_limit")
}
_WITHOUT_EFFECT = {"layer", "conv_init", "A_init_range", "use_mem_eff_path", "sequence_parallel"}


def translate_config(values: dict[str, Any]) -> dict[str, Any]:
    """A config file's content in any layout -> the arguments of `Mamba2Config`."""
    model_type = values.get("model_type")
    if model_type == "mamba" and "dim" in values:
        values = _from_mistral(values)
    elif model_type is None and "d_model" in values:
        values = _from_state_spaces(values)
    elif model_type in ("mamba", "falcon_mamba", "jamba"):
        raise ValueError(
            f"this is a Mamba-1 checkpoint (model_type is {model_type!r}); expected Mamba2. It runs in transformers, "
            "as convert(AutoModelForCausalLM.from_pretrained(...)), but not in the engine or in finetune"
        )
    elif model_type not in ("mamba2", None):
        raise ValueError(
            f"model_type is {model_type!r}; expected 'mamba2'. For a hybrid with Mamba2 layers, "
            "use convert(AutoModelForCausalLM.from_pretrained(...))"
        )
    elif "hidden_size" not in values:
        raise ValueError("the config has none of hidden_size, d_model and dim; expected a Mamba2 model's config")
    elif "layer_norm_epsilon" not in values and values.keys() & FLA_KEYS:  # transformers always saves that key
        values = _from_fla(values)
    else:
        values = {FLA_KEYS[key]: values[key] for key in values.keys() & FLA_KEYS} | values
    values = {key: value for key, value in values.items() if key != "model_type" and key not in FLA_KEYS}
    if values.get("time_step_limit", ()) is None:
        del values["time_step_limit"]
    if "time_step_limit" in values:
        values["time_step_limit"] = [float(bound) for bound in values["time_step_limit"]]  # "Infinity" may be a string
    return values


def _require(values: dict[str, Any], layout: str, *keys: str) -> None:
    if missing := [key for key in keys if key not in values]:
        raise ValueError(f"the config lacks {', '.join(missing)}, which the {layout} layout requires")


def _from_fla(values: dict[str, Any]) -> dict[str, Any]:
    for key, only in (_FIXED_MIXER_KEYS | {"rms_norm": True, "use_l2warp": False}).items():
        if values.get(key, only) != only:
            raise ValueError(f"{key} is {values[key]}; expected {only}, since the model supports no other value")
    return {FLA_KEYS.get(key, key): value for key, value in values.items()}


def _from_mistral(values: dict[str, Any]) -> dict[str, Any]:
    _require(values, "Mistral", "n_layers", "vocab_size", "n_groups", "tie_embeddings")
    sizes = {"d_model": values["dim"], "n_layer": values["n_layers"]}
    mixer = {"layer": "Mamba2", "ngroups": values["n_groups"]}
    return _from_state_spaces({**values, **sizes, "ssm_cfg": mixer}) | {
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
        "transformers_weights": MISTRAL_WEIGHTS,
    }


def has_other_layers(values: dict[str, Any]) -> bool:
    """Whether this is the config of a state-spaces checkpoint with attention or MLP layers."""
    is_state_spaces = values.get("model_type") is None and "d_model" in values
    return is_state_spaces and bool(values.get("attn_layer_idx") or values.get("d_intermediate"))


def _refuse_other_architectures(values: dict[str, Any], mixer: dict[str, Any]) -> None:
    if mixer.get("layer") != "Mamba2":
        raise ValueError(f"this is a Mamba-1 checkpoint (ssm_cfg.layer is {mixer.get('layer')!r}); expected Mamba2")
    others = []
    if values.get("attn_layer_idx"):
        others.append(f"attention layers (attn_layer_idx is {values['attn_layer_idx']})")
    if values.get("d_intermediate"):
        others.append(f"MLP layers (d_intermediate is {values['d_intermediate']})")
    if others:
        raise ValueError(
            f"this state-spaces checkpoint has {' and '.join(others)}; expected only Mamba2 layers. Engine and the "
            "commands generate, chat and serve run it. To open it yourself, call mamba2_npu.compat.install(), "
            "then mamba_ssm.MambaLMHeadModel.from_pretrained(...)"
        )
    if not values.get("rms_norm", True):
        raise ValueError("rms_norm is false, which means LayerNorm; expected RMSNorm")
    for key in mixer.keys() - _MIXER_KEYS.keys() - _WITHOUT_EFFECT:
        if key not in _FIXED_MIXER_KEYS:
            raise ValueError(f"ssm_cfg has the unknown key {key!r}; expected arguments of mamba_ssm.Mamba2")
        whole_width = key == "d_ssm" and mixer[key] == mixer.get("expand", 2) * values["d_model"]
        if mixer[key] != _FIXED_MIXER_KEYS[key] and not whole_width:
            raise ValueError(
                f"ssm_cfg.{key} is {mixer[key]}; expected {_FIXED_MIXER_KEYS[key]}, since transformers' layout "
                "cannot express another value (Mamba2Block has this option)"
            )


def _from_state_spaces(values: dict[str, Any]) -> dict[str, Any]:
    _require(values, "state-spaces", "n_layer", "vocab_size")
    mixer = values.get("ssm_cfg") or {}
    _refuse_other_architectures(values, mixer)
    config = {theirs: mixer.get(key, default) for key, (theirs, default) in _MIXER_KEYS.items()}
    multiple = values.get("pad_vocab_size_multiple", 8)
    return config | {
        "hidden_size": values["d_model"],
        "num_hidden_layers": values["n_layer"],
        "num_heads": config["expand"] * values["d_model"] // config["head_dim"],
        "vocab_size": math.ceil(values["vocab_size"] / multiple) * multiple,
        "tie_word_embeddings": values.get("tie_embeddings", True),
        "residual_in_fp32": values.get("residual_in_fp32", True),
        "initializer_range": 0.02,
        "rescale_prenorm_residual": True,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": 0,
    }


def translate_name(name: str) -> str:
    """A tensor's name in any layout -> its name in transformers'."""
    return re.sub(r"(^|\.)embedding\.weight$", r"\1embeddings.weight", name.removeprefix("model."))
