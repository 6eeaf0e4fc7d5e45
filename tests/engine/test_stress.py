"""Many threads at once. Each one's choices are seeded; how they interleave is left to the machine."""

import gc
import queue
import random
import sys
import threading
from collections import Counter
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path

import einops
import pytest

from mamba2_npu import Engine

from .support import WAIT, alone, prompt, tiny_model

THREADS = 8
LONGEST_ANSWER = 5


class InjectedError(Exception):
    pass


def inject(*_):
    raise InjectedError


@pytest.fixture(scope="module")
def cases():
    """Prompts that share starts, or continue another's answer, with their lone tokens."""
    model = tiny_model()
    prompts = [prompt(shared) + prompt(own, seed=own) for shared in (0, 18, 36) for own in (1, 2, 3, 5, 8)]
    prompts += [each + alone(model, each, 3) + [7] for each in prompts[5:8]]
    return [(each, alone(model, each, LONGEST_ANSWER)) for each in prompts]


def break_at_random(model, share):
    """Fail after the first layer has advanced its states."""
    faults = random.Random(0)
    model.backbone.layers[1].mixer.in_proj.register_forward_pre_hook(
        lambda *_: inject() if faults.random() < share else None
    )


class Service:
    """An engine that any thread may replace, and every request that any of them accepted."""

    def __init__(self, model):
        self._start = partial(Engine, model, frozen=True, max_batch=5, max_queue=6, piece_length=24, cache_bytes=60_000)
        self._lock = threading.Lock()
        self.engines = [self._start()]
        self.accepted, self.endings = [], []

    def restart(self, cancel):
        with self._lock:
            old = self.engines[-1]
            self.engines.append(self._start())
        old.close(cancel=cancel)


def make_a_request(service, engine, case, choices):
    (token_ids, expected), count, streamed = case, choices.randint(1, LONGEST_ANSWER), []
    try:
        request = engine.submit(
            token_ids,
            max_new_tokens=count,
            on_token=inject if choices.random() < 0.08 else streamed.append,
            on_done=service.endings.append,
            block=choices.random() < 0.8,
        )
    except queue.Full:
        return
    except RuntimeError as error:
        assert "the engine is closed" in str(error)
        return
    service.accepted.append((request, expected[:count], streamed))
    action = choices.random()
    if action < 0.1:
        request.cancel()
    elif action < 0.25:
        with suppress(InjectedError, CancelledError):
            next(iter(request))
        request.cancel()
    elif action < 0.45:
        assert wait([request], WAIT).done
    elif action < 0.48:
        request.add_done_callback(inject)


def client(service, cases, seed):
    choices = random.Random(seed)
    for _ in range(120):
        engine = service.engines[-1]
        make_a_request(service, engine, choices.choice(cases), random.Random(choices.random()))
        action = choices.random()
        if action < 0.03:
            engine.pause()
            engine.resume()
        elif action < 0.04:
            engine.clear(active=choices.random() < 0.5)
        elif action < 0.05:
            engine.clear_cache()
        elif action < 0.07:
            service.restart(cancel=choices.random() < 0.5)
        status = engine.status()
        assert status.submitted == status.queued + status.active + status.completed + status.failed + status.cancelled
        assert status.queued <= 6 and status.active <= 5 and status.cache_bytes <= 60_000


@pytest.fixture
def eager_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("eager_thread_switches")
@pytest.mark.slow
def test_no_request_is_lost_doubled_or_wrong_amid_cancellations_faults_and_restarts(model, cases):
    break_at_random(model, 0.03)
    service = Service(model)
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(partial(client, service, cases), range(THREADS)))
    service.engines[-1].close()

    assert Counter(service.endings) == Counter(request for request, _, _ in service.accepted)
    for request, expected, streamed in service.accepted:
        assert request.tokens == expected[: len(request.tokens)]
        if request.finish_reason == "length":
            assert request.result(0) == streamed == expected
        elif not request.cancelled():
            assert isinstance(request.exception(0), InjectedError)
    reasons = Counter(request.finish_reason for request in service.endings)
    statuses = [engine.status() for engine in service.engines]
    for reason, field in (("length", "completed"), ("error", "failed"), ("cancelled", "cancelled")):
        assert reasons[reason] == sum(getattr(status, field) for status in statuses) > 20
    assert {status.state for status in statuses} == {"closed"}
    assert len(statuses) > 5 and sum(status.cache_hits for status in statuses) > 20


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


@pytest.mark.skipif(sys.platform != "linux", reason="reads resident memory from /proc")
@pytest.mark.slow
def test_memory_is_flat_over_10_000_requests(start, model):
    break_at_random(model, 0.02)
    engine = start(max_batch=64, max_queue=128, piece_length=1024, cache_bytes=200_000)

    def submit_some(seed):
        choices = random.Random(seed)
        # Long prompts are all different, so that the cache evicts all the time.
        prompts = (prompt(choices.choice([4, 4, 4, 17]), choices.random()) for _ in range(250))
        requests = [engine.submit(each, max_new_tokens=choices.randint(1, 2)) for each in prompts]
        for request in choices.sample(requests, 25):
            request.cancel()
        assert not wait(requests, WAIT).not_done

    usage = []
    with ThreadPoolExecutor(THREADS) as pool:
        for turn in range(5):
            list(pool.map(submit_some, range(turn * THREADS, (turn + 1) * THREADS)))
            if turn in (0, 4):
                engine.pause()
                for function in vars(einops.einops).values():  # it keeps its last 1,024 shapes, which timing decides
                    getattr(function, "cache_clear", lambda: None)()
                gc.collect()
                usage.append((sys.getallocatedblocks(), resident_bytes()))
                engine.resume()
    status = engine.status()
    assert status.completed + status.failed + status.cancelled == 10_000 and status.failed and status.cancelled
    (first_blocks, first_bytes), (last_blocks, last_bytes) = usage
    assert last_blocks - first_blocks < 2000  # one Python object kept for each request would make 8,000
    assert last_bytes - first_bytes < 16 * 2**20  # one state kept for each would make over 50 MiB
