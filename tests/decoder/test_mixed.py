"""Several adapters in one batch, each against PEFT's own forward with that adapter alone."""

import copy

import peft
import pytest
import torch

from mamba2_npu import quantize
from mamba2_npu.engine.adapters import load_adapters, open_adapters
from tests.engine.support import hybrid, tiny_model
from tests.quantization import models as quantized

from .support import OnlyKernels, decoded_logits, own_logits
from .test_adapters import ADAPTERS, DENSE, adapted

EXPERTS = {"target_parameters": ["experts.up_proj", "experts.down_proj", "gate.weight"]}


def saved(base, folder, *kinds, **saving):
    """The folders of an adapter for each of these options of PEFT's, and a model with each."""
    models = [adapted(copy.deepcopy(base), **options) for options in kinds]
    for at, model in enumerate(models):
        model.save_pretrained(folder / str(at), **saving)
    return {str(at): folder / str(at) for at in range(len(kinds))}, models


def assert_mixes(base, folder, first, second, tolerance=3e-5, **saving):
    sources, models = saved(base, folder, first, second, **saving)
    before = {name: (each, each.requires_grad, each.dequantize().clone()) for name, each in base.named_parameters()}
    mixed = load_adapters(base, open_adapters(sources))
    expected = [own_logits(model) for model in (base, *models)]
    assert not any(torch.allclose(each[0], expected[0][0], atol=1e-3) for each in expected[1:])
    for graphs, adapters in [(True, (1, 2, 0)), (False, (2, 0, 1))]:
        actual, runner = decoded_logits(base, graphs, mixed=mixed, adapters=adapters)
        assert bool(runner.graph_batch_sizes) == (graphs and base.dtype != torch.float64)
        for text, adapter in enumerate(adapters):
            theirs = expected[adapter][text]
            torch.testing.assert_close(actual[text], theirs, rtol=0, atol=tolerance * theirs.abs().max().item())
    for name, each in base.named_parameters():
        assert each is before[name][0] and each.requires_grad == before[name][1]
        assert torch.equal(each.dequantize(), before[name][2])
    return mixed


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    "kinds",
    [("experts", "experts"), ("router", "experts"), ("dora", "bias"), ("tokens", "vocabulary"), ("dense", "dora")],
)
def test_each_token_gets_its_own_adapter(kinds, tmp_path):
    base = hybrid("granite", attention_bias=True)
    other_ranks = {"rank_pattern": {"in_proj": 5, "experts.down_proj": 2}}
    mixed = assert_mixes(base, tmp_path, ADAPTERS[kinds[0]], ADAPTERS[kinds[1]] | other_ranks)
    with OnlyKernels():
        decoded_logits(base.to(torch.bfloat16), mixed=mixed, adapters=(1, 2, 0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (
            lambda: hybrid("nemotron_h", moe_latent_size=12),
            EXPERTS | {"target_modules": ["fc1_latent_proj", "up_proj"]},
        ),
        (lambda: hybrid("falcon_h1"), {"target_modules": ["in_proj", "k_proj", "gate_proj", "down_proj"]}),
        (lambda: hybrid("zamba2"), {"target_modules": ["q_proj", "gate_up_proj", "linear"]}),
        (
            lambda: tiny_model(torch.float32, tie_word_embeddings=True),
            {"target_modules": ["in_proj"], "trainable_token_indices": [8, 3]},
        ),
    ],
)
def test_the_other_families(make, options, tmp_path):
    assert_mixes(make(), tmp_path, options, {"target_modules": ["in_proj"]})


def test_the_portable_ops(tmp_path, monkeypatch):
    monkeypatch.setenv("MAMBA2_NPU_BACKEND", "portable")
    base = hybrid("granite")
    sources, models = saved(base, tmp_path, ADAPTERS["experts"], ADAPTERS["dora"])
    actual, runner = decoded_logits(base, mixed=load_adapters(base, open_adapters(sources)), adapters=(1, 2, 0))
    assert not runner.graph_batch_sizes
    for text, model in enumerate([*models, base]):
        torch.testing.assert_close(actual[text], own_logits(model)[text], rtol=1e-4, atol=1e-4)


def test_a_quantized_base(tmp_path):
    base = quantize(quantized.float_model("granite"), "int4")
    assert_mixes(base, tmp_path, ADAPTERS["experts"], ADAPTERS["dora"], 3e-3)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        (ADAPTERS["whole"], None, "has modules_to_save="),
        ({"target_modules": DENSE, "bias": "all"}, None, "has bias='all'"),
        ({"target_modules": [], "target_parameters": ["in_proj.weight"]}, None, "in_proj in a way that only PEFT"),
        (ADAPTERS["vocabulary"], lambda base: base.lm_head.weight.data[3].neg_(), "has a lm_head.weight of its own"),
        (ADAPTERS["dense"], lambda base: base.model.layers.pop(1), "do not fit"),
        (ADAPTERS["dense"], lambda base: adapted(base, **ADAPTERS["dense"]), "an unmerged adapter of its own"),
    ],
)
def test_what_cannot_be_mixed_is_refused(options, change, message, tmp_path):
    base = hybrid("granite")
    sources, _ = saved(base, tmp_path, options)
    if change is not None:
        change(base)
    with pytest.raises(ValueError, match=message):
        load_adapters(base, open_adapters(sources))


@torch.no_grad()
def test_other_kinds_other_sizes_and_nans_are_refused(tmp_path):
    base = hybrid("granite")
    sources, (model,) = saved(base, tmp_path, ADAPTERS["dense"])
    with pytest.raises(ValueError, match="does not fit the model"):
        load_adapters(hybrid("granite", shared_intermediate_size=20), open_adapters(sources))
    next(each for name, each in model.named_parameters() if "lora_B" in name)[0] = torch.nan
    model.save_pretrained(sources["0"])
    with pytest.raises(ValueError, match=r"lora_B.* is not finite"):
        load_adapters(base, open_adapters(sources))
    peft.get_peft_model(base, peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])).save_pretrained(
        tmp_path
    )
    with pytest.raises(ValueError, match="peft_type='IA3'"):
        open_adapters({"a": tmp_path})
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match="is not an adapter"):
        open_adapters({"a": tmp_path / "empty"})
