import gc
import multiprocessing
import os
import re
import shutil
import signal
import sys
import time

import pytest
import transformers
import yaml

from mamba2_npu.cli import main
from mamba2_npu.finetune.folder import RunFolder
from mamba2_npu.finetune.job import Interrupted
from mamba2_npu.finetune.trainer import RecipeTrainer
from mamba2_npu.upstream import ResumesLoadedModel

from .runs import assert_same_weights, contents, losses, settings, signal_during_step, train, write_jsonl


def in_child(function, *arguments):
    context = multiprocessing.get_context("forkserver")  # imports once, and forks before any thread starts
    context.set_forkserver_preload([__name__])
    child = context.Process(target=function, args=arguments)
    child.start()
    child.join()
    return child.exitcode


def train_until_killed(corpus, folder, event, pattern, occurrence):
    """In a child process: die, with no chance to tidy up, just before a file operation."""
    seen = []

    def audit(name, arguments):
        if name == event and re.search(pattern, str(arguments[0])):
            seen.append(name)
            if len(seen) == occurrence:
                os.kill(os.getpid(), signal.SIGKILL)

    gc.freeze()  # as in conftest.py
    sys.addaudithook(audit)
    train(corpus, folder, save_steps=1, keep_checkpoints=1)


KILLED_WHILE = {
    "claiming the folder": ("os.rename", r"run\.json", 1),
    "tokenizing": ("open", r"train\.json", 1),
    "writing the first checkpoint": ("open", r"checkpoint-1/tokenizer_config", 1),
    "writing a later one": ("open", r"checkpoint-3/trainer_state", 1),
    "moving a checkpoint in": ("os.rename", r"staging/checkpoint-5", 1),
    "deleting an old checkpoint": ("os.remove", r"optimizer\.pt", 2),
    "writing the model": ("open", r"staging/loss\.png", 1),
    "moving the model in": ("os.rename", r"staging/config\.json", 1),
    "marking the run finished": ("os.rename", r"run\.json", 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("moment", KILLED_WHILE)
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(corpus, trained, tmp_path, moment):
    assert in_child(train_until_killed, corpus, tmp_path, *KILLED_WHILE[moment]) == -signal.SIGKILL
    for checkpoint in tmp_path.glob("checkpoint-*"):
        assert sorted(os.listdir(checkpoint)) == sorted(os.listdir(trained / checkpoint.name))
    train(corpus, tmp_path, save_steps=1, keep_checkpoints=1)
    assert_same_weights(tmp_path, trained)
    for key in ("loss", "eval_loss"):
        assert losses(tmp_path, key) == losses(trained, key)
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["checkpoint-5"]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_ctrl_c_saves_and_the_same_command_goes_on(corpus, trained, tmp_path, monkeypatch, capsys, number, status):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(settings(corpus, tmp_path / "run")))
    command = ["finetune", str(tmp_path / "recipe.yaml")]
    handler = signal.getsignal(number)
    signal_during_step(monkeypatch, 2, number)
    assert main(command) == status
    assert "Saved at step 2" in capsys.readouterr().out
    assert signal.getsignal(number) is handler
    assert main(command) == 0
    assert "checkpoint-2" in capsys.readouterr().out
    assert_same_weights(tmp_path / "run", trained)


def train_into_a_pipe_that_ctrl_c_closes(corpus, folder):
    reader, writer = os.pipe()
    for stream in (1, 2):
        os.dup2(writer, stream)
    training_step = RecipeTrainer.training_step

    def interrupted(self, *args, **kwargs):
        os.close(reader)
        time.sleep(0.01)
        self.bar._bar.mininterval = 0
        signal.raise_signal(signal.SIGINT)
        return training_step(self, *args, **kwargs)

    RecipeTrainer.training_step = interrupted
    train(corpus, folder)


@pytest.mark.slow
def test_ctrl_c_saves_though_it_also_ends_the_reader_of_the_output(corpus, trained, tmp_path):
    in_child(train_into_a_pipe_that_ctrl_c_closes, corpus, tmp_path)
    assert_same_weights(tmp_path / "checkpoint-1", trained / "checkpoint-1")


@pytest.mark.slow
def test_adapters_with_dropout_resume_exactly_from_every_step(corpus, trained, tmp_path, monkeypatch):
    options = {"model": trained, "lora": {"r": 2, "lora_dropout": 0.3}, "max_steps": 9, "eval_steps": 2}
    options |= {"batch_size": 2, "gradient_accumulation_steps": 2}
    train(corpus, tmp_path / "unbroken", **options)
    for step in range(1, 9):
        with monkeypatch.context() as patch, pytest.raises(Interrupted):
            signal_during_step(patch, step)
            train(corpus, tmp_path / "broken", **options)
    train(corpus, tmp_path / "broken", **options)
    assert_same_weights(tmp_path / "broken", tmp_path / "unbroken")


def test_time_alone_brings_a_checkpoint(corpus, tmp_path):
    train(corpus, tmp_path, save_minutes=1e-9)
    assert list(RunFolder(tmp_path).checkpoints()) == [4, 5]


def test_a_finished_run_only_reports_even_if_it_or_its_data_has_moved(corpus, trained, tmp_path, capsys):
    folder = shutil.copytree(trained, tmp_path / "moved")
    before = contents(folder)
    assert train(shutil.copy(corpus, tmp_path), folder)["loss_after"] == losses(trained, "eval_loss")[-1]
    assert "already finished" in capsys.readouterr().out
    assert contents(folder) == before


@pytest.fixture
def unfinished(corpus, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        signal_during_step(patch, 1)
        train(corpus, tmp_path / "run")
    return tmp_path / "run"


def assert_refused(message, corpus, folder, **changes):
    before = contents(folder)
    with pytest.raises(FileExistsError, match=message):
        train(corpus, folder, **changes)
    assert contents(folder) == before


def test_another_run_is_never_overwritten(corpus, trained, unfinished, tmp_path):
    other_data = write_jsonl(tmp_path / "other.jsonl", [{"text": "other"}])
    for folder in (trained, unfinished):
        assert_refused("another run: learning_rate was 0.01 and is now 0.02", corpus, folder, learning_rate=0.02)
        assert_refused("another run: rows_per_step was 4 and is now 2", corpus, folder, batch_size=2)
        assert_refused("another run: data was", other_data, folder)
    assert_refused("another run", corpus, trained, model=trained)


def test_a_changed_base_model_is_another_run(corpus, trained, tmp_path):
    base = shutil.copytree(trained / "checkpoint-1", tmp_path / "base")
    train(corpus, tmp_path / "run", model=base, max_steps=1)
    shutil.copy(trained / "model.safetensors", base)
    assert_refused("another run: model was", corpus, tmp_path / "run", model=base, max_steps=1)


def test_other_files_and_models_are_never_overwritten(corpus, trained, unfinished, tmp_path):
    assert_refused("already holds config.json", corpus, trained / "checkpoint-1")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/run.json").write_text("{}")
    assert_refused("already holds run.json", corpus, tmp_path / "notes")
    assert_refused("is a file", corpus, tmp_path / "notes/run.json")
    shutil.copy(trained / "model.safetensors", unfinished)
    assert_refused("a model that this run did not write", corpus, unfinished)


def test_two_runs_cannot_share_a_folder(corpus, unfinished):
    with RunFolder(unfinished).locked():
        assert_refused("in use by a run that is still going", corpus, unfinished)


def test_trainer_still_loads_weights_through_the_method_that_we_override(corpus, unfinished, monkeypatch):
    calls = []
    monkeypatch.setattr(ResumesLoadedModel, "_load_from_checkpoint", lambda self, path, model=None: calls.append(path))
    train(corpus, unfinished)
    assert calls == [str(unfinished / "checkpoint-1")]


def test_a_run_resumes_with_smaller_batches_accumulated(corpus, trained, unfinished):
    train(corpus, unfinished, batch_size=2, gradient_accumulation_steps=2)
    assert_same_weights(unfinished, trained, 1e-4)


@pytest.mark.parametrize("name", ["optimizer.pt", "rng_state.pth", "inventory.json"])
def test_an_incomplete_checkpoint_is_not_resumed(corpus, unfinished, name):
    path = unfinished / "checkpoint-1" / name
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(ValueError, match=f"checkpoint-1 is incomplete: {name} .* to start again"):
        train(corpus, unfinished)
    path.unlink()
    with pytest.raises(ValueError, match=f"checkpoint-1 is incomplete: {name} is missing"):
        train(corpus, unfinished)


def test_the_users_files_survive_pruning_saving_and_merging(corpus, trained, tmp_path, monkeypatch, capsys):
    options = {"model": trained, "lora": {"r": 2}, "merge": True, "save_steps": 1, "keep_checkpoints": 1}
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        signal_during_step(patch, 1)
        train(corpus, tmp_path, **options)
    moved = {"README.md": "README.kept-1.md", "loss.png/a": "loss.kept-1.png/a", "merged/a": "merged.kept-1/a"}
    moved |= {name: name for name in ("notes.txt", "checkpoint-1/notes.txt")}
    for name in moved:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    train(corpus, tmp_path, **options)
    assert [(tmp_path / now).read_text() for now in moved.values()] == list(moved)
    assert list(RunFolder(tmp_path).checkpoints()) == [1, 5]
    assert (tmp_path / "merged/config.json").exists()
    assert "README.kept-1.md" in capsys.readouterr().out


def test_a_run_inside_its_data_folder_resumes(corpus, trained, tmp_path, monkeypatch):
    shutil.copy(corpus, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        signal_during_step(patch, 1)
        train(tmp_path, tmp_path / "runs/first")
    train(tmp_path, tmp_path / "runs/first")
    assert_same_weights(tmp_path / "runs/first", trained)


def test_what_cannot_be_saved_is_found_before_the_first_step(corpus, tmp_path, monkeypatch):
    def full_disk(*args, **kwargs):
        raise OSError("No space left on device")

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "save_pretrained", full_disk)
    monkeypatch.setattr(RecipeTrainer, "training_step", lambda *args: pytest.fail("it trained"))
    with pytest.raises(ValueError, match="training has not started: No space left"):
        train(corpus, tmp_path)


def test_a_generation_config_that_transformers_would_not_save_is_kept(corpus, trained, tmp_path):
    base = shutil.copytree(trained / "checkpoint-1", tmp_path / "base")
    (base / "generation_config.json").write_text('{"temperature": 0.7}')  # without do_sample
    train(corpus, tmp_path / "run", model=base, max_steps=1)
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "run").temperature == 0.7


def test_a_log_in_a_new_folder_is_kept(corpus, tmp_path):
    (tmp_path / "train.log").write_text("from tee")
    assert train(corpus, tmp_path, max_steps=1)["steps"] == 1
    assert (tmp_path / "train.log").read_text() == "from tee"
