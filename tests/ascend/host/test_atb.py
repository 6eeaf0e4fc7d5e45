"""Which calls reach ATB, and the registry of its operations. The stand-in aborts on any breach of their lifecycle."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from mamba2_npu import ops
from mamba2_npu.backends.ascend import atb, runtime
from tests.ascend.standin import launches, ledger
from tests.closeness import DTYPES, assert_close
from tests.ops import samples

from .helpers import ASCEND, eventually, in_new_thread, names, python, run_to_exit


@pytest.fixture(autouse=True)
def nothing_cached():
    runtime.release()
    assert ledger.count("atb_operations") == ledger.count("atb_contexts") == 0


def atb_calls(sample, dtype, **options):
    with launches.recording() as log:
        sample.check(ASCEND, dtype, **options)
    return names(log, "atb")


def norm_inputs(device="npu"):
    return torch.randn(3, 16).half().to(device), torch.randn(16).half().to(device)


def norm(x, weight, eps=1e-5):
    return ops.gated_norm(x, None, weight, eps=eps, backend="ascend")


def norm_on_cpu(x, weight, eps=1e-5):
    return F.rms_norm(x.cpu().double(), weight.shape, weight.cpu().double(), eps)


@pytest.mark.parametrize("layout", ["contiguous", "sliced"])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_linear_and_its_gradients_use_atb_within_its_limits(dtype, bias, layout):
    sample = samples.linear(rows=5, inputs=24, outputs=7, bias=bias)
    expected = 3 if dtype != torch.float32 else 0 if bias else 1
    if bias and layout == "sliced" and dtype != torch.float32:
        expected = 2  # a slice of a vector is contiguous, so it is not copied, and stays misaligned
    assert atb_calls(sample, dtype, layout=layout) == ["Linear"] * expected


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_plain_norm_uses_atb(dtype):
    assert atb_calls(samples.gated_norm(groups=1, group_size=48, gate=False), dtype) == ["RmsNorm"]


@pytest.mark.parametrize(
    ("sample", "options"),
    [
        (dict(groups=1, group_size=48, gate=True), {}),
        (dict(groups=3, group_size=16, gate=False), {}),
        (dict(groups=1, group_size=24, gate=False), {}),
        (dict(groups=1, group_size=48, gate=False), dict(parameter_dtype=torch.float32)),
    ],
    ids=["gate", "groups", "48 bytes", "mixed dtypes"],
)
def test_other_norms_do_not(sample, options):
    assert atb_calls(samples.gated_norm(**sample), torch.bfloat16, **options) == []


def test_a_zero_epsilon_which_atb_refuses():
    x, weight = norm_inputs()
    assert_close(norm(x, weight, 0.0), norm_on_cpu(x, weight, 0.0), torch.float16)


def test_hits_and_misses_are_by_device_and_whole_value():
    def work():
        here, there = norm_inputs("npu:0"), norm_inputs("npu:1")
        for inputs, eps in [(here, 0.5), (here, 0.5), (there, 0.5), (here, 0.5000001), (here, 2.0), (there, 0.5)]:
            assert_close(norm(*inputs, eps), norm_on_cpu(*inputs, eps), torch.float16)
        a = torch.randn(16, 16).half()
        for transposes in [(False, False), (False, True), (True, False), (False, True)]:
            expected = (a.T if transposes[0] else a).double() @ (a.T if transposes[1] else a).double()
            assert_close(atb.gemm(a.npu(), a.npu(), None, *transposes), expected, torch.float16)
        return atb.cache_statistics()

    assert in_new_thread(work) == atb.CacheStatistics(hits=3, misses=7, evictions=0, size=7, capacity=32)


def test_the_least_recently_used_is_evicted():
    def work():
        inputs = norm_inputs()
        for eps in range(2, 52):
            norm(*inputs, 1.0), norm(*inputs, float(eps))
        torch.npu.synchronize()
        return atb.cache_statistics(), ledger.count("atb_operations")

    assert in_new_thread(work) == (atb.CacheStatistics(hits=49, misses=51, evictions=19, size=32, capacity=32), 32)


def test_neither_eviction_nor_a_threads_exit_destroys_a_queued_operation():
    inputs, outputs = norm_inputs(), []
    with ledger.held():
        run_to_exit(lambda: outputs.extend(norm(*inputs, float(eps)) for eps in range(1, 41)))
        assert ledger.count("atb_operations") == 40
    assert_close(outputs, [norm_on_cpu(*inputs, float(eps)) for eps in range(1, 41)], torch.float16)
    assert ledger.count("atb_operations") == 0


def test_each_thread_has_its_own_operations_and_they_share_a_context():
    inputs, together = norm_inputs(), threading.Barrier(4)

    def work(_):
        outputs = [norm(*inputs) for _ in range(50)]
        together.wait()
        alive = ledger.count("atb_operations"), ledger.count("atb_contexts")
        together.wait()
        assert_close(outputs[-1], norm_on_cpu(*inputs), torch.float16)
        return alive

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(4))) == {(4, 1)}
    eventually(lambda: ledger.count("atb_operations") == 0)


def test_nothing_leaks_after_a_thousand_threads():
    x, weight = norm_inputs()
    torch.npu.synchronize()
    created, memory = ledger.count("atb_operations_created"), torch.npu.memory_allocated()
    for _ in range(100):
        threads = [threading.Thread(target=lambda: ops.linear(norm(x, weight), x)) for _ in range(10)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
    assert ledger.count("atb_operations_created") == created + 2000
    eventually(lambda: ledger.count("atb_operations") == 0 and torch.npu.memory_allocated() <= memory)
    assert ledger.count("atb_contexts") == 1


def test_capture_bypasses_the_cache_and_frees_its_operations():
    (x, weight), graph = norm_inputs(), torch.npu.NPUGraph()
    norm(x, weight)
    statistics, created = atb.cache_statistics(), ledger.count("atb_operations_created")
    with torch.npu.graph(graph):
        y = norm(norm(x, weight), weight)
    assert atb.cache_statistics() == statistics
    assert ledger.count("atb_operations_created") == created + 2
    assert ledger.count("atb_operations") == 1
    x.copy_(torch.randn(x.shape))
    graph.replay()
    assert_close(y, norm_on_cpu(norm_on_cpu(x, weight), weight), torch.float16)


def test_an_operation_that_atb_refuses_is_named_and_not_cached():
    with pytest.raises(RuntimeError, match=r"mamba2_npu::atb_rms_norm: atb::CreateOperation .*epsilon is not positive"):
        atb.rms_norm(*norm_inputs(), 0.0)
    assert atb.cache_statistics().size == 0


def test_torch_npus_own_atb_plugin_confirms_the_stand_ins_layouts():
    """The plugin was compiled against the real ATB's headers. It never frees its objects, hence the child."""
    done = python("""
        import os, torch, torch_npu
        from torch.nn.functional import rms_norm

        a, b, total = torch.randn(5, 3).half(), torch.randn(5, 4).half(), torch.randn(3, 4)
        on_device = total.npu()
        torch_npu._npu_matmul_add_fp32(a.npu(), b.npu(), on_device)
        torch.testing.assert_close(on_device.cpu(), total + a.float().T @ b.float())

        x, weight, beta = torch.randn(2, 32).half(), torch.randn(32).half(), torch.randn(32).half()
        scale, offset = torch.tensor([0.125]).half(), torch.tensor([3], dtype=torch.int8)
        levels = torch.empty(2, 32, dtype=torch.int8).npu()
        torch_npu._npu_quant_rms_norm(*(t.npu() for t in (x, weight, beta, scale, offset)), levels, 0.75)
        expected = (rms_norm(x.float(), [32], weight.float(), 0.75) + beta) * 8 + 3
        torch.testing.assert_close(levels.cpu().float(), expected, atol=0.51, rtol=0)
        print("confirmed", flush=True)
        os._exit(0)
    """)
    assert done.stdout == "confirmed\n", done.stderr
