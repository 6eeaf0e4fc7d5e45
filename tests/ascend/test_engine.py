"""The engine on the simulated NPU, where its decode step is captured and replayed."""

import copy
import threading

import pytest
import torch

from mamba2_npu import Engine, Mamba2ForCausalLM
from mamba2_npu.decoder import cache
from mamba2_npu.decoder.decoder import Decoder
from mamba2_npu.engine import graphs as engine_graphs
from tests.ascend.standin import ledger
from tests.ascend.standin.launches import recording
from tests.engine.support import WAIT, alone, hybrid, prompt, record_steps, stock_tokens, submit_together, tiny_model


@pytest.fixture
def on_cpu():
    return tiny_model(torch.float32)


def on_npu(model, backend="ascend", device="npu:0"):
    twin = Mamba2ForCausalLM(copy.deepcopy(model.config), backend=backend)
    twin.load_state_dict(model.state_dict())
    return twin.to(device)


@pytest.mark.parametrize(("backend", "device"), [("ascend", "npu:0"), ("ascend", "npu:1"), ("portable", "npu:0")])
def test_replayed_steps_give_the_cpus_tokens_as_requests_come_and_go(on_cpu, backend, device, monkeypatch):
    """Batches with gaps between their slots, and an idle row. A step that also prefills has no graph."""
    model = on_npu(on_cpu, backend, device)
    steps = record_steps(monkeypatch)
    cases = [(prompt(3), 9), (prompt(2, 1), 4), (prompt(4, 2), 6), (prompt(1, 3), 2), (prompt(35, 4), 3)]
    with Engine(model, frozen=True, max_batch=4, piece_length=16) as engine:
        assert engine.status().graph_batch_sizes == (1, 2, 4)
        replays = ledger.count("replays")
        engine.pause()
        requests = [engine.submit(token_ids, max_new_tokens=count) for token_ids, count in cases]
        engine.resume()
        assert [request.result(WAIT) for request in requests] == [alone(on_cpu, *case) for case in cases]
    decoded = [decodes for decodes, prompts in steps if not prompts]
    assert ledger.count("replays") - replays == len(decoded) and decoded == [4, 3, 2, 1, 1]


def test_a_seed_and_a_cached_prefix_give_the_cpus_tokens(on_cpu):
    def conversation(model):
        with Engine(model, frozen=True, max_batch=1) as engine:
            answer = engine.submit(prompt(20), max_new_tokens=4, temperature=1, top_p=0.9, seed=1).result(WAIT)
            turn = engine.submit([*prompt(20), *answer, 5], max_new_tokens=3)
            return answer, turn.result(WAIT), turn.cached_tokens

    expected = conversation(on_cpu)
    assert conversation(on_npu(on_cpu)) == expected and expected[2] == 23


def test_a_weight_replaced_during_a_pause_is_captured_again_and_states_are_kept(on_cpu):
    def across_a_change(model):
        with Engine(model, max_batch=2) as engine:
            engine.pause()
            request = engine.submit(prompt(5), max_new_tokens=6)
            engine.submit([1], max_new_tokens=2, on_done=lambda _: (engine.pause(), paused.set()))
            paused = threading.Event()
            engine.resume()
            assert paused.wait(WAIT)
            engine.pause()
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().flip(0))
            engine.resume()
        return request.result(0)

    model, unchanged = on_npu(on_cpu), alone(on_cpu, prompt(5), 6)
    assert across_a_change(model) == across_a_change(on_cpu) != unchanged


@pytest.mark.parametrize("graphs", [False, True])
def test_it_runs_without_graphs_when_told_to_or_when_the_step_cannot_be_captured(on_cpu, graphs, caplog, monkeypatch):
    model, seen, logits = on_npu(on_cpu), [], Decoder.logits
    monkeypatch.setattr(Decoder, "logits", lambda *call: seen.append(call[1].max().item()) or logits(*call))
    with Engine(model, max_batch=2, graphs=graphs) as engine:
        assert engine.status().graph_batch_sizes == ()
        requests = submit_together(engine, [prompt(3), prompt(4, 1)], max_new_tokens=3)
    assert [request.result(0) for request in requests] == [alone(on_cpu, each, 3) for each in (prompt(3), prompt(4, 1))]
    assert ("cannot be captured" in caplog.text) == graphs


