"""One load reads one commit, the cache stands in for the hub, and a failure of the network is called one."""

import json
import shutil
import time

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

from mamba2_npu import Mamba2ForCausalLM, load_model, load_tokenizer
from mamba2_npu.cli import main
from mamba2_npu.hf.checkpoints.hub import find_commit, list_files
from mamba2_npu.hf.loading import byte_tokenizer
from tests.closeness import assert_close
from tests.quantization.models import float_model

from .mock_hub import Hub
from .test_adapters import IDS, adapt

FAILURES = {"down": (503, ""), "limit": (429, ""), "gated": (403, "GatedRepo"), "private": (401, "RepoNotFound")}
FAILURES |= {"hangs up": (0, "")}
LOADS = {
    "ours": ("tied", Mamba2ForCausalLM.from_pretrained),
    "hybrid": ("bamba", load_model),
    "quantising": ("bamba", lambda name: load_model(name, quantize="int8")),
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        for api in (transformers.utils.hub.hf_api(), huggingface_hub.hf_api.api):
            monkeypatch.setattr(api, "endpoint", server.url)
        server.waits = []
        monkeypatch.setattr(time, "sleep", server.waits.append)
        yield server
        server.shutdown()


def saved(folder, name="tied", value=None, **config):
    model = float_model(name, **config)
    for parameter in model.parameters() if value else ():
        parameter.data.fill_(value)
    model.save_pretrained(folder, max_shard_size="40KB")
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("moves_after", [pytest.param("config.json", marks=pytest.mark.slow), "model-00001-of"])
@pytest.mark.parametrize(("name", "load"), LOADS.values(), ids=LOADS)
def test_a_branch_that_moves_during_a_load_gives_one_commit(hub, tmp_path, name, load, moves_after):
    hub.push("me/m", saved(tmp_path / "old", name, 1))
    new = saved(tmp_path / "new", name, 2)
    hub.after_download = lambda file: file.startswith(moves_after) and hub.push("me/m", new)
    assert {round(weight[:].flatten()[0].item()) for weight in load("me/m").parameters()} == {1}
    assert len(hub.commits) > 1


@pytest.mark.slow
def test_a_command_takes_model_and_tokenizer_from_one_commit(hub, tmp_path):
    hub.push("me/m", saved(tmp_path / "old", value=1, vocab_size=257))
    new = saved(tmp_path / "new", value=2, vocab_size=257)
    hub.after_download = lambda file: file == "tokenizer.json" and hub.push("me/m", new)
    assert main(["quantize", "me/m", str(tmp_path / "out")]) == 0
    assert load_model(tmp_path / "out").backbone.norm_f.weight[0] == 1 and len(hub.commits) > 1


@pytest.mark.parametrize(("name", "load"), LOADS.values(), ids=LOADS)
def test_the_cache_opens_at_once_whatever_the_hub_answers(hub, tmp_path, name, load):
    hub.push("me/m", saved(tmp_path / "m", name))
    expected = load("me/m")(IDS).logits
    load_tokenizer("me/m")
    shutil.rmtree(tmp_path / "cache/models--me--m/.no_exist")  # as in a cache that `hf download` has filled
    for hub.status, hub.error_code in FAILURES.values():
        hub.requests.clear()
        assert torch.equal(load("me/m")(IDS).logits, expected)
        assert load_tokenizer("me/m").encode("a") == [97]
        assert (hub.requests, hub.waits) == (["/me/m/resolve/main/config.json"] * 2, [])


def test_a_cached_model_follows_its_branch_and_then_stays_there(hub, tmp_path):
    for value in (1, 2):
        hub.push("me/m", saved(tmp_path / "m", value=value))
        assert load_model("me/m").backbone.norm_f.weight[0] == value
    hub.status = 503
    assert load_model("me/m").backbone.norm_f.weight[0] == 2
    assert "config.json" in list_files("me/m", {"revision": find_commit("me/m", {})})


@pytest.mark.parametrize("load", [load_model, load_tokenizer, Mamba2ForCausalLM.from_pretrained])
def test_each_failure_is_called_by_its_name(hub, tmp_path, load):
    with pytest.raises(FileNotFoundError, match="nor a model on the hub"):
        load("me/m")
    hub.push("me/m", saved(tmp_path / "m"))
    with pytest.raises(RevisionNotFoundError):
        load("me/m", revision="v9")
    hub.status, hub.error_code = FAILURES["gated"]
    with pytest.raises(GatedRepoError):
        load("me/m")
    for hub.status, cause in ((503, "503"), (429, "429"), (0, "disconnected")):
        hub.error_code = ""
        with pytest.raises(ConnectionError, match=f"(?s)could not be reached or refused: .*{cause}"):
            load("me/m")


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["model-00002-of-*", "model.safetensors.index.json", "config.json"])
@pytest.mark.parametrize(("name", "load"), list(LOADS.values())[:2], ids=list(LOADS)[:2])
def test_a_file_that_the_cache_lacks_is_not_called_missing(hub, tmp_path, name, load, lost):
    hub.push("me/m", saved(tmp_path / "m", name))
    load("me/m")
    next(tmp_path.glob(f"cache/*/snapshots/*/{lost}")).unlink()
    hub.status = 503
    with pytest.raises(ConnectionError, match=f"(?s)the cache lacks {lost[:11]}.*503"):
        load("me/m")


def test_a_hub_that_fails_in_the_middle_of_a_load(hub, tmp_path):
    hub.push("me/m", saved(tmp_path / "m", "bamba"))
    hub.after_download = lambda file: file.startswith("model-00001") and setattr(hub, "status", 503)
    with pytest.raises(ConnectionError, match=r"(?s)the cache lacks model-00002.*503"):
        load_model("me/m")


@pytest.mark.slow
def test_an_adapter_stays_on_the_commit_of_its_base(hub, tmp_path):
    commit = hub.push("me/base", saved(tmp_path / "old"))
    expected = adapt(load_model("me/base"), tmp_path / "adapter")
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_bytes())
    assert (config["base_model_name_or_path"], config["revision"]) == ("me/base", commit)
    hub.push("me/adapter", tmp_path / "adapter")
    hub.push("me/base", saved(tmp_path / "new"))
    hub.push("me/copy", tmp_path / "old")
    for options in ({}, {"base": tmp_path / "old"}, {"base": "me/copy"}):
        assert_close(load_model("me/adapter", **options)(IDS).logits, expected)
    hub.push("me/copy", tmp_path / "new")
    for base in (tmp_path / "new", "me/copy"):
        with pytest.raises(ValueError, match="holds other weights"):
            load_model("me/adapter", base=base)
    hub.status = 503
    assert_close(load_model("me/adapter")(IDS).logits, expected)
    assert hub.waits == []
