"""What differs between the model types that have Mamba2 layers, one row for each."""

from typing import NamedTuple


class Family(NamedTuple):
    """How transformers builds a model type, beyond what all of them share.

    prefix: of its classes' names. mixer: the class of its Mamba2 mixer, after the prefix.
    projections: the names of the modules and stacks of experts that `quantize` takes.
    settings: the config's keys that the decoder obeys, through the modules built from them, or that change no answer.
    only: the values that the decoder takes for further keys.
    input_scale, output_scale: the mixer's attributes that multiply in_proj's input and its output.
    lora_on_out_proj: PEFT refuses that adapter in some families.
    """

    prefix: str
    mixer: str
    projections: str
    settings: str = ""
    only: dict[str, tuple[object, ...]] = {}  # noqa: RUF012 (a tuple's field, never changed)
    input_scale: str | None = None
    output_scale: str | None = None
    lora_on_out_proj: bool = True

    @property
    def mixer_class(self) -> str:
        return self.prefix + self.mixer

    @property
    def norm_class(self) -> str:
        """Its mixer's gated norm. A mixer with nn.Identity there only gates."""
        return self.prefix + "RMSNormGated"


_ATTENTION = "in_proj out_proj q_proj k_proj v_proj o_proj "
_COMMON = """
    vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads
    max_position_embeddings tie_word_embeddings initializer_range use_cache num_logits_to_keep attention_dropout
    pad_token_id bos_token_id eos_token_id time_step_limit
"""
_LIKE_BAMBA = f"""{_COMMON}
    hidden_act rms_norm_eps rope_parameters attention_bias mamba_n_heads mamba_d_head mamba_n_groups mamba_d_state
    mamba_d_conv mamba_expand mamba_chunk_size mamba_conv_bias mamba_proj_bias
"""
_LIKE_MAMBA2 = f"{_COMMON} time_step_min time_step_max time_step_floor use_mamba_kernels use_conv_bias chunk_size"

# By the config's model_type.
FAMILIES = {
    "mamba2": Family(
        "Mamba2",
        "Mixer",
        "in_proj out_proj mlp.fc1 mlp.fc2",
        f"""{_LIKE_MAMBA2}
        num_heads head_dim state_size layer_norm_epsilon expand conv_kernel n_groups use_bias hidden_act
        residual_in_fp32 time_step_rank rescale_prenorm_residual
        """,
    ),
    "bamba": Family(
        "Bamba",
        "Mixer",
        _ATTENTION + "gate_proj up_proj down_proj",
        f"{_LIKE_BAMBA} attn_layer_indices z_loss_coefficient mlp_bias",
    ),
    "falcon_h1": Family(
        "FalconH1",
        "Mixer",
        _ATTENTION + "gate_proj up_proj down_proj",
        f"""{_LIKE_BAMBA}
        mamba_d_ssm mamba_norm_before_gate mamba_rms_norm projectors_bias mlp_bias lm_head_multiplier
        embedding_multiplier mlp_multipliers key_multiplier attention_out_multiplier attention_in_multiplier
        ssm_multipliers ssm_in_multiplier ssm_out_multiplier
        """,
        input_scale="ssm_in_multiplier",
        output_scale="mup_vector",
        lora_on_out_proj=False,
    ),
    "granitemoehybrid": Family(
        "GraniteMoeHybrid",
        "MambaLayer",
        _ATTENTION + "input_linear output_linear gate_up_proj down_proj",
        f"""{_LIKE_BAMBA}
        layer_types embedding_multiplier logits_scaling residual_multiplier attention_multiplier num_local_experts
        num_experts_per_tok output_router_logits router_aux_loss_coef shared_intermediate_size
        """,
        {"position_embedding_type": (None, "nope", "rope")},
    ),
    "nemotron_h": Family(
        "NemotronH",
        "Mamba2Mixer",
        _ATTENTION + "up_proj down_proj fc1_latent_proj fc2_latent_proj eh_proj",
        f"""{_LIKE_MAMBA2}
        layers_block_type head_dim mlp_hidden_act mlp_bias ssm_state_size mamba_num_heads mamba_head_dim
        mamba_hidden_act n_groups conv_kernel expand mamba_proj_bias mamba_ssm_cache_dtype n_routed_experts
        output_router_logits moe_intermediate_size moe_shared_expert_intermediate_size moe_latent_size
        moe_shared_expert_overlap num_experts_per_tok routed_scaling_factor n_group topk_group norm_topk_prob
        num_nextn_predict_layers mtp_layers_block_type use_bias layer_norm_epsilon residual_in_fp32 hidden_dropout
        rescale_prenorm_residual
        """,
        {"n_shared_experts": (1,), "attention_bias": (False,)},
        lora_on_out_proj=False,
    ),
    "zamba2": Family(
        "Zamba2",
        "MambaMixer",
        _ATTENTION + "gate_up_proj down_proj linear",
        f"""{_LIKE_MAMBA2}
        layers_block_type mamba_d_state mamba_d_conv mamba_expand mamba_ngroups n_mamba_heads use_mem_eff_path
        add_bias_linear hidden_act num_mem_blocks use_shared_attention_adapter adapter_rank use_mem_rope
        rope_parameters rms_norm_eps use_long_context
        """,
    ),
}
HYBRIDS = tuple(name for name in FAMILIES if name != "mamba2")
BY_MIXER = {family.mixer_class: family for family in FAMILIES.values()}
# The Mamba-1 mixers of transformers' Mamba, FalconMamba and Jamba. Only `convert` takes these models.
MAMBA1_MIXERS = ("MambaMixer", "FalconMambaMixer", "JambaMambaMixer")
