"""Sampling on the simulated NPU: the CPU's tokens, one wait for each step, and launches that ignore the batch."""

import math
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from transformers import GenerationConfig

from mamba2_npu import Engine
from mamba2_npu.backends.portable.race import noise_size
from mamba2_npu.engine import draws, sampling, sampling_graphs
from mamba2_npu.engine.grammar import Grammar
from mamba2_npu.engine.params import SamplingParams
from mamba2_npu.engine.text import TextTools
from tests.ascend.standin import ledger
from tests.ascend.standin.launches import recording
from tests.ascend.standin.releases import OF_A_REPLAY
from tests.engine.support import WAIT, prompt, record_steps, tiny_model

from .test_engine import on_npu

METHODS = {"greedy": {}, "race": {"temperature": 2, "min_p": 0.01}, "sort": {"top_k": 40, "top_p": 0.9}}
PENALTIES = {"repetition_penalty": 2, "frequency_penalty": 1, "logit_bias": {3: 1.0, 4: -math.inf}}


@pytest.fixture(scope="module")
def models():
    on_cpu = tiny_model(torch.float32, vocab_size=300, num_hidden_layers=1)
    return on_cpu, on_npu(on_cpu)


def answers(engine, settings, length=2):
    engine.pause()
    requests = [
        engine.submit(prompt(length, row), **{"max_new_tokens": 3, "seed": row} | each)
        for row, each in enumerate(settings)
    ]
    engine.resume()
    return [request.result(WAIT) for request in requests]


def expected(model, settings, length=2, **options):
    with Engine(model, max_batch=1, **options) as engine:
        return answers(engine, settings, length)


def samplers(rows, **settings):
    return [sampling.Sampler(SamplingParams(GenerationConfig(), seed=row, **settings), [1]) for row in range(rows)]


def test_a_replay_chooses_the_cpus_tokens_and_nothing_else_is_launched_or_read(models):
    greedy, race, sort = METHODS.values()
    batches = [[greedy] * 2, [race, greedy], [sort | {"max_new_tokens": 2}, race, greedy]]
    with Engine(models[1], frozen=True, max_batch=3, cache_bytes=0) as engine:
        for settings in batches:
            with ledger.late():
                assert answers(engine, settings) == expected(models[0], settings)
            replays = ledger.count("replays")
            with recording() as log:
                answers(engine, settings)
            reads = [index for index, launch in enumerate(log) if launch.reads_back]
            assert (len(reads), ledger.count("replays") - replays) == (3, 2)
            after_prompts = [launch for launch in log[reads[0] + 1 :] if launch.kind == "aten"]
            assert {launch.name for launch in after_prompts} - OF_A_REPLAY == {"aten.copy_.default"}
            assert max(launch.bytes for launch in after_prompts) <= 3 * 4 * (draws.COLUMNS + noise_size(300))


def test_penalties_bans_and_a_prompt_that_ends_beside_decodes_add_no_wait(models, monkeypatch):
    settings, config = [PENALTIES, PENALTIES | METHODS["sort"], METHODS["race"]], GenerationConfig(suppress_tokens=[7])
    tokens, steps = expected(models[0], settings, 3, generation_config=config), record_steps(monkeypatch)
    engine = Engine(models[1], frozen=True, max_batch=3, piece_length=3, generation_config=config)
    with engine, ledger.late(), recording() as log:
        assert answers(engine, settings, 3) == tokens
    assert steps[:3] == [(0, [3]), (1, [3]), (2, [3])]
    assert sum(launch.reads_back for launch in log) == len(steps)


@pytest.fixture
def grammar(monkeypatch):
    """This environment has no llguidance. In its place, every eighth token is allowed."""
    matcher = Mock(compute_bitmask=lambda: b"\1" * 40, is_error=bool, is_accepting=bool, is_stopped=bool)
    grammar = Grammar(Mock(matcher=Mock(deep_copy=lambda: matcher)), [])
    monkeypatch.setattr(TextTools, "grammar", lambda self, schema, *_: schema and grammar)
    return matcher


def waits(work):
    """What `work` returns, the times that it made the host wait, and the launches outside graphs."""
    with recording() as log:
        before = ledger.count("stream_and_event_synchronizations")
        result = work()
        synchronizations = ledger.count("stream_and_event_synchronizations") - before
    return result, synchronizations + sum(each.reads_back or each.blocks_host for each in log), log


@pytest.mark.parametrize("most_edits", [300, 2])
def test_penalties_biases_bans_and_grammars_choose_inside_the_graph(models, grammar, most_edits, monkeypatch):
    """Edits that a graph has no room for follow it. The grammar ends first, and its mask must not stay."""
    monkeypatch.setattr(sampling_graphs, "MOST_EDITS", most_edits)
    config = GenerationConfig(no_repeat_ngram_size=2, sequence_bias=[[[5], 0.5]], suppress_tokens=[7, 999])
    bound = {"json_schema": {"type": "boolean"}, "max_new_tokens": 2}
    with Engine(models[1], frozen=True, max_batch=2, cache_bytes=0, generation_config=config) as engine:
        for settings in ([bound, PENALTIES], [PENALTIES | METHODS["sort"], {"presence_penalty": -9}]):
            with ledger.late():
                first = answers(engine, settings)  # captures the graphs
            tokens, count, log = waits(partial(answers, engine, settings))
            assert tokens == first == expected(models[0], settings, generation_config=config) and count == 3
            decoding = {each.name for each in log[[each.reads_back for each in log].index(True) :]}
            assert (decoding - OF_A_REPLAY <= {"aten.copy_.default", "aten.zero_.default"}) == (most_edits == 300)


