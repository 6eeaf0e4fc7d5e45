"""Published formats by their names on the hub, which is a mock on loopback."""

import pytest
import torch

from mamba2_npu import load_model, load_tokenizer
from tests.finetune.runs import sentences, train, write_jsonl
from tests.hf.test_hub import hub  # noqa: F401
from tests.quantization.models import float_model

from .checks import assert_same_logits
from .llama_cpp import Kind, write_model
from .publishers import edit_json, publish

# ruff: noqa: F811 (the fixture's name is that of an argument too)


def downloads(hub):
    names = []
    hub.after_download = names.append
    return names


def test_a_gguf_file_by_its_type_or_its_name(hub, tmp_path):
    (folder := tmp_path / "files").mkdir()
    small, large = (float_model(vocab_size=257) for _ in range(2))
    write_model(small, folder / "m-Q4_0.gguf", lambda name: Kind.Q4_0)
    write_model(large, folder / "m-Q8_0.gguf", split_max_tensors=12)
    hub.push("me/bare", folder)
    (folder / "config.json").write_text('{"model_type": "bamba"}')  # as many such repositories have
    hub.push("me/m", folder)
    fetched = downloads(hub)
    assert_same_logits(load_model("me/m:q4_0"), small)
    assert [name for name in fetched if name.endswith(".gguf")] == ["m-Q4_0.gguf"]
    for status in (None, 503):
        hub.status = status
        for name in ("me/m:Q8_0", "hf.co/me/m:Q8_0", "me/m/m-Q8_0-00002-of-00002.gguf"):
            assert_same_logits(load_model(name), large)
        assert load_tokenizer("me/m:Q4_0").encode("a") == [97]
    for name in ("me/m/other.gguf", "me/m:Q6_K"):
        hub.status = 503
        with pytest.raises(ConnectionError):
            load_model(name)
        hub.status = None
        with pytest.raises(FileNotFoundError, match=r"no file other|0 GGUF models"):
            load_model(name)
    with pytest.raises(ValueError, match=r"2 GGUF models; name one as me/bare/FILE"):
        load_model("me/bare")
    with pytest.raises(FileNotFoundError, match="a GGUF file in it is opened by its own name"):
        load_model("me/m")


def test_a_repository_with_one_gguf_file(hub, tmp_path):
    (folder := tmp_path / "files").mkdir()
    write_model(expected := float_model("bamba", vocab_size=257), folder / "m.gguf")
    hub.push("me/m", folder)
    for status in (None, 503):
        hub.status = status
        assert_same_logits(load_model("me/m"), expected)
        assert load_tokenizer("me/m").encode("a") == [97]


@pytest.mark.parametrize("family", ["tied", "bamba"])
def test_modelopts_settings_are_fetched_and_other_formats_weights_are_not(family, hub, tmp_path):
    expected = publish(tmp_path, family, "nvfp4", modelopt=True)
    hub.push("me/nvfp4", tmp_path / "published")
    assert_same_logits(load_model("me/nvfp4"), expected)
    edit_json(tmp_path / "published/hf_quant_config.json", quantization={"quant_algo": "W4A8_AWQ"})
    hub.push("me/awq", tmp_path / "published")
    fetched = downloads(hub)
    with pytest.raises(ValueError, match="ModelOpt's W4A8_AWQ"):
        load_model("me/awq")
    assert "model.safetensors" not in fetched


@pytest.mark.slow
def test_an_adapter_finds_its_gguf_base_after_the_branch_has_moved(hub, tmp_path):
    (folder := tmp_path / "files").mkdir()
    write_model(float_model(vocab_size=257), folder / "m-Q8_0.gguf")
    hub.push("me/m", folder)
    corpus = write_jsonl(tmp_path / "corpus.jsonl", ({"text": text} for text in sentences(20)))
    held_out = write_jsonl(tmp_path / "new.jsonl", [{"text": "state"}])
    results = train(corpus, tmp_path / "run", model="me/m:Q8_0", lora={"r": 2}, eval_data=held_out, max_steps=2)
    write_model(float_model(vocab_size=257), folder / "m-Q8_0.gguf")
    hub.push("me/m", folder)
    ids = torch.tensor([[*b"state", 256]])
    assert load_model(tmp_path / "run")(ids, labels=ids).loss.item() == pytest.approx(results["loss_after"], rel=1e-3)
