import concurrent.futures
import gc
import threading
import time
import weakref

import pytest

from mamba2_npu import Engine
from mamba2_npu.engine import scheduler
from mamba2_npu.engine.runner import Runner

from .support import WAIT, Gate, alone, prompt, submit_together

ENDLESS = 10**9


def worker_thread():
    [thread] = [thread for thread in threading.enumerate() if thread.name == "mamba2-engine"]
    return thread


def test_status_counts_what_happened(start):
    engine, gate = start(max_batch=2), Gate(at=2)
    engine.pause()
    requests = [engine.submit(prompt(5, seed), max_new_tokens=4, on_token=None if seed else gate) for seed in range(4)]
    engine.submit(prompt(5), on_token=lambda _: 1 / 0)
    assert (engine.status().state, engine.status().queued) == ("paused", 5)
    engine.resume()
    gate.wait()
    status = engine.status()
    assert (status.state, status.queued, status.active) == ("running", 3, 2)
    requests[3].cancel()
    gate.open()
    engine.close()
    status = engine.status()
    assert (status.state, status.queued, status.active) == ("closed", 0, 0)
    assert (status.submitted, status.completed, status.failed, status.cancelled) == (5, 3, 1, 1)
    assert (status.read_tokens, status.generated_tokens, status.graph_batch_sizes) == (20, 13, ())
    assert status.tokens_per_second == 13 / status.busy_seconds


def test_pause_waits_for_the_step_and_resume_loses_nothing(engine, model):
    gate = Gate(at=2)
    request = engine.submit(prompt(5), max_new_tokens=6, on_token=gate)
    gate.wait()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pausing = pool.submit(engine.pause)
        while engine.status().state != "paused":
            time.sleep(0.001)
        assert not pausing.done()
        gate.open()
    assert not concurrent.futures.wait([request], timeout=0.05).done
    assert len(request.tokens) == 2
    engine.resume()
    assert request.result(WAIT) == alone(model, prompt(5), 6)


def test_clear_cancels_the_queue_and_on_request_the_rest(start, model):
    engine = start(max_batch=1)
    running, *queued = submit_together(engine, [prompt(5)] * 3, max_new_tokens=ENDLESS)
    next(iter(running))
    assert engine.clear() == 2
    assert all(request.cancelled() for request in queued) and not running.done()
    assert engine.clear(active=True) == 1 and running.cancelled()
    assert engine.submit(prompt(6), max_new_tokens=3).result(WAIT) == alone(model, prompt(6), 3)


def test_close_drains_even_when_paused(start, model):
    with start(max_batch=1) as engine:
        engine.pause()
        requests = [engine.submit(prompt(5), max_new_tokens=3) for _ in range(3)]
    assert [request.result(0) for request in requests] == [alone(model, prompt(5), 3)] * 3
    with pytest.raises(RuntimeError, match="the engine is closed"):
        engine.submit(prompt(5))
    engine.close()


@pytest.mark.parametrize("options", [{"cancel": True}, {"timeout": 0.02}])
def test_close_cancels_when_told_to_or_out_of_time(start, options):
    engine = start(max_batch=1)
    requests = submit_together(engine, [prompt(5)] * 3, max_new_tokens=ENDLESS)
    engine.close(**options)
    assert all(request.cancelled() for request in requests)
    assert engine.status().state == "closed"


def test_an_exception_in_the_with_block_cancels(start):
    with pytest.raises(KeyboardInterrupt), start() as engine:
        request = engine.submit(prompt(5), max_new_tokens=ENDLESS)
        raise KeyboardInterrupt
    assert request.cancelled() and engine.status().state == "closed"


def test_close_releases_a_blocked_submit(start):
    engine = start(max_queue=1)
    engine.pause()
    engine.submit(prompt(5))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(engine.submit, prompt(5))
        assert not concurrent.futures.wait([blocked], timeout=0.02).done
        engine.close(cancel=True)
        with pytest.raises(RuntimeError, match="the engine is closed"):
            blocked.result(WAIT)


def test_close_frees_the_slots_and_the_thread_though_failed_requests_are_kept(start, monkeypatch):
    step, tensors = Runner.step, []

    def fail_to_decode(runner, chunks, decodes, samplers):
        tensors[:] = [weakref.ref(tensor) for layer in runner.cache.layers for tensor in layer.values()]
        return 1 / 0 if decodes else step(runner, chunks, decodes)

    monkeypatch.setattr(Runner, "step", fail_to_decode)
    engine = start(max_batch=1)
    thread, failed = worker_thread(), engine.submit(prompt(20))
    assert isinstance(failed.exception(WAIT), ZeroDivisionError) and engine.status().cache_bytes
    assert all(tensor() is not None for tensor in tensors)
    engine.close()
    assert [tensor() for tensor in tensors] == [None] * 4
    assert engine.status().cache_bytes == 0 and not thread.is_alive()


def test_a_dropped_engine_finishes_its_requests_and_ends(model):
    engine = Engine(model)
    thread, request = worker_thread(), engine.submit(prompt(5), max_new_tokens=4)
    del engine
    gc.collect()
    assert request.result(WAIT) == alone(model, prompt(5), 4)
    thread.join(WAIT)
    assert not thread.is_alive()


def test_a_failure_at_the_start_is_raised_and_leaves_no_thread(start, monkeypatch):
    monkeypatch.setattr(Runner, "__init__", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        start()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_broken_scheduler_leaves_nobody_waiting(start, monkeypatch):
    monkeypatch.setattr(scheduler.Scheduler, "_choose_chunks", lambda _: 1 / 0)
    engine = start(max_batch=1)
    requests = submit_together(engine, [prompt(5)] * 3)
    assert [type(request.exception(WAIT)) for request in requests] == [ZeroDivisionError] * 3
    with pytest.raises(RuntimeError, match="the engine is closed"):
        engine.submit(prompt(5))


def test_a_thread_that_leaves_the_work_to_the_other_releases_its_idle_threads(start, monkeypatch):
    calls, gate, idle = [], Gate(), threading.Event()
    for name in ("engine", "request"):
        monkeypatch.setattr(f"mamba2_npu.engine.{name}.release_threads", lambda name=name: calls.append(name))
    engine = start()
    engine.resume()
    request = engine.submit([1], max_new_tokens=1, on_token=gate, on_done=lambda _: engine.submit([1]).cancel())
    gate.wait()
    with pytest.raises(concurrent.futures.TimeoutError):
        request.result(0.001)
    monkeypatch.setattr("mamba2_npu.engine.worker.release_threads", idle.set)
    gate.open()
    assert idle.wait(WAIT) and request.result(WAIT)
    assert calls == ["engine"] * 3 + ["request"]  # none for the callback's submit, or for a result that is there
