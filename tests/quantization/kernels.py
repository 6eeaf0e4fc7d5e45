"""Checks of the quantised projection, which every back end and every build of the CPU kernels runs."""

import torch
import torch.nn.functional as F

from mamba2_npu.backends.encoding import PLAIN
from mamba2_npu.quantization import QuantizedWeight
from mamba2_npu.quantization.rounding import round_rows
from tests.closeness import assert_close, with_gradients


def packed(values, bits, for_npu=False):
    importance = torch.ones(values.shape[-1], device="cpu")
    return QuantizedWeight.from_rows(
        values.shape, PLAIN[bits], values.dtype, lambda at: round_rows(values[at], bits, for_npu, importance)
    )


def check_linear(target, bits, dtype, rows, inputs, outputs, bias=True, for_npu=False):
    """Values and gradients, against the dequantised weight in fp64."""
    weight = packed(torch.randn(outputs, inputs) * torch.rand(outputs, 1) / inputs**0.5, bits, for_npu)
    x = torch.randn(rows, 2 * inputs).to(target.device, dtype)[:, ::2].requires_grad_()
    operands = [x, *[torch.randn(outputs).to(target.device, dtype).requires_grad_()] * bias]
    exact = [value.detach().cpu().double().requires_grad_() for value in operands]
    y = weight.to(target.device).linear(x, operands[1] if bias else None, target.backend)
    expected = F.linear(exact[0], weight.dequantize().double(), *exact[1:])
    assert y.dtype == dtype
    assert_close(with_gradients(y, operands), with_gradients(expected, exact), dtype, times=2)


def check_extremes(target, bits):
    """Every pair of the largest and smallest integers, where a saturating or unsigned instruction would fail."""
    low, high, signs = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, torch.tensor([1.0, -1.0])
    words = torch.tensor([0, -1], dtype=torch.int32)[:, None].repeat(1, 2 * bits)
    weight = QuantizedWeight.from_rows((2, 64), PLAIN[bits], torch.float32, lambda at: (words, torch.ones(2, 2).half()))
    for rows in (signs[:, None], signs.repeat(32)[:, None]):
        y = weight.to(target.device).linear(rows.repeat(1, 64).to(target.device), None, target.backend)
        torch.testing.assert_close(y.cpu(), 64 * rows * torch.tensor([low, high]), rtol=1e-6, atol=0)
