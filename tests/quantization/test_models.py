"""Quantised models give what their dequantised weights give, in every way of running them."""

import copy

import peft
import pytest
import torch

from mamba2_npu import Engine, Mamba2Block, convert, quantize
from mamba2_npu.backends import packing
from mamba2_npu.backends.cpu import extension
from tests.hf.tiny import close, padded, tiny_model, tokens, uncached_greedy

from .models import HYBRIDS, NAMES, assert_same_model, float_model, float_twin, quantized_weights

TOLERANCE = 5e-4  # inputs are rounded to 16 bits


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_logits_and_generation(name, kind, monkeypatch):
    original, ids = float_model(name), tokens(2, 11)
    model = quantize(copy.deepcopy(original), kind)
    twin, weights = float_twin(original, model), quantized_weights(model)
    left = [key for key, p in model.named_parameters() if p.dim() > 1 and key not in weights]
    assert all(any(word in key for word in ("conv1d", "router", ".gate.", "adapter")) for key in left)
    assert all(w.bits == (8 if "embed" in key or "head" in key else int(kind[3])) for key, w in weights.items())
    close(convert(copy.deepcopy(model), backend="portable")(ids).logits, twin(ids).logits, 1e-4)
    monkeypatch.delattr(packing, "dequantize")  # every layer must run on the integers
    close(model(ids).logits, twin(ids).logits, TOLERANCE * (10 if name in HYBRIDS else 1))  # random attention amplifies
    assert not torch.allclose(model(ids).logits, original(ids).logits, atol=1e-3)
    with torch.inference_mode():
        assert model.generate(ids[:1], max_new_tokens=4)[0, 11:].tolist() == uncached_greedy(twin, ids[0], 4).tolist()


@torch.no_grad()
def test_one_answer_however_it_is_split_padded_or_packed():
    model, ids = quantize(float_model(), "int4"), tokens(40)
    whole, first = model(ids[None]).logits[0], model(ids[None, :37], use_cache=True)
    steps = [model(ids[None, t : t + 1], cache=first.cache).logits[0] for t in range(37, 40)]
    close(torch.cat([first.logits[0], *steps]), whole, TOLERANCE)
    close(model(*padded([ids[:9], ids], "left")).logits[0, -9:], whole[:9], TOLERANCE)
    close(model(torch.cat([ids[:9], ids])[None], cu_seqlens=[0, 9, 49]).logits[0, 9:], whole, TOLERANCE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_engine_decodes_in_one_native_call(dtype, monkeypatch):
    model, ids, kernels, run = quantize(float_model("untied").to(dtype), "int8"), tokens(1, 5), [], extension.run
    monkeypatch.setattr(extension, "run", lambda name, *args: kernels.append(name) or run(name, *args))
    with Engine(model) as engine:
        answer = engine.submit(ids, max_new_tokens=4).result(60)
        assert engine.status().graph_batch_sizes == (1,)
    assert "linear_fwd" not in kernels and kernels.count("step") == len(model.backbone.layers)  # later steps replay
    assert answer == model.generate(ids, max_new_tokens=4)[0, 5:].tolist()


@pytest.mark.parametrize("name", ["granite", "falcon_h1"])
def test_the_engine_runs_a_quantised_hybrid(name):
    model, ids = quantize(float_model(name), "int8"), tokens(7)
    with Engine(model) as engine:
        assert engine.submit(ids, max_new_tokens=4).result(60) == uncached_greedy(model, ids, 4).tolist()


@torch.no_grad()
def test_the_back_end_switch_reaches_a_hybrids_own_layers(monkeypatch):
    model, ids = quantize(float_model("granite"), "int8"), tokens(1, 5)
    native = model(ids).logits
    monkeypatch.delattr(extension, "run")
    close(convert(model, backend="portable")(ids).logits, native, TOLERANCE)


@pytest.mark.parametrize("name", ["tied", "bamba"])
def test_lora_gradients(name):
    original, ids = float_model(name), tokens(2, 9)
    model, found = quantize(copy.deepcopy(original), "int4"), []
    for each in (float_twin(original, model), model):
        torch.manual_seed(1)
        each = peft.get_peft_model(each, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
        each(input_ids=ids, labels=ids).loss.backward()
        found.append([p.grad for key, p in each.named_parameters() if "lora_" in key])
    for expected, actual in zip(*found, strict=True):
        close(actual, expected, 4 * TOLERANCE)
    with pytest.raises(RuntimeError, match="frozen"):
        each.merge_and_unload()


@torch.no_grad()
def test_resizing_makes_the_embeddings_floats():
    model, ids = quantize(float_model(), "int8"), tokens(1, 5)
    before = model(ids).logits
    model.resize_token_embeddings(70, mean_resizing=False)
    close(model(ids).logits[..., :64], before, TOLERANCE)


@pytest.mark.slow
def test_a_block_compiles():
    block, x = quantize(Mamba2Block(32, d_state=8, headdim=16), "int8"), torch.randn(2, 9, 32)
    close(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x), TOLERANCE)


def test_refusals_leave_the_model_unchanged():
    model = float_model()
    with pytest.raises(ValueError, match="'int3'; expected 'int8' or 'int4'"):
        quantize(model, "int3")
    with pytest.raises(ValueError, match="multiple of 32"):
        quantize(tiny_model(hidden_size=8, num_heads=2), "int8")
    damaged = copy.deepcopy(model)
    damaged.backbone.layers[1].mixer.out_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"layers.1.mixer.out_proj.weight has values from nan"):
        quantize(damaged, "int8")
    assert not quantized_weights(damaged)
    before = copy.deepcopy(quantize(model, "int8"))
    with pytest.raises(ValueError, match="int8 already"):
        quantize(model, "int4")
    assert_same_model(quantize(model, "int8"), before)
    assert model.lm_head.weight is model.backbone.embeddings.weight
