"""Owners share the slots and the pages, and salts divide the prefix cache."""

import random
from collections import Counter

import pytest

from mamba2_npu.decoder.cache import Cache
from mamba2_npu.engine import slots
from mamba2_npu.engine.scheduler import Scheduler

from .support import WAIT, Gate, alone, hybrid, prompt, submit_together
from .test_pages import PAGE

ENDLESS = 10**9


def owners_in_slots(monkeypatch):
    """A list that gains the owners of each step's slots."""
    steps, choose = [], Scheduler._choose_decodes

    def recorded(scheduler):
        steps.append([job.owner for job in scheduler.slots.running])
        return choose(scheduler)

    monkeypatch.setattr(Scheduler, "_choose_decodes", recorded)
    return steps


@pytest.mark.parametrize("owners", [["a"] * 9, range(9), [("key", each) for each in range(9)]])
@pytest.mark.parametrize("max_batch", [1, 4])
def test_a_newcomer_is_answered_beside_requests_that_never_end(start, model, owners, max_batch):
    engine = start(max_batch=max_batch)
    endless = [engine.submit([1], max_new_tokens=ENDLESS, owner=owner) for owner in owners]
    next(iter(endless[0]))
    assert engine.submit(prompt(5), max_new_tokens=9, owner="b").result(WAIT) == alone(model, prompt(5), 9)
    assert not any(request.done() for request in endless)


def test_slots_are_shared_evenly_at_each_level(start, monkeypatch):
    engine, steps = start(max_batch=8), owners_in_slots(monkeypatch)
    for user in (1, 2):
        next(iter(submit_together(engine, [[1]] * 9, max_new_tokens=ENDLESS, owner=("a", user))[0]))
    for request in submit_together(engine, [[2]] * 4, max_new_tokens=3, owner=("b", 1)):
        request.result(WAIT)
    shared = [Counter(owners) for owners in steps if ("b", 1) in owners]
    assert shared == [{("a", 1): 2, ("a", 2): 2, ("b", 1): 4}] * 3


def test_the_states_that_are_swapped_out_are_bounded_and_another_key_still_gets_in(start, monkeypatch):
    monkeypatch.setattr(slots, "SWAP_BYTES", 1)
    engine, gate = start(max_batch=2), Gate(at=20)
    engine.pause()
    for each in range(6):
        engine.submit([1], max_new_tokens=ENDLESS, owner=("a", each), on_token=gate if each == 2 else None)
    engine.resume()
    gate.wait()
    assert (engine.status().active, engine.status().queued) == (3, 3)
    other = engine.submit([1], max_new_tokens=1, owner=("b", 0))
    gate.open()
    assert len(other.result(WAIT)) == 1


def test_a_swap_that_fails_ends_only_its_request(start, model, monkeypatch):
    def refuse(*_):
        raise MemoryError

    monkeypatch.setattr(Cache, "save_slot", refuse)
    engine = start(max_batch=1, cache_bytes=0)
    first = engine.submit([1], max_new_tokens=ENDLESS, owner="a")
    assert engine.submit([2], max_new_tokens=2, owner="b").result(WAIT) == alone(model, [2], 2)
    assert isinstance(first.exception(WAIT), MemoryError)


@pytest.mark.parametrize("seed", range(3))
def test_turns_change_no_token_and_all_end_however_few_the_pages(start, monkeypatch, seed):
    monkeypatch.setattr(slots, "TURN", 7)
    choices, model = random.Random(seed), hybrid("falcon_h1")
    cases = [(prompt(40)[: choices.choice([0, 40])] + prompt(choices.randint(15, 60), at), 50) for at in range(8)]
    lone = start(model, max_batch=1, cache_bytes=0)
    expected = [lone.submit(ids, max_new_tokens=count).result(WAIT) for ids, count in cases]
    engine = start(model, max_batch=2, kv_cache_bytes=5 * PAGE, piece_length=16, frozen=True)
    engine.pause()
    requests = [engine.submit(ids, max_new_tokens=count, owner=choices.randrange(5)) for ids, count in cases]
    engine.resume()
    assert [request.result(WAIT) for request in requests] == expected
    status = engine.status()
    assert status.preemptions and not status.kv_cache_bytes
    assert status.read_tokens + status.cached_tokens == sum(len(ids) for ids, _ in cases)


def test_a_short_prompt_passes_one_that_waits_for_pages_but_cannot_starve_it(start):
    engine, order = start(hybrid("falcon_h1"), kv_cache_bytes=4 * PAGE, cache_bytes=0), []

    def submit(name, length, count):
        return engine.submit(prompt(length), max_new_tokens=count, owner=name, on_token=lambda _: order.append(name))

    engine.pause()
    requests = [submit("first", 70, 20), submit("long", 250, 1), *(submit(at, 1, 11 + at) for at in range(8))]
    engine.resume()
    for request in requests:
        request.result(WAIT)
    assert order.index(0) < order.index("long") < order.index(7)


def test_long_prompts_leave_pages_to_a_short_one(start):
    engine = start(hybrid("falcon_h1"), max_batch=2, cache_bytes=0, piece_length=64)  # pages for two of the longest
    gate = Gate()
    engine.pause()
    for at in range(2):
        engine.submit(prompt(510, at), max_new_tokens=1, owner=at)
    engine.submit([1], max_new_tokens=1, owner="short", on_token=gate)
    engine.resume()
    gate.wait()
    assert (engine.status().completed, engine.status().kv_cache_bytes) == (0, 9 * PAGE)
    gate.open()


def test_only_the_same_salt_finds_a_prefix_cached_or_in_progress(start):
    engine, salts = start(frozen=True), [None, "", "None", "a", "\ud800"]
    engine.pause()
    requests = [engine.submit(prompt(40), max_new_tokens=0, cache_salt=salt) for salt in salts]
    engine.resume()
    assert [(request.result(WAIT), request.cached_tokens) for request in requests] == [([], 0)] * len(salts)
    for salt, cached in [*((salt, 40) for salt in salts), ("b", 0)]:
        request = engine.submit([*prompt(40), 1], max_new_tokens=0, cache_salt=salt)
        assert (request.result(WAIT), request.cached_tokens) == ([], cached)


def test_where_a_state_is_kept_says_nothing_of_another_salts_prompt(start):
    engine = start(frozen=True)
    for salt, last in [("a", 1), ("b", 2), ("b", 3)]:
        request = engine.submit([*prompt(30), last, *prompt(9)], max_new_tokens=0, cache_salt=salt)
        assert (request.result(WAIT), request.cached_tokens) == ([], 0)


@pytest.mark.parametrize("option", [{"cache_salt": 1}, {"owner": ["a"]}])
def test_a_wrong_salt_or_owner_is_refused(engine, option):
    with pytest.raises(TypeError, match=next(iter(option))):
        engine.submit([1], **option)
