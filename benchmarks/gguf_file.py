"""Writes a model as llama.cpp stores it. Its own converter needs a tokenizer, which our random models lack."""

import re
from collections.abc import Iterator
from pathlib import Path

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

ARCHITECTURES = {
    "mamba2": "mamba2",
    "falcon_h1": "falcon-h1",
    "granitemoehybrid": "granitehybrid",
    "nemotron_h": "nemotron_h_moe",
}
# A pattern for the end of a tensor's name -> llama.cpp's name, or two for a gate and an up projection in one tensor.
NAMES = {
    r"(embeddings|embed_tokens)\.weight": "token_embd.weight",
    r"(norm_f|final_layernorm|model\.norm)\.weight": "output_norm.weight",
    r"lm_head\.weight": "output.weight",
    r"(\d\.norm|input_layernorm)\.weight": "attn_norm.weight",
    r"post_attention_layernorm\.weight": "ffn_norm.weight",
    r"pre_ff_layernorm\.weight": "ffn_norm",
    r"in_proj\.weight": "ssm_in.weight",
    r"conv1d\.weight": "ssm_conv1d.weight",
    r"conv1d\.bias": "ssm_conv1d.bias",
    r"dt_bias": "ssm_dt.bias",
    r"A_log": "ssm_a",
    r"\.D": "ssm_d",
    r"(mixer|mamba)\.norm\.weight": "ssm_norm.weight",
    r"out_proj\.weight": "ssm_out.weight",
    r"q_proj\.weight": "attn_q.weight",
    r"k_proj\.weight": "attn_k.weight",
    r"v_proj\.weight": "attn_v.weight",
    r"o_proj\.weight": "attn_output.weight",
    r"feed_forward\.gate_proj\.weight": "ffn_gate.weight",
    r"feed_forward\.up_proj\.weight": "ffn_up.weight",
    r"feed_forward\.down_proj\.weight": "ffn_down.weight",
    r"(router|gate)\.weight": "ffn_gate_inp.weight",
    r"e_score_correction_bias": "exp_probs_b.bias",
    r"experts\.gate_up_proj": "ffn_gate_exps.weight ffn_up_exps.weight",
    r"experts\.up_proj": "ffn_up_exps.weight",
    r"experts\.down_proj": "ffn_down_exps.weight",
    r"shared_mlp\.input_linear\.weight": "ffn_gate_shexp.weight ffn_up_shexp.weight",
    r"shared_experts\.up_proj\.weight": "ffn_up_shexp.weight",
    r"(shared_mlp\.output_linear|shared_experts\.down_proj)\.weight": "ffn_down_shexp.weight",
}
ALWAYS_FP32 = ("ssm_conv1d.weight", "ssm_a", "ssm_d", "ssm_norm.weight", "ffn_gate_inp.weight")


def _groups(config: PreTrainedConfig) -> int:
    return getattr(config, "mamba_n_groups", None) or config.n_groups


