import math
from collections import Counter

import pytest
import torch
from transformers import GenerationConfig, LogitsProcessorList, SuppressTokensLogitsProcessor

from mamba2_npu.engine.sampling import Sampler

from .support import WAIT, alone, prompt, submit_together


@torch.no_grad()
def by_hand(model, token_ids, count, presence_penalty=0, frequency_penalty=0, logit_bias=None):
    """OpenAI's formula, in which only the answer's tokens count."""
    answer = []
    for _ in range(count):
        logits = model(torch.tensor([token_ids + answer])).logits[0, -1]
        for token, uses in Counter(answer).items():
            logits[token] -= presence_penalty + frequency_penalty * uses
        for token, bias in (logit_bias or {}).items():
            logits[token] += bias
        answer.append(int(logits.argmax()))
    return answer


@pytest.mark.slow
def test_penalties_and_biases_shape_only_their_own_request(engine, model):
    plain = alone(model, prompt(30), 24)
    settings = [
        {"logit_bias": {}},
        {"presence_penalty": 2},
        {"frequency_penalty": -0.6},
        {"logit_bias": {plain[0]: -math.inf, 7: 1.5}},
        {"presence_penalty": -2, "frequency_penalty": 0.7, "logit_bias": {3: 2}},
    ]
    engine.pause()
    requests = [engine.submit(prompt(30), max_new_tokens=24, **each) for each in settings]
    engine.resume()
    answers = [request.result(WAIT) for request in requests]
    assert answers == [by_hand(model, prompt(30), 24, **each) for each in settings]
    assert answers[0] == plain and len(set(map(tuple, answers))) == len(settings)


def test_arguments_override_the_generation_config(start, model):
    engine = start(generation_config=GenerationConfig(repetition_penalty=9.0, presence_penalty=2.0))
    expected = model.generate(torch.tensor([prompt(30)]), max_new_tokens=12, repetition_penalty=2.0)[0, 30:].tolist()

    def answer(**options):
        return engine.submit(prompt(30), max_new_tokens=12, **options).result(WAIT)

    assert answer(repetition_penalty=2, presence_penalty=0) == expected != alone(model, prompt(30), 12)
    assert answer(repetition_penalty=1) == by_hand(model, prompt(30), 12, presence_penalty=2)


def test_min_p_samples_among_the_tokens_near_the_likeliest(engine, model):
    with torch.no_grad():
        shares = model(torch.tensor([prompt(3)])).logits[0, -1].softmax(-1)
    near = set((shares >= 0.4 * shares.max()).nonzero()[:, 0].tolist())
    requests = [engine.submit(prompt(3), max_new_tokens=1, min_p=0.4, seed=seed) for seed in range(100)]
    assert {request.result(WAIT)[0] for request in requests} == near and len(near) > 1


def test_a_logits_processor_is_called_as_generate_calls_it(engine, model):
    def answer(generate):
        seen = []
        suppress = SuppressTokensLogitsProcessor(alone(model, prompt(5), 1))
        tokens = generate(LogitsProcessorList([suppress, lambda ids, scores: seen.append(ids.tolist()) or scores]))
        return tokens, seen

    ids = torch.tensor([prompt(5)])
    assert answer(lambda each: engine.submit(ids, max_new_tokens=4, logits_processor=each).result(WAIT)) == answer(
        lambda each: model.generate(ids, max_new_tokens=4, logits_processor=each)[0, 5:].tolist()
    )


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda ids, scores: 1 / 0, "division by zero"),
        (lambda ids, scores: None, "logits_processor returned NoneType"),
        (lambda ids, scores: scores[0], r"returned the shape \[64\]"),
        (lambda ids, scores: scores.fill_(-math.inf), "not finite after the request's"),
    ],
)
def test_a_faulty_logits_processor_ends_only_its_request(engine, model, processor, message):
    engine.pause()
    bad, good = (engine.submit(prompt(5), max_new_tokens=4, logits_processor=each) for each in (processor, None))
    engine.resume()
    with pytest.raises(Exception, match=message):
        bad.result(WAIT)
    assert good.result(WAIT) == alone(model, prompt(5), 4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"min_p": 1.5}, ValueError, "min_p is 1.5"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty is 0"),
        ({"presence_penalty": math.nan}, ValueError, "presence_penalty is nan"),
        ({"frequency_penalty": "1"}, TypeError, "frequency_penalty is '1'"),
        ({"temperature": 10**400}, ValueError, "temperature is 1000"),
        ({"logit_bias": [1]}, TypeError, "logit_bias is of type list"),
        ({"logit_bias": {"1": 1}}, TypeError, "a key of logit_bias is '1'"),
        ({"logit_bias": {64: 1}}, ValueError, "a key of logit_bias is 64"),
        ({"logit_bias": {1: math.inf}}, ValueError, r"logit_bias\[1\] is inf"),
        ({"logits_processor": [abs]}, TypeError, "logits_processor is"),
        ({"logprobs": True}, TypeError, "logprobs is True"),
        ({"prompt_logprobs": 65}, ValueError, "prompt_logprobs is 65"),
        ({"stop_strings": [1]}, TypeError, r"stop_strings is \[1\]"),
        ({"stop_strings": ["a", ""]}, ValueError, "stop_strings holds an empty string"),
        ({"stop_strings": "a"}, ValueError, "stop_strings needs a tokenizer"),
        ({"json_schema": {}}, ValueError, "json_schema needs a tokenizer"),
    ],
)
def test_a_bad_setting_is_refused_at_once(engine, arguments, error, message):
    with pytest.raises(error, match=message):
        engine.submit(prompt(5), **arguments)
    assert engine.status().submitted == 0


@pytest.mark.parametrize("top_p", [1, 0.5])
def test_a_banned_token_stays_banned_at_any_temperature(start, model, top_p):
    options = {"temperature": 1e300, "top_p": top_p, "logit_bias": dict.fromkeys(range(60), -math.inf)}
    assert min(start(model).submit(prompt(4), max_new_tokens=8, **options).result(WAIT)) >= 60


def test_a_draw_that_fails_ends_only_its_own_request(start, model, monkeypatch):
    monkeypatch.setattr(Sampler, "draw", lambda self, logits: int(logits.argmax()) if self.params.top_k else 1 / 0)
    engine = start(model)
    engine.pause()
    broken = engine.submit(prompt(4), temperature=1)
    (other,) = submit_together(engine, [prompt(4, 1)], top_k=2, max_new_tokens=3)
    assert other.result(WAIT) == alone(model, prompt(4, 1), 3)
    assert isinstance(broken.exception(WAIT), ZeroDivisionError)
