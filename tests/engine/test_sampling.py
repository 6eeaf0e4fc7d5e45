import math

import numpy as np
import pytest
import torch
from transformers import GenerationConfig, MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from mamba2_npu import Engine
from mamba2_npu.engine import draws, sampling
from mamba2_npu.engine.params import SamplingParams

from .support import WAIT, alone, prompt, tiny_model


def Sampler(temperature, top_k, top_p, seed, min_p=0):
    params = SamplingParams(GenerationConfig(min_p=min_p), temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    return sampling.Sampler(params, np.array([1]))


def next_tokens(logits, samplers):
    return sampling.next_tokens(logits, samplers, [[]] * len(samplers))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.5, 0, 1), (2, 4, 1), (1, 0, 0.7), (2, 6, 0.6)]
)
def test_draws_follow_the_distribution_that_transformers_samples(temperature, top_k, top_p):
    logits = torch.randn(1, 12)
    scores = TemperatureLogitsWarper(float(temperature))(None, logits)
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 12)(None, scores))
    expected = scores.softmax(-1)[0].numpy()
    sampler, count = Sampler(temperature, top_k, top_p, seed=0), 4000
    shares = np.bincount([sampler.draw(logits[0]) for _ in range(count)], minlength=12) / count
    assert (abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / count)).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("settings", [(0, 0, 1), (5e-324, 0, 1), (9, 1, 1), (9, 0, 1e-12), (1e-3, 999, 1)])
def test_extreme_settings_give_the_likeliest_token(settings):
    logits = torch.tensor([[0.0, -math.inf, 3.0, 2.0]])
    assert next_tokens(logits, [Sampler(*settings, seed=0)]) == [2]


def test_draws_follow_the_distribution_within_and_across_groups():
    tokens = [0, 1, 255, 256, 257, 511, 600]
    logits = torch.full((601,), -math.inf).index_put((torch.tensor(tokens),), torch.randn(7))
    sampler, count, expected = Sampler(1, 0, 1, seed=0), 4000, logits.softmax(0).numpy()
    shares = np.bincount([sampler.draw(logits) for _ in range(count)], minlength=601) / count
    assert (abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / count)).all()


@pytest.mark.parametrize("vocab_size", [1, 12, 512, 700])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_devices_batch_gives_each_row_the_token_that_a_cpu_gives_it_alone(vocab_size, dtype):
    """In bf16 many logits tie."""
    cases = [(0, 0, 1, 0), (1, 0, 1, 0), (2, 0, 1, 0.3), (2, 0, 1, 1), (5e-324, 0, 1, 0.1), (1e300, 0, 1, 1e-300)]
    cases += [(3, 5, 1, 0), (1, 0, 0.7, 0), (2, 9, 0.6, 0.5), (9, 0, 1e-12, 0), (1, 9999, 1, 0), (1e9, 3, 1, 0)]
    for rows, method in ((1, draws.Method.GREEDY), (6, draws.Method.RACE), (12, draws.Method.SORT)):
        lone, together = ([Sampler(*case[:3], seed, case[3]) for seed, case in enumerate(cases[:rows])] for _ in "ab")
        assert sampling.batch_method(together) == method
        for _ in range(20):
            logits = torch.randn(rows, vocab_size).to(dtype)
            logits[:, 1::3] = -math.inf
            settings = torch.from_numpy(sampling.batch_settings(together, rows, vocab_size)) if method else None
            assert draws.choose(logits, settings, method).tolist() == next_tokens(logits, lone)


def test_no_noise_is_so_small_that_a_hopeless_token_would_win():
    noise = Sampler(1, 0, 1, seed=0).next_settings(256 * 2**24)[draws.COLUMNS :]
    assert noise.min() > 1e-10


def test_min_p_keeps_the_tokens_that_transformers_keeps():
    logits, sampler = torch.linspace(0, 3, 12), Sampler(2, 0, 1, seed=0, min_p=0.5)
    kept = MinPLogitsWarper(0.5)(None, logits[None] / 2)[0].isfinite().nonzero()[:, 0].tolist()
    assert {sampler.draw(logits) for _ in range(200)} == set(kept) and len(kept) == 6


