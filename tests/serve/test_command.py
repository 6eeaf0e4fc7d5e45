"""The command's flags, up to the answers: adapters, keys, pages and defaults."""

import signal
import sys

import pytest
import uvicorn
from starlette.testclient import TestClient

from mamba2_npu import cli, load_model
from mamba2_npu.hf.loading import byte_tokenizer
from tests.decoder.test_adapters import adapted
from tests.engine.drafting import drafts_are_free
from tests.engine.support import alone
from tests.finetune.runs import sentences, train, write_jsonl

from .conftest import HELLO, seeded_model
from .templates import tokenizer_for


@pytest.fixture
def base(tmp_path):
    seeded_model().save_pretrained(tmp_path / "base")
    tokenizer_for("granite").save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def command(base, monkeypatch):
    """Runs the command, with `use(client)` in place of listening."""
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "setswitchinterval", lambda _: None)

    def run(*flags, use=None):
        monkeypatch.setattr(
            uvicorn.Server, "run", lambda server, _: use(TestClient(server.config.app, "http://localhost"))
        )
        return cli.main(["serve", str(base), "--port=0", "--device=cpu", "--served-model-name=base", *flags])

    return run


@pytest.mark.slow
def test_the_model_field_chooses_the_adapter_and_its_chat_template(base, command, tmp_path):
    data = write_jsonl(tmp_path / "train.jsonl", [{"text": text} for text in sentences(8)])
    train(data, tmp_path / "ours", model=base, lora={"r": 2}, max_steps=2, learning_rate=0.3)
    adapted(load_model(base, device="cpu"), target_modules=["in_proj"]).save_pretrained(tmp_path / "pefts")
    tokenizer_for("nemotron_3").save_pretrained(tmp_path / "pefts")
    names, answers = ["base", "ours", "pefts"], []

    def use(client):
        cards = client.get("/v1/models").json()["data"]
        assert [(card["id"], card.get("parent")) for card in cards] == list(
            zip(names, [None, "base", "base"], strict=True)
        )
        assert client.get("/v1/models/ours").json() == cards[1]
        assert client.post("/v1/completions", json={"model": "other", "prompt": "a"}).status_code == 404
        for name in names:
            fields = {"model": name, "messages": HELLO, "max_tokens": 4, "temperature": 0, "logprobs": True}
            answers.append(client.post("/v1/chat/completions", json=fields).json())

    assert command(*(f"--adapter={name}={tmp_path / name}" for name in names[1:]), use=use) == 0
    for name, family, answer in zip(names, ["granite", "granite", "nemotron_3"], answers, strict=True):
        ids = tokenizer_for(family).apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
        assert (answer["model"], answer["usage"]["prompt_tokens"]) == (name, len(ids))
        assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        said = [each["bytes"][0] for each in answer["choices"][0]["logprobs"]["content"]]
        assert said == alone(load_model(tmp_path / name, device="cpu"), ids, 4)
    assert answers[0]["choices"] != answers[1]["choices"]


def test_the_command_refuses_a_name_twice_another_vocabulary_and_another_base(base, command, tmp_path, capsys):
    def refusal(*names):
        assert command(*(f"--adapter={name}={tmp_path / 'a'}" for name in names)) == 1
        return capsys.readouterr().err

    adapted(load_model(base, device="cpu"), target_modules=["in_proj"]).save_pretrained(tmp_path / "a")
    assert "a name of their own" in refusal("a", "a") and "a name of their own" in refusal("base")
    other = seeded_model()
    other.lm_head.weight.data += 1
    other.save_pretrained(base)
    assert "holds other weights" in refusal("a")
    byte_tokenizer().save_pretrained(tmp_path / "a")
    assert "has other tokens than the server's" in refusal("a")


def test_the_flags_reach_the_requests(base, command):
    tokenizer, answers = tokenizer_for("nemotron_3"), []
    tokenizer.save_pretrained(base)

    def use(client):
        for key, fields in [("a", {}), ("b", {"chat_template_kwargs": {"enable_thinking": True}})]:
            headers = {"authorization": f"Bearer {key}", "origin": "http://localhost:3000"}
            fields |= {"messages": HELLO, "max_tokens": 4, "logprobs": True}
            answers.append(client.post("/v1/chat/completions", json=fields, headers=headers).json())

    flags = ["--api-key=a", "--api-key=b", "--allow-origin=http://localhost:3000", "--no-thinking", "--temperature=0"]
    assert command(*flags, use=use) == 0
    for thinks, answer in zip((False, True), answers, strict=True):
        ids = tokenizer.apply_chat_template(
            HELLO, add_generation_prompt=True, enable_thinking=thinks, return_dict=False
        )
        assert answer["usage"]["prompt_tokens"] == len(ids)
        assert [each["bytes"][0] for each in answer["choices"][0]["logprobs"]["content"]] == alone(
            seeded_model(), ids, 4
        )


@pytest.mark.parametrize("flags", [[], ["--no-speculate"]])
def test_it_speculates_unless_told_not_to(command, monkeypatch, flags):
    def use(client):
        client.post("/v1/completions", json={"prompt": "a" * 9, "max_tokens": 9, "logit_bias": {"97": 100}})
        assert ("mamba2_npu_accepted_tokens_total 0.0" in client.get("/metrics").text) == bool(flags)

    drafts_are_free(monkeypatch)
    assert command("--dtype=float32", *flags, use=use) == 0


def test_no_request_waits_for_the_grammars_vocabulary(command, monkeypatch):
    def use(client):
        monkeypatch.delattr("llguidance.hf.from_tokenizer")
        answer = client.post("/v1/completions", json={"prompt": "a", "guided_choice": ["yes"]}).json()
        assert answer["choices"][0]["text"] == "yes"

    assert command(use=use) == 0
