import asyncio
import concurrent.futures
import queue
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest
import torch
import transformers

from mamba2_npu import Engine

from .support import WAIT, Gate, alone, prompt, submit_together, tiny_model

ENDLESS = 10**9


def test_tokens_can_be_iterated_as_they_come_and_again_later(engine, model):
    gate, expected = Gate(at=2), alone(model, prompt(5), 6)
    request = engine.submit(prompt(5), max_new_tokens=6, on_token=gate)
    stream = iter(request)
    assert [next(stream), next(stream)] == expected[:2]
    assert request.running() and not request.done()
    gate.open()
    assert list(stream) == expected[2:]
    assert list(request) == request.result() == request.tokens == expected


def test_requests_can_be_awaited_and_iterated_in_asyncio(engine, model):
    async def main():
        requests = [engine.submit(prompt(5, seed), max_new_tokens=6) for seed in range(3)]
        return [[token async for token in requests[0]], *await asyncio.gather(*requests[1:])]

    assert asyncio.run(main()) == [alone(model, prompt(5, seed), 6) for seed in range(3)]


@pytest.mark.parametrize("iterate", [False, True])
def test_cancelling_an_asyncio_task_cancels_its_request(engine, iterate):
    request = engine.submit(prompt(5), max_new_tokens=ENDLESS)

    async def consume():
        return [token async for token in request] if iterate else await request

    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(consume(), 0.02)

    asyncio.run(main())
    assert request.cancelled()


def test_a_timeout_leaves_the_request_alive(engine, model):
    engine.pause()
    request = engine.submit(prompt(5), max_new_tokens=3)
    with pytest.raises(concurrent.futures.TimeoutError):
        request.result(timeout=0.01)
    engine.resume()
    assert request.result(WAIT) == alone(model, prompt(5), 3)


def test_cancelling_ends_a_request_at_once_and_frees_its_place(start, model):
    engine, gate, ended = start(max_batch=1, max_queue=1), Gate(at=3), []
    running = engine.submit(prompt(5), max_new_tokens=ENDLESS, on_token=gate, on_done=ended.append)
    gate.wait()
    queued = engine.submit(prompt(6), on_done=ended.append)
    assert queued.cancel() and running.cancel() and running.cancel()
    assert ended == [queued, running]
    assert concurrent.futures.wait(ended, timeout=0).done == {queued, running}
    later = engine.submit(prompt(7), max_new_tokens=3, block=False)
    gate.open()
    assert later.result(WAIT) == alone(model, prompt(7), 3)
    assert not later.cancel() and later.finish_reason == "length"

    seen = []
    with pytest.raises(CancelledError):
        seen.extend(running)
    assert seen == running.tokens == alone(model, prompt(5), 3)


def test_a_callback_added_after_the_end_is_called_at_once(engine):
    request, ended = engine.submit(prompt(5), max_new_tokens=1), []
    request.result(WAIT)
    request.add_done_callback(ended.append)
    assert ended == [request]


@pytest.mark.parametrize(
    "kind", [list, tuple, np.array, torch.tensor, lambda ids: torch.tensor([ids], dtype=torch.int32)]
)
def test_a_prompt_may_be_a_sequence_array_or_tensor(engine, model, kind):
    assert engine.submit(kind(prompt(5)), max_new_tokens=np.int64(2)).result(WAIT) == alone(model, prompt(5), 2)


def test_the_prompt_is_copied(engine, model):
    engine.pause()
    token_ids = np.array(prompt(5), np.int32)
    request = engine.submit(token_ids, max_new_tokens=4)
    token_ids[:] = 0
    engine.resume()
    assert request.result(WAIT) == alone(model, prompt(5), 4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"token_ids": []}, ValueError, "token_ids is empty"),
        ({"token_ids": "Hello"}, TypeError, "token_ids is text"),
        ({"token_ids": None}, TypeError, "token_ids is of type NoneType"),
        ({"token_ids": {1, 2}}, TypeError, "token_ids is of type set"),
        ({"token_ids": {"input_ids": [1]}}, TypeError, "token_ids is a mapping"),
        ({"token_ids": transformers.BatchEncoding({"input_ids": [1]})}, TypeError, "token_ids is a mapping"),
        ({"token_ids": [1, 64]}, ValueError, r"token_ids\[1\] is 64; expected a token id from 0 to 63"),
        ({"token_ids": [-100]}, ValueError, r"token_ids\[0\] is -100"),
        ({"token_ids": [2**32 + 1]}, ValueError, r"token_ids\[0\] is 4294967297"),
        ({"token_ids": torch.ones(2)}, TypeError, "expected integer token ids"),
        ({"token_ids": [True]}, TypeError, "holds bool values"),
        ({"token_ids": [[1], [2]]}, ValueError, r"shape \[2, 1\]"),
        ({"token_ids": [[1], [2, 3]]}, ValueError, "rows of different lengths"),
        ({"max_new_tokens": -1}, ValueError, "max_new_tokens is -1"),
        ({"max_new_tokens": 2.5}, TypeError, "max_new_tokens is 2.5"),
        ({"stop_tokens": ["\n"]}, TypeError, "stop_tokens holds"),
        ({"stop_tokens": [99]}, ValueError, r"stop_tokens\[0\] is 99"),
        ({"temperature": -1}, ValueError, "temperature is -1"),
        ({"temperature": float("nan")}, ValueError, "temperature is nan"),
        ({"temperature": "1"}, TypeError, "temperature is '1'"),
        ({"top_k": -1}, ValueError, "top_k is -1"),
        ({"top_p": 0}, ValueError, "top_p is 0"),
        ({"top_p": 1.5}, ValueError, "top_p is 1.5"),
        ({"seed": -1}, ValueError, "seed is -1"),
        ({"timeout": -1}, ValueError, "timeout is -1"),
        ({"on_token": 3}, TypeError, "on_token is 3"),
        ({"on_done": 3}, TypeError, "callback is 3"),
    ],
)
def test_a_bad_request_is_refused_at_submit(engine, arguments, error, message):
    with pytest.raises(error, match=message):
        engine.submit(**{"token_ids": [1]} | arguments)
    assert engine.status().submitted == 0


