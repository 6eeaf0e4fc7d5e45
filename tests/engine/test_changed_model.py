"""The engine never serves from a model that has changed, and always runs it in eval mode."""

import threading

import peft
import pytest
import torch
from torch.nn.utils import prune

from .support import WAIT, Gate, alone, prompt, tiny_model


def answer(engine, token_ids, count=8):
    """The new tokens, and how many of the prompt's came from the cache."""
    request = engine.submit(token_ids, max_new_tokens=count)
    return request.result(WAIT), request.cached_tokens


def train(model):
    token_ids = torch.tensor([prompt(20)])
    model(token_ids, labels=token_ids).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.1).step()


def in_proj(model):
    return model.backbone.layers[0].mixer.in_proj


def with_lora(model):
    config = peft.LoraConfig(target_modules=["in_proj", "out_proj"], init_lora_weights=False, lora_dropout=0.5)
    return peft.get_peft_model(model, config)


def modes(model):
    return [module.training for module in model.modules()]


CHANGES = {
    "optimiser": train,
    "load_state_dict": lambda model: in_proj(model).load_state_dict({"weight": in_proj(model).weight.flip(0)}),
    "one value": lambda model: in_proj(model).weight.data[33, 1].add_(9),
    "new data": lambda model: setattr(in_proj(model).weight, "data", -in_proj(model).weight.data),
    "hook": lambda model: in_proj(model).register_forward_hook(lambda *call: -call[2]),
    "setting": lambda model: setattr(model.backbone.layers[0].mixer, "dt_limit", (5.0, 6.0)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_model_changed_while_idle_never_meets_its_old_states(engine, model, change):
    before, _ = answer(engine, prompt(40))
    change(model)
    assert alone(model, prompt(40), 8) != before
    assert answer(engine, prompt(40)) == (alone(model, prompt(40), 8), 0)


def test_a_changed_buffer_never_meets_its_old_states(engine, model):
    prune.identity(in_proj(model), "weight")
    before, _ = answer(engine, prompt(40))
    in_proj(model).weight_mask.bernoulli_(0.5)
    assert alone(model, prompt(40), 8) != before
    assert answer(engine, prompt(40)) == (alone(model, prompt(40), 8), 0)


def test_a_busy_engine_keeps_prefixes_until_it_is_paused(engine, model):
    engine.submit([1], max_new_tokens=10**9)
    assert [answer(engine, prompt(40))[1] for _ in range(2)] == [0, 40]
    engine.pause()
    CHANGES["load_state_dict"](model)
    expected = alone(model, prompt(40), 8)
    engine.resume()
    assert answer(engine, prompt(40)) == (expected, 0)


def test_a_request_that_spans_a_change_leaves_nothing_in_the_cache(engine, model):
    paused = threading.Event()

    def pause_once(token):
        if not paused.is_set():
            engine.pause()
            paused.set()

    engine.submit([1], max_new_tokens=10**9)  # so the engine is never idle
    request = engine.submit(prompt(40), max_new_tokens=6, on_token=pause_once)
    assert paused.wait(WAIT)
    engine.pause()
    CHANGES["new data"](model)
    engine.resume()
    assert answer(engine, prompt(40) + request.result(WAIT))[1] == 0


@pytest.mark.parametrize("loaded", [False, True], ids=["frozen", "path"])
def test_a_frozen_model_keeps_prefixes_across_idle_time_and_pauses(start, tmp_path, loaded):
    model = tiny_model(torch.float32)
    model.save_pretrained(tmp_path)
    engine = start(tmp_path, device="cpu") if loaded else start(model, frozen=True)
    expected = alone(model, prompt(40), 8)
    assert answer(engine, prompt(40)) == (expected, 0)
    engine.pause()
    engine.resume()
    assert answer(engine, prompt(40)) == (expected, 40)


def test_frozen_must_be_a_bool(start):
    with pytest.raises(TypeError, match="frozen is 'no'"):
        start(frozen="no")


def test_lora_runs_unmerged_and_can_be_added_and_switched(engine, model):
    plain, _ = answer(engine, prompt(40))
    adapted = with_lora(model)
    with_adapter = alone(adapted.eval(), prompt(40), 8)
    adapted.train()
    assert answer(engine, prompt(40)) == (with_adapter, 0) and with_adapter != plain
    with adapted.disable_adapter():
        assert answer(engine, prompt(40)) == (plain, 0)
    assert answer(engine, prompt(40)) == (with_adapter, 0)


@pytest.mark.parametrize("called", [False, True], ids=["decoder", "modules"])
@pytest.mark.parametrize("frozen", [False, True])
def test_it_runs_in_eval_mode_and_restores_each_modules_mode(start, model, frozen, called):
    adapted = with_lora(model).eval()
    if called:
        model.backbone.layers[0].mixer.in_proj.register_forward_hook(lambda *_: None)
    expected = alone(adapted, prompt(10), 8)
    adapted.train()
    model.backbone.layers[1].eval()
    before = modes(adapted)
    engine = start(adapted, frozen=frozen)
    assert modes(adapted) == before
    for _ in range(3):
        assert answer(engine, prompt(10))[0] == expected
        assert modes(adapted) == before

    request = engine.submit(prompt(10), max_new_tokens=10**9)
    next(iter(request))
    assert not any(modes(model)) if called else modes(adapted) == before
    engine.pause()
    assert modes(adapted) == before
    engine.resume()
    engine.close(cancel=True)
    assert modes(adapted) == before


def test_modes_are_restored_only_when_every_engine_on_the_model_is_idle(start, model):
    model.train().lm_head.register_forward_hook(lambda *_: None)
    first, second, gates = start(), start(), [Gate(), Gate()]
    requests = []
    for engine, gate in zip((first, second), gates, strict=True):
        requests.append(engine.submit([1], max_new_tokens=2, on_token=gate))
        gate.wait()
    seen = []
    for request, gate in zip(requests, gates, strict=True):
        gate.open()
        request.result(WAIT)
        seen.append(set(modes(model)))
    assert seen == [{False}, {True}]