def test_rounding_in_a_large_flat_vocabulary_does_not_move_the_draws():
    logits = torch.randn(50_000) * 0.1
    rounded = logits + torch.randn(50_000) * 1e-4
    first, second = Sampler(1, 0, 1, seed=3), Sampler(1, 0, 1, seed=3)
    assert [first.draw(logits) for _ in range(50)] == [second.draw(rounded) for _ in range(50)]


def test_only_the_rows_that_are_not_finite_get_no_token():
    logits = torch.tensor([[0.0, math.nan], [0.0, 99.0], [math.inf, 0.0], [-math.inf, -math.inf]])
    for temperature in (0, 1):
        assert next_tokens(logits, [Sampler(temperature, 0, 1, seed=0)] * 4) == [None, 1, None, None]


def test_a_seed_gives_the_same_tokens_whatever_the_neighbours(start, model):
    settings = [
        {"temperature": 1.0, "seed": 1},
        {"temperature": 1.0, "seed": 2},
        {},
        {"top_k": 5, "seed": 1},
        {"temperature": 1.5, "top_p": 0.8, "seed": 2**70},
    ]
    lone = start(max_batch=1, cache_bytes=0)
    expected = [lone.submit(prompt(20), max_new_tokens=10, **each).result(WAIT) for each in settings]
    assert len({tuple(tokens) for tokens in expected}) == len(settings)
    assert expected[2] == alone(model, prompt(20), 10)

    engine = start(max_batch=3, piece_length=8)
    engine.pause()
    requests = [engine.submit(prompt(20), max_new_tokens=10, **each) for each in reversed(settings)]
    engine.resume()
    assert [request.result(WAIT) for request in reversed(requests)] == expected


def test_without_a_seed_requests_differ_and_follow_torchs_seed(engine):
    def two_answers():
        torch.manual_seed(5)
        return [engine.submit(prompt(4), max_new_tokens=10, temperature=1).result(WAIT) for _ in range(2)]

    first, second = two_answers()
    assert first != second
    assert two_answers() == [first, second]


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 5.0},
        {"no_repeat_ngram_size": 1},
        {"bad_words_ids": "first"},
        {"suppress_tokens": "first"},
        {"begin_suppress_tokens": "first"},
        {"eos_token_id": "first", "min_new_tokens": 3},
        {"max_new_tokens": 3, "suppress_tokens": [999]},
        {"eos_token_id": "first", "bad_words_ids": "first, and another"},
        {"max_new_tokens": None, "max_length": 44},
    ],
    ids=str,
)
def test_the_generation_config_is_obeyed_as_generate_obeys_it(settings):
    model = tiny_model()
    plain = alone(model, prompt(40), 12)
    first = {key: [plain[:1]] if key == "bad_words_ids" else plain[:1] for key in settings if settings[key] == "first"}
    first |= {key: [plain[:1], [0, 1]] for key in settings if settings[key] == "first, and another"}
    model.generation_config.update(**{"max_new_tokens": 12} | settings | first)
    expected = model.generate(torch.tensor([prompt(40)]))[0, 40:].tolist()
    assert expected != plain
    with Engine(model) as engine:
        assert engine.submit(prompt(40)).result(WAIT) == expected


def test_sampling_defaults_come_from_the_generation_config(start, model):
    stored = start(generation_config=GenerationConfig(do_sample=True, temperature=3.0, top_k=9))
    sampled = stored.submit(prompt(5), seed=1).result(WAIT)
    assert sampled == start().submit(prompt(5), temperature=3, top_k=9, seed=1).result(WAIT)
    assert stored.submit(prompt(5), temperature=0).result(WAIT) == alone(model, prompt(5), 64) != sampled
    narrow = start(generation_config=GenerationConfig(do_sample=True, temperature=3.0, min_p=1.0))
    assert narrow.submit(prompt(5)).result(WAIT) == alone(model, prompt(5), 64)


def test_a_generation_config_that_the_engine_cannot_obey_is_refused(start):
    with pytest.raises(ValueError, match="generation_config has num_beams=4"):
        start(generation_config=GenerationConfig(num_beams=4)).submit(prompt(5))
