"""The shapes of published hybrids, with random weights. Those with experts are cut to fit a small machine."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

SHAPES: dict[str, dict[str, object]] = {
    # The first 10 layers of Granite 4.0-H Tiny, with a smaller vocabulary.
    "granite": {
        "model_type": "granitemoehybrid",
        "vocab_size": 49152,
        "tie_word_embeddings": True,
        "hidden_size": 1536,
        "num_hidden_layers": 10,
        "layer_types": ["mamba"] * 5 + ["attention"] + ["mamba"] * 4,
        "max_position_embeddings": 131072,
        "position_embedding_type": "nope",
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "mamba_n_heads": 48,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
        "mamba_n_groups": 1,
        "num_local_experts": 64,
        "num_experts_per_tok": 6,
        "intermediate_size": 512,
        "shared_intermediate_size": 1024,
        "attention_multiplier": 0.0078125,
        "embedding_multiplier": 12,
        "residual_multiplier": 0.22,
        "logits_scaling": 6,
        "rms_norm_eps": 1e-5,
    },
    # The first 7 layers of Nemotron 3 Nano, with 32 of its 128 experts and a smaller vocabulary.
    "nemotron": {
        "model_type": "nemotron_h",
        "vocab_size": 49152,
        "tie_word_embeddings": False,
        "hidden_size": 2688,
        "hybrid_override_pattern": "MEMEM*E",
        "max_position_embeddings": 262144,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "mamba_num_heads": 64,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "n_routed_experts": 32,
        "num_experts_per_tok": 6,
        "intermediate_size": 1856,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "routed_scaling_factor": 2.5,
    },
    "falcon-h1-0.5b": {
        "model_type": "falcon_h1",
        "vocab_size": 32784,
        "tie_word_embeddings": False,
        "hidden_size": 1024,
        "num_hidden_layers": 36,
        "max_position_embeddings": 16384,
        "rope_theta": 1e11,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "mamba_d_ssm": 1536,
        "mamba_n_heads": 24,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
        "mamba_n_groups": 1,
        "mamba_chunk_size": 128,
        "mamba_rms_norm": False,
        "intermediate_size": 2048,
        "embedding_multiplier": 5.657,
        "attention_out_multiplier": 0.9375,
        "key_multiplier": 0.3906,
        "ssm_in_multiplier": 1.25,
        "ssm_multipliers": [0.3536, 0.25, 0.3536, 0.5, 0.3536],
        "ssm_out_multiplier": 0.2357,
        "mlp_multipliers": [0.8839, 0.5859],
        "lm_head_multiplier": 0.0391,
    },
}


@torch.no_grad()
def random_hybrid(shape: str, dtype: torch.dtype, **changes: object) -> PreTrainedModel:
    """Its sequences stay different under greedy decoding, and its routers spread them evenly over the experts."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[shape] | changes), dtype=dtype)
    # The token must outweigh the layers' outputs, whose common part would send every token to the same experts.
    model.get_input_embeddings().weight.normal_(std=4)
    # With gains of one sign, a tied head would only repeat the last token.
    (final_norm,) = (module for name, module in model.base_model.named_children() if "norm" in name)
    final_norm.weight.normal_()
    return model.eval()