def test_a_grammar_that_fails_ends_only_its_request(models, grammar):
    with Engine(models[1], frozen=True, max_batch=2) as engine:
        engine.pause()
        spoil = lambda _: setattr(grammar, "is_error", Mock(return_value=True))  # noqa: E731
        broken = engine.submit(prompt(2), max_new_tokens=3, json_schema={"type": "boolean"}, on_token=spoil)
        other = engine.submit(prompt(2, 0), max_new_tokens=3)
        engine.resume()
        assert [other.result(WAIT)] == expected(models[0], [{}])
        with pytest.raises(ValueError, match="json_schema cannot be used"):
            broken.result(WAIT)


def test_logprobs_come_with_the_one_read_of_each_step(models, monkeypatch):
    settings = [{"logprobs": 1, "temperature": 1}, {}, {"logprobs": 3, "prompt_logprobs": 2} | PENALTIES]
    batches = [[{"max_new_tokens": 3} | each for each in settings], [{"prompt_logprobs": 0, "max_new_tokens": 0}]]

    def scores(engine):
        found = []
        for batch in batches:
            engine.pause()
            requests = [engine.submit(prompt(5, row), seed=row, **each) for row, each in enumerate(batch)]
            engine.resume()
            for request in requests:
                request.result(WAIT)
                for each in [*request.logprobs, *request.prompt_logprobs[1:]]:
                    found += [each.token, each.logprob, *each.top, *each.top.values()]
        return found

    options = {"frozen": True, "max_batch": 3, "piece_length": 4, "cache_bytes": 0}
    with Engine(models[0], **options) as on_cpu, Engine(models[1], **options) as engine:
        wanted = scores(on_cpu)
        with ledger.late():
            found = scores(engine)
        steps = record_steps(monkeypatch)
        count = waits(partial(scores, engine))[1]
    assert len(found) == 3 * 4 + 3 * 8 + 4 * 6 + 4 * 2 and found == pytest.approx(wanted, abs=1e-4)
    assert (len(steps), count) == (8, 5)  # three pieces give neither tokens nor logprobs


def test_grammars_processors_and_filters_give_the_cpus_answers(models, grammar):
    settings = [
        {"json_schema": {"type": "boolean"}, "temperature": 1},
        {"logits_processor": lambda ids, scores: scores.flip(1), "top_p": 0.8},
    ]
    for config, batch in ((GenerationConfig(), settings), (GenerationConfig(do_sample=True, typical_p=0.3), [{}] * 2)):
        options = {"generation_config": config}
        with Engine(models[1], frozen=True, max_batch=2, **options) as engine:
            assert (tokens := answers(engine, batch)) == expected(models[0], batch, **options)
        assert all(token % 8 == 0 for token in tokens[0]) == (batch is settings)


def test_sampling_that_cannot_be_captured_follows_the_graph(models, monkeypatch, caplog):
    def choose(logits, settings, method):
        return draws.choose(logits, settings, method) + (0 if settings is None else int(settings[0, 0]))

    monkeypatch.setattr(sampling_graphs, "choose", choose)
    with Engine(models[1], frozen=True, max_batch=1) as engine:
        replays = ledger.count("replays")
        assert answers(engine, [METHODS["sort"]]) == expected(models[0], [METHODS["sort"]])
    assert ledger.count("replays") - replays == 2 and caplog.text.count("Sampling cannot be captured") == 1


@pytest.mark.parametrize(("method", "most"), [("greedy", 8), ("race", 16), ("sort", 29)])
def test_launches_do_not_grow_with_the_batch(method, most):
    counts = []
    for rows in (2, 8):
        logits = torch.randn(rows, 512).bfloat16().npu()
        with recording() as log:
            sampling.next_tokens(logits, samplers(rows, **METHODS[method]), [[]] * rows)
        assert sum(launch.reads_back for launch in log) == 1
        counts.append(len(log))
    assert counts[0] == counts[1] <= most


@pytest.mark.parametrize("method", METHODS)
def test_only_the_rows_that_are_not_finite_get_no_token(method):
    logits = torch.tensor([[0.0, math.nan], [-math.inf, 9.0], [math.inf, 0.0], [-math.inf, -math.inf], [6e4, -6e4]])
    tokens = sampling.next_tokens(logits.half().npu(), samplers(5, **METHODS[method]), [[]] * 5)
    assert tokens == [None, 1, None, None, 0]
