"""Beside the old transformers that vllm-ascend pins, the block works and the models say what they need."""

import os
import subprocess
import sys

import pytest

from mamba2_npu import cli
from mamba2_npu.utils.model_libraries import FLOORS, require_model_libraries


@pytest.mark.parametrize("name", FLOORS)
def test_each_old_library_is_named(name, monkeypatch, capsys):
    monkeypatch.setattr("mamba2_npu.utils.model_libraries.version", (FLOORS | {name: "0.9.1"}).get)
    assert cli.main(["generate", "model"]) == 1
    assert f"need {name} {FLOORS[name]} or later, and 0.9.1 is installed" in capsys.readouterr().err


@pytest.mark.parametrize("release", ["5.25", "5.25.0.dev0", "5.100.1"])
def test_a_new_release_passes(release, monkeypatch):
    monkeypatch.setattr("mamba2_npu.utils.model_libraries.version", (FLOORS | {"transformers": release}).get)
    assert require_model_libraries() is None


@pytest.mark.slow
def test_only_the_models_need_a_new_transformers(tmp_path):
    (tmp_path / "transformers-5.5.4.dist-info").mkdir()
    (tmp_path / "transformers-5.5.4.dist-info/METADATA").write_text("Name: transformers\nVersion: 5.5.4\n")
    code = "import mamba2_npu as m; print(m.Mamba2Block, m.ops); m.Mamba2ForCausalLM"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert "Mamba2Block" in done.stdout
    assert "ImportError: mamba2_npu's models need transformers 5.25 or later, and 5.5.4 is" in done.stderr
