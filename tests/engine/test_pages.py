"""The pages of keys and values, and their budgets in the slots and in the prefix cache."""

import math
import random
from collections import Counter

import numpy as np
import pytest
import torch

from mamba2_npu.decoder.cache import PAGE_SIZE, Cache, CacheSpec, TensorSpec
from mamba2_npu.engine.pages import BlockTables, PagePool
from mamba2_npu.engine.prefix_cache import SHARED, SHARED_WEIGHT, PrefixCache

from .support import WAIT, Gate, hybrid, prompt, stock_tokens, submit_together

PAGE = PAGE_SIZE * 2 * 2 * 8 * 4  # bytes: two layers, keys and values, one head of 8 in fp32


@pytest.fixture
def model():
    return hybrid("falcon_h1")


@pytest.mark.parametrize(
    ("budget", "limit", "cause"), [(2 * PAGE - 1, PAGE_SIZE, "kv_cache_bytes"), (None, 512, "max_position_embeddings")]
)
def test_a_request_that_can_never_fit_is_refused_at_once(start, budget, limit, cause):
    engine = start(kv_cache_bytes=budget)
    assert engine.max_length == limit
    for length, count in [(limit - 2, 3), (limit, None), (limit + 1, 0), (1, 10**30)]:
        with pytest.raises(ValueError, match=f"the prompt has {length} tokens.* at most {limit} together.* {cause}"):
            engine.submit(prompt(length), max_new_tokens=count)
    assert engine.status().submitted == 0
    for count in (2, None):  # a default is cut to fit
        request = engine.submit(prompt(limit - 2), max_new_tokens=count)
        assert (len(request.result(WAIT)), request.finish_reason) == (2, "length")


def test_a_budget_below_one_page_is_refused(start):
    with pytest.raises(ValueError, match=f"kv_cache_bytes is {PAGE - 1}; expected at least {PAGE}, for a page"):
        start(kv_cache_bytes=PAGE - 1)


def test_a_generous_budget_is_not_allocated(start, model):
    engine = start(kv_cache_bytes=2**60, cache_bytes=2**60)
    assert engine.submit(prompt(20), max_new_tokens=3).result(WAIT) == stock_tokens(model, prompt(20), 3)


def test_requests_wait_for_memory_in_their_order_and_get_their_tokens(start, model):
    engine, seen, started = start(kv_cache_bytes=4 * PAGE, cache_bytes=0), [], []
    cases = [(prompt(length, length), count) for length, count in [(60, 12), (61, 9), (62, 7), (200, 5), (1, 2)]]

    def watch(index):
        held = PAGE * sum(len(claim.block_table) for claim in engine._worker.tables.claims.values())
        seen.append((held, engine.status()))
        started.extend({index} - set(started))

    engine.pause()
    requests = [
        engine.submit(token_ids, max_new_tokens=count, on_token=lambda _, index=index: watch(index))
        for index, (token_ids, count) in enumerate(cases)
    ]
    engine.resume()
    assert [request.result(WAIT) for request in requests] == [stock_tokens(model, *case) for case in cases]
    assert all(0 < held <= status.kv_cache_bytes <= 4 * PAGE for held, status in seen)
    assert seen[0][1].active == 3  # although their limits add up to more than the budget
    assert started == [0, 1, 2, 3, 4]
    status = engine.status()
    assert (status.kv_cache_bytes, status.read_tokens) == (0, sum(len(token_ids) for token_ids, _ in cases))


def test_a_cancelled_request_gives_its_memory_to_the_next(start, model):
    engine, gate = start(kv_cache_bytes=3 * PAGE), Gate()
    first = engine.submit(prompt(100), max_new_tokens=50, on_token=gate)
    second = engine.submit(prompt(100, seed=1), max_new_tokens=3)
    gate.wait()
    assert (engine.status().queued, engine.status().kv_cache_bytes) == (1, 2 * PAGE)
    first.cancel()
    gate.open()
    assert second.result(WAIT) == stock_tokens(model, prompt(100, seed=1), 3)
    next(iter(engine.submit([1], max_new_tokens=190)))
    engine.close(cancel=True)
    assert engine.status().kv_cache_bytes == 0


def cached_pages(cache):
    return {page for entry in cache._entries.values() for page in entry.pages}


def test_prompts_share_the_full_pages_of_their_start_and_copy_only_the_last(start, model, monkeypatch):
    copies, copy = [], Cache.copy_page
    monkeypatch.setattr(Cache, "copy_page", lambda *call: copies.append(call[1]) or copy(*call))
    engine = start(frozen=True)
    prompts = [[*prompt(140), index, *prompt(9, seed=index)] for index in range(3)]
    requests = submit_together(engine, prompts, max_new_tokens=3)
    assert [request.result(WAIT) for request in requests] == [stock_tokens(model, each, 3) for each in prompts]
    assert (cached_pages(engine._worker.cache), copies) == ({0, 1, 2, 3, 4}, [2, 2])


def test_the_prefix_cache_counts_a_page_until_its_last_user_is_evicted(start, model):
    engine, history = start(frozen=True, cache_bytes=4 * PAGE), []
    for turn in range(7):
        history = (history if turn != 4 else []) + prompt(30, seed=turn)
        request = engine.submit(history, max_new_tokens=2)
        assert request.result(WAIT) == stock_tokens(model, history, 2)
        history += request.tokens
        cache = engine._worker.cache
        states = sum(cache._state_bytes + len(key) for key in cache._keys)
        assert states + PAGE * len(cached_pages(cache)) == engine.status().cache_bytes <= 4 * PAGE
    assert engine.status().cache_hits == 5
    before = engine.status().cache_bytes
    engine.submit(prompt(150, seed=9) * 3, max_new_tokens=2).result(WAIT)  # too long to keep, so it evicts nothing
    assert engine.status().cache_bytes == before


