"""Tiny hybrids of each family, with a Mamba2 layer on both sides of an attention layer."""

import transformers

from mamba2_npu.hf.loading import byte_tokenizer

_COMMON = {
    "vocab_size": 257,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": 256,
}
_MIXER = {"num_hidden_layers": 3, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8}
HYBRIDS = {
    "bamba": _MIXER | {"attn_layer_indices": [1]},
    "falcon_h1": _MIXER | {"mamba_d_ssm": 32},
    "granitemoehybrid": _MIXER
    | {"layer_types": ["mamba", "attention", "mamba"], "num_local_experts": 2, "shared_intermediate_size": 32},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention", "mlp", "mamba"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "ssm_state_size": 8,
        "n_groups": 2,
        "head_dim": 8,
    },
    "zamba2": {
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "hybrid", "hybrid"],
        "n_mamba_heads": 4,
        "mamba_d_state": 8,
        "adapter_rank": 2,
    },
}


def save_hybrid(family, folder):
    config = transformers.AutoConfig.for_model(family, **_COMMON, **HYBRIDS[family])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder
