import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mamba2_npu.decoder.cache import Cache
from mamba2_npu.engine.pages import PagePool
from mamba2_npu.engine.prefix_cache import SHARED, PrefixCache, shared_length

from .support import WAIT, Gate, alone, hybrid, prompt, submit_together


@pytest.fixture
def engine(start):
    return start(frozen=True, max_batch=4)


def spared(engine, model, token_ids, count=5):
    """How many of the prompt's tokens were not read. The answer must be the lone run's."""
    before = engine.status().read_tokens
    request = engine.submit(token_ids, max_new_tokens=count)
    assert request.result(WAIT) == alone(model, token_ids, count)
    assert engine.status().read_tokens - before == len(token_ids) - request.cached_tokens
    return request.cached_tokens


def test_a_repeated_or_extended_prompt_reads_only_its_new_tokens(engine, model):
    assert spared(engine, model, prompt(40)) == 0
    assert spared(engine, model, prompt(40)) == 40
    assert spared(engine, model, prompt(40) + prompt(3, seed=1)) == 40
    assert spared(engine, model, prompt(40)) == 40  # the hits left the state as it was
    status = engine.status()
    assert (status.cache_hits, status.cache_misses, status.cached_tokens) == (3, 1, 120)


def test_a_next_turn_starts_at_the_last_token_of_the_answer(engine, model):
    history = []
    for turn in range(3):
        question = history + prompt(20, seed=turn)
        assert spared(engine, model, question) == max(len(history) - 1, 0)
        history = question + alone(model, question, 5)


@pytest.mark.parametrize(
    ("system", "question", "second_hit"), [(50, 5, 0), (200, 10, 178), (200, 40, 0), (300, 40, 212)]
)
def test_a_system_prompt_is_found_inside_longer_prompts(engine, model, system, question, second_hit):
    """The second prompt starts from a likely fork, if there is one, and shows where the shared part ends."""
    prompts = [[*prompt(system), index, *prompt(question - 1, seed=index)] for index in range(4)]
    assert [spared(engine, model, each, count=3) for each in prompts] == [0, second_hit, system, system]


def test_prompts_that_arrive_together_read_their_shared_start_once(start, model):
    engine = start(piece_length=32)
    prompts = [[*prompt(90), index, *prompt(19, seed=index)] for index in (0, 1, 2, 0)]
    requests = submit_together(engine, prompts, max_new_tokens=4)
    assert [request.result(WAIT) for request in requests] == [alone(model, each, 4) for each in prompts]
    assert [request.cached_tokens for request in requests] == [0, 90, 90, 110]
    assert engine.status().read_tokens == 90 + 3 * 20


def test_a_prompt_that_waits_for_a_cancelled_one_goes_on_by_itself(start, model):
    engine, gate = start(piece_length=8), Gate(at=3)
    engine.pause()
    engine.submit([1], max_new_tokens=3, on_token=gate)
    leader, follower = submit_together(engine, [prompt(90), prompt(91)], max_new_tokens=4)
    gate.wait()
    assert leader.cancel()
    gate.open()
    assert follower.result(WAIT) == alone(model, prompt(91), 4)


def test_the_cache_keeps_to_its_bytes_and_keeps_the_prefix_in_use(start, model):
    probe = start()
    probe.submit(prompt(20), max_new_tokens=1).result(WAIT)
    one = probe.status().cache_bytes
    assert one > sum(tensor.nbytes for layer in model.backbone.init_states(1) for tensor in layer)

    engine = start(frozen=True, cache_bytes=4 * one)
    assert [spared(engine, model, prompt(20), count=1) for _ in range(2)] == [0, 20]
    for seed in range(1, 9):
        spared(engine, model, prompt(20, seed), count=1)
        assert engine.status().cache_bytes <= 4 * one
    assert [spared(engine, model, prompt(20, seed), count=1) for seed in (0, 8, 1)] == [20, 20, 0]


def prefilled(engine, token_ids):
    request = engine.submit(token_ids, max_new_tokens=4, stop_tokens=())
    request.result(WAIT)
    return len(token_ids) - request.cached_tokens


def with_room_for(start, model, states, tokens):
    """A frozen engine whose cache holds that many states of `tokens` each, and the pages of two of them."""
    probe = start(model)._worker.cache
    pages = 2 * probe._pool.pages_for(tokens) * probe._pool.page_bytes
    return start(model, frozen=True, cache_bytes=pages + states * (probe._state_bytes + 4 * tokens))


