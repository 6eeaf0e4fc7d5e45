"""Speculation changes nothing, bit for bit, and stops where it would lose time."""

import math
from functools import partial

import pytest
import torch

from mamba2_npu import Engine, quantize
from mamba2_npu.decoder import cache
from mamba2_npu.engine import speculation
from mamba2_npu.engine.runner import Runner
from mamba2_npu.engine.verifier import Verifier
from tests.decoder.test_adapters import ADAPTERS, adapted
from tests.decoder.test_families import STATE_SPACES, state_spaces, variant
from tests.decoder.test_mixed import saved
from tests.quantization import models as quantized

from .drafting import ACROSS_A_PAGE, assert_changes_nothing, drafts_are_free, foresee, run
from .support import WAIT, Gate, hybrid, prompt, tiny_model
from .test_text import END, PERSON, TOKENIZER

PROMPTS = [prompt(ACROSS_A_PAGE), prompt(3, 1), prompt(20, 2)]
SAMPLED = {"temperature": 1.5, "seed": 1, "logprobs": 3, "stop_tokens": ()}
SETTINGS = [
    SAMPLED | {"max_new_tokens": 50},
    SAMPLED | {"max_new_tokens": 21, "temperature": 0},
    SAMPLED | {"max_new_tokens": 14, "top_p": 0.9},
]
slow = partial(pytest.param, marks=pytest.mark.slow)
FLOAT_MODELS = {
    "mamba2": lambda: tiny_model(torch.float32),
    **{name: partial(state_spaces, name) for name in STATE_SPACES},
    **{
        name: partial(variant, name)
        for name in ("falcon_h1-multipliers", "nemotron_h-latent", "bamba", "granite", "granite-dense", "zamba2")
    },
}
QUICK = ("published", "falcon_h1-multipliers", "nemotron_h-latent")


@pytest.fixture
def model():
    return tiny_model(torch.float32)


@pytest.fixture
def same(monkeypatch):
    return partial(assert_changes_nothing, monkeypatch)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.bfloat16), slow(torch.float16)], ids=str)
@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in FLOAT_MODELS])
def test_each_family(same, name, dtype):
    prompts = [[token % 60 for token in each] for each in PROMPTS]
    same(FLOAT_MODELS[name]().to(dtype), prompts, SETTINGS)


@pytest.mark.parametrize("kind", [slow("int8"), "int4"])
@pytest.mark.parametrize("name", [name if name == "granite" else slow(name) for name in quantized.NAMES])
def test_each_family_quantized(same, name, kind):
    same(quantize(quantized.float_model(name), kind), PROMPTS, SETTINGS)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [None, "int8", "int4"])
def test_layers_that_threads_share_with_an_adapter_across_attentions_spans(same, two_threads, kind):
    sizes = {"hidden_size": 256, "intermediate_size": 160, "mamba_d_head": 128, "mamba_d_state": 32}
    base = hybrid("granite", **sizes, shared_intermediate_size=512, max_position_embeddings=2048)
    for name, parameter in base.named_parameters():
        parameter.data *= 0.2 if parameter.dim() > 1 and "conv" not in name else 1
    model = adapted(quantize(base, kind) if kind else base, **ADAPTERS["experts"], rank_pattern={"in_proj": 16})
    same(model, [prompt(1000), prompt(495, 1)], SETTINGS[:1] * 2, piece_length=2048)


@pytest.mark.parametrize("kinds", [slow(("experts", "dora")), ("dense", "router")])
def test_mixed_adapters(same, kinds, tmp_path):
    base = hybrid("granite", attention_bias=True)
    sources, _ = saved(base, tmp_path, *(ADAPTERS[kind] for kind in kinds))
    settings = [each | {"adapter": name} for each, name in zip(SETTINGS, [*sources, None], strict=True)]
    same(base, PROMPTS, settings, adapters=sources)


@pytest.mark.parametrize("max_batch", [1, 2])
def test_requests_that_queue_meet_the_same_neighbours(same, max_batch):
    prompts = [prompt(30 + seed, seed) for seed in range(4)]
    same(hybrid("falcon_h1").bfloat16(), prompts, [*SETTINGS, SETTINGS[0]], max_batch=max_batch, piece_length=40)


def test_without_graphs(same, model):
    same(model, PROMPTS, SETTINGS, graphs=False)


def test_pages_that_move_or_run_short(same, monkeypatch):
    monkeypatch.setattr(cache, "_FIRST_CPU_BYTES", 1)
    model = hybrid("falcon_h1")
    pages = 4 * Runner(model, 1, False).cache.page_bytes
    same(model, PROMPTS[:2], [SAMPLED | {"max_new_tokens": 140}] * 2, kv_cache_bytes=pages, cache_bytes=0)


def test_penalties_bans_and_stop_tokens(same, model):
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "logit_bias": {3: 2.0, 4: -math.inf}}
    stops = {"stop_tokens": range(0, 64, 8), "min_new_tokens": 17}
    settings = [SETTINGS[0] | penalties, SETTINGS[0] | stops, SETTINGS[0] | stops | {"top_k": 9, "min_p": 0.02}]
    assert all(17 < len(answer) < 50 for answer in same(model, PROMPTS, settings)[1:])


