"""The decode step's graphs on a CPU. They are on by default, so the other tests hold their answers to stock models'."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model

from mamba2_npu import quantize
from mamba2_npu.decoder import cache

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


def test_a_replay_follows_keys_and_values_that_have_moved_to_grow(start, monkeypatch):
    monkeypatch.setattr(cache, "_FIRST_CPU_BYTES", 0)
    model, count = hybrid("falcon_h1"), 2 * cache.PAGE_SIZE + 4
    expected = model(torch.tensor([prompt(3) + [5] * (count - 1)])).logits[0, 2:].log_softmax(-1)[:, 5]
    assert logprobs(engine := start(model), [3], count) == pytest.approx(expected.tolist(), abs=1e-4)
    assert engine.status().graph_batch_sizes == (1,)


def test_lora_may_adapt_the_experts(start):
    config = LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    model = get_peft_model(hybrid("granite"), config).eval()
    expected = model(torch.tensor([prompt(3) + [5] * 3])).logits[0, 2:].log_softmax(-1)[:, 5]
    assert logprobs(start(model), [3]) == pytest.approx(expected.tolist(), abs=1e-4)


def test_dora_gives_the_same_answer_in_a_graph(start):
    config = LoraConfig(r=2, target_modules=["in_proj"], use_dora=True, init_lora_weights=False)
    dora = get_peft_model(tiny_model(torch.float32, hidden_size=64), config)
    assert logprobs(engine := start(dora)) == logprobs(start(dora, graphs=False))
    assert 2 in engine.status().graph_batch_sizes


def test_engines_may_capture_at_the_same_time(start):
    model = hybrid("falcon_h1")
    expected, engines = logprobs(start(model, graphs=False)), [start(model) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda engine: [logprobs(engine) for _ in range(3)], engines))
    assert answers == [[pytest.approx(expected, abs=2e-5)] * 3] * 3


class Counting(torch.nn.Identity):
    calls = 0

    def forward(self, x):
        Counting.calls += 1
        return x


@pytest.mark.parametrize("kind", ["hook", "head", "embeddings", "module", "forward"])
def test_a_users_code_in_a_projection_runs_for_every_token(start, kind):
    model, count = hybrid("falcon_h1"), Counting()
    mlp, Counting.calls = model.model.layers[0].feed_forward, 0
    if kind == "module":
        mlp.up_proj = torch.nn.Sequential(mlp.up_proj, count)
    elif kind == "forward":
        mlp.up_proj.forward = lambda x, forward=mlp.up_proj.forward: count(forward(x))
    else:
        hooked = {"hook": mlp.up_proj, "head": model.lm_head, "embeddings": model.get_input_embeddings()}[kind]
        hooked.register_forward_hook(lambda module, args, y: count(y))
    logprobs(engine := start(model), [5], 6)
    assert (Counting.calls, engine.status().graph_batch_sizes) == (6, ())
