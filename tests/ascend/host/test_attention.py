"""Attention on the simulated NPU."""

import pytest
import torch
import torch.nn.functional as F

from tests.closeness import assert_close


@pytest.mark.parametrize("hidden", ["none", "causal", "mask"])
def test_torchs_attention_and_its_gradients_are_the_cpus(hidden):
    inputs, dy = [torch.randn(2, heads, 5, 8) for heads in (4, 2, 2)], torch.randn(2, 4, 5, 8)
    mask = torch.rand(2, 1, 5, 5) < 0.7
    mask[0, 0, 0] = False  # as for left padding

    def results(device):
        leaves = [each.to(device).requires_grad_() for each in inputs]
        visible = mask.to(device) if hidden == "mask" else None
        y = F.scaled_dot_product_attention(*leaves, visible, is_causal=hidden == "causal", enable_gqa=True)
        return y, *torch.autograd.grad(y, leaves, dy.to(device))

    for actual, expected in zip(results("npu"), results("cpu"), strict=True):
        assert_close(actual, expected, torch.float32)
