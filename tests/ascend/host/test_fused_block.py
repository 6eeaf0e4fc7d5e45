"""A block of the published sizes on the simulated device, where its scan is the fused one."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mamba2_npu import ops
from tests.ascend.standin import launches
from tests.block.blocks import check_against_recurrence, make_block, make_input, make_state
from tests.closeness import assert_close, with_gradients

from .helpers import ASCEND, names


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_against_the_recurrence(dtype, layout):
    block = make_block(ASCEND, 64, dtype, headdim=64, d_state=64)
    positions = torch.arange(140).repeat(2, 1)
    mask = torch.stack([positions[0] >= 9, positions[1] < 100]) if layout == "padded" else None
    seq_idx = positions // 50 if layout == "packed" else None
    with launches.recording() as log:
        # The gradients of dt_bias and A_log are sums that cancel, of terms that the block rounds on every back end.
        check_against_recurrence(block, make_input(block, 2, 140), mask, seq_idx, make_state(block, 2), times=2)
    operands = "bf16" if dtype == torch.bfloat16 else "fp32"  # the scan's output can leave fp16's range
    scans = [name.removesuffix(f"_{operands}") for name in names(log, "ascendc") if name.startswith(("fused", "scan"))]
    assert scans == ["fused_states", "fused_outputs", "fused_states", "fused_gradients"]


def test_the_widest_head_and_state_are_fused_and_the_cube_cores_convolve():
    block = make_block(ASCEND, 64, torch.bfloat16, headdim=128, d_state=256)
    x = make_input(block, 1, 130)
    with launches.recording() as log:
        y = block(x)
        y.backward(torch.ones_like(y))
    assert {"cube_conv_fwd_bf16", "cube_conv_bwd_bf16", "fused_outputs_bf16", "fused_gradients_bf16"} <= set(
        names(log, "ascendc")
    )
    check_against_recurrence(block, x, times=2)


def scans_of(block, x):
    with launches.recording() as log:
        y = block(x)
        y.backward(torch.ones_like(y))
    return {name.split("_")[0] for name in names(log, "ascendc") if name.startswith(("fused", "scan"))}


def test_an_fp32_block_takes_the_staged_scan_unless_it_is_autocast():
    block = make_block(ASCEND, 32, torch.float32, headdim=64, d_state=64)
    x = make_input(block, 1, 9)
    assert scans_of(block, x) == {"scan"}
    for dtype in (torch.float16, torch.bfloat16):
        with torch.autocast("npu", dtype):
            assert scans_of(block, x) == {"fused"}


def test_an_fp16_block_s_fused_scan_may_leave_fp16_s_range():
    block = make_block(ASCEND, 32, torch.float16, headdim=64, d_state=64)
    x, peaks = make_input(block, 1, 9) * 200, []
    block.norm.register_forward_pre_hook(lambda _, inputs: peaks.append(inputs[0].abs().max().item()))
    assert scans_of(block, x) == {"fused"} and peaks[0] > torch.finfo(torch.float16).max
    check_against_recurrence(block, x, times=2)


def scan_operands(length):
    """As an fp16 block gives them: only dt is still in 16 bits."""
    x, B, C = (torch.randn(1, length, 1, 64) for _ in range(3))
    return [value.npu().requires_grad_() for value in (x, torch.randn(1, length, 1).half(), -torch.ones(1), B, C)]


@pytest.mark.parametrize("create_graph", [False, True])
def test_ids_that_come_back_start_new_documents(create_graph):
    operands, ids = scan_operands(9), torch.tensor([[5, 5, -1, -1, 5, 5, 2**32 + 5, 5, 5]]).npu()

    def gradients(backend):
        y, _ = ops.ssd(*operands, seq_idx=ids, backend=backend)
        return [y, *torch.autograd.grad(y.square().sum(), operands, create_graph=create_graph)]

    assert_close(gradients("ascend"), gradients("portable"))


def test_its_operations_are_counted():
    with FlopCounterMode(display=False) as counter:
        ops.ssd(*scan_operands(9), backend="ascend")[0].sum().backward()
    counts, forward = counter.get_flop_counts()["Global"], 2 * 9 * (9 * 128 + 2 * 64 * 64)
    assert counts[torch.ops.mamba2_npu.fused_scan_fwd] == forward
    assert counts[torch.ops.mamba2_npu.fused_scan_bwd] == 2 * forward


def test_a_compiled_scan_of_any_length_keeps_its_states():
    def scan(*operands):
        return ops.ssd(*operands, backend="ascend")[0]

    operands = scan_operands(9)
    with launches.recording() as log:
        compiled = with_gradients(torch.compile(scan, backend="aot_eager", dynamic=True)(*operands), operands)
    assert names(log, "ascendc").count("fused_states_fp32") == 2
    assert_close(compiled, with_gradients(scan(*operands), operands))