def test_a_bad_engine_is_refused(model, tmp_path):
    for name in ("max_batch", "max_queue", "piece_length"):
        with pytest.raises(ValueError, match=f"{name} is 0"):
            Engine(model, **{name: 0})
    with pytest.raises(ValueError, match="cache_bytes is -1"):
        Engine(model, cache_bytes=-1)
    with pytest.raises(ValueError, match="for loading a checkpoint"):
        Engine(model, device="cpu")
    with pytest.raises(TypeError, match="Mamba2Model; expected a mamba2_npu"):
        Engine(model.backbone)
    with pytest.raises(ValueError, match="weights are on meta"):
        Engine(tiny_model().to("meta"))
    with pytest.raises(OSError, match="missing"):
        Engine(tmp_path / "missing")


def test_a_full_queue_raises_or_blocks_as_the_caller_chooses(start, model):
    engine = start(max_queue=2)
    engine.pause()
    for _ in range(2):
        engine.submit(prompt(5), max_new_tokens=1)
    for choice in ({"block": False}, {"timeout": 0.01}):
        with pytest.raises(queue.Full, match="max_queue=2"):
            engine.submit(prompt(5), **choice)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(engine.submit, prompt(6), max_new_tokens=2)
        assert not concurrent.futures.wait([blocked], timeout=0.05).done
        engine.resume()
        assert blocked.result(WAIT).result(WAIT) == alone(model, prompt(6), 2)


def test_a_failure_in_the_model_reaches_only_the_requests_in_that_step(start, model):
    """One request decodes, one is prefilled and one waits its turn. The failure comes after a layer has advanced."""
    armed, error = threading.Event(), RuntimeError("out of memory")

    def fail_once(*_):
        if armed.is_set():
            armed.clear()
            raise error

    model.backbone.layers[1].mixer.in_proj.register_forward_pre_hook(fail_once)
    engine, gate = start(piece_length=8), Gate(at=2)
    decoding = engine.submit(prompt(5), max_new_tokens=6, on_token=gate)
    gate.wait()
    reading, spared = (engine.submit(prompt(30, seed), max_new_tokens=6) for seed in (0, 1))
    armed.set()
    gate.open()
    for failed in (decoding, reading):
        assert failed.exception(WAIT) is error and failed.finish_reason == "error"
        with pytest.raises(RuntimeError, match="out of memory"):
            list(failed)
    assert spared.result(WAIT) == alone(model, prompt(30, 1), 6)
    for length in (5, 30):
        assert engine.submit(prompt(length), max_new_tokens=6).result(WAIT) == alone(model, prompt(length), 6)


def test_a_row_that_turns_nan_fails_alone_and_leaves_its_slot_clean(start, model):
    clean, count = [1, 2, 3], 4
    expected = alone(model, clean, count)
    poison = min(set(range(4, 64)) - set(expected))
    with torch.no_grad():
        model.backbone.embeddings.weight[poison] = torch.nan
    engine = start(max_batch=2)
    spoiled, *others = submit_together(engine, [[1, poison], clean, clean], max_new_tokens=count)
    with pytest.raises(FloatingPointError, match="new token 1 are not finite"):
        spoiled.result(WAIT)
    assert [request.result(WAIT) for request in others] == [expected, expected]


def raising(error):
    def callback(_):
        raise error

    return callback


@pytest.mark.parametrize("error", [KeyError("mine"), SystemExit(3), StopIteration()])
def test_a_failing_callback_reaches_its_request_and_no_other(engine, model, error, caplog):
    ended = []
    engine.pause()
    streaming = engine.submit(prompt(5), on_token=raising(error))
    completing = engine.submit(prompt(5), max_new_tokens=2, on_done=raising(error))
    completing.add_done_callback(ended.append)
    neighbour = engine.submit(prompt(5), max_new_tokens=4)
    engine.resume()
    assert neighbour.result(WAIT) == alone(model, prompt(5), 4)
    reached = streaming.exception()
    assert reached is error if isinstance(error, KeyError) else reached.__cause__ is error
    assert (completing.result(), completing.callback_errors) == (neighbour.result()[:2], [error])
    assert ended == [completing]
    assert "completion callback failed" in caplog.text


def test_a_callback_that_would_deadlock_the_worker_gets_an_error(start):
    engine = start(max_batch=1, max_queue=1)
    gate = Gate()
    first = engine.submit(prompt(5), max_new_tokens=1, on_token=gate)
    gate.wait()
    second = engine.submit(prompt(5), max_new_tokens=1)
    for callback in (lambda _: second.result(), lambda _: list(second), lambda _: engine.submit([1])):
        first.add_done_callback(callback)
    gate.open()
    assert second.result(WAIT) == first.result()
    assert [type(error) for error in first.callback_errors] == [RuntimeError, RuntimeError, queue.Full]


def test_a_callback_may_submit_pause_and_close(engine, model):
    follow_ups = queue.Queue()

    def go_on(request):
        follow_ups.put(engine.submit(prompt(5) + request.result(), max_new_tokens=2))
        engine.pause()
        engine.close()

    first = engine.submit(prompt(5), max_new_tokens=2, on_done=go_on)
    assert first.result(WAIT) + follow_ups.get(timeout=WAIT).result(WAIT) == alone(model, prompt(5), 4)