def test_callbacks_and_processors_see_only_tokens_that_count(same, model):
    calls = []

    def processor(input_ids, scores):
        calls.append((input_ids.tolist(), scores.tolist()))
        return scores.roll(input_ids.shape[1], 1)

    hooks = {"logits_processor": processor, "on_token": calls.append, "stop_when": lambda token: calls.append(-token)}
    same(model, PROMPTS[:1], [SETTINGS[0] | hooks])
    assert calls[:150] == calls[150:]


@pytest.mark.slow
def test_schemas_and_stop_strings(same):
    settings = [{"json_schema": PERSON, "logit_bias": {END: 3}}, {"stop_strings": list("aeiouAEIOU")}]
    settings = [SAMPLED | {"max_new_tokens": 120} | each for each in settings]
    answers = same(tiny_model(torch.float32, vocab_size=len(TOKENIZER)), PROMPTS[:2], settings, tokenizer=TOKENIZER)
    assert max(map(len, answers)) < 120


def test_a_wrong_draft_that_overflows_spoils_no_token_before_it(monkeypatch):
    model, settings = hybrid("falcon_h1"), [SETTINGS[0] | {"logit_bias": {63: -math.inf}}]
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.get_input_embeddings().weight.data[63] = math.nan
    plain, *_ = run(monkeypatch, model, [[1, 2]], settings, speculate=False)
    foresee(monkeypatch, [[1, 2]], [plain[0][0]], mistake=lambda _: 63)
    results, _, status = run(monkeypatch, model, [[1, 2]], settings)
    assert results == plain and 0 < status.accepted_tokens < status.draft_tokens


def copying(input_ids, scores):
    """A processor that repeats the text, every 40 tokens."""
    return scores.index_fill(1, input_ids[0, -40:-39], 1e4)


@pytest.mark.parametrize("act", ["cancel", "pause", "raise"])
def test_a_callback_interrupts_a_run_of_accepted_drafts(start, model, monkeypatch, act):
    drafts_are_free(monkeypatch)
    engine, seen, gate = start(model), [], Gate()

    def on_token(token):
        seen.append(token)
        if len(seen) == 30:
            gate(token)
            {"cancel": request.cancel, "pause": engine.pause, "raise": lambda: 1 / 0}[act]()

    request = engine.submit(prompt(40), max_new_tokens=40, logits_processor=copying, on_token=on_token)
    gate.wait()
    gate.open()
    while not request.done() and engine.status().state != "paused":
        pass
    engine.pause()
    assert seen == prompt(40)[:30] and engine.status().accepted_tokens > 20
    engine.resume()
    assert request.result(WAIT) == prompt(40) if act == "pause" else request.done()


@pytest.fixture
def timed(start, model, monkeypatch):
    """The seconds of a clock on which a plain step takes one, and each draft `draft_seconds`; and the status."""

    def timed(draft_seconds, sequences=1, **settings):
        now, step, verify = [0.0], Runner.step, Verifier.verify

        def spend(work, owner, chunks, *args):
            now[0] += 1 + draft_seconds(now[0]) * (work is verify) * sum(len(each.token_ids) - 1 for each in chunks)
            return work(owner, chunks, *args)

        monkeypatch.setattr(speculation, "perf_counter", lambda: now[0])
        monkeypatch.setattr(Runner, "step", lambda *args: spend(step, *args))
        monkeypatch.setattr(Verifier, "verify", lambda *args: spend(verify, *args))
        engine = start(model, max_batch=sequences)
        engine.pause()
        requests = [engine.submit(prompt(40, seed), **{"max_new_tokens": 400} | settings) for seed in range(sequences)]
        engine.resume()
        return [request.result(WAIT) for request in requests] and now[0], engine.status()

    return timed


def test_cheap_drafts_of_a_repeated_text_spare_most_steps(timed):
    seconds, status = timed(lambda _: 0.05, logits_processor=copying)
    assert seconds < 400 / 6 and status.accepted_tokens > 350


@pytest.mark.parametrize("sequences", [1, slow(8)])
def test_it_backs_off_where_even_right_drafts_lose(timed, sequences):
    seconds, status = timed(lambda _: 1.5 / sequences, sequences, logits_processor=copying)
    assert status.draft_tokens > 0 and 400 / seconds > 0.97


def test_it_backs_off_from_a_text_that_does_not_repeat(timed):
    seconds, _ = timed(lambda _: 0.3, temperature=100, seed=0)
    assert 400 / seconds > 0.99


def test_it_tries_again_after_a_while(timed):
    seconds, _ = timed(lambda now: 2 if now < 100 else 0.05, logits_processor=copying, max_new_tokens=1000)
    assert 500 < seconds < 650


@pytest.mark.parametrize("cause", ["hook", "float64", "batch"])
def test_there_are_no_drafts_where_they_would_show(start, model, monkeypatch, cause):
    drafts_are_free(monkeypatch)
    if cause == "hook":
        model.lm_head.register_forward_hook(lambda *_: None)
    engine = start(model.double() if cause == "float64" else model, max_batch=25, piece_length=1000)
    engine.pause()
    for _ in range(25 if cause == "batch" else 1):
        engine.submit([5] * 15, max_new_tokens=9, logit_bias={5: 99})
    engine.close()
    assert (engine.status().draft_tokens, engine.status().failed) == (0, 0)


def test_speculate_is_true_or_false(model):
    with pytest.raises(TypeError, match="speculate is 4; expected True or False"):
        Engine(model, speculate=4)
