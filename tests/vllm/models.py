"""A small model of each family that vLLM has. Our build of its attention takes only heads of 64."""

import torch
import transformers

VOCAB = 256
_COMMON = dict(vocab_size=VOCAB, hidden_size=128, pad_token_id=0, bos_token_id=1, eos_token_id=2)
_ATTENTION = dict(num_attention_heads=2, num_key_value_heads=2, intermediate_size=128, max_position_embeddings=1024)
_MIXER = dict(mamba_n_heads=8, mamba_d_head=32, mamba_d_state=16, mamba_chunk_size=32)
_EXPERTS = dict(num_experts_per_tok=2)
# Mamba2 and Granite have one group, which two ranks share. Nemotron has two for each rank, and the others one.
FAMILIES = {
    "mamba2": dict(num_hidden_layers=2, num_heads=8, head_dim=32, n_groups=1, state_size=16, chunk_size=32),
    "nemotron_h": dict(
        **_ATTENTION,
        **_EXPERTS,
        hybrid_override_pattern="M*EM-",
        head_dim=64,
        mamba_num_heads=8,
        mamba_head_dim=32,
        n_groups=4,
        ssm_state_size=16,
        chunk_size=32,
        n_routed_experts=2,
        moe_intermediate_size=64,
        moe_shared_expert_intermediate_size=64,
    ),
    "granitemoehybrid": dict(
        **_ATTENTION,
        **_MIXER,
        **_EXPERTS,
        num_hidden_layers=3,
        layer_types=["mamba", "attention", "mamba"],
        num_local_experts=2,
        shared_intermediate_size=128,
        position_embedding_type="nope",
        attention_multiplier=0.125,
    ),
    "falcon_h1": dict(
        **_ATTENTION,
        **_MIXER,
        num_hidden_layers=2,
        head_dim=64,
        mamba_d_ssm=256,
        mamba_n_groups=2,
        ssm_multipliers=[0.35, 0.25, 0.7, 0.5, 1.5],
    ),
    "zamba2": dict(
        _ATTENTION,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_hidden_layers=3,
        layers_block_type=["mamba", "hybrid", "mamba"],
        n_mamba_heads=8,
        mamba_ngroups=2,
        mamba_d_state=16,
        chunk_size=32,
        adapter_rank=4,
    ),
}


@torch.no_grad()
def small_model(family, **changes):
    """Its states fade slowly, so that a lost or stale one changes the logprobs. Its weights are exact in bf16."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_COMMON | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-5, 0)
        elif name.endswith("dt_bias"):
            parameter.uniform_(-2, 0)
        elif "norm" in name or name.endswith(".D"):
            parameter.uniform_(0.5, 1.5)
        else:
            parameter.normal_(0, 0.5 if "conv1d" in name else 0.08)
        parameter.copy_(parameter.bfloat16())
    return model.eval()


@torch.no_grad()
def expected_logprobs(model, prompt, new):
    """[len(new), VOCAB], from transformers."""
    logits = model(torch.tensor([[*prompt, *new]]), use_cache=False).logits
    return logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)
