"""The limits on launches, traffic and balance. They are counts, so they are the same on every machine."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks import ascend_counts, ascend_estimates, ascend_peer, ascend_scalar
from benchmarks.ascend_workloads import (
    Cost,
    Shape,
    count,
    count_block,
    count_decode,
    count_scan,
    count_selective_scan,
    microseconds,
    staged_scan,
    traffic,
)
from mamba2_npu.backends import CHUNK_LENGTH
from mamba2_npu.backends.ascend import report as ascend_report
from mamba2_npu.backends.ascend import runtime
from tests.ascend.emulator import CoreCounts
from tests.ascend.emulator.build import KERNELS


@pytest.mark.parametrize(("dtype", "cores"), [(torch.float32, 40), (torch.bfloat16, 48)])
def test_the_counts_do_not_grow(monkeypatch, dtype, cores):
    monkeypatch.setattr(runtime, "vector_cores", lambda device: cores)
    figures, _ = ascend_counts.measure(Shape(), dtype)
    assert [figure for figure in figures if not figure.within_limit] == []


@pytest.mark.parametrize("length", [1, 127, 129, 20_001])
def test_launches_do_not_grow_with_the_length(length):
    forward, backward = count_scan(replace(Shape(), batch=1, length=length), torch.bfloat16, "ascend")
    assert len(forward) <= 4 and len(backward) <= 9


def test_the_selective_scan_s_counts_do_not_grow():
    forward, backward = count_selective_scan(Shape(length=512), torch.bfloat16, "ascend")
    x_bytes = 4 * 512 * 1024 * 2
    assert len(forward) <= 3 and traffic(forward) <= 4.8 * x_bytes
    assert len(backward) <= 5 and traffic(backward) <= 22 * x_bytes
    assert all(cost.estimate.bound_by == "vector" for cost in forward + backward if cost.name.startswith("selective"))


def test_the_gated_forward_is_estimated_well_ahead_of_the_fastest_public_one():
    ours = microseconds(count_scan(Shape(), torch.bfloat16, "ascend", gated=True).forward)
    assert ascend_peer.least_microseconds(Shape()) < ascend_peer.REPLAYED_US and ours <= 0.7 * ascend_peer.REPLAYED_US


def test_the_default_chunk_length_has_the_best_estimate():
    def estimate(chunk):
        with staged_scan():
            return microseconds(count_scan(replace(Shape(), batch=2), torch.bfloat16, "ascend", chunk).both)

    default = CHUNK_LENGTH["npu"]
    assert estimate(default) < min(estimate(default // 2), estimate(default * 2))


@pytest.mark.parametrize(("benchmark", "label"), [(ascend_counts, "Counted"), (ascend_estimates, "ESTIMATES")])
def test_each_report_says_what_it_is_and_lists_the_kernels(capsys, benchmark, label):
    benchmark.main(["--dtype=bf16", "--length=70", "--heads=4", "--d-state=64"])
    report = capsys.readouterr().out
    assert report.startswith(label)
    assert all(kernel in report for kernel in ("causal_conv_bwd", "fused_outputs", "gated_norm_fwd", "step_conv"))


def test_a_product_counts_its_tensors_once():
    a, b = torch.empty(3, 5, 7, device="npu"), torch.empty(3, 2, 7, device="npu")
    assert count(lambda: torch.bmm(a, b.mT)) == [Cost("bmm", 4 * 3 * (35 + 14 + 10), flops=2 * 3 * 5 * 7 * 2)]


def test_idle_cores_count_towards_the_mean():
    cost = SimpleNamespace(vector_cores=[CoreCounts(*[1] * len(CoreCounts._fields))] * 4)
    assert ascend_counts.imbalance([cost]) == ascend_counts.vector_cores() / 4


def test_the_scalar_unit_keeps_ahead_of_the_other_pipes():
    costs = [cost for cost in count_block(Shape(), torch.bfloat16, "ascend").both if cost.kernel]
    assert ascend_estimates.instructions_per_operation(costs) <= 25
    assert all(cost.estimate.bound_by != "scalar" for cost in costs if cost.name != "sum_parts")
    long = [cost for cost in costs if cost.name != "sum_parts"]  # which has a dozen ops, so starting up is its count
    assert len(long) == 10 and all(ascend_estimates.instructions_per_operation([cost]) <= 25 for cost in long)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_staged_scan_s_scalar_work_is_as_light(dtype):
    with staged_scan():
        costs = [cost for cost in count_scan(Shape(), dtype, "ascend").both if cost.name.startswith("scan_")]
    assert len({cost.name for cost in costs}) == 7
    assert [cost.name for cost in costs if ascend_estimates.instructions_per_operation([cost]) > 25] == []


def test_a_decode_step_s_scalar_work_does_not_grow():
    costs = {cost.name: cost for cost in count_decode(Shape(), torch.bfloat16, "ascend") if cost.kernel}
    # Starting up is much of the count of the two short kernels, so their limit is for a core's whole launch.
    assert ascend_estimates.instructions_per_operation([costs.pop("step_scan")]) <= 25
    assert len(costs) == 2 and all(max(cost.kernel.instructions) <= 1200 for cost in costs.values())


def test_every_kernel_fits_the_instruction_cache():
    sources = [path for path in KERNELS.glob("*/*.cpp") if path.parent.name not in ("host", "atb")]
    sizes = [size for source in sources for size in ascend_scalar.code_bytes(source).values()]
    assert min(sizes) > 1024 and max(sizes) <= 32 * 1024


@pytest.mark.parametrize("check", ["fused_scan_fwd_bfloat16", "causal_conv_bwd", "cube_conv_fwd"])
def test_the_saved_estimates_are_current(check):
    """Within what another compiler's count of scalar instructions may change."""
    saved = json.loads(ascend_report.ESTIMATES.read_text())
    assert saved["sizes"] == ascend_report.SIZES._asdict()
    current = ascend_estimates.report_estimate(check, torch.bfloat16)
    assert saved["milliseconds"][ascend_report.row_name(check, torch.bfloat16)] == pytest.approx(current, rel=0.03)


@pytest.mark.parametrize(("check", "most"), [("cube_conv_fwd", 0.08), ("cube_conv_bwd", 0.18)])
def test_the_convolution_s_estimate_in_fp16_does_not_grow(check, most):
    assert ascend_estimates.report_estimate(check, torch.float16) <= most