@pytest.mark.parametrize(("states", "one_offs"), [(2, 0), (5, 0), (8, 2)])
def test_two_chats_that_fit_together_both_stay(start, states, one_offs):
    """As with a template that drops the reasoning, each turn diverges just before the end of the last prompt."""
    model = hybrid("nemotron_h", max_position_embeddings=2048, ssm_state_size=512)
    engine, counts = with_room_for(start, model, states, 1500), []
    chats = [prompt(1200, seed) for seed in range(2)]
    for turn in range(4):
        for chat in chats:
            chat += prompt(30, seed=10 + turn)
            counts.append(prefilled(engine, [*chat, 1, 2]))
            chat += prompt(40, seed=20 + turn)
            for index in range(one_offs):
                prefilled(engine, prompt(200, seed=f"{len(counts)} {index}"))
    assert counts[:2] == [1232] * 2 and max(counts[2:]) < 400


def test_a_system_prompt_outlasts_the_prompts_that_it_starts_and_longer_ones(start, model):
    engine, counts = with_room_for(start, model, 3, 400), []
    for index in range(8):
        counts.append(prefilled(engine, [*prompt(200), index, *prompt(19, seed=index)]))
        prefilled(engine, prompt(300, seed=10 + index))
    assert max(counts[3:]) <= 32


def test_long_prefixes_give_way_to_short_ones_once_they_are_no_longer_used(start, model):
    engine = with_room_for(start, model, 2, 400)
    for seed in (1, 1, 2, 2):
        prefilled(engine, prompt(390, seed))
    counts = [prefilled(engine, prompt(30, seed)) for _ in range(10) for seed in (3, 4)]
    assert (counts[:4], counts[-2:]) == ([30] * 4, [0, 0])


def test_a_new_conversation_gets_into_a_cache_that_is_full_of_longer_ones(start, model):
    engine = with_room_for(start, model, 2, 400)
    for seed in (1, 1, 2, 2):
        prefilled(engine, prompt(390, seed))
    assert [prefilled(engine, prompt(length)) for length in (30, 50)] == [30, 20]


def test_a_state_that_cannot_be_saved_fails_its_request_and_leaves_no_entry(engine, model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Cache, "save_slot", lambda *_: 1 / 0)
        assert isinstance(engine.submit(prompt(40)).exception(WAIT), ZeroDivisionError)
    assert (engine.status().cache_bytes, spared(engine, model, prompt(40))) == (0, 0)


@pytest.mark.parametrize("cache_bytes", [0, 100])
def test_a_cache_too_small_for_a_state_is_off(start, model, cache_bytes):
    engine = start(cache_bytes=cache_bytes)
    requests = submit_together(engine, [prompt(40)] * 2, max_new_tokens=3)
    assert [request.result(WAIT) for request in requests] == [alone(model, prompt(40), 3)] * 2
    assert (engine.status().cache_hits, engine.status().cache_bytes) == (0, 0)


def test_clear_cache_forgets_prefixes(engine, model):
    spared(engine, model, prompt(40))
    engine.clear_cache()
    assert engine.status().cache_bytes == 0
    assert spared(engine, model, prompt(40)) == 0


short_sequences = st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=6).map(
    lambda ids: np.array(ids, np.int32)
)


@settings(max_examples=100)
@given(st.lists(short_sequences, max_size=30), short_sequences, st.sampled_from([160, 500, 10**6]))
def test_lookups_agree_with_a_scan_of_every_entry(offered, wanted, max_bytes):
    cache = PrefixCache(max_bytes, 1, PagePool(Cache([], 0, torch.device("cpu"))))
    for tokens in offered:
        cache.store(tokens, len(tokens), (), lambda: (None, None), cache.epoch)
        assert cache.bytes == sum(1 + len(key) for key in cache._keys) <= max_bytes
    assert max_bytes < 10**6 or set(cache._keys) == {SHARED + tokens.tobytes() for tokens in offered}
    for key, entry in cache._entries.items():
        shorter = [other for other in cache._keys if other != key and key.startswith(other)]
        assert (entry.parent and entry.parent.key) == max(shorter, default=None)
    stored = [entry.tokens for entry in cache._entries.values()]
    prefixes = [len(tokens) for tokens in stored if np.array_equal(wanted[: len(tokens)], tokens)]
    found = cache.longest_prefix(wanted)
    assert (found and found.length) == max(prefixes, default=None)
    assert cache.longest_shared(wanted) == max((shared_length(wanted, tokens) for tokens in stored), default=0)
