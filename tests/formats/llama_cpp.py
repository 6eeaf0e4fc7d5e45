"""Tiny models written as llama.cpp's converter writes them, with the gguf package's names and rounding."""

import json
import re

import gguf
import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

Kind = gguf.GGMLQuantizationType
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}assistant: "
TOKENS = [*(symbol for _, symbol in sorted(bytes_to_unicode().items())), "<|im_end|>"]
_FLOATS = ("ssm_conv1d", "ssm_a", "ssm_d", "ssm_norm", "ffn_gate_inp")


def _metadata(config):
    """The architecture, and its keys without that prefix."""
    kind, layers = config.to_dict()["model_type"], range(config.num_hidden_layers)
    keys = {"block_count": len(layers), "embedding_length": config.hidden_size}
    keys["attention.layer_norm_rms_epsilon"] = getattr(config, "rms_norm_eps", None) or config.layer_norm_epsilon
    if kind == "mamba2":
        sizes = config.num_heads, config.head_dim, config.n_groups, config.state_size
    elif kind == "nemotron_h":
        sizes = config.mamba_num_heads, config.mamba_head_dim, config.n_groups, config.ssm_state_size
    else:
        sizes = config.mamba_n_heads, config.mamba_d_head, config.mamba_n_groups, config.mamba_d_state
    names = "time_step_rank", "inner_size", "group_count", "state_size", "conv_kernel"
    keys |= {
        f"ssm.{name}": size for name, size in zip(names, (sizes[0], sizes[0] * sizes[1], *sizes[2:], 4), strict=True)
    }
    if kind == "mamba2":
        return "mamba2", keys
    has_attention = [each in ("full_attention", "hybrid") for each in config.layers_block_type]
    keys |= {
        "context_length": config.max_position_embeddings,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": [config.num_key_value_heads * each for each in has_attention],
    }
    if kind == "falcon_h1":
        return "falcon-h1", keys | {"attention.key_length": config.head_dim, "rope.freq_base": 1e4}
    if kind == "bamba":
        return "granitehybrid", keys | {"rope.scaling.finetuned": True}
    keys |= {"expert_count": config.num_local_experts, "expert_used_count": config.num_experts_per_tok}
    if kind == "granitemoehybrid":
        return "granitehybrid", keys | {
            "rope.scaling.finetuned": config.position_embedding_type == "rope",
            "attention.scale": config.attention_multiplier,
            "embedding_scale": config.embedding_multiplier,
            "residual_scale": config.residual_multiplier,
            "logit_scale": config.logits_scaling,
        }
    return "nemotron_h_moe", keys | {
        "attention.key_length": config.head_dim,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_feed_forward_length": config.moe_shared_expert_intermediate_size,
        "expert_weights_norm": config.norm_topk_prob,
        "expert_weights_scale": config.routed_scaling_factor,
        **({"moe_latent_size": config.moe_latent_size} if config.moe_latent_size else {}),
    }


def _tensors(model, architecture):
    """Views of the model's own."""
    config = model.config
    arch = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, config.num_hidden_layers)
    shared = "_shexp" if getattr(config, "num_local_experts", 0) else ""
    by_hand = {
        "experts.gate_up_proj": "ffn_gate_exps ffn_up_exps",
        "mixer.experts.up_proj": "ffn_up_exps",
        ".experts.down_proj": "ffn_down_exps",
        "router.weight": "ffn_gate_inp",
        "shared_mlp.input_linear.weight": f"ffn_gate{shared} ffn_up{shared}",
        "shared_mlp.output_linear.weight": f"ffn_down{shared}",
    }
    for name, tensor in [*model.named_parameters(), *((n, b) for n, b in model.named_buffers() if "e_score" in n)]:
        if theirs := next((theirs.split() for end, theirs in by_hand.items() if name.endswith(end)), None):
            layer = re.search(r"\d+", name)[0]
            yield from zip(
                (f"blk.{layer}.{each}.weight" for each in theirs), tensor.chunk(len(theirs), -2), strict=True
            )
            continue
        name = name.replace("dt_bias", "dt_proj.bias").replace("correction_bias", "correction.bias")
        name = name.replace("model.", "backbone.") if architecture == "nemotron_h_moe" else name
        yield names.get_name(name, (".weight", ".bias")), tensor


