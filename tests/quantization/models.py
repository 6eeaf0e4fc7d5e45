"""Tiny models whose projections are whole groups wide, and their float twins."""

import copy

import torch

from mamba2_npu import convert
from mamba2_npu.quantization import QuantizedWeight
from tests.hf.tiny import tiny_hybrid, tiny_model

SIZES = {"hidden_size": 32, "num_heads": 4, "head_dim": 16}
WIDE = {"hidden_size": 128, "num_heads": 16}  # enough for an NPU's groups
_COMMON = {"hidden_size": 32, "intermediate_size": 32}
_EXPERTS = {"n_routed_experts": 3, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
HYBRIDS = {
    "bamba": _COMMON | {"mamba_d_head": 16},
    "granite": _COMMON | {"mamba_d_head": 16, "shared_intermediate_size": 64, "num_local_experts": 3},
    "nemotron_h": _COMMON
    | _EXPERTS
    | {"hybrid_override_pattern": "M*-E", "head_dim": 16, "mamba_head_dim": 16}
    | {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 32},
    "falcon_h1": _COMMON | {"head_dim": 16, "mamba_d_ssm": 96, "mamba_d_head": 16},
    "zamba2": _COMMON,
}
NAMES = ["tied", "untied", *HYBRIDS]


def float_model(name="tied", **changes):
    if name in HYBRIDS:
        return convert(tiny_hybrid(name, **HYBRIDS[name] | changes))
    return tiny_model(**SIZES | {"tie_word_embeddings": name == "tied", "use_bias": name == "untied"} | changes)


def quantized_weights(model):
    return {name: p for name, p in model.named_parameters(remove_duplicate=False) if type(p) is QuantizedWeight}


@torch.no_grad()
def float_twin(original, quantized):
    """`original` with the values that the quantised weights stand for."""
    twin = copy.deepcopy(original)
    for name, weight in quantized_weights(quantized).items():
        twin.get_parameter(name).copy_(weight.dequantize())
    return twin


def assert_same_model(actual, expected):
    assert quantized_weights(actual).keys() == quantized_weights(expected).keys()
    for (name, got), (_, wanted) in zip(actual.named_parameters(), expected.named_parameters(), strict=True):
        assert (got.dtype, got.requires_grad) == (wanted.dtype, wanted.requires_grad) and torch.equal(got, wanted), name
