"""Drafts from Nemotron's mtp.* head on the simulated NPU."""

import pytest
import torch

from mamba2_npu import Engine, load_model
from mamba2_npu.engine import memory
from mamba2_npu.engine.head_runner import HeadRunner
from mamba2_npu.hf.mtp import read_mtp_head
from tests.ascend.standin import ledger
from tests.decoder.mtp import draft_logits, expected_logits, save_with_head
from tests.engine.drafting import ACROSS_A_PAGE, assert_the_head_changes_nothing
from tests.engine.support import WAIT, prompt

GREEDY = {"max_new_tokens": 14, "stop_tokens": (), "logprobs": 2}


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_its_logits_are_those_of_transformers_layers(quantize, tmp_path):
    model, head = save_with_head(tmp_path, hybrid_override_pattern="M*")
    loaded, text = load_model(tmp_path, device="npu", dtype="fp16", quantize=quantize), prompt(9)
    assert {weight.device.type for weight in read_mtp_head(loaded).state_dict().values()} == {"npu"}
    expected = expected_logits(model, head, text)
    errors = (draft_logits(loaded, text, decoded=1) - expected).abs().amax(1) / expected.abs().max()
    assert errors.median() < 0.03


def test_they_change_nothing_and_come_from_graphs(tmp_path, monkeypatch):
    save_with_head(tmp_path, often_right=True, hybrid_override_pattern="M*")
    model, draft, replays = load_model(tmp_path, device="npu", dtype="bf16"), HeadRunner.draft, []

    def counted(*args):
        before, result = ledger.count("replays"), draft(*args)
        replays.append(ledger.count("replays") - before)
        return result

    monkeypatch.setattr(HeadRunner, "draft", counted)
    prompts, settings = [prompt(ACROSS_A_PAGE + 3), prompt(3, 1)], [GREEDY, GREEDY | {"temperature": 1.5, "seed": 1}]
    with ledger.late():
        assert_the_head_changes_nothing(monkeypatch, model, prompts, settings, max_batch=2)
    assert set(replays) == {1}


def test_an_engine_starts_without_a_head_that_leaves_it_no_room(tmp_path, monkeypatch, caplog):
    save_with_head(tmp_path, hybrid_override_pattern="M*")
    model = load_model(tmp_path, device="npu", dtype=torch.float16)
    rooms = iter([2**30, 0])  # without the head, and with it
    monkeypatch.setattr(memory, "free_bytes", lambda device: next(rooms))
    with Engine(model, max_batch=1) as engine:
        assert len(engine.submit([1, 2], max_new_tokens=2, stop_tokens=()).result(WAIT)) == 2
    assert "no room for the checkpoint's mtp.* head" in caplog.text
