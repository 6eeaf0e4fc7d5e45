import math

import pytest
import torch

from .support import WAIT, prompt, submit_together, tiny_model


def expected_logprobs(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def assert_logprobs(reported, tokens, expected, top):
    """expected: [T, V], the distribution from which each token came."""
    assert [each.token for each in reported] == tokens
    for each, row in zip(reported, expected, strict=True):
        assert each.logprob == pytest.approx(row[each.token].item(), abs=1e-4)
        assert list(each.top) == row.topk(top).indices.tolist()
        assert list(each.top.values()) == pytest.approx(row.topk(top).values.tolist(), abs=1e-4)


@pytest.mark.parametrize(("top", "piece_length"), [(0, 40), (3, 1000)])
def test_logprobs_are_the_models_own_whatever_shapes_the_choice(start, model, top, piece_length):
    engine, prompts = start(piece_length=piece_length, frozen=True), [prompt(300), prompt(1), prompt(5), prompt(300)]
    shaping = {"temperature": 2, "top_k": 9, "repetition_penalty": 3, "logit_bias": {4: 2}}
    shaping["logits_processor"] = lambda _, scores: scores.mul_(0.5)
    requests = submit_together(engine, prompts, max_new_tokens=5, logprobs=top, prompt_logprobs=top, **shaping)
    for token_ids, request in zip(prompts, requests, strict=True):
        expected = expected_logprobs(model, token_ids + request.result(WAIT))
        assert request.prompt_logprobs[0] is None
        assert_logprobs(request.prompt_logprobs[1:], token_ids[1:], expected[: len(token_ids) - 1], top)
        assert_logprobs(request.logprobs, request.tokens, expected[len(token_ids) - 1 : -1], top)


def test_a_prompt_can_be_scored_or_cached_without_an_answer(start):
    engine = start(frozen=True)
    requests = []
    for options in ({}, {}, {"prompt_logprobs": 0}):
        requests.append(engine.submit(prompt(40), max_new_tokens=0, **options))
        assert requests[-1].result(WAIT) == [] and requests[-1].finish_reason == "length"
    assert [(each.cached_tokens, len(each.prompt_logprobs)) for each in requests] == [(0, 0), (40, 0), (0, 40)]


def test_logprobs_arrive_no_later_than_their_token(engine):
    seen = []
    engine.pause()
    request = engine.submit(
        prompt(6),
        max_new_tokens=3,
        logprobs=1,
        prompt_logprobs=1,
        on_token=lambda _: seen.append((len(request.prompt_logprobs), len(request.logprobs))),
    )
    engine.resume()
    request.result(WAIT)
    assert seen == [(6, 1), (6, 2), (6, 3)]


def test_a_prompt_whose_logits_are_not_finite_fails_alone(engine, model):
    model.backbone.embeddings.weight.data[9] = math.nan
    bad, good = submit_together(engine, [[1, 9, 2], [1, 3, 2]], max_new_tokens=0, prompt_logprobs=0)
    assert isinstance(bad.exception(WAIT), FloatingPointError)
    assert good.result(WAIT) == [] and len(good.prompt_logprobs) == 3


def test_a_neighbour_does_not_change_which_of_equally_likely_tokens_are_listed(start):
    model = tiny_model(torch.float32)
    model.lm_head.weight.data[:] = model.lm_head.weight[:4].repeat(16, 1)
    engine = start(model)
    engine.pause()
    requests = [engine.submit(prompt(3), max_new_tokens=6, logprobs=top) for top in (2, 20)]
    engine.resume()
    assert all(request.result(WAIT) for request in requests)
    (lone := engine.submit(prompt(3), max_new_tokens=6, logprobs=2)).result(WAIT)
    assert [list(each.top) for each in requests[0].logprobs] == [list(each.top) for each in lone.logprobs]