def _tensors(model: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    reshape = {
        "ssm_conv1d.weight": lambda weight: weight[:, 0],
        "ssm_a": lambda A_log: -A_log.exp()[:, None],
        "ssm_d": lambda D: D[:, None],
        "ssm_norm.weight": lambda gains: gains.view(_groups(model.config), -1),
    }
    for ours, tensor in model.state_dict().items():
        if ours == "lm_head.weight" and model.lm_head.weight is model.get_input_embeddings().weight:
            continue
        theirs = next((name for pattern, name in NAMES.items() if re.search(f"{pattern}$", ours)), None)
        if theirs is None:
            raise ValueError(f"the benchmarks cannot write {ours} for llama.cpp")
        if theirs in ALWAYS_FP32 or tensor.dim() == 1 or tensor.dtype != torch.float16:
            tensor = tensor.float()
        if theirs in reshape:
            tensor = reshape[theirs](tensor)
        block = f"blk.{layer[1]}." if (layer := re.search(r"layers\.(\d+)\.", ours)) else ""
        names = [block + name for name in theirs.split()]
        yield from zip(names, tensor.chunk(2, dim=-2) if len(names) == 2 else [tensor], strict=True)


def _add_mixer_sizes(file: gguf.GGUFWriter, config: PreTrainedConfig, tensors: dict[str, Tensor]) -> None:
    shapes = {name.split(".", 2)[-1]: tensor.shape for name, tensor in tensors.items()}
    (channels, taps), inner = shapes["ssm_conv1d.weight"], shapes["ssm_out.weight"][1]
    file.add_ssm_conv_kernel(taps)
    file.add_ssm_inner_size(inner)
    file.add_ssm_state_size((channels - inner) // (2 * _groups(config)))
    file.add_ssm_time_step_rank(shapes["ssm_a"][0])  # where Mamba2 files keep the number of heads
    file.add_ssm_group_count(_groups(config))


def _add_hybrid_sizes(file: gguf.GGUFWriter, config: PreTrainedConfig, tensors: dict[str, Tensor]) -> None:
    def per_layer(name: str, size: int) -> list[int]:
        """llama.cpp tells the kinds of layers apart by their zeros."""
        return [size if f"blk.{index}.{name}" in tensors else 0 for index in range(config.num_hidden_layers)]

    head_dim = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(per_layer("attn_k.weight", config.num_key_value_heads))
    file.add_key_length(head_dim)
    file.add_value_length(head_dim)
    if config.model_type == "nemotron_h":
        file.add_layer_norm_eps(config.layer_norm_epsilon)
        file.add_feed_forward_length(per_layer("ffn_up_exps.weight", config.moe_intermediate_size))
        file.add_expert_count(config.n_routed_experts)
        file.add_expert_used_count(config.num_experts_per_tok)
        file.add_expert_feed_forward_length(config.moe_intermediate_size)
        file.add_expert_shared_feed_forward_length(config.moe_shared_expert_intermediate_size)
        file.add_expert_weights_norm(config.norm_topk_prob)
        file.add_expert_weights_scale(config.routed_scaling_factor)
        return
    file.add_feed_forward_length(config.intermediate_size)
    if config.model_type == "granitemoehybrid":
        file.add_expert_count(config.num_local_experts)
        file.add_expert_used_count(config.num_experts_per_tok)
        file.add_expert_shared_feed_forward_length(config.shared_intermediate_size)
        file.add_rope_scaling_finetuned(config.position_embedding_type == "rope")  # its switch for RoPE
        file.add_embedding_scale(config.embedding_multiplier)
        file.add_attention_scale(config.attention_multiplier)
        file.add_residual_scale(config.residual_multiplier)
        file.add_logit_scale(config.logits_scaling)


def write_gguf(model: PreTrainedModel, path: Path, vocabulary: list[bytes] | None = None) -> Path:
    """The model in fp32, except that fp16 matrices stay so. Without a vocabulary the file serves only for timing.

    So does that of a hybrid, since it leaves out Falcon-H1's multipliers and RoPE's settings.
    """
    config, model_type = model.config, model.config.to_dict()["model_type"]  # the stored name, not that of our class
    if model_type not in ARCHITECTURES:
        raise ValueError(f"the benchmarks write {', '.join(ARCHITECTURES)} for llama.cpp, but not {model_type}")
    file, tensors = gguf.GGUFWriter(path, ARCHITECTURES[model_type]), dict(_tensors(model))
    file.add_context_length(getattr(config, "max_position_embeddings", 1 << 12))
    file.add_embedding_length(config.hidden_size)
    file.add_block_count(config.num_hidden_layers)
    file.add_layer_norm_rms_eps(getattr(config, "rms_norm_eps", None) or config.layer_norm_epsilon)
    _add_mixer_sizes(file, config, tensors)
    if model_type == "mamba2":
        file.add_feed_forward_length(0)
        file.add_head_count(config.num_heads)
    else:
        _add_hybrid_sizes(file, config, tensors)
    file.add_vocab_size(config.vocab_size)
    file.add_tokenizer_model("none" if vocabulary is None else "rwkv")  # RWKV's tokenizer matches plain bytes
    if vocabulary is not None:
        file.add_token_list(["".join(f"\\x{byte:02x}" for byte in token) for token in vocabulary])

    for name, tensor in tensors.items():
        file.add_tensor(name, tensor.cpu().numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path
