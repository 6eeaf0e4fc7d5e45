"""Small random models in which every parameter matters, and checkpoints of them in each layout."""

import json

import torch
import transformers
from safetensors.torch import save_file

from mamba2_npu.hf import Mamba2Config, Mamba2ForCausalLM

VOCAB = 64
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_heads": 4,
    "head_dim": 8,
    "state_size": 6,
    "n_groups": 2,
    "chunk_size": 8,
    "vocab_size": VOCAB,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": None,
}


@torch.no_grad()
def scramble(model):
    """Fresh weights leave biases at 0 and the history faint, which would hide most faults."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-3, 0)
        elif "norm" in name or name.endswith(".D"):
            parameter.uniform_(0.5, 1.5)
        else:
            parameter.normal_(0, 0.3)
    return model.eval()


def tiny_model(kind=Mamba2ForCausalLM, backend=None, **config):
    return scramble(kind(Mamba2Config(**SIZES | config), backend=backend))


def stock_twin(model):
    twin = transformers.Mamba2ForCausalLM(transformers.Mamba2Config.from_dict(model.config.to_dict()))
    twin.load_state_dict(model.state_dict())
    return twin.eval()


def tokens(*shape, device="cpu"):
    return torch.randint(1, VOCAB, shape).to(device)


def padded(rows, side):
    """Rows of token ids -> a batch and its mask."""
    ids = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_side=side)
    return ids, (ids != 0).long()


def close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * expected.abs().max().item())


def gradients(model, loss):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters, materialize_grads=True), strict=True))


def same_gradients(actual, expected, tolerance=2e-4):
    assert actual.keys() == expected.keys()
    for name in expected:
        close(actual[name], expected[name], tolerance)


def uncached_greedy(model, row, count):
    """The new tokens of one unpadded row, with the whole text read again for each."""
    text = row
    with torch.no_grad():
        for _ in range(count):
            text = torch.cat([text, model(text[None], use_cache=False).logits[0, -1:].argmax(-1)])
    return text[len(row) :]


def _original_tensors(model, prefix=""):
    return {prefix + name.replace("embeddings", "embedding"): value for name, value in model.state_dict().items()}


def save_state_spaces(model, folder, **changes):
    config = model.config
    mixer = {"layer": "Mamba2", "d_state": config.state_size, "headdim": config.head_dim, "ngroups": config.n_groups}
    values = {
        "d_model": config.hidden_size,
        "d_intermediate": 0,
        "n_layer": config.num_hidden_layers,
        "vocab_size": config.vocab_size - 11,
        "ssm_cfg": mixer,
        "attn_layer_idx": [],
        "attn_cfg": {},
        "rms_norm": True,
        "residual_in_fp32": True,
        "fused_add_norm": True,
        "pad_vocab_size_multiple": 16,
        "tie_embeddings": config.tie_word_embeddings,
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(values | changes))
    torch.save(_original_tensors(model), folder / "pytorch_model.bin")


def save_mistral(model, folder):
    """The layout has no keys for these sizes, so the model must have head_dim 64 and state_size 128."""
    config = model.config
    values = {
        "dim": config.hidden_size,
        "n_layers": config.num_hidden_layers,
        "vocab_size": config.vocab_size,
        "n_groups": config.n_groups,
        "rms_norm": True,
        "residual_in_fp32": True,
        "fused_add_norm": True,
        "pad_vocab_size_multiple": 1,
        "tie_embeddings": config.tie_word_embeddings,
        "model_type": "mamba",
    }
    folder.mkdir(exist_ok=True)
    (folder / "params.json").write_text(json.dumps(values))
    tensors = {name: value.clone() for name, value in _original_tensors(model, "model.").items()}
    save_file(tensors, folder / "consolidated.safetensors")


MISTRAL_SIZES = {"hidden_size": 64, "num_heads": 2, "head_dim": 64, "state_size": 128}

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": None,
}
_MIXER = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_n_groups": 2, "mamba_d_state": 6, "mamba_chunk_size": 8}
_FALCON = _MIXER | {
    "num_hidden_layers": 2,
    "intermediate_size": 24,
    "head_dim": 8,
    "mamba_d_ssm": 48,
    "mamba_n_heads": 6,
    "ssm_in_multiplier": 1.25,
    "ssm_multipliers": [0.35, 0.25, 0.7, 0.5, 1.5],
    "ssm_out_multiplier": 0.6,
}
FAMILIES = {
    "mamba2": ("mamba2", SIZES),
    "bamba": ("bamba", _MIXER | {"num_hidden_layers": 3, "attn_layer_indices": [1], "intermediate_size": 24}),
    "granite": (
        "granitemoehybrid",
        _MIXER
        | {
            "num_hidden_layers": 3,
            "layer_types": ["mamba", "attention", "mamba"],
            "intermediate_size": 8,
            "shared_intermediate_size": 24,
            "num_local_experts": 2,
            "num_experts_per_tok": 2,
            "residual_multiplier": 0.5,
        },
    ),
    "nemotron_h": (
        "nemotron_h",
        {
            "hybrid_override_pattern": "M*-M",
            "intermediate_size": 24,
            "head_dim": 8,
            "mamba_num_heads": 6,
            "mamba_head_dim": 4,
            "n_groups": 3,
            "ssm_state_size": 6,
            "chunk_size": 8,
        },
    ),
    "falcon_h1": ("falcon_h1", _FALCON),
    "falcon_h1-norm-first": ("falcon_h1", _FALCON | {"mamba_rms_norm": True, "mamba_norm_before_gate": True}),
    "falcon_h1-gate-first": (
        "falcon_h1",
        _FALCON | {"mamba_rms_norm": True, "mamba_norm_before_gate": False, "projectors_bias": True},
    ),
    "zamba2": (
        "zamba2",
        {
            "num_hidden_layers": 3,
            "layers_block_type": ["mamba", "hybrid", "mamba"],
            "n_mamba_heads": 4,
            "mamba_ngroups": 2,
            "mamba_d_state": 6,
            "chunk_size": 8,
            "adapter_rank": 2,
            "use_mem_rope": True,
        },
    ),
}


def tiny_hybrid(family, **changes):
    model_type, sizes = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | sizes | changes)
    return scramble(transformers.AutoModelForCausalLM.from_config(config))
