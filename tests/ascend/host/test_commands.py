"""`finetune demo` and then `generate` on the simulated device, against the same commands on the CPU."""

import json

import pytest

from mamba2_npu import cli
from tests.ascend.standin import launches

from .helpers import TRAINING_LAUNCHES, names

STEPS = 12
SHRUNK = f"--max-steps {STEPS} --eval-steps {STEPS} --batch-size 2 --max-length 40 --set architecture.hidden_size=64"
# So few steps on the demo's own text give a model that writes only spaces; they are enough to learn one sentence.
TEXT = "The quick brown fox jumps over a lazy dog. " * 20


def losses(folder):
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return {key: [entry[key] for entry in history if key in entry] for key in ("loss", "eval_loss")}


@pytest.fixture
def command(monkeypatch, capsys):
    def run(device, *words):
        """The output, and the names of our kernels and ATB's operations that ran."""
        monkeypatch.setenv("MAMBA2_NPU_DEBUG", "1")
        monkeypatch.setenv("MAMBA2_NPU_BACKEND", "ascend" if device == "npu" else "portable")
        with launches.recording() as log:
            assert cli.main([*map(str, words), "--device", device]) == 0
        return capsys.readouterr().out, set(names(log, "ascendc", "atb"))

    return run


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 4e-3)])
def test_the_demo_gives_the_cpus_losses_and_then_its_text(command, tmp_path, precision, tolerance):
    data = tmp_path / "data.txt"
    data.write_text(TEXT)
    flags = ["--data", data, "--precision", precision, *SHRUNK.split()]
    assert command("cpu", "finetune", "demo", "--output-dir", tmp_path / "cpu", *flags)[1] == set()
    assert command("npu", "finetune", "demo", "--output-dir", tmp_path / "npu", *flags)[1] >= TRAINING_LAUNCHES
    expected, actual = losses(tmp_path / "cpu"), losses(tmp_path / "npu")
    assert len(expected["loss"]) == STEPS and expected["eval_loss"][-1] < 0.8 * expected["eval_loss"][0]
    for key in expected:
        assert actual[key] == pytest.approx(expected[key], rel=tolerance)

    # Two runs in bf16 differ by enough to turn a close choice of token, so there the CPU takes the device's weights.
    twin, flags = tmp_path / ("cpu" if precision == "fp32" else "npu"), ["--prompt=The quick", "--max-new-tokens=24"]
    text, launched = command("npu", "generate", tmp_path / "npu", *flags)
    assert command("cpu", "generate", twin, *flags) == (text, set())
    assert {"step_conv", "varlen_scan"} <= launched and len(set(text)) > 10
