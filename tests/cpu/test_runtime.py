"""Threads, repeatability and large offsets in the native kernels."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mamba2_npu import Mamba2Block, backends, ops
from mamba2_npu.backends.cpu import extension
from mamba2_npu.cli import main
from tests.block.blocks import make_block, make_input
from tests.closeness import assert_close, assert_identical, with_gradients
from tests.conftest import Target
from tests.ops import samples

NATIVE = Target("cpu", "cpu")


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_results_repeat_bit_for_bit(threads, monkeypatch):
    block = make_block(NATIVE, 64, headdim=16, d_state=32)
    x = make_input(block, 2, 700)
    inputs = [x, *block.parameters()]
    usual = with_gradients(block(x), inputs)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    first = with_gradients(block(x), inputs)
    assert_close(first, usual)
    for _ in range(3):
        assert_identical(with_gradients(block(x), inputs), first)


def test_callers_on_several_threads():
    block = make_block(NATIVE).requires_grad_(False)
    batches = list(torch.randn(8, 2, 300, 16))
    with ThreadPoolExecutor(4) as pool:
        assert_identical(list(pool.map(block, batches)), list(map(block, batches)))


def test_the_floating_point_mode_is_restored():
    make_block(NATIVE)(torch.randn(2, 500, 16))
    assert (torch.full((1 << 18,), 1e-30) * 1e-10 > 0).all()


@pytest.mark.parametrize("name", samples.SMALL)
def test_offsets_past_2_to_the_31(name):
    sample = samples.VARIED["ssd-odd" if name == "ssd" else name]()
    near = sample.inputs("cpu", torch.bfloat16)
    far = dict(near)
    for key in near.keys() & samples.ACTIVATIONS:
        rows = near[key].detach()
        # The pages between the rows are never touched, so they take no memory.
        strides = (2**31 + 8, *rows.stride()[1:])
        far[key] = torch.empty_strided(rows.shape, strides, dtype=rows.dtype).copy_(rows).requires_grad_()
    assert_close(
        with_gradients(sample.call(NATIVE, far), far), with_gradients(sample.call(NATIVE, near), near), torch.bfloat16
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(4100, 24, 40), (40, 1600, 4100)])
def test_products_larger_than_a_block(rows, inputs, outputs, dtype):
    samples.linear(rows, inputs, outputs).check(NATIVE, dtype)


def test_a_changed_weight_is_seen_at_once():
    x, weight = torch.randn(40, 64).bfloat16(), torch.randn(48, 64).bfloat16()
    for rows in (x[:1], x):
        before = ops.linear(rows, weight)
        weight.data.mul_(2)
        assert_identical(ops.linear(rows, weight), 2 * before)


def test_without_the_extension_auto_is_portable_and_info_says_why(monkeypatch, capsys):
    monkeypatch.setattr(extension, "_failure", "its kernels were not built")
    assert backends.select("scan_fwd", (), "cpu", "auto") is backends.portable.scan_fwd
    with pytest.raises(RuntimeError, match="not built"):
        Mamba2Block(32, backend="cpu")(torch.ones(1, 2, 32))
    assert main(["info"]) == 0
    assert "cpu back end: unavailable, so auto uses portable: its kernels were not built" in capsys.readouterr().out