def test_a_request_goes_on_from_pages_that_the_cache_has_let_go(start, model):
    engine, gate, turn = start(frozen=True), Gate(), prompt(130) + prompt(5, seed=1)
    engine.submit(prompt(130), max_new_tokens=0).result(WAIT)
    request = engine.submit(turn, max_new_tokens=8, on_token=gate)
    gate.wait()
    engine.clear_cache()
    other = engine.submit(prompt(200, seed=2), max_new_tokens=1)  # it would take any page that was freed
    gate.open()
    assert (request.result(WAIT), request.cached_tokens) == (stock_tokens(model, turn, 8), 130)
    assert other.result(WAIT) == stock_tokens(model, prompt(200, seed=2), 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernels", "portable"])
def test_nan_in_the_rest_of_a_page_is_never_read(start, model, dtype):
    """It gets there in a copy of a last page, or in a page that is used again."""
    clean = [token for token in prompt(30) if token != 9]
    expected = [stock_tokens(model.to(dtype), each, 4) for each in ([*clean, 1, 2], clean[:5])]
    model.get_input_embeddings().weight.data[9] = math.nan
    engine = start(frozen=True, max_batch=1)
    engine.submit(clean, max_new_tokens=0).result(WAIT)
    for token_ids, tokens in zip(([*clean, 1, 2], clean[:5]), expected, strict=True):
        assert isinstance(engine.submit([*clean, *[9] * 20]).exception(WAIT), FloatingPointError)
        engine.clear_cache(keep=clean)
        assert engine.submit(token_ids, max_new_tokens=4).result(WAIT) == tokens


def test_the_lowest_free_page_goes_first():
    cache = Cache([CacheSpec({}, {"k": TensorSpec((1,), torch.int32)})], 0, torch.device("cpu"))
    pool = PagePool(cache)
    pool.most = 5
    assert [pool.allocate() for _ in range(4)] == [0, 1, 2, 3]
    pool.release([3, 1, 2])
    assert [pool.allocate() for _ in range(4)] == [1, 2, 3, 4]


@pytest.mark.parametrize("seed", range(4))
def test_in_any_order_of_events_all_end_within_the_budgets_and_read_their_own_tokens(seed):
    """Each page holds the token ids themselves, in place of their keys."""
    choices, spec = random.Random(seed), TensorSpec((PAGE_SIZE,), torch.int32)
    cache = Cache([CacheSpec({}, {"ids": spec})], 0, torch.device("cpu"))
    pool = PagePool(cache)
    tables, prefixes = BlockTables(pool, 9 * spec.bytes, 4, None), PrefixCache(24 * spec.bytes, 200, pool)
    running, ended, hits, waits = {}, 0, 0, 0

    def holds(pages, tokens):
        return cache.layers[0]["ids"][list(pages)].flatten()[: len(tokens)].tolist() == tokens

    def write(slot, tokens, start):
        table, ids = tables.claims[slot].block_table, cache.layers[0]["ids"].numpy()
        for position in range(start, len(tokens)):
            ids[table[position // PAGE_SIZE], position % PAGE_SIZE] = tokens[position]

    while ended < 60:
        tokens = np.frombuffer(choices.choice([SHARED, *prefixes._keys])[len(SHARED) :], np.int32)[:250].tolist()
        tokens += prompt(choices.randint(1, 70), choices.random())
        limit, slot = len(tokens) + choices.randint(1, 150), choices.randrange(4)
        if slot not in running and tables.admit(slot, len(tokens), limit):
            found = prefixes.longest_prefix(np.array(tokens, np.int32))
            prefixes.count_prompt(np.array(tokens, np.int32), found)
            tables.start(slot, *(() if found is None else (found.pages, found.length)))
            write(slot, tokens, 0 if found is None else found.length)
            running[slot], hits = (tokens, limit), hits + (found is not None)
        if not running:
            continue
        order = choices.sample(list(running), len(running))
        slot = next(slot for slot in order if tables.make_room(slot, len(running[slot][0])))  # one can always go on
        (tokens, limit), waits, start = running[slot], waits + (slot != order[0]), len(running[slot][0])
        tokens += prompt(min(choices.randint(1, 40), PAGE_SIZE - start % PAGE_SIZE, limit - start), choices.random())
        write(slot, tokens, start)
        if choices.random() < 0.4:
            pages, weight = tables.pages(slot, len(tokens)), choices.choice([0.25, 1, SHARED_WEIGHT])
            prefixes.store(np.array(tokens, np.int32), len(tokens), pages, lambda: (None, None), prefixes.epoch, weight)
        if choices.random() < 0.03:
            prefixes.clear(keep=np.array(tokens, np.int32))

        assert all(holds(tables.claims[slot].block_table, tokens) for slot, (tokens, _) in running.items())
        assert all(holds(each.pages, each.tokens.tolist()) for each in prefixes._entries.values())
        held = [page for claim in tables.claims.values() for page in claim.block_table]
        assert tables.bytes == len(held) * spec.bytes <= 9 * spec.bytes
        states = sum(200 + len(key) for key in prefixes._keys)
        assert prefixes.bytes == states + len(cached_pages(prefixes)) * spec.bytes <= prefixes.max_bytes
        references = Counter([*held, *cached_pages(prefixes)])
        assert pool._references == [references[page] for page in range(len(pool._references))]
        assert sorted([*pool._free, *references]) == list(range(len(pool._references)))
        if len(tokens) == limit:
            tables.release(slot)
            del running[slot]
            ended += 1
    assert hits > 10 and waits and len(pool._references) <= pool.most
