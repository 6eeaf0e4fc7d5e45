"""Runs that commit 3670008 (format 1) and release 0.2.0 stopped at step 2 resume to the results that those reached."""

import json
import shutil
from pathlib import Path

import pytest

from mamba2_npu import load_model
from mamba2_npu.cli import main

from .runs import assert_same_weights, contents, losses, signal_during_step

STORED = Path(__file__).parents[1] / "stored/v1/runs"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "runs"))


def assert_resumes(name, capsys, *flags, tolerance=1e-5):
    assert main(["finetune", f"{name}.yaml", *flags]) == 0
    assert f"Resuming from {name}/checkpoint-2" in capsys.readouterr().out
    # CPUs round differently. Losing the optimiser's state or the random state moves the weights by over 1e-3.
    assert_same_weights(name, f"{name}-resumed", tolerance)
    for key in ("loss", "grad_norm", "learning_rate", "eval_loss"):
        assert losses(name, key) == pytest.approx(losses(f"{name}-resumed", key), rel=tolerance)


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_stored_run_resumes(name, capsys):
    assert_resumes(name, capsys)
    assert load_model(name).config.hidden_size == 4


@pytest.mark.parametrize(("name", "tolerance"), [("full", 1e-5), ("lora", 5e-4)])  # the adapter's base is quantised
def test_a_run_of_release_0_2_resumes(name, tolerance, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED.parents[1] / "v2", tmp_path / "v2"))
    assert_resumes(name, capsys, tolerance=tolerance)
    assert load_model(name).can_generate()


def test_it_resumes_under_the_long_name_of_its_precision(capsys):
    assert_resumes("full", capsys, "--precision", "float32")


def test_it_resumes_without_fsdp_options_that_are_now_refused(capsys):
    manifest = json.loads(Path("full/run.json").read_bytes())
    manifest["identity"]["trainer"]["fsdp_config"] = {"activation_checkpointing": True}
    Path("full/run.json").write_text(json.dumps(manifest))
    assert_resumes("full", capsys)


def test_it_is_not_resumed_without_its_optimizer(capsys):
    Path("full/checkpoint-2/optimizer.pt").unlink()
    assert main(["finetune", "full.yaml"]) == 1
    assert "checkpoint-2 is incomplete: optimizer.pt is missing" in capsys.readouterr().err


def test_its_old_checkpoint_is_still_pruned(capsys):
    assert_resumes("lora", capsys, "--save-steps", "3", "--keep-checkpoints", "1")
    assert [path.name for path in Path("lora").glob("checkpoint-*")] == ["checkpoint-6"]


def test_an_old_checkpoint_that_the_user_added_to_is_kept(capsys):
    Path("lora/checkpoint-2/notes.txt").touch()
    assert_resumes("lora", capsys, "--save-steps", "3", "--keep-checkpoints", "1")
    assert sorted(path.name for path in Path("lora").glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-6"]


def test_it_resumes_without_its_tokens(capsys):
    shutil.rmtree("full/.mamba2-npu-scratch")
    assert_resumes("full", capsys)


def test_it_can_be_stopped_again(capsys, monkeypatch):
    with monkeypatch.context() as patch:
        signal_during_step(patch, 4)
        assert main(["finetune", "lora.yaml"]) == 130
    assert main(["finetune", "lora.yaml"]) == 0
    assert "Resuming from lora/checkpoint-4" in capsys.readouterr().out
    assert_same_weights("lora", "lora-resumed", 1e-5)


def test_another_recipe_leaves_it_as_it_is(capsys):
    before = contents("full")
    assert main(["finetune", "full.yaml", "--seed", "1"]) == 1
    assert "holds another run" in capsys.readouterr().err and contents("full") == before


def test_its_merged_model_is_not_merged_again(capsys):
    assert_resumes("lora", capsys)
    load_model("lora").save_pretrained("lora/merged")  # format 1 did not record that
    before = contents("lora/merged")
    assert main(["finetune", "lora.yaml", "--merge"]) == 0
    assert contents("lora/merged") == before


def test_it_resumes_on_a_folder_with_files_that_are_now_skipped(capsys):
    Path("data").mkdir()
    Path("corpus.txt").rename("data/LICENSE.txt")
    assert_resumes("full", capsys, "--data", "data")


def test_it_resumes_without_a_split_that_had_no_effect(capsys):
    manifest = json.loads(Path("full/run.json").read_bytes())
    manifest["identity"]["dataset_split"] = "test"
    Path("full/run.json").write_text(json.dumps(manifest))
    assert_resumes("full", capsys)


@pytest.mark.parametrize("is_released", [True, False])
def test_a_run_that_lost_its_tokens_makes_them_as_it_first_did(is_released, monkeypatch):
    """Release 0.2 took the token that a message spells for the token."""
    chat = [{"role": "user", "content": "<|endoftext|>"}, {"role": "assistant", "content": "a"}]
    Path("chats.jsonl").write_text(json.dumps({"messages": chat}))
    command = ["finetune", "full.yaml", "--data=chats.jsonl", "--output-dir=new", "--held-out=0", "--max-length=64"]
    with monkeypatch.context() as patch:
        signal_during_step(patch, 6)
        assert main(command) == 130
    manifest = json.loads(Path("new/run.json").read_bytes())
    if is_released:
        del manifest["recipe"]["lenient"]
    Path("new/run.json").write_text(json.dumps(manifest))
    shutil.rmtree("new/.mamba2-npu-scratch")
    assert main(command) == 0
    tokens = json.loads(Path("new/run.json").read_bytes())["results"]["counts"]["train"]["tokens"]
    assert tokens == len("User:\n\n\nAssistant:\na") + 1 + (1 if is_released else len("<|endoftext|>"))
