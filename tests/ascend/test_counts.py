"""The targets for launches, traffic and balance. They are counts, so they are the same on every machine."""

from dataclasses import replace

import pytest
import torch

from benchmarks import ascend_counts, ascend_roofline
from benchmarks.ascend_workloads import Cost, Shape, count, count_scan
from mamba2_npu.backends import CHUNK_LENGTH
from mamba2_npu.backends.ascend import runtime
from tests.ascend.emulator import CoreCounts


@pytest.mark.parametrize(("dtype", "cores"), [(torch.float32, 40), (torch.bfloat16, 48)])
def test_targets(monkeypatch, dtype, cores):
    monkeypatch.setattr(runtime, "vector_cores", lambda device: cores)
    figures, _ = ascend_counts.measure(Shape(), dtype)
    assert [figure for figure in figures if not figure.met] == []


@pytest.mark.parametrize("length", [1, 127, 129, 20_001])
def test_launches_do_not_grow_with_the_length(length):
    forward, backward = count_scan(replace(Shape(), batch=1, length=length), torch.bfloat16, "ascend")
    assert len(forward) <= 12 and len(backward) <= 28


def test_the_default_chunk_length_has_the_best_estimate():
    def estimate(chunk):
        return ascend_roofline.estimate(count_scan(Shape(), torch.bfloat16, "ascend", chunk).both)

    default = CHUNK_LENGTH["npu"]
    assert estimate(default) < min(estimate(default // 2), estimate(default * 2))


@pytest.mark.parametrize(("benchmark", "label"), [(ascend_counts, "Counted"), (ascend_roofline, "ESTIMATES")])
def test_each_report_says_what_it_is_and_lists_the_kernels(capsys, benchmark, label):
    benchmark.main(["--dtype=bf16", "--length=70", "--heads=4", "--headdim=16", "--d-state=16"])
    report = capsys.readouterr().out
    assert report.startswith(label)
    assert all(kernel in report for kernel in ("causal_conv_bwd", "scan_mixing", "gated_norm_fwd", "step_scan"))


def test_a_product_counts_its_tensors_once():
    a, b = torch.empty(3, 5, 7, device="npu"), torch.empty(3, 2, 7, device="npu")
    assert count(lambda: torch.bmm(a, b.mT)) == [Cost("bmm", 4 * 3 * (35 + 14 + 10), flops=2 * 3 * 5 * 7 * 2)]


def test_idle_cores_count_towards_the_mean():
    core = CoreCounts(*[1] * len(CoreCounts._fields))
    assert ascend_counts.imbalance([Cost("kernel", 0, cores=[core] * 4)]) == ascend_counts.vector_cores() / 4
