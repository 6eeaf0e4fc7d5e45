"""Random models with the layer patterns, expert counts and head sizes of published ones, at narrow widths.

A step of one launches as much on a device as a step of its original.
"""

from collections.abc import Callable

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from ..compat.model import MambaConfig, MambaLMHeadModel
from ..hf.hybrids import convert
from ..hf.loading import new_model

VOCABULARY = 320  # room for the byte tokenizer
_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 0, "pad_token_id": 0, "eos_token_id": None}
_NEMOTRON_LAYERS = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
Keys = dict[str, object]


def _mixer_and_mlp(width: int) -> Keys:
    return {
        "mamba_n_heads": width // 32,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
        "mamba_n_groups": 1,
        "intermediate_size": width,
    }


def _heads(size: int) -> Keys:
    return {"head_dim": size, "num_attention_heads": 2, "num_key_value_heads": 1}


def _nemotron(layers: int, width: int) -> Keys:
    mixer = {"mamba_num_heads": 2, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 2}
    experts = {"n_routed_experts": 128, "num_experts_per_tok": 6, "routed_scaling_factor": 2.5}
    widths = dict.fromkeys(("moe_intermediate_size", "moe_shared_expert_intermediate_size"), width)
    return {"hybrid_override_pattern": _NEMOTRON_LAYERS[:layers], **mixer, **experts, **widths, **_heads(128)}


def _granite(layers: int, width: int) -> Keys:
    return (
        _mixer_and_mlp(width)
        | _heads(128)
        | {
            "layer_types": ["attention" if index % 10 == 5 else "mamba" for index in range(layers)],
            "num_local_experts": 64,
            "num_experts_per_tok": 6,
            "shared_intermediate_size": width,
            "position_embedding_type": "nope",
            "attention_multiplier": 1 / 128,
            "embedding_multiplier": 12,
            "residual_multiplier": 0.22,
            "logits_scaling": 6,
            "tie_word_embeddings": True,
        }
    )


def _falcon(layers: int, width: int) -> Keys:
    return (
        _mixer_and_mlp(width)
        | _heads(64)
        | {
            "mamba_d_ssm": 2 * width,
            "mamba_rms_norm": False,
            "attention_out_multiplier": 0.9375,
            "embedding_multiplier": 5.66,
            "key_multiplier": 0.39,
            "lm_head_multiplier": 0.039,
            "mlp_multipliers": [0.88, 0.59],
            "ssm_in_multiplier": 1.25,
            "ssm_multipliers": [0.35, 0.25, 0.35, 0.5, 0.35],
            "ssm_out_multiplier": 0.24,
        }
    )


def _bamba(layers: int, width: int) -> Keys:
    return _mixer_and_mlp(width) | _heads(128) | {"attn_layer_indices": list(range(9, layers, 9))}


def _zamba2(layers: int, width: int) -> Keys:
    """Its attention's heads follow from the width."""
    hybrids = {6, *range(11, 81, 6)}
    return {
        "intermediate_size": width,
        "layers_block_type": ["hybrid" if index in hybrids else "mamba" for index in range(layers)],
        "n_mamba_heads": width // 32,
        "mamba_ngroups": 2,
        "mamba_d_state": 64,
        "num_attention_heads": 1,
        "num_mem_blocks": 2,
        "adapter_rank": width,
        "use_mem_rope": True,
    }


def _state_spaces(layers: int, width: int) -> nn.Module:
    attention = {"num_heads": 2, "head_dim": 128, "rotary_emb_dim": 64, "d_conv": 4, "causal": True}
    attention |= {"qkv_proj_bias": False, "out_proj_bias": False}
    attending = [index for index in (9, 18, 27, 36, 45, 56) if index < layers]
    config = MambaConfig(width, 0, layers, VOCABULARY, {"layer": "Mamba2"}, attending, attention, tie_embeddings=False)
    return MambaLMHeadModel(config)


# The model type, the number of layers, how many of the first hold one of each kind, and the config's other keys.
MODELS: dict[str, tuple[str, int, int, Callable[[int, int], Keys]]] = {
    "Nemotron 3 Nano": ("nemotron_h", 52, 6, _nemotron),
    "Granite 4.0-H-Tiny": ("granitemoehybrid", 40, 6, _granite),
    "Falcon-H1-0.5B": ("falcon_h1", 36, 2, _falcon),
    "Bamba-9B": ("bamba", 32, 10, _bamba),
    "Zamba2-7B": ("zamba2", 81, 7, _zamba2),
    "Codestral Mamba": ("mamba2", 64, 2, lambda *_: {"n_groups": 2, "residual_in_fp32": True}),
    "mamba2attn-2.7b": ("mamba_ssm", 64, 10, lambda *_: {}),
}


@torch.no_grad()
def small_model(name: str, *, shallow: bool = False, width: int = 128) -> nn.Module:
    """In fp32, on the CPU, with values that bf16 holds. shallow: only its first layers, which have each kind.

    width: a multiple of 64. From 128 on, int4 has the long groups that it has in a real model.
    """
    model_type, all_layers, fewest, keys_for = MODELS[name]
    layers = fewest if shallow else all_layers
    keys = (
        _COMMON
        | {"num_hidden_layers": layers, "hidden_size": width, "tie_word_embeddings": False}
        | keys_for(layers, width)
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model: nn.Module
        if model_type == "mamba2":
            model = new_model(keys)
        elif model_type == "mamba_ssm":
            model = _state_spaces(layers, width)
        else:
            model = convert(AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **keys)))
        # Every layer must count in the result, and all together must not magnify rounding.
        for path, weight in model.named_parameters():
            if path.endswith("dt_bias"):
                weight.fill_(-3)  # some configs start with steps above 1, far beyond a trained model's
            elif weight.dim() > 1:
                ends_layer = path.removesuffix(".weight").endswith(("out_proj", "o_proj", "down_proj", "output_linear"))
                fan_in = weight.shape[-1] * (layers if ends_layer else 1)
                is_stream = "embed" in path and "embedding_multiplier" not in keys
                bound = (3 / (1 if is_stream else fan_in)) ** 0.5
                # Rounding turns some close choices of an expert, which must stay well below a fault.
                bound /= 4 if path.endswith("mixer.experts.down_proj") else 1
                weight.uniform_(-bound, bound)
    return model.bfloat16().float().eval()
