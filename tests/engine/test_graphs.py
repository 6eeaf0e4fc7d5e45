"""The decode step's graphs on a CPU. They are on by default, so the other tests hold their answers to stock models'."""

import pytest
import torch

from mamba2_npu import quantize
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


class Counting(torch.nn.Identity):
    calls = 0

    def forward(self, x):
        Counting.calls += 1
        return x


@pytest.mark.parametrize("kind", ["hook", "global hook", "module", "forward"])
def test_a_users_code_runs_for_every_token(start, kind, request):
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
    else:
        mlp.act_fn.forward = count.forward
    logprobs(engine := start(model), [5], 6)
    assert (Counting.calls, engine.status().graph_batch_sizes) == (6, ())
