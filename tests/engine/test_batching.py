import pytest
import torch

from mamba2_npu import Engine
from mamba2_npu.decoder.cache import Cache

from .support import WAIT, Gate, alone, prompt, record_steps, submit_together, tiny_model


def test_the_tiny_model_remembers_the_start_of_a_long_prompt(model):
    """Otherwise a wrong state would go unseen by every test here."""
    tail = prompt(100)
    assert alone(model, prompt(40, seed=1) + tail, 6) != alone(model, prompt(40, seed=2) + tail, 6)


@pytest.mark.parametrize(("max_batch", "piece_length"), [(1, 256), (3, 7), (8, 64)])
def test_requests_of_any_length_get_their_lone_tokens(start, model, max_batch, piece_length):
    engine = start(max_batch=max_batch, piece_length=piece_length)
    cases = [(prompt(length, seed=length), 1 + length % 7) for length in (1, 2, 3, 70, 5, 33, 4, 16, 17, 9)]
    engine.pause()
    requests = [engine.submit(token_ids, max_new_tokens=count) for token_ids, count in cases]
    engine.resume()
    assert [request.result(WAIT) for request in requests] == [alone(model, *case) for case in cases]


def test_fp32_tokens_are_those_of_generate(start):
    model = tiny_model(torch.float32)
    prompts = [prompt(length, seed=length) for length in (3, 40, 11)]
    for token_ids, request in zip(prompts, submit_together(start(model), prompts, max_new_tokens=12), strict=True):
        expected = model.generate(torch.tensor([token_ids]), max_new_tokens=12)[0, len(token_ids) :]
        assert request.result(WAIT) == expected.tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_gives_the_tokens_of_generate_and_samples(start, dtype):
    model = tiny_model(dtype)
    engine = start(model)
    expected = model.generate(torch.tensor([prompt(20)]), max_new_tokens=6)[0, 20:].tolist()
    assert engine.submit(prompt(20), max_new_tokens=6).result(WAIT) == expected
    assert len(engine.submit(prompt(20), max_new_tokens=6, temperature=1).result(WAIT)) == 6


def test_a_request_joins_and_leaves_while_another_decodes(start, model, monkeypatch):
    steps, gate = record_steps(monkeypatch), Gate(at=2)
    engine = start()
    long = engine.submit(prompt(5), max_new_tokens=7, on_token=gate)
    gate.wait()
    short = engine.submit(prompt(3, seed=1), max_new_tokens=3)
    gate.open()
    assert long.result(WAIT) == alone(model, prompt(5), 7)
    assert short.result(WAIT) == alone(model, prompt(3, seed=1), 3)
    assert steps == [(0, [5]), (1, []), (1, [3]), (2, []), (2, []), (1, []), (1, [])]


def test_a_long_prompt_stalls_neither_decoding_nor_a_short_prompt(start, monkeypatch):
    steps, order = record_steps(monkeypatch), []
    engine = start(piece_length=16)
    engine.pause()
    long = engine.submit(prompt(100), max_new_tokens=1, on_done=order.append)
    short = engine.submit(prompt(4, seed=1), max_new_tokens=4, on_done=order.append)
    engine.close()
    assert order == [short, long]
    assert steps == [(0, [16]), (0, [4, 12]), *[(1, [16])] * 3, (0, [16]), (0, [8])]


def test_short_prompts_are_read_together_and_only_last_tokens_get_logits(start, model, monkeypatch):
    steps, projected = record_steps(monkeypatch), []
    model.lm_head.register_forward_hook(lambda _, inputs, __: projected.append(inputs[0].shape[:-1]))
    submit_together(start(), [prompt(length, seed=length) for length in (9, 12, 10)], max_new_tokens=2)[-1].result(WAIT)
    assert steps == [(0, [9, 12, 10]), (3, [])]
    assert projected == [(3,), (3,)]


def test_slots_are_allocated_once(start, monkeypatch):
    make, sizes = Cache.__init__, []
    monkeypatch.setattr(Cache, "__init__", lambda *call: sizes.append(call[2]) or make(*call))
    engine = start(max_batch=2)
    submit_together(engine, [prompt(4, seed) for seed in range(6)], max_new_tokens=2)
    engine.close()
    assert sizes == [2]


def test_a_stop_token_ends_the_answer_as_its_last_token(start, model):
    tokens = alone(model, prompt(6), 8)
    stop = tokens[4]
    expected = tokens[: tokens.index(stop) + 1]
    request = start().submit(prompt(6), max_new_tokens=8, stop_tokens={stop})
    assert (request.result(WAIT), request.finish_reason) == (expected, "stop")

    model.generation_config.eos_token_id = stop
    engine = start()
    assert engine.submit(prompt(6), max_new_tokens=8).result(WAIT) == expected
    request = engine.submit(prompt(6), max_new_tokens=8, stop_tokens=())
    assert (request.result(WAIT), request.finish_reason) == (tokens, "length")


def test_it_loads_a_checkpoint(start, model, tmp_path):
    model.save_pretrained(tmp_path)
    engine = start(tmp_path, device="cpu", dtype=torch.float64)
    assert engine.submit(prompt(9), max_new_tokens=5).result(WAIT) == alone(model, prompt(9), 5)


def test_it_runs_a_model_made_in_inference_mode():
    with torch.inference_mode():
        model = tiny_model()
        with Engine(model) as engine:
            assert engine.submit(prompt(20), max_new_tokens=4).result(WAIT) == alone(model, prompt(20), 4)