@pytest.mark.parametrize("family", ["falcon_h1", "zamba2"])
def test_a_hybrid_gives_the_cpus_tokens_and_its_layers_read_nothing_back(family):
    on_cpu, prompts = hybrid(family), [prompt(3), prompt(2, 1), prompt(20, 2)]
    model, expected = copy.deepcopy(on_cpu).to("npu:0"), [stock_tokens(on_cpu, each, 3) for each in prompts]
    turn = [*prompts[2], *expected[2], 5]
    expected.append(stock_tokens(on_cpu, turn, 3))
    with Engine(model, frozen=True, max_batch=3, piece_length=16) as engine:
        requests = submit_together(engine, prompts, max_new_tokens=3, logprobs=2, presence_penalty=1e-6)
        assert [request.result(WAIT) for request in requests] == expected[:3]
        with recording() as launches:
            request = engine.submit(turn, max_new_tokens=3)
            assert (request.result(WAIT), request.cached_tokens) == (expected[3], 22)
        assert sum(launch.reads_back for launch in launches) == 3
        assert engine.status().graph_batch_sizes == (1, 3)


def test_a_hybrids_graphs_follow_idle_rows_wider_tables_and_pages_that_move(monkeypatch):
    """The first request holds page 0, which the idle rows' tables name, and decodes across the end of that page."""
    monkeypatch.setattr(cache, "_FIRST_DEVICE_PAGES", 3)
    monkeypatch.setattr(engine_graphs, "_LEAST_DEVICE_WIDTH", 1)
    on_cpu, steps = hybrid("falcon_h1"), record_steps(monkeypatch)
    model, prompts = copy.deepcopy(on_cpu).to("npu:0"), [prompt(cache.PAGE_SIZE - 2), prompt(2, 1), prompt(3, 2)]
    with Engine(model, frozen=True, max_batch=4) as engine:
        replays = ledger.count("replays")
        requests = submit_together(engine, prompts, max_new_tokens=5)
        assert [request.result(WAIT) for request in requests] == [stock_tokens(on_cpu, each, 5) for each in prompts]
    assert ledger.count("replays") - replays == 4 and [decodes for decodes, _ in steps] == [0, 3, 3, 3, 3]


def test_a_16_bit_hybrids_replays_on_our_attention_kernels_give_the_cpus_logprobs():
    def logprobs(model):
        with Engine(model, frozen=True, max_batch=4) as engine:
            prompts = [prompt(cache.PAGE_SIZE - 1), prompt(2, 1), prompt(3, 2)]
            requests = submit_together(engine, prompts, max_new_tokens=3, logprobs=0, logit_bias={5: 99})
            found = [each.logprob for request in requests if request.result(WAIT) for each in request.logprobs]
            return found, engine.status().graph_batch_sizes

    on_cpu = hybrid("falcon_h1", head_dim=16).half()
    with recording() as launches:
        found, sizes = logprobs(copy.deepcopy(on_cpu).to("npu:0"))
    assert found == pytest.approx(logprobs(on_cpu)[0], abs=0.03) and sizes == (4,)
    assert {"attention_decode_fp16", "attention_prefill_fp16"} <= {launch.name for launch in launches}


def test_close_returns_the_devices_memory(on_cpu):
    model, allocated = on_npu(on_cpu), []
    for _ in range(2):  # the first engine also loads the kernels
        with Engine(model, max_batch=2) as engine:
            engine.submit(prompt(20), max_new_tokens=2).result(WAIT)
            in_use = torch.npu.memory_allocated()
        torch.npu.synchronize()
        allocated.append(torch.npu.memory_allocated())
    assert allocated[1] == allocated[0] < in_use
