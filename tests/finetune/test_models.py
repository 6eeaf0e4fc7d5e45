"""Routed experts, quantized bases, new hybrids and hub models."""

import json
import shutil

import huggingface_hub
import pytest
import torch
import transformers

from mamba2_npu.finetune.job import Interrupted
from mamba2_npu.hf.loading import byte_tokenizer, load_model

from .runs import assert_same_weights, signal_during_step, train, weights, write_jsonl
from .test_chat import PLAIN

ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2}
NEMOTRON = ATTENTION | {"model_type": "nemotron_h", "hidden_size": 64, "hybrid_override_pattern": "M*", "head_dim": 32}
NEMOTRON |= {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1, "ssm_state_size": 8}
WITH_EXPERTS = {
    "nemotron_h": NEMOTRON
    | {"hybrid_override_pattern": "M*E", "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    | {"moe_shared_expert_intermediate_size": 8, "n_group": 1, "topk_group": 1},
    "granite": ATTENTION
    | {
        "model_type": "granitemoehybrid",
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "layer_types": ["mamba", "attention"],
    }
    | {"mamba_n_heads": 4, "mamba_d_state": 8, "num_local_experts": 4, "intermediate_size": 8}
    | {"shared_intermediate_size": 8},
}
IDS = torch.tensor([list(b"state space model")])


def save(keys, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**keys, vocab_size=257)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def assert_reloads(folder, results, corpus, tmp_path):
    again = train(corpus, tmp_path / "again", model=folder, lora={"r": 2}, max_steps=1)
    assert again["loss_before"] == pytest.approx(results["loss_after"], rel=1e-5)
    assert results["loss_after"] < results["loss_before"]


@pytest.mark.parametrize("family", ["nemotron_h", pytest.param("granite", marks=pytest.mark.slow)])
def test_default_lora_trains_routed_experts_and_lists_what_it_leaves(corpus, tmp_path, capsys, family):
    base = save(WITH_EXPERTS[family], tmp_path / "base")
    results = train(corpus, tmp_path / "run", model=base, lora={"r": 2}, merge=True, max_steps=3)
    lines = {line.split()[0].strip(","): line for line in reversed(capsys.readouterr().out.splitlines()) if line}
    assert "A_log" in lines["Frozen"] and ".experts" not in lines["Frozen"]
    before, after = load_model(base).state_dict(), load_model(tmp_path / "run/merged").state_dict()
    experts = [name for name in before if ".experts." in name]
    assert experts and not any(torch.equal(before[name], after[name]) for name in experts)
    assert_reloads(tmp_path / "run", results, corpus, tmp_path)


def test_experts_that_peft_cannot_adapt_are_named(corpus, tmp_path, capsys):
    base = save(WITH_EXPERTS["nemotron_h"], tmp_path / "base")
    train(corpus, tmp_path / "run", model=base, lora={"r": 2, "lora_dropout": 0.1}, max_steps=1)
    assert "leaves out the routed experts, 1 x experts.up_proj, 1 x experts.down_proj" in capsys.readouterr().out


def test_named_tokens_can_be_trained(corpus, trained, tmp_path):
    train(corpus, tmp_path, model=trained, lora={"r": 2, "trainable_token_indices": [97, 101]}, merge=True)
    name = "backbone.embeddings.weight"
    assert (weights(tmp_path / "merged")[name] != weights(trained)[name]).any(1).nonzero().flatten().tolist() == [
        97,
        101,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hybrid", "mamba2"])
@pytest.mark.usefixtures("avx512_bf16")
def test_lora_on_a_4_bit_base(corpus, tmp_path, kind):
    mamba2 = {"model_type": "mamba2", "hidden_size": 64, "num_hidden_layers": 1, "num_heads": 2, "n_groups": 1}
    full = save(NEMOTRON if kind == "hybrid" else mamba2, tmp_path / "full")
    four_bit = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = tmp_path / "base"
    auto = transformers.AutoModelForCausalLM
    auto.from_pretrained(full, quantization_config=four_bit, device_map="cpu").save_pretrained(base)
    byte_tokenizer().save_pretrained(base)
    for keys, message in (({}, "needs lora"), ({"lora": {}, "merge": True}, "cannot use merge")):
        with pytest.raises(ValueError, match=f"is quantized, so the run {message}"):
            train(corpus, tmp_path / "run", model=base, **keys)
    held_out = write_jsonl(tmp_path / "new.jsonl", [{"text": "state space model"}])
    results = train(corpus, tmp_path / "run", model=base, lora={"r": 2}, eval_data=held_out)
    assert results["loss_after"] < results["loss_before"] - 0.05
    ids = torch.tensor([[*b"state space model", 256]])
    assert load_model(tmp_path / "run")(ids, labels=ids).loss.item() == pytest.approx(results["loss_after"], rel=1e-4)


@pytest.mark.parametrize(
    "keys",
    [
        {"model_type": "mamba"},
        {"model_type": "falcon_mamba", "mixer_rms_eps": 1e-6},
        {"model_type": "jamba", "intermediate_size": 8, **ATTENTION},
    ],
    ids=lambda keys: keys["model_type"],
)
def test_mamba_1_is_refused_by_name(corpus, tmp_path, keys):
    keys = keys | {"hidden_size": 8, "num_hidden_layers": 1}
    base = save(keys, tmp_path / "base")
    for start in ({"model": base}, {"architecture": base / "config.json"}, {"architecture": keys}):
        with pytest.raises(ValueError, match="Mamba-1 checkpoint"):
            train(corpus, tmp_path / "run", **start)


def test_a_hybrid_trains_from_a_config(corpus, tmp_path):
    with pytest.raises(ValueError, match="unknown key 'hidden_sise'"):
        train(corpus, tmp_path / "keys", architecture=NEMOTRON | {"hidden_sise": 8})
    results = train(corpus, tmp_path / "keys", architecture=NEMOTRON)
    assert results["loss_after"] < results["loss_before"] - 0.5
    assert type(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "keys")).__name__ == "NemotronHForCausalLM"
    train(corpus, tmp_path / "file", architecture=tmp_path / "keys/config.json")
    assert_same_weights(tmp_path / "file", tmp_path / "keys")


def test_a_hub_model_stays_at_the_commit_that_the_run_started_on(corpus, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, old, new = tmp_path / "hub/models--some--model", "a" * 40, "b" * 40
    for commit, step in ((old, 1), (new, 5)):
        shutil.copytree(trained / f"checkpoint-{step}", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(old)
    options = {"model": "some/model", "lora": {"r": 2}, "max_steps": 3}
    train(corpus, tmp_path / "unbroken", **options)
    expected = load_model(tmp_path / "unbroken")(IDS).logits
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        signal_during_step(patch, 1)
        train(corpus, tmp_path / "run", **options)
    (repository / "refs/main").write_text(new)
    with pytest.raises(FileExistsError, match=f"revision was {old} and is now {new}"):
        train(corpus, tmp_path / "run", revision=new, **options)
    train(corpus, tmp_path / "run", **options)
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
    assert json.loads((tmp_path / "run/adapter_config.json").read_bytes())["revision"] == old
    torch.testing.assert_close(load_model(tmp_path / "run")(IDS).logits, expected)


@pytest.mark.slow
def test_adapters_on_experts_and_new_tokens_resume_exactly(tmp_path, monkeypatch):
    (tmp_path / "chat.jinja").write_text(PLAIN)
    options = {"model": save(WITH_EXPERTS["nemotron_h"], tmp_path / "base"), "chat_template": tmp_path / "chat.jinja"}
    options |= {"lora": {"r": 2}, "max_steps": 3, "max_length": 128, "warmup_steps": 0, "precision": "bf16"}
    train("builtin:sample-chats", tmp_path / "unbroken", **options)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        signal_during_step(patch, 2)
        train("builtin:sample-chats", tmp_path / "broken", **options)
    train("builtin:sample-chats", tmp_path / "broken", **options)
    assert_same_weights(tmp_path / "broken", tmp_path / "unbroken")
    assert sum("trainable_tokens" in name for name in weights(tmp_path / "broken")) == 2
