"""Unmerged adapters inside the decoder's graph, against PEFT's own forward."""

import peft
import pytest
import torch

from mamba2_npu import quantize
from mamba2_npu.quantization import QuantizedWeight
from tests.engine.support import hybrid, tiny_model
from tests.quantization import models as quantized

from .support import OnlyKernels, assert_like_its_forward, decoded_logits, own_logits

DENSE = ["in_proj", "q_proj", "o_proj", "input_linear", "output_linear"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
ADAPTERS = {
    "dense": {"target_modules": DENSE, "use_rslora": True},
    "experts": {"target_modules": DENSE, "target_parameters": EXPERTS},
    "router": {"target_modules": [], "target_parameters": ["router.weight"]},
    "dora": {"target_modules": DENSE, "use_dora": True},
    "bias": {"target_modules": ["q_proj"], "lora_bias": True},
    "vocabulary": {"target_modules": ["embed_tokens", "lm_head"]},
    "tokens": {"target_modules": DENSE, "trainable_token_indices": {"embed_tokens": [8, 54, 3], "lm_head": [3, 60]}},
    "whole": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "input_layernorm"]},
}


@torch.no_grad()
def adapted(model, name="default", **options):
    config = peft.LoraConfig(r=3, lora_alpha=2, init_lora_weights=False, **options)
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config)
    else:
        model = peft.get_peft_model(model, config, name)
    for path, parameter in model.named_parameters():
        if name in path.split("."):
            parameter.normal_(1 if "magnitude" in path or "layernorm" in path else 0, 0.2)
    return model.eval()


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_runs_inside_the_graph(kind):
    base = hybrid("granite", attention_bias=True)
    plain, model = own_logits(base), adapted(base, **ADAPTERS[kind])
    assert not torch.allclose(own_logits(model)[0], plain[0], atol=1e-3)
    assert_like_its_forward(base, reference=model)
    with model.disable_adapter():
        torch.testing.assert_close(decoded_logits(base)[0], plain, rtol=1e-4, atol=1e-4)
    with OnlyKernels():
        decoded_logits(base.to(torch.bfloat16))


def test_nemotrons_experts_and_a_tied_heads_tokens():
    base = hybrid("nemotron_h", moe_latent_size=12)
    options = {"target_parameters": ["experts.up_proj", "experts.down_proj"], "target_modules": ["fc1_latent_proj"]}
    assert_like_its_forward(base, reference=adapted(base, **options))
    base = tiny_model(torch.float32, tie_word_embeddings=True)
    assert_like_its_forward(base, reference=adapted(base, target_modules=["in_proj"], trainable_token_indices=[8, 3]))


def test_two_active_adapters_and_a_merged_one():
    base = hybrid("granite")
    model = adapted(adapted(base, **ADAPTERS["experts"]), "second", **ADAPTERS["experts"])
    model.base_model.set_adapter(["default", "second"])
    assert_like_its_forward(base, reference=model)
    model.merge_adapter()
    assert_like_its_forward(base, reference=model)


@pytest.mark.parametrize("kind", ["experts", "dora", "tokens"])
def test_a_step_on_a_quantized_base_makes_no_float_copy_of_a_weight(kind, monkeypatch):
    base = quantize(quantized.float_model("granite"), "int4")
    model = adapted(base, **ADAPTERS[kind])
    assert_like_its_forward(base, 3e-3, reference=model)
    calls, dequantize = [], QuantizedWeight.dequantize
    monkeypatch.setattr(QuantizedWeight, "dequantize", lambda weight: calls.append(1) or dequantize(weight))
    runner = decoded_logits(base)[1]
    during_steps = len(calls)
    runner.prepare()
    assert during_steps == 2 * (len(calls) - during_steps)  # all were made while the model was read, twice
    assert bool(calls) == (kind == "dora")  # whose norms need the values once


def test_another_kind_of_adapter_is_called():
    base = hybrid("falcon_h1")
    config = peft.IA3Config(
        target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"], init_ia3_weights=False
    )
    assert_like_its_forward(base, reference=peft.get_peft_model(base, config).eval(), captured=False)
