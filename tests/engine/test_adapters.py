"""Requests that choose among an engine's adapters."""

import pytest
import torch

from tests.decoder.test_mixed import saved

from .support import WAIT, alone, prompt, record_steps, tiny_model

OPTIONS = {"target_modules": ["in_proj", "lm_head"]}


@pytest.fixture
def model():
    return tiny_model(torch.float32)


def test_one_batch_mixes_them_and_each_has_its_own_prefixes(start, model, tmp_path, monkeypatch):
    sources, models = saved(model, tmp_path, OPTIONS, OPTIONS, save_embedding_layers=False)
    by_name, random_state = dict(zip([*sources, None], [*models, model], strict=True)), torch.get_rng_state()
    engine, steps = start(adapters=sources, frozen=True), record_steps(monkeypatch)
    assert torch.equal(torch.get_rng_state(), random_state)
    expected = [alone(each, prompt(20), 4) for each in by_name.values()]
    assert len({*map(tuple, expected)}) == 3
    for cached in (0, 20):
        engine.pause()
        requests = [engine.submit(prompt(20), max_new_tokens=4, adapter=name) for name in by_name]
        engine.resume()
        assert [request.result(WAIT) for request in requests] == expected
        assert {request.cached_tokens for request in requests} == {cached}
    assert steps == [(0, [20] * 3), *[(3, [])] * 6]

    scored = engine.submit(prompt(5), max_new_tokens=0, prompt_logprobs=0, adapter="1")
    scored.result(WAIT)
    logprobs = models[1](torch.tensor([prompt(5)])).logits[0].log_softmax(-1)[range(4), prompt(5)[1:]]
    assert [each.logprob for each in scored.prompt_logprobs[1:]] == pytest.approx(logprobs.tolist(), abs=1e-4)
    with pytest.raises(ValueError, match="adapter is 'other'; the engine has 0, 1"):
        engine.submit([1], adapter="other")


@torch.no_grad()
def test_they_follow_a_base_that_is_changed(start, model, tmp_path):
    sources, (adapted,) = saved(model, tmp_path, {"target_modules": ["in_proj"], "use_dora": True})
    engine = start(adapters=sources)
    before = engine.submit(prompt(9), max_new_tokens=6, adapter="0").result(WAIT)
    model.backbone.layers[0].mixer.in_proj.weight.mul_(-3)
    adapted.get_base_model().backbone.layers[0].mixer.in_proj.base_layer.weight.mul_(-3)
    assert (
        engine.submit(prompt(9), max_new_tokens=6, adapter="0").result(WAIT) == alone(adapted, prompt(9), 6) != before
    )


@pytest.mark.parametrize("adapters", [["a"], {1: "a"}, {"a": None}])
def test_adapters_are_folders_by_their_names(start, adapters):
    with pytest.raises(TypeError, match="adapters"):
        start(adapters=adapters)
