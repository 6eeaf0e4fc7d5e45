"""What earlier releases stored opens whole. Their own code wrote `stored/v1` and `stored/v2`, which must not change."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from mamba2_npu import Engine, Mamba2ForCausalLM, load_model
from mamba2_npu.hf import Mamba2Cache
from tests.closeness import assert_close

FOLDER = Path(__file__).parent / "stored" / "v1"
EXPECTED = load_file(FOLDER / "expected.safetensors")
IDS = EXPECTED["input_ids"]
V2 = FOLDER.with_name("v2")
V2_EXPECTED = load_file(V2 / "expected.safetensors")
V2_IDS = V2_EXPECTED.pop("input_ids")


@pytest.mark.parametrize("load", [load_model, Mamba2ForCausalLM.from_pretrained])
@pytest.mark.parametrize(("name", "logits"), [("model", "logits"), ("adapter", "adapter_logits")])
def test_a_model_and_an_adapter(load, name, logits, monkeypatch):
    monkeypatch.chdir(FOLDER)  # the adapter names its base by a relative path
    assert_close(load(name).cpu()(IDS).logits, EXPECTED[logits])


@pytest.mark.parametrize(("load", "name"), [(Mamba2Cache.load, "cache.safetensors"), (torch.load, "cache.pt")])
def test_a_cache(load, name):
    model, cache = load_model(FOLDER / "model", device="cpu"), load(FOLDER / name)
    assert cache.get_seq_length() == 5
    assert_close(model(IDS[:, 5:], cache=cache).logits, EXPECTED["logits"][:, 5:])


def test_states():
    model = load_model(FOLDER / "model", device="cpu")
    hidden, _ = model.backbone.read(IDS[:, 5:], torch.load(FOLDER / "states.pt"))
    assert_close(model.lm_head(hidden), EXPECTED["logits"][:, 5:])


def assert_near(actual, expected, name):
    """The integer kernels round their inputs to 16 bits, and random attention amplifies that."""
    assert_close(actual, expected, times=25 if name in ("mamba2-int8", "mamba2-int4", "adapter") else 250)


@pytest.mark.parametrize("name", V2_EXPECTED)
@torch.no_grad()
def test_a_quantised_model_or_its_adapter(name, monkeypatch):
    monkeypatch.chdir(V2)
    assert_near(load_model(name, device="cpu")(V2_IDS).logits, V2_EXPECTED[name], name)


@pytest.mark.parametrize("name", V2_EXPECTED)
def test_the_engine_runs_a_quantised_model_or_its_adapter(name, monkeypatch):
    monkeypatch.chdir(V2)
    ids, expected = V2_IDS[0].tolist(), V2_EXPECTED[name][0].log_softmax(-1)

    def follow_the_stored_tokens(tokens, scores):
        return torch.where(torch.arange(scores.shape[-1]) == [*ids, 1][tokens.shape[-1]], scores, -torch.inf)

    with Engine(name, device="cpu") as engine:
        options = {"logits_processor": follow_the_stored_tokens, "logprobs": 5, "prompt_logprobs": 5}
        request = engine.submit(ids[:4], max_new_tokens=5, **options)
        assert request.result(60) == [*ids[4:], 1]
    for reported, row in zip(request.prompt_logprobs[1:] + request.logprobs, expected, strict=True):
        found = reported.top | {reported.token: reported.logprob}
        assert_near(torch.tensor(list(found.values())), row[list(found)], name)