def write(path, architecture, keys, tensors, **options):
    """tensors: name -> the array and its type."""
    file = gguf.GGUFWriter(path, architecture, **options)
    for key, value in keys.items():
        key = key if key.startswith(("general.", "tokenizer.")) else f"{architecture}.{key}"
        file.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (values, kind) in tensors.items():
        file.add_tensor(name, values, raw_dtype=kind)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path


@torch.no_grad()
def write_model(model, path, kind_of=lambda name: Kind.Q8_0, keys=None, tensors=None, **options):
    """Also rounds the model's weights to the values that the file stands for."""
    architecture, metadata = _metadata(config := model.config)
    stored = {}
    for name, tensor in _tensors(model, architecture):
        kind = Kind.F32 if tensor.dim() == 1 or name.split(".")[-2] in _FLOATS else kind_of(name)
        tensor.copy_(torch.from_numpy(gguf.dequantize(values := gguf.quantize(tensor.detach().numpy(), kind), kind)))
        if ".attn_q." in name or ".attn_k." in name:
            heads = config.num_attention_heads if ".attn_q." in name else config.num_key_value_heads
            halves = values.reshape(heads, 2, -1, *values.shape[1:])
            values = values if architecture == "falcon-h1" else halves.swapaxes(1, 2).reshape(values.shape)
        elif name.endswith(("ssm_a", "ssm_d")):
            values = (-tensor.exp() if name.endswith("a") else tensor).detach().numpy()[:, None]
        elif name.endswith("conv1d.weight"):
            values = values[:, 0]
        stored[name] = values.copy(), kind
    vocabulary = {"model": "gpt2", "pre": "gpt-2", "tokens": TOKENS, "token_type": [1] * 256 + [3], "eos_token_id": 256}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    metadata |= {"tokenizer.chat_template": TEMPLATE}
    return write(path, architecture, metadata | (keys or {}), stored | (tensors or {}), **options)


def head_entries(head, block, kind):
    """`write`'s tensors for Nemotron's head for multi-token prediction, whose two layers become one block."""
    names, heads = gguf.get_tensor_name_map(gguf.MODEL_ARCH.NEMOTRON_H_MOE, block + 1), head.layers[0].config
    by_hand = {
        **{f"0.{name}.weight": f"nextn.{name}" for name in ("enorm", "hnorm", "eh_proj")},
        "1.norm.weight": "post_attention_norm",
        "1.final_layernorm.weight": "nextn.shared_head_norm",
        "1.mixer.experts.up_proj": "ffn_up_exps",
        "1.mixer.experts.down_proj": "ffn_down_exps",
    }
    stored = {}
    for name, tensor in head.layers.state_dict().items():
        inner = name[2:].replace("correction_bias", "correction.bias")
        theirs = names.get_name(f"backbone.layers.{block}.{inner}", (".weight", ".bias"))
        theirs = f"blk.{block}.{by_hand[name]}.weight" if name in by_hand else theirs
        if count := {"q_proj": heads.num_attention_heads, "k_proj": heads.num_key_value_heads}.get(inner[6:12]):
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        each = Kind.F32 if tensor.dim() == 1 or "gate_inp" in theirs else kind
        stored[theirs] = gguf.quantize(tensor.numpy(), each), each
    return stored


def tokenizer_keys(backend, rule):
    """Of a byte-level `tokenizers.Tokenizer`."""
    vocabulary, added = backend.get_vocab(), backend.get_added_tokens_decoder()
    types = [(3 if added[i].special else 4) if i in added else 1 for i in range(len(vocabulary))]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": rule,
        "tokenizer.ggml.tokens": [*sorted(vocabulary, key=vocabulary.get), "[PAD]"],
        "tokenizer.ggml.token_type": [*types, 5],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in json.loads(backend.to_str())["model"]["merges"]],
    }
