"""A GGUF model's tensors under transformers' names, with the changes of llama.cpp's converter undone."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..streamed import StoredWeight, joined, reordered, unstacked
from .blocks import streamed
from .config import model_config
from .container import Contents, Entry

_MIXER = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
_ATTENTION = {"attn_q": "q_proj", "attn_k": "k_proj", "attn_v": "v_proj", "attn_output": "o_proj"}
_MLP = {"ffn_gate": "gate_proj", "ffn_up": "up_proj", "ffn_down": "down_proj"}
_NEMOTRON_EXPERTS = {
    "ffn_gate_inp": "gate",
    "exp_probs_b.bias": "gate.e_score_correction_bias",
    "ffn_up_exps": "experts.*.up_proj",
    "ffn_down_exps": "experts.*.down_proj",
    "ffn_up_shexp": "shared_experts.up_proj",
    "ffn_down_shexp": "shared_experts.down_proj",
    "ffn_latent_down": "fc1_latent_proj",
    "ffn_latent_up": "fc2_latent_proj",
}
_GRANITE_MLP = {
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    "ffn_gate_up_exps": "block_sparse_moe.input_linear",
    "ffn_down_exps": "block_sparse_moe.output_linear",
    "ffn_gate_up_shexp": "shared_mlp.input_linear",
    "ffn_down_shexp": "shared_mlp.output_linear",
    "ffn_gate_up": "shared_mlp.input_linear",
    "ffn_down": "shared_mlp.output_linear",
}


class _Names(NamedTuple):
    """Of the backbone, its embeddings and its last norm, and llama.cpp's names within a layer -> the family's."""

    backbone: str
    embeddings: str
    norm: str
    layer: dict[str, str]


def _under(module: str, names: Mapping[str, str]) -> dict[str, str]:
    return {theirs: f"{module}.{ours}" for theirs, ours in names.items()}


_BOTH = {"attn_norm": "input_layernorm"} | _under("mamba", _MIXER) | _under("self_attn", _ATTENTION)
_BAMBA = _Names(
    "model", "embed_tokens", "final_layernorm", _BOTH | _under("feed_forward", _MLP) | {"ffn_norm": "pre_ff_layernorm"}
)
_ONE_MIXER = _Names(
    "backbone",
    "embeddings",
    "norm_f",
    {"attn_norm": "norm"} | _under("mixer", _MIXER | _ATTENTION | _MLP | _NEMOTRON_EXPERTS),
)
_NAMES = {
    "mamba2": _ONE_MIXER,
    "nemotron_h": _ONE_MIXER,
    "bamba": _BAMBA,
    "falcon_h1": _BAMBA,
    "granitemoehybrid": _Names("model", "embed_tokens", "norm", _BOTH | _GRANITE_MLP),
}
# llama.cpp makes one block of the two layers of Nemotron's head for multi-token prediction.
_HEAD = _under(
    "mtp.layers.0",
    {"attn_norm": "norm", **{f"nextn.{name}": name for name in ("enorm", "hnorm", "eh_proj")}}
    | _under("mixer", _ATTENTION),
) | _under(
    "mtp.layers.1",
    {"post_attention_norm": "norm", "nextn.shared_head_norm": "final_layernorm"} | _under("mixer", _NEMOTRON_EXPERTS),
)
_IN_LAYER = re.compile(r"blk\.(\d+)\.(.+)")


def _our_name(name: str, names: _Names) -> str:
    """One that we do not know stays as it is, and the loader reports it."""
    module, _, kind = name.partition(".")
    if (layer := _IN_LAYER.fullmatch(name)) is None:
        outer = _under(names.backbone, {"token_embd": names.embeddings, "output_norm": names.norm})
        return f"{(outer | {'output': 'lm_head'}).get(module, module)}.{kind}"
    prefix, (module, _, kind) = f"{names.backbone}.layers.{layer[1]}", layer[2].partition(".")
    if layer[2] in names.layer and module != "ffn_norm":  # a parameter of its own; Falcon's norm only lacks ".weight"
        return f"{prefix}.{names.layer[layer[2]]}"
    return f"{prefix}.{names.layer[module]}.{kind or 'weight'}" if module in names.layer else name


def _name_in_head(name: str) -> str:
    inner = name.split(".", 2)[2]
    module, _, kind = inner.rpartition(".")
    return _HEAD.get(inner) or f"{_HEAD.get(module, f'mtp.{module}')}.{kind}"


def _halves_apart(outputs: int, heads: int) -> Tensor:
    """For each of a projection's outputs, its place in a file that interleaves the halves of each head."""
    return torch.arange(outputs).view(heads, -1, 2).mT.flatten()


def _tensor(
    entry: Entry, factors: Entry | None, config: Mapping[str, Any], dtype: torch.dtype
) -> Tensor | StoredWeight:
    module = entry.name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
    if module == "ssm_a":
        return entry.whole().flatten().neg().log()
    if module in ("ssm_d", "ssm_norm"):
        return entry.whole().flatten()
    if module == "ssm_conv1d" and len(entry.shape) == 2:
        return entry.whole()[:, None]
    tensor = entry.whole() if len(entry.shape) == 1 else streamed(entry, dtype, factors)
    if module not in ("attn_q", "attn_k") or config["model_type"] in ("falcon_h1", "mamba2"):
        return tensor
    heads = config["num_attention_heads" if module == "attn_q" else "num_key_value_heads"]
    if entry.shape[0] % (2 * heads):
        raise ValueError(f"{entry.name} has {entry.shape[0]} rows; expected {heads} heads of an even size")
    order = _halves_apart(entry.shape[0], heads)
    return tensor[order] if isinstance(tensor, Tensor) else reordered(tensor, order)


def model_tensors(contents: Contents, dtype: torch.dtype, of_head: bool = False) -> dict[str, Tensor | StoredWeight]:
    """As the family's own checkpoints name them. The small ones are read at once. dtype: of the quantised ones.

    of_head: those of Nemotron's head for multi-token prediction, in place of the model's.
    """
    config = model_config(contents)
    blocks = contents.metadata[f"{contents.metadata['general.architecture']}.block_count"]
    drafting = tuple(f"blk.{layer}." for layer in range(config["num_hidden_layers"], blocks))
    entries = {name: entry for name, entry in contents.tensors.items() if name.startswith(drafting) == of_head}
    nvfp4 = [name for name, entry in entries.items() if entry.kind.name == "NVFP4"]
    factors = {name: entries.pop(name.removesuffix("weight") + "scale", None) for name in nvfp4}
    found: dict[str, Any] = {
        name: _tensor(entry, factors.get(name), config, dtype)
        for name, entry in entries.items()
        if not name.endswith(".input_scale")  # activations are not rounded here
    }
    if config["model_type"] == "granitemoehybrid":
        for name in [name for name in found if re.search(r"\.ffn_gate(_exps|_shexp)?\.weight", name)]:
            if (up := name.replace("ffn_gate", "ffn_up")) in found:
                found[name.replace("ffn_gate", "ffn_gate_up")] = joined(found.pop(name), found.pop(up))
    tensors: dict[str, Tensor | StoredWeight] = {}
    for name, tensor in found.items():
        ours = _name_in_head(name) if of_head else _our_name(name, _NAMES[config["model_type"]])
        if "*" in ours:
            tensors |= {ours.replace("*", str(index)): unstacked(tensor, index) for index in range(tensor.shape[0])}
        else:
            tensors[ours] = tensor
    return tensors
