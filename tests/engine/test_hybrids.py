"""Each family of hybrids in the engine, against its own stock `generate`."""

import copy
import math
import threading

import peft
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module

from mamba2_npu import convert
from mamba2_npu.hf.hybrids import mamba2_mixers

from .support import HYBRIDS, WAIT, Gate, hybrid, prompt, stock_tokens, submit_together

every_family = pytest.mark.parametrize("family", HYBRIDS)


@pytest.fixture
def model():
    return hybrid("falcon_h1")


def assert_stock(model, token_ids, request):
    """The tokens of `generate`, and the logprobs of one stock forward, which show faults too small to move a token."""
    answer = request.result(WAIT)
    assert answer == stock_tokens(model, token_ids, len(answer))
    with torch.no_grad():
        expected = model(torch.tensor([token_ids + answer[:-1]])).logits[0, len(token_ids) - 1 :].log_softmax(-1)
    expected = expected[range(len(answer)), answer].tolist()
    assert [each.logprob for each in request.logprobs] == pytest.approx(expected, abs=2e-5)


@every_family
def test_requests_that_come_and_go_get_the_stock_models_answers(start, family):
    """Chunks, prefills beside decodes, reused slots, and batches with gaps between their slots."""
    model = hybrid(family)
    engine = start(model, max_batch=3, piece_length=16)
    cases = [(prompt(length, seed=length), count) for length, count in [(3, 7), (1, 2), (5, 6), (49, 4), (17, 3)]]
    engine.pause()
    requests = [engine.submit(token_ids, max_new_tokens=count, logprobs=0) for token_ids, count in cases]
    engine.resume()
    for (token_ids, count), request in zip(cases, requests, strict=True):
        assert len(request.result(WAIT)) == count
        assert_stock(model, token_ids, request)


@every_family
def test_cached_prefixes_bring_their_keys_and_values(start, family):
    model = hybrid(family)
    engine = start(convert(copy.deepcopy(model)), frozen=True)

    def ask(token_ids):
        request = engine.submit(token_ids, max_new_tokens=3, logprobs=0)
        assert_stock(model, token_ids, request)
        return request

    turn = prompt(20) + ask(prompt(20)).tokens + prompt(6, seed=1)
    assert [ask(each).cached_tokens for each in (turn, prompt(20), [*turn, 5])] == [22, 20, 29]


@pytest.mark.parametrize("family", ["granite", "zamba2"])
def test_it_loads_a_checkpoint_and_scores_prompts(start, family, tmp_path):
    model = hybrid(family)
    model.save_pretrained(tmp_path)
    request = start(tmp_path, device="cpu", piece_length=8).submit(prompt(20), max_new_tokens=0, prompt_logprobs=0)
    request.result(WAIT)
    loss = model(torch.tensor([prompt(20)]), labels=torch.tensor([prompt(20)])).loss.item()
    assert -sum(each.logprob for each in request.prompt_logprobs[1:]) / 19 == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_stay_near_fp32(start, model, dtype):
    def logprobs(model):
        forced = {"logit_bias": {5: 99}, "logprobs": 0, "max_new_tokens": 3}
        requests = submit_together(start(model, piece_length=16), [prompt(20), prompt(21)], **forced)
        return [each.logprob for request in requests if request.result(WAIT) for each in request.logprobs]

    assert logprobs(copy.deepcopy(model).to(dtype)) == pytest.approx(logprobs(model), abs=0.1)


def test_the_model_is_left_as_it_was_and_can_generate_meanwhile(start, model):
    def looks():
        return [(type(each), set(vars(each)), len(each._forward_pre_hooks)) for each in model.modules()]

    expected, gate = stock_tokens(model, prompt(9), 5), Gate(at=2)
    before, config = looks(), copy.deepcopy(vars(model.config))
    request = start().submit(prompt(9), max_new_tokens=5, on_token=gate)
    gate.wait()
    assert (looks(), vars(model.config)) == (before, config)
    assert stock_tokens(model, prompt(9), 5) == expected
    gate.open()
    assert request.result(WAIT) == expected


def test_a_poisoned_or_cancelled_request_harms_neither_its_neighbours_nor_its_slot(start, model):
    clean = [token for token in prompt(30) if token != 9]
    expected = stock_tokens(model, clean, 5)
    model.get_input_embeddings().weight.data[9] = math.nan
    engine, gate = start(max_batch=3), Gate(at=2)
    engine.pause()
    poisoned = engine.submit([9, *clean], max_new_tokens=5)
    cancelled = engine.submit(clean[1:], max_new_tokens=99, on_token=gate, logit_bias={9: -99})
    others = [engine.submit(clean, max_new_tokens=5) for _ in range(3)]
    engine.resume()
    gate.wait()
    cancelled.cancel()
    gate.open()
    assert isinstance(poisoned.exception(WAIT), FloatingPointError)
    assert [request.result(WAIT) for request in others] == [expected] * 3


