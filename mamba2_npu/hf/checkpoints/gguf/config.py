"""A GGUF model's metadata as transformers' configs. Which layers and biases there are follows from its tensors."""

from collections import Counter
from typing import Any

import numpy as np
import torch

from ..formats import GGUF_METHOD
from .container import FLOATS, Contents

_REQUIRED = object()
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"} | {
    "penalty_repeat": "repetition_penalty"
}
# llama.cpp stops at these too, so a file need not list them.
_END_TOKENS = ("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "</s>")


def _plain(value: Any) -> Any:
    """Files hold fp32, in which 0.22 has become 0.2199999988."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


class _Model:
    def __init__(self, contents: Contents) -> None:
        self.metadata, self.tensors = contents
        self.architecture = self.metadata.get("general.architecture")

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """A key of this architecture. Of a list with a value for each layer, the one that is not zero."""
        key = f"{self.architecture}.{key}"
        if key not in self.metadata and default is _REQUIRED:
            raise ValueError(f"the GGUF file lacks {key}")
        if not isinstance(value := self.metadata.get(key, default), list):
            return _plain(value)
        if len(values := set(value) - {0}) > 1:
            raise ValueError(f"{key} is {value}; expected layers of one size, as transformers' models have them")
        return values.pop() if values else default if default is not _REQUIRED else 0

    @property
    def layers(self) -> range:
        """Without those that predict further tokens."""
        return range(self.get("block_count") - self.get("nextn_predict_layers", 0))

    def has(self, name: str) -> list[int]:
        """The layers with this tensor."""
        return [layer for layer in self.layers if f"blk.{layer}.{name}" in self.tensors]

    def inputs(self, name: str) -> int | None:
        return next(
            (self.tensors[f"blk.{layer}.{name}.weight"].shape[-1] for layer in self.has(f"{name}.weight")), None
        )


def _mixer(model: _Model, keys: str) -> dict[str, Any]:
    """keys: the family's names for these values."""
    width, heads = model.get("ssm.inner_size"), model.get("ssm.time_step_rank")
    sizes = heads, width // heads, *map(model.get, ("ssm.group_count", "ssm.state_size", "ssm.conv_kernel"))
    biases = bool(model.has("ssm_conv1d.bias")), bool(model.has("ssm_in.bias"))
    expand = max(1, width // model.get("embedding_length"))
    return dict(zip(keys.split(), (*sizes, expand, *biases), strict=True))


def _attention(model: _Model) -> dict[str, Any]:
    if (scaling := model.get("rope.scaling.type", "none")) != "none":
        raise ValueError(f"the GGUF file scales RoPE by {scaling!r}, which is not supported; take the float checkpoint")
    heads = model.get("attention.head_count")
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": model.get("attention.head_count_kv", heads),
        "max_position_embeddings": model.get("context_length"),
        "attention_bias": bool(model.has("attn_q.bias")),
        "head_dim": _head_dim(model),
    }


def _head_dim(model: _Model) -> int:
    return (model.inputs("attn_output") or model.get("embedding_length")) // model.get("attention.head_count")


def _like_bamba(model: _Model) -> dict[str, Any]:
    keys = "n_heads d_head n_groups d_state d_conv expand conv_bias proj_bias"
    mixer = {f"mamba_{key}": value for key, value in _mixer(model, keys).items()}
    return (mixer | _attention(model)) | {
        "intermediate_size": model.get("feed_forward_length"),
        "rms_norm_eps": model.get("attention.layer_norm_rms_epsilon"),
        "rope_theta": model.get("rope.freq_base", 10000.0),
    }


def _mamba2(model: _Model) -> dict[str, Any]:
    return _mixer(model, "num_heads head_dim n_groups state_size conv_kernel expand use_conv_bias use_bias") | {
        "model_type": "mamba2",
        "architectures": ["Mamba2ForCausalLM"],
        "layer_norm_epsilon": model.get("attention.layer_norm_rms_epsilon"),
    }


def _falcon(model: _Model) -> dict[str, Any]:
    """Its multipliers are folded into the weights, so they keep their default of 1."""
    return _like_bamba(model) | {
        "model_type": "falcon_h1",
        "architectures": ["FalconH1ForCausalLM"],
        "mamba_d_ssm": model.get("ssm.inner_size"),
        "mamba_rms_norm": bool(model.has("ssm_norm.weight")),
        "mamba_norm_before_gate": False,
        "projectors_bias": bool(model.has("ssm_out.bias")),
        "mlp_bias": bool(model.has("ffn_up.bias")),
    }


def _granite_or_bamba(model: _Model) -> dict[str, Any]:
    attention, has_rope = model.has("attn_q.weight"), model.get("rope.scaling.finetuned", True)
    multipliers = {
        "attention_multiplier": model.get("attention.scale", None),
        "embedding_multiplier": model.get("embedding_scale", None),
        "residual_multiplier": model.get("residual_scale", None),
        "logits_scaling": model.get("logit_scale", None),
    }
    given, experts = {key: value for key, value in multipliers.items() if value}, model.get("expert_count", 0)
    if has_rope and not given and not experts:
        return _like_bamba(model) | {
            "model_type": "bamba",
            "architectures": ["BambaForCausalLM"],
            "attn_layer_indices": attention,
            "mlp_bias": bool(model.has("ffn_up.bias")),
        }
    return _like_bamba(model) | {
        "model_type": "granitemoehybrid",
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "layer_types": ["attention" if layer in attention else "mamba" for layer in model.layers],
        "position_embedding_type": "rope" if has_rope else "nope",
        "num_local_experts": experts,
        "num_experts_per_tok": model.get("expert_used_count", 0),
        "shared_intermediate_size": model.inputs("ffn_down_shexp") or model.inputs("ffn_down") or 0,
        "attention_multiplier": _head_dim(model) ** -0.5,
        **given,
    }


def _nemotron(model: _Model) -> dict[str, Any]:
    marks = {"ssm_in": "M", "attn_q": "*", "ffn_gate_inp": "E"}
    kinds = {layer: mark for name, mark in marks.items() for layer in model.has(f"{name}.weight")}
    keys = "mamba_num_heads mamba_head_dim n_groups ssm_state_size conv_kernel expand use_conv_bias use_bias"
    epsilon = model.get("attention.layer_norm_rms_epsilon", None) or model.get("attention.layer_norm_epsilon")
    config = (_mixer(model, keys) | _attention(model)) | {
        "model_type": "nemotron_h",
        "architectures": ["NemotronHForCausalLM"],
        "hybrid_override_pattern": "".join(kinds.get(layer, "-") for layer in model.layers),
        "layer_norm_epsilon": epsilon,
        "intermediate_size": model.inputs("ffn_down") or model.get("feed_forward_length"),
        "mlp_bias": bool(model.has("ffn_up.bias")),
    }
    if "E" not in kinds.values():
        return config
    return config | {
        "num_nextn_predict_layers": model.get("nextn_predict_layers", 0),
        "n_routed_experts": model.get("expert_count"),
        "num_experts_per_tok": model.get("expert_used_count"),
        "moe_intermediate_size": model.get("expert_feed_forward_length"),
        "moe_shared_expert_intermediate_size": model.get("expert_shared_feed_forward_length"),
        "moe_latent_size": model.get("moe_latent_size", None),
        "n_group": model.get("expert_group_count", 1),
        "topk_group": model.get("expert_group_used_count", 1),
        "norm_topk_prob": model.get("expert_weights_norm", False),
        "routed_scaling_factor": model.get("expert_weights_scale", 1.0),
    }


_ARCHITECTURES = {
    "mamba2": _mamba2,
    "falcon-h1": _falcon,
    "granitehybrid": _granite_or_bamba,
    "nemotron_h": _nemotron,
    "nemotron_h_moe": _nemotron,
}


def _token_ids(metadata: dict[str, Any]) -> dict[str, Any]:
    keys = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}
    return {key: metadata.get(f"tokenizer.ggml.{name}_token_id") for key, name in keys.items()}


