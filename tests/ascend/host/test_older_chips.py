"""Attention on a chip before the Atlas A2, as CANN 8.3's torch_npu runs it."""

import copy

import pytest
import torch
import torch.nn.functional as F

from mamba2_npu.backends import portable
from mamba2_npu.compat.attention import MHA
from mamba2_npu.decoder.cache import PAGE_SIZE
from mamba2_npu.decoder.decoder import Decoder
from mamba2_npu.engine.memory import Footprint, Plan
from tests.ascend.standin.vendor.attention import unfused_attention_of_cann_8_3
from tests.closeness import assert_close
from tests.engine.support import hybrid


@pytest.fixture(autouse=True)
def older_chip(monkeypatch):
    fused = F.scaled_dot_product_attention

    def attention(query, *args, **kwargs):
        return (fused if query.is_cpu else unfused_attention_of_cann_8_3)(query, *args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", attention)
    monkeypatch.setattr(torch.npu, "is_bf16_supported", lambda *_: False)
    monkeypatch.setenv("MAMBA2_NPU_BACKEND", "portable")


@pytest.mark.parametrize("length", [1, 200])
def test_grouped_heads_give_the_cpus_result_within_the_planned_memory(length):
    model = hybrid("falcon_h1", num_attention_heads=8, num_key_value_heads=2, head_dim=32).half().npu()
    model.config.max_position_embeddings = 2**17
    footprint, pages = Footprint.of(model, Decoder(model)), 32
    plan = Plan(1, length, 0, pages * footprint.page)
    counted = footprint.attention_bytes(plan) if length == 1 else footprint.prefill_attention_bytes(plan)
    shapes = (length, 8, 32), *[(length, 2, 32)] * 2, *[(pages, 2, PAGE_SIZE, 32)] * 2
    integers = [list(range(pages))], [70], [0, length]
    on_cpu = [*(torch.randn(each).half() for each in shapes), *(torch.tensor(each).int() for each in integers)]
    on_npu, options = [each.npu() for each in on_cpu], (0.1, int(length == 1), length)
    before = torch.npu.memory_allocated()
    torch.npu.reset_peak_memory_stats()
    y = portable.paged_attention(*on_npu, *options).cpu()
    assert counted / 2 < torch.npu.max_memory_allocated() - before <= counted
    assert_close(y, portable.paged_attention(*on_cpu, *options), torch.float16)


def test_mamba_ssms_attention_layer_and_its_gradient():
    layer, x = MHA(32, 4, num_heads_kv=2, causal=True), torch.randn(2, 5, 32)

    def results(device):
        y = copy.deepcopy(layer).to(device)(leaf := x.detach().to(device).requires_grad_())
        return y, *torch.autograd.grad(y.square().sum(), leaf)

    for actual, expected in zip(results("npu"), results("cpu"), strict=True):
        assert_close(actual, expected, torch.float32)
