"""A model's decode step is one native call, unless anything could tell."""

import pytest
import torch

from mamba2_npu.backends.cpu import extension
from tests.closeness import assert_identical

from .tiny import tiny_model, tokens


@pytest.fixture
def kernels(monkeypatch):
    names, run = [], extension.run
    monkeypatch.setattr(extension, "run", lambda name, *args: run(name, *args) or names.append(name))
    return names


def decode(model):
    states = model.backbone.init_states(3)
    return [model.backbone.step(ids, states) for ids in torch.arange(3, 15).view(4, 3)], states


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("residual_in_fp32", [True, False])
def test_it_gives_the_modules_result(dtype, residual_in_fp32, kernels):
    model = tiny_model(residual_in_fp32=residual_in_fp32).to(dtype)
    fused = decode(model)
    assert kernels.count("decode_layers") == 4 and "step" not in kernels
    model.backbone.layers[1].register_forward_hook(lambda *_: None)
    assert_identical(decode(model), fused)
    assert kernels.count("decode_layers") == 4


def test_generate_uses_it(kernels):
    tiny_model().generate(tokens(5)[None], max_new_tokens=7, eos_token_id=None)
    assert kernels.count("decode_layers") == 6


@pytest.mark.parametrize("name", ["", "norm", "mixer", "mixer.in_proj", "mixer.conv1d", "mixer.norm", "mixer.out_proj"])
def test_every_hook_still_runs(name):
    model, calls = tiny_model(), []
    model.backbone.layers[1].get_submodule(name).register_forward_hook(lambda *_: calls.append(1))
    decode(model)
    assert len(calls) == 4


def test_a_hook_that_is_added_during_generate_runs_from_the_next_token():
    model, calls = tiny_model(), []

    def add_hook(ids, scores):
        if ids.shape[1] == 7:
            model.backbone.layers[1].register_forward_hook(lambda *_: calls.append(1))
        return scores

    model.generate(tokens(5)[None], max_new_tokens=7, eos_token_id=None, logits_processor=[add_hook])
    assert len(calls) == 4


def test_a_module_that_is_replaced_between_two_turns_is_seen():
    model, options = tiny_model(), {"max_new_tokens": 3, "eos_token_id": None, "return_dict_in_generate": True}
    first = model.generate(tokens(5)[None], **options)
    mixer, copy = model.backbone.layers[0].mixer, first.cache.copy()
    mixer.D = torch.nn.Parameter(mixer.D * -9)
    with torch.no_grad():
        assert_identical(*(model(first.sequences[:, -1:], cache=cache).logits for cache in (first.cache, copy)))


def test_a_replaced_weight_is_seen_at_once():
    model = tiny_model()
    before = decode(model)[0][0]
    weight = model.backbone.layers[0].mixer.out_proj.weight
    weight.data = weight.data * 2
    assert not torch.allclose(decode(model)[0][0], before)


def test_faults_get_the_modules_errors():
    backbone = tiny_model().backbone
    with pytest.raises(ValueError, match=r"state.conv has shape \[2, "):
        backbone.step(tokens(3), backbone.init_states(2))
    with pytest.raises(ValueError, match="expected distinct rows"):
        backbone.step(tokens(2), backbone.init_states(2), torch.tensor([1, 1]))
    with pytest.raises(TypeError, match="expected a Mamba2State"):
        backbone.step(tokens(2), [None, None])