def model_config(contents: Contents) -> dict[str, Any]:
    """What config.json would hold."""
    model = _Model(contents)
    if (kind := contents.metadata.get("general.type", "model")) != "model":
        raise ValueError(f"the GGUF file's type is {kind!r}; expected a model")
    if model.architecture not in _ARCHITECTURES:
        raise ValueError(f"the GGUF architecture is {model.architecture!r}; expected {', '.join(_ARCHITECTURES)}")
    if "token_embd.weight" not in contents.tensors:
        raise ValueError("the GGUF file lacks token_embd.weight")
    sizes: Counter[torch.dtype | None] = Counter()
    for entry in contents.tensors.values():
        sizes[FLOATS.get(entry.kind.name)] += entry.shape.numel()
    dtype = torch.bfloat16 if None in sizes else sizes.most_common(1)[0][0]  # in which these models are published
    return _ARCHITECTURES[model.architecture](model) | {
        "vocab_size": contents.tensors["token_embd.weight"].shape[0],
        "hidden_size": model.get("embedding_length"),
        "num_hidden_layers": len(model.layers),
        "tie_word_embeddings": "output.weight" not in contents.tensors,
        "dtype": str(dtype).removeprefix("torch."),
        **_token_ids(contents.metadata),
        **({"quantization_config": {"quant_method": GGUF_METHOD}} if None in sizes else {}),
    }


def generation_config(contents: Contents) -> dict[str, Any]:
    """What generation_config.json would hold."""
    metadata = contents.metadata
    keys = {name: f"general.sampling.{key}" for key, name in _SAMPLING.items()}
    sampling = {name: _plain(metadata[key]) for name, key in keys.items() if key in metadata}
    if sampling.get("temperature") == 0:
        sampling = {key: value for key, value in sampling.items() if key == "repetition_penalty"}
    elif sampling.keys() - {"repetition_penalty"}:
        sampling["do_sample"] = True
    ends = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    ends += [index for index, token in enumerate(metadata.get("tokenizer.ggml.tokens", ())) if token in _END_TOKENS]
    stops = [token for token in dict.fromkeys(ends) if token is not None]
    return _token_ids(metadata) | sampling | {"eos_token_id": stops or None}
