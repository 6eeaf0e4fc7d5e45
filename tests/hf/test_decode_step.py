"""A model's decode step is one graph of the decoder, unless anything could tell."""

import pytest
import torch

from mamba2_npu import quantize
from mamba2_npu.backends.cpu.graph import CpuGraph
from tests.closeness import DTYPES, assert_identical

from .tiny import tiny_model, tokens


@pytest.fixture
def replays(monkeypatch):
    graphs, replay = [], CpuGraph.replay
    monkeypatch.setattr(CpuGraph, "replay", lambda graph, *args: graphs.append(graph) or replay(graph, *args))
    return graphs


def decode(model):
    states, slots = model.backbone.init_states(4), torch.tensor([3, -1, 0])
    return [model.backbone.step(ids, states, slots) for ids in torch.arange(3, 15).view(4, 3)], states


@pytest.mark.parametrize(
    ("dtype", "kind"),
    [*((dtype, None) for dtype in DTYPES), (torch.float32, "int4"), (torch.bfloat16, "int8")],
    ids=str,
)
@pytest.mark.parametrize("residual_in_fp32", [True, False])
def test_it_gives_the_modules_result(dtype, kind, residual_in_fp32, replays):
    sizes = {"hidden_size": 32, "num_heads": 8, "state_size": 259, "use_bias": True, "time_step_limit": (0.05, 0.2)}
    model = tiny_model(residual_in_fp32=residual_in_fp32, **sizes).to(dtype)
    model.backbone.layers[0].mixer.norm.norm_before_gate = True
    model = quantize(model, kind) if kind else model
    fused = decode(model)
    assert len(replays) == 4
    model.backbone.layers[1].register_forward_hook(lambda *_: None)
    assert_identical(decode(model), fused)
    assert len(replays) == 4


def test_generate_captures_it_once(replays):
    tiny_model().generate(tokens(5)[None], max_new_tokens=7, eos_token_id=None)
    assert len(replays) == 6 and len(set(replays)) == 1


def test_the_hooks_of_output_hidden_states_cost_the_graph_only_while_they_collect(replays):
    model, options = tiny_model(), {"max_new_tokens": 3, "eos_token_id": None, "return_dict_in_generate": True}
    prompt = tokens(5)[None]
    watched = model.generate(prompt, output_hidden_states=True, **options)
    assert [len(states) for states in watched.hidden_states] == [len(model.backbone.layers) + 1] * 3 and not replays
    assert_identical(model.generate(prompt, **options).sequences, watched.sequences)
    assert len(replays) == 2
    model.config.output_hidden_states = True
    with torch.no_grad():
        assert len(model(tokens(1)[None], cache=watched.cache).hidden_states) == len(model.backbone.layers) + 1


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
