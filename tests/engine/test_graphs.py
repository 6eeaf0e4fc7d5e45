"""The decode step's graphs on a CPU. They are on by default, so the other tests hold their answers to stock models'."""

import functools

import pytest
import torch
from peft import LoraConfig, get_peft_model

from mamba2_npu import quantize
from mamba2_npu.engine import graphs
from mamba2_npu.engine.kv_cache import GROWTH

from .support import HYBRIDS, WAIT, hybrid, prompt, submit_together, tiny_model


def logprobs(engine, lengths=(5, 9), count=4):
    requests = submit_together(engine, list(map(prompt, lengths)), max_new_tokens=count, logprobs=0, logit_bias={5: 99})
    return [each.logprob for request in requests if request.result(WAIT) for each in request.logprobs]


MODELS = {
    **{family: lambda family=family: hybrid(family) for family in HYBRIDS},
    "mamba2": lambda: tiny_model(torch.float32),
    "mamba2-int4": lambda: quantize(tiny_model(torch.float32, hidden_size=32), "int4"),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_each_model_is_captured_and_gives_the_answer_of_its_modules(start, make):
    model = make()
    captured, plain = start(model, frozen=True), start(model, frozen=True, graphs=False)
    assert logprobs(captured) == pytest.approx(logprobs(plain), abs=2e-5)
    assert 2 in captured.status().graph_batch_sizes and plain.status().graph_batch_sizes == ()


def test_a_replay_follows_keys_and_values_that_have_moved_to_grow(start):
    model = hybrid("falcon_h1")
    expected = model(torch.tensor([prompt(3) + [5] * (GROWTH + 3)])).logits[0, 2:].log_softmax(-1)[:, 5]
    assert logprobs(start(model), [3], GROWTH + 4) == pytest.approx(expected.tolist(), abs=1e-4)


def test_lora_may_adapt_the_experts(start):
    config = LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    model = get_peft_model(hybrid("granite"), config).eval()
    expected = model(torch.tensor([prompt(3) + [5] * 3])).logits[0, 2:].log_softmax(-1)[:, 5]
    assert logprobs(start(model), [3]) == pytest.approx(expected.tolist(), abs=1e-4)


def test_graphs_do_not_keep_copies_of_the_weights(start, monkeypatch):
    model = tiny_model(torch.float32, hidden_size=64)
    monkeypatch.setattr(graphs, "_MOST_CPU_BYTES", model.backbone.layers[0].mixer.in_proj.weight.nbytes)
    logprobs(engine := start(model))
    assert 2 in engine.status().graph_batch_sizes
    dora = get_peft_model(model, LoraConfig(r=2, target_modules=["in_proj"], use_dora=True, init_lora_weights=False))
    assert logprobs(engine := start(dora)) == logprobs(start(dora, graphs=False))
    assert engine.status().graph_batch_sizes == ()


def test_engines_take_turns_to_capture(start, monkeypatch):
    turns, capture = [], graphs.CpuGraph
    monkeypatch.setattr(
        graphs, "CpuGraph", lambda *args: turns.append(graphs._one_capture_at_a_time.locked()) or capture(*args)
    )
    logprobs(start(tiny_model(torch.float32)))
    assert turns and all(turns)


class Counting(torch.nn.Identity):
    calls = 0

    def forward(self, x):
        Counting.calls += 1
        return x


@pytest.mark.parametrize("kind", ["hook", "global hook", "module", "forward", "decorator"])
def test_a_users_code_runs_for_every_token(start, kind, request, monkeypatch):
    model, count = hybrid("falcon_h1"), Counting()
    mlp, Counting.calls = model.model.layers[0].feed_forward, 0
    if kind == "hook":
        mlp.register_forward_hook(lambda module, args, y: count(y))
    elif kind == "global hook":
        hook = torch.nn.modules.module.register_module_forward_hook(
            lambda module, args, y: count.forward(y) if module is mlp.act_fn else None
        )
        request.addfinalizer(hook.remove)
    elif kind == "module":
        mlp.act_fn = count
    elif kind == "decorator":
        forward, weight = type(mlp).forward, mlp.up_proj.weight
        counted = functools.wraps(forward)(
            lambda self, x: forward(self, count(x) if self.up_proj.weight is weight else x)
        )
        monkeypatch.setattr(type(mlp), "forward", counted)
    else:
        mlp.act_fn.forward = count.forward
    logprobs(engine := start(model), [5], 6)
    assert (Counting.calls, engine.status().graph_batch_sizes) == (6, ())
