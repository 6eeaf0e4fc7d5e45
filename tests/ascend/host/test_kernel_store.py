"""A binary is registered once per device, and unloaded with its last user."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mamba2_npu.backends.ascend import build, runtime
from tests.ascend.standin import ledger
from tests.closeness import assert_close

from .helpers import cumsum, cumsum_inputs, cumsum_on_cpu, in_new_thread, python

SOURCE = "chunk_cumsum/chunk_cumsum"


@pytest.fixture(autouse=True)
def nothing_loaded():
    runtime.release()
    assert ledger.count("binaries") == 0


def open_kernel(entry="chunk_cumsum_fwd", device=0, path=None):
    path = path or build.current().kernel_binary(SOURCE)
    return runtime.binding().open_kernel(str(path), entry, torch.device("npu", device))


def close_kernel(kernel):
    runtime.binding().close_kernel(kernel)


def test_once_per_device_until_the_last_user():
    forward, backward, elsewhere = open_kernel(), open_kernel("chunk_cumsum_bwd"), open_kernel(device=1)
    assert ledger.count("binaries") == 2
    close_kernel(forward)
    assert ledger.count("binaries") == 2
    waits = ledger.count("device_synchronizations")
    close_kernel(backward)
    assert ledger.count("binaries") == 1
    assert ledger.count("device_synchronizations") == waits + 1
    in_new_thread(lambda: close_kernel(elsewhere))  # which has no context
    assert ledger.count("binaries") == 0


def test_a_new_thread_may_be_the_first_user():
    inputs = cumsum_inputs()
    in_new_thread(lambda: close_kernel(open_kernel()))
    assert_close(in_new_thread(lambda: cumsum(inputs)), cumsum_on_cpu(inputs))


def test_unloading_leaves_the_threads_device_as_it_was():
    close_kernel(open_kernel(device=1))
    inputs = cumsum_inputs()
    assert inputs[0].device.index == 0
    assert_close(cumsum(inputs), cumsum_on_cpu(inputs))


def test_threads_that_open_and_close_at_once():
    def churn(device):
        for _ in range(200):
            close_kernel(open_kernel(device=device))

    kept, loaded = [open_kernel(device=0), open_kernel(device=1)], ledger.count("binaries_loaded")
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(churn, [0, 1] * 3))
        assert ledger.count("binaries_loaded") == loaded
        list(map(close_kernel, kept))
        list(pool.map(churn, [0, 1] * 3))
    assert ledger.count("binaries") == 0


def test_a_queued_launch_is_a_user():
    inputs = cumsum_inputs()
    with ledger.held():
        outputs = cumsum(inputs)
        close_kernel(runtime._kernel(SOURCE, "chunk_cumsum_fwd", inputs[0].device))
        runtime._kernel.cache_clear()
        assert ledger.count("binaries") == 1
    assert_close(outputs, cumsum_on_cpu(inputs))
    assert ledger.count("binaries") == 0


def test_a_captured_launch_is_a_user():
    inputs, graph = cumsum_inputs(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        outputs = cumsum(inputs)
    close_kernel(runtime._kernel(SOURCE, "chunk_cumsum_fwd", inputs[0].device))
    runtime._kernel.cache_clear()
    graph.replay()
    assert_close(outputs, cumsum_on_cpu(inputs))


def test_failures_name_the_op_and_hold_nothing(tmp_path):
    with pytest.raises(RuntimeError, match=r"mamba2_npu::absent: aclrtBinaryGetFunction .*has no kernel absent"):
        open_kernel("absent")
    with pytest.raises(RuntimeError, match=r"mamba2_npu::chunk_cumsum_fwd: aclrtBinaryLoadFromFile .*gone\.o"):
        open_kernel(path=tmp_path / "gone.o")
    assert ledger.count("binaries") == 0


def test_all_is_released_before_acl_shuts_down():
    """The stand-in aborts if a device is reset while a binary or an ATB object is alive."""
    done = python("""
        import atexit, threading, time, torch
        from tests.ascend.host.helpers import ASCEND
        from tests.ascend.standin import ledger
        from tests.block.blocks import make_block, make_input

        def alive():
            print(*(ledger.count(kind) > 0 for kind in ("binaries", "atb_operations", "atb_contexts")))

        atexit.register(alive)
        block, used = make_block(ASCEND, dtype=torch.float16), threading.Event()
        x = make_input(block, 1, 5)
        threading.Thread(target=lambda: (block(x), used.set(), time.sleep(999)), daemon=True).start()
        used.wait()
        block(x).sum().backward()
        alive()
        block(x)  # still queued at the exit
    """)
    assert (done.returncode, done.stdout.splitlines()) == (0, ["True True True", "False False False"]), done.stderr
