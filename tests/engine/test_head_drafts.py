"""Drafts from Nemotron's mtp.* head change nothing, are the head's own guesses, and stop where they lose time."""

import pytest
import torch

from mamba2_npu import Engine, load_model
from mamba2_npu.decoder import cache
from mamba2_npu.engine import engine as engine_module
from mamba2_npu.engine import head_drafts, memory, speculation
from mamba2_npu.engine.head_drafts import HeadDrafts
from mamba2_npu.engine.head_runner import HeadRunner
from mamba2_npu.engine.lookup import Lookup
from mamba2_npu.engine.runner import Runner
from tests.decoder.mtp import expected_drafts, save_with_head

from .drafting import ACROSS_A_PAGE, assert_the_head_changes_nothing, only_the_head_drafts
from .support import WAIT, prompt

PROMPTS = [prompt(ACROSS_A_PAGE), prompt(1, 1), prompt(20, 2)]
GREEDY = {"max_new_tokens": 40, "stop_tokens": (), "logprobs": 2}
SETTINGS = [GREEDY, GREEDY | {"temperature": 0.1, "seed": 1}, GREEDY | {"max_new_tokens": 9, "presence_penalty": 0.1}]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """By whether the head is often right: the folder, its model and its head."""
    folders = {often_right: tmp_path_factory.mktemp("head") for often_right in (False, True)}
    return {often_right: (folder, *save_with_head(folder, often_right)) for often_right, folder in folders.items()}


@pytest.fixture
def made(monkeypatch):
    """Each text for which the head has drafted, with those drafts."""
    found, drafts = [], HeadDrafts.drafts

    def noted(self, counts):
        result = drafts(self, counts)
        found.extend(([*job.prompt.tolist(), *job.generated], each) for job, each in result[0].items())
        return result

    monkeypatch.setattr(HeadDrafts, "drafts", noted)
    return found


@pytest.mark.parametrize(
    ("loading", "options"),
    [({}, {}), ({"quantize": "int8"}, {"piece_length": 16}), ({"dtype": "bf16"}, {"graphs": False})],
)
def test_they_change_nothing(checkpoints, loading, options, monkeypatch):
    model = load_model(checkpoints[True][0], **loading)
    status = assert_the_head_changes_nothing(monkeypatch, model, PROMPTS, SETTINGS, **options)
    assert status.accepted_tokens > status.generated_tokens / 3


@pytest.mark.parametrize("often_right", [False, True])
def test_they_are_the_heads_guesses_from_the_whole_text(checkpoints, often_right, made, monkeypatch):
    """Through chunks, moving pages, steps without drafts, and prefixes that prompts and answers have left."""
    folder, model, head = checkpoints[often_right]
    only_the_head_drafts(monkeypatch)
    monkeypatch.setattr(cache, "_FIRST_CPU_BYTES", 1)
    monkeypatch.setattr(HeadDrafts, "chance", lambda self, job, depth: float(not 9 < len(job.generated) < 46))
    with Engine(folder, piece_length=24) as engine:
        requests = [engine.submit(each, max_new_tokens=55, stop_tokens=()) for each in PROMPTS[:2]]
        first, second = (request.result(WAIT) for request in requests)
        for text in ([*PROMPTS[0], *first, 5, 6], [*PROMPTS[0], 7], PROMPTS[0]):
            (request := engine.submit(text, max_new_tokens=8, stop_tokens=())).result(WAIT)
            assert request.cached_tokens >= ACROSS_A_PAGE
    assert len(second) == 55 and len(made) > 10 and max(len(drafts) for _, drafts in made) == 4
    for text, drafts in made:
        assert drafts == expected_drafts(model, head, text, len(drafts))


def timed(monkeypatch, head_cost):
    """A step takes a second, whatever its rows, and a pass of the head takes `head_cost`."""
    now, draft, end_step = [0.0], HeadRunner.draft, speculation.Speculation.end_step

    def after(seconds, function):
        return lambda *args: now.append(now.pop() + seconds) or function(*args)

    only_the_head_drafts(monkeypatch)
    for module in (head_drafts, speculation):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    monkeypatch.setattr(HeadRunner, "draft", after(head_cost, draft))
    monkeypatch.setattr(speculation.Speculation, "end_step", after(1, end_step))
    return now


@pytest.mark.parametrize(
    ("often_right", "head_cost", "least", "most"), [(True, 0.15, 1.3, 5), (True, 3, 0.95, 1), (False, 0.15, 0.97, 1.02)]
)
def test_a_head_that_is_wrong_or_slow_is_given_up(checkpoints, often_right, head_cost, least, most, monkeypatch):
    now = timed(monkeypatch, head_cost)
    with Engine(checkpoints[often_right][0]) as engine:
        engine.submit(PROMPTS[2], max_new_tokens=301, stop_tokens=()).result(WAIT)
    assert least < 300 / now[0] < most


def test_the_text_drafts_where_it_is_surer(checkpoints, made, monkeypatch):
    chance = Lookup.chance
    only_the_head_drafts(monkeypatch)
    monkeypatch.setattr(Lookup, "chance", chance)
    with Engine(checkpoints[False][0]) as engine:
        engine.submit([5] * 40, max_new_tokens=60, logit_bias={5: 99}).result(WAIT)
        assert engine.status().accepted_tokens > 40 and not made


def test_without_speculation_the_head_is_not_read(checkpoints, monkeypatch):
    monkeypatch.setattr(engine_module, "read_mtp_head", None)
    with Engine(checkpoints[True][0], speculate=False) as engine:
        assert len(engine.submit(torch.tensor([1]), max_new_tokens=3, stop_tokens=()).result(WAIT)) == 3


def test_a_hook_sees_no_pass_of_the_head(checkpoints):
    model, calls = load_model(checkpoints[True][0]), []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: calls.append(ids[0].tolist()))
    for speculate in (False, True):
        with Engine(model, speculate=speculate) as engine:
            engine.submit(PROMPTS[2], max_new_tokens=3, stop_tokens=()).result(WAIT)
    assert len(calls) == 6 and calls[:3] == calls[3:]


@pytest.mark.parametrize(("pages", "is_given", "has_head"), [(1, True, False), (3, True, False), (3, False, True)])
def test_the_head_never_shortens_the_longest_request(checkpoints, pages, is_given, has_head, made, monkeypatch, caplog):
    only_the_head_drafts(monkeypatch)
    model = load_model(checkpoints[True][0])
    size = pages * Runner(model, 1, False).cache.page_bytes
    monkeypatch.setattr(memory, "DEFAULT_KV_CACHE_BYTES", size)
    with Engine(model, kv_cache_bytes=size if is_given else None) as engine:
        assert engine.max_length == pages * cache.PAGE_SIZE
        assert len(engine.submit(prompt(engine.max_length - 12), max_new_tokens=12, stop_tokens=()).result(WAIT)) == 12
    assert bool(made) == has_head == ("no room for the checkpoint's mtp.* head" not in caplog.text)
