"""The command answers without loading torch, and says what is missing or mistyped."""

import subprocess
import sys

import pytest

from mamba2_npu import cli


@pytest.mark.parametrize(
    "arguments", [["--version"], ["--help"], *([name, "--help"] for name in cli.COMMANDS)], ids=str
)
def test_help_and_version_import_no_large_library(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "mamba2_npu", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "mamba2-npu" in done.stdout and "argparse" in imported
    assert not imported & {"torch", "transformers", "numpy"}


def test_flags_are_never_abbreviated(capsys):
    with pytest.raises(SystemExit):
        cli.main(["generate", "model", "--temp", "1"])
    assert "unrecognized arguments: --temp" in capsys.readouterr().err


def test_a_command_without_its_extra_says_what_to_install(monkeypatch, capsys):
    for name in ("mamba2_npu.cli.finetune", "mamba2_npu.finetune.recipe"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(sys.modules, "pydantic", None)
    assert cli.main(["finetune", "demo"]) == 1
    assert "pip install '.[finetune]'" in capsys.readouterr().err


def test_info_names_a_mismatch_that_keeps_torch_from_loading(monkeypatch, capsys):
    monkeypatch.setattr("mamba2_npu.utils.resources.version", {"torch": "2.13.0", "torch-npu": "2.9.0"}.get)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", None)
        assert cli.main(["info"]) == 1
    out, err = capsys.readouterr()
    assert "torch-npu: 2.9.0" in out and "torch_npu 2.9.0 is built for torch 2.9.0, not 2.13.0" in err