def test_the_engine_goes_on_after_a_forward_that_failed_halfway(engine, model):
    calls = iter([1, 0])
    hook = model.model.layers[1].self_attn.o_proj.register_forward_hook(lambda *_: 1 / next(calls) and None)
    assert isinstance(engine.submit(prompt(20), max_new_tokens=4).exception(WAIT), ZeroDivisionError)
    hook.remove()
    assert_stock(model, prompt(20), engine.submit(prompt(20), max_new_tokens=4, logprobs=0))


@pytest.mark.parametrize("family", ["falcon_h1", "zamba2"])
def test_lora_can_be_added_and_switched_off_and_runs_in_eval_mode(start, family):
    model = hybrid(family)
    engine, plain = start(model), stock_tokens(model, prompt(20), 6)
    assert engine.submit(prompt(20), max_new_tokens=6).result(WAIT) == plain
    targets = ["in_proj", "q_proj", "v_proj", "down_proj", "lm_head"]
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=targets, init_lora_weights=False, lora_dropout=0.5)
    )
    expected = stock_tokens(adapted.eval(), prompt(20), 6)
    adapted.train()
    for each in (engine, start(adapted, frozen=True)):
        assert each.submit(prompt(20), max_new_tokens=6).result(WAIT) == expected != plain
    with adapted.disable_adapter():
        assert engine.submit(prompt(20), max_new_tokens=6).result(WAIT) == plain
    assert all(module.training for module in adapted.modules())


CHANGES = {
    "weight": lambda layer: layer.self_attn.v_proj.weight.data.neg_(),
    "parameter": lambda layer: setattr(layer.mamba, "D", torch.nn.Parameter(-9 * layer.mamba.D)),
    "module": lambda layer: setattr(layer.self_attn, "o_proj", torch.nn.Linear(16, 16)),
    "hook": lambda layer: layer.mamba.out_proj.register_forward_hook(lambda *call: -call[2]),
    "setting": lambda layer: setattr(layer.self_attn, "scaling", 3.0),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_during_a_pause_reaches_the_next_request(engine, model, change):
    paused = threading.Event()
    engine.submit([1], max_new_tokens=400)
    engine.submit(prompt(20), max_new_tokens=1, on_done=lambda _: (engine.pause(), paused.set()))
    assert paused.wait(WAIT)
    engine.pause()
    change(model.model.layers[0])
    request = engine.submit(prompt(20), max_new_tokens=3, logprobs=0, on_done=lambda _: engine.clear(active=True))
    engine.resume()
    assert_stock(model, prompt(20), request)


def test_accelerates_hooks_are_followed_and_a_forward_that_cannot_be_is_an_error(engine, model):
    for module in model.modules():
        add_hook_to_module(module, ModelHook())
    assert_stock(model, prompt(9), engine.submit(prompt(9), max_new_tokens=3, logprobs=0))
    attention = model.model.layers[0].self_attn
    attention.forward = lambda *args, forward=attention.forward, **kwargs: forward(*args, **kwargs)
    with pytest.raises(ValueError, match=r"model\.layers\.0\.self_attn has a forward of its own.* generate"):
        engine.submit(prompt(9)).result(WAIT)
    del attention._hf_hook, attention.forward
    assert_stock(model, prompt(9), engine.submit(prompt(9), max_new_tokens=3, logprobs=0))


def test_a_hybrid_without_attention_has_no_length_limit(start):
    model = hybrid("bamba", attn_layer_indices=None)
    engine = start(model, kv_cache_bytes=1)
    assert engine.max_length is None
    tokens = engine.submit(prompt(20), max_new_tokens=3).result(WAIT)
    assert tokens == model(torch.tensor([prompt(20) + tokens]), use_cache=False).logits[0, 19:-1].argmax(-1).tolist()


def test_a_model_that_it_cannot_run_is_refused_at_the_start(start, model):
    with pytest.raises(TypeError, match="FalconH1Model; expected"):
        start(model.model)
    model.config.rope_parameters["rope_type"] = "longrope"
    with pytest.raises(ValueError, match="longrope"):
        start(model)
    model = hybrid("bamba")
    next(iter(mamba2_mixers(model).values())).activation = "relu"
    with pytest.raises(ValueError, match="activation 'relu'"):
        start(model)
