"""The stored choice between torch's GEMM and ours, on a clock that the tests move."""

from functools import cache, partial
from pathlib import Path

import pytest
import torch

from mamba2_npu import ops
from mamba2_npu.backends.cpu import extension, gemm_choice, linear, quantized_linear
from mamba2_npu.backends.graphs import is_recording, recording
from tests.closeness import assert_identical
from tests.quantization.kernels import packed

pytestmark = pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="only Linux names its processor there")


class Clock:
    now, share = 0.0, 1.0

    def perf_counter(self):
        return self.now

    def process_time(self):
        return self.now * self.share * torch.get_num_threads()

    def spend(self, seconds):
        self.now += seconds

    def choose(self, by_rule, theirs, ours):
        gemms = partial(self.spend, theirs), partial(self.spend, ours)
        return gemm_choice.prefers_torch("case", by_rule, lambda: gemms)


@pytest.fixture
def clock(monkeypatch, tmp_path):
    monkeypatch.delenv("MAMBA2_NPU_GEMM")
    monkeypatch.setenv("MAMBA2_NPU_CACHE", str(tmp_path))
    monkeypatch.setattr(gemm_choice, "time", Clock())
    return gemm_choice.time


@pytest.mark.parametrize("by_rule", [False, True])
@pytest.mark.parametrize(
    ("theirs", "ours", "expected"), [(1, 2, True), (2, 1, False), (1, 1.05, None), (1.05, 1, None)]
)
def test_a_clear_winner_overrules_the_rule_and_later_runs_follow(clock, by_rule, theirs, ours, expected):
    first, measured_until = clock.choose(by_rule, theirs, ours), clock.now
    assert first == (by_rule if expected is None else expected)
    assert clock.choose(by_rule, ours, theirs) == first and clock.now == measured_until


def test_a_busy_machine_keeps_the_rule(clock):
    clock.share = 0.6
    assert clock.choose(True, 7, 2)


def test_another_instruction_set_is_measured_again(clock, monkeypatch):
    assert not clock.choose(True, 2, 1)
    monkeypatch.setattr(extension, "instruction_set", "other")
    assert clock.choose(True, 1, 2)


def test_another_release_is_measured_again(clock, monkeypatch):
    assert not clock.choose(True, 2, 1)
    monkeypatch.setattr("mamba2_npu.utils.resources.version", {"mamba2-npu": "99.0"}.get)
    assert clock.choose(True, 1, 2)


def test_the_first_process_to_finish_decides(clock):
    def overtaken():
        assert not clock.choose(True, 2, 1)
        return partial(clock.spend, 1), partial(clock.spend, 2)

    assert not gemm_choice.prefers_torch("case", True, overtaken)


def test_nothing_is_timed_if_it_cannot_be_stored_or_is_not_wanted(clock, monkeypatch, tmp_path):
    (tmp_path / "cpu").touch()
    assert clock.choose(True, 2, 1)
    (tmp_path / "cpu").unlink()
    monkeypatch.setenv("MAMBA2_NPU_GEMM", "fixed")
    assert clock.choose(True, 2, 1) and not clock.now and not any(tmp_path.iterdir())
    monkeypatch.setenv("MAMBA2_NPU_GEMM", "mkl")
    with pytest.raises(ValueError, match="MAMBA2_NPU_GEMM is 'mkl'"):
        clock.choose(True, 2, 1)


def test_nothing_is_timed_on_a_file_system_without_hard_links(clock, monkeypatch, tmp_path):
    def refuse(*_):
        raise PermissionError("Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    assert clock.choose(True, 2, 1) and not clock.now and not any((tmp_path / "cpu").iterdir())


@pytest.mark.parametrize("winner", ["torch", "ours"])
def test_projections_follow_the_stored_choice(clock, monkeypatch, tmp_path, winner):
    monkeypatch.setattr(gemm_choice, "_TURNS", 1)
    monkeypatch.setattr(linear, "_prefers_torch", cache(linear._prefers_torch.__wrapped__))
    x, weight = torch.randn(40, 900), torch.randn(48, 900, requires_grad=True)
    generator = torch.get_rng_state()
    ops.linear(x, weight, backend="cpu").sum().backward()
    assert torch.equal(torch.get_rng_state(), generator)
    product, gradient = sorted((tmp_path / "cpu").iterdir())
    assert product.name.startswith("float32-product") and gradient.name.startswith("float32-weight-gradient")
    product.write_text(f"{winner}\n")
    linear._prefers_torch.cache_clear()
    expected = x @ weight.T if winner == "torch" else extension.kernel("linear_fwd")(x, weight, None)
    assert_identical(ops.linear(x, weight, backend="cpu").detach(), expected.detach())


@pytest.mark.parametrize("winner", ["torch", "ours"])
def test_quantized_bf16_projections_are_timed_against_the_integer_kernel(clock, monkeypatch, winner):
    calls = []

    def timed(name, forward, *args):
        calls.append(name)
        clock.spend(1 if name == winner else 2)
        return forward(*args)

    for name, attribute in (("torch", "_torch_forward"), ("ours", "_native_forward")):
        monkeypatch.setattr(quantized_linear, attribute, partial(timed, name, getattr(quantized_linear, attribute)))
    monkeypatch.setattr(gemm_choice, "SIZES", (32, 64, 48))
    monkeypatch.setattr(linear, "has_bf16_instructions", lambda: True)
    monkeypatch.setattr(quantized_linear, "_prefers_torch", cache(quantized_linear._prefers_torch.__wrapped__))
    packed(torch.randn(20, 64), 8).linear(torch.randn(40, 64).bfloat16(), None, "cpu")
    assert set(calls) == {"torch", "ours"} and calls[-1] == winner


def test_the_timed_gemms_run_even_while_a_graph_is_captured(clock):
    recorded = []
    with recording(object()):
        gemm_choice.prefers_torch("case", True, lambda: [lambda: recorded.append(is_recording())] * 2)
    assert recorded and not any(recorded)
