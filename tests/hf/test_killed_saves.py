"""A save that is killed at any moment needs no repair by hand."""

import itertools
import os
import shutil
import threading

import pytest
import torch

from mamba2_npu import load_model
from mamba2_npu.cli import main
from mamba2_npu.hf.checkpoints.saving import save_over
from mamba2_npu.hf.checkpoints.sources import checked_source
from mamba2_npu.hf.loading import byte_tokenizer
from tests.quantization.models import float_model

from .tiny import tiny_model

OLD = {"config.json": "old", "model-00001-of-00002.safetensors": "a", "model-00002-of-00002.safetensors": "b"}
OLD |= {"model.safetensors.index.json": "c", "adapter_config.json": "d"}
NEW = {"config.json": "new", "model.safetensors": "e", "tokenizer.json": "f"}
NOTES = {"notes.txt": "mine"}


def fill(folder, files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)


def save(folder, files):
    save_over(folder, lambda staging: fill(staging, files), None)


def visible(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if not path.name.startswith(".saving")}


def is_killed(action, step):
    """Run it in a child that dies, without any cleaning up, before its step-th change to a folder.

    step: or, in a tuple, the file before whose arrival it dies.
    """
    if (child := os.fork()) == 0:
        calls = itertools.count()

        def deadly(function):
            return lambda *args, **kw: os._exit(9) if step in (next(calls), args[1:]) else function(*args, **kw)

        try:
            for name in ("replace", "rename", "unlink", "rmdir", "mkdir"):
                setattr(os, name, deadly(getattr(os, name)))
            action()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 9)
    return status == 9


pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.mark.slow
@pytest.mark.parametrize("old", [OLD, {}], ids=["over a model", "into an empty folder"])
def test_the_next_load_finds_the_old_or_the_new_files(old, tmp_path):
    outcomes = []
    for step in itertools.count():
        fill(folder := tmp_path / str(step), old | NOTES)
        if not is_killed(lambda: save(folder, NEW), step):
            break
        as_left = visible(folder)
        assert (
            "config.json" not in as_left or as_left.items() >= NEW.items() or as_left.items() <= (old | NOTES).items()
        )
        is_killed(lambda: checked_source(folder), step % 7)
        checked_source(folder)
        outcomes.append([old | NOTES, NEW | NOTES].index(visible(folder)))
        save(folder, NEW)
        assert set(os.listdir(folder)) == {*NEW, *NOTES}
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


def kill_between_the_renames(folder):
    assert is_killed(lambda: save(folder, NEW), (folder / "config.json",))


def test_a_model_opens_after_a_kill_between_the_renames(tmp_path):
    (model := tiny_model()).save_pretrained(tmp_path)
    kill_between_the_renames(tmp_path)
    assert not (tmp_path / "config.json").exists()
    assert torch.equal(load_model(tmp_path).lm_head.weight, model.lm_head.weight)


def test_what_another_program_has_saved_since_stays(tmp_path):
    fill(tmp_path, {"config.json": "old", "model.safetensors": "a"})
    kill_between_the_renames(tmp_path)
    fill(tmp_path, later := {"config.json": "later", "model.safetensors": "later"})
    checked_source(tmp_path)
    assert visible(tmp_path).items() >= later.items()


def test_quantize_runs_again_after_a_kill(tmp_path):
    float_model(vocab_size=257).save_pretrained(source := tmp_path / "float")
    byte_tokenizer().save_pretrained(source)
    kill_between_the_renames(output := tmp_path / "out")
    (output / ".saving-abcd1234/new").mkdir(parents=True)
    assert main(["quantize", str(source), str(output)]) == 0
    assert not any(output.glob(".*")) and load_model(output).can_generate()


def test_new_weights_under_the_same_config_take_one_rename(tmp_path, monkeypatch):
    tiny_model().save_pretrained(tmp_path)
    targets, replace = [], os.replace
    monkeypatch.setattr(os, "replace", lambda source, target: (targets.append(target), replace(source, target)))
    tiny_model().save_pretrained(tmp_path)
    assert targets == [tmp_path / "model.safetensors"]


def test_a_save_leaves_another_that_is_under_way_alone(tmp_path):
    def write(staging):
        fill(staging, NEW)
        other = threading.Thread(target=save, args=(tmp_path, OLD))
        other.start()
        other.join()

    save_over(tmp_path, write, None)
    assert visible(tmp_path) == NEW and not any(tmp_path.glob(".*"))


def test_the_only_copies_that_an_earlier_release_left_are_kept(tmp_path):
    fill(tmp_path / "files", OLD)
    shutil.copytree(tmp_path / "files", kept := tmp_path / "model/.saving-abcd1234/old")
    save(tmp_path / "model", NEW)
    assert visible(kept) == OLD
