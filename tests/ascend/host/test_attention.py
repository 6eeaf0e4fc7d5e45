"""Attention on the simulated NPU."""

import os

import pytest
import torch
import torch.nn.functional as F

from mamba2_npu.backends.ascend import checks
from mamba2_npu.decoder.batch import Batch, Chunk
from mamba2_npu.decoder.cache import PAGE_SIZE
from mamba2_npu.decoder.layers import Attend, Rope, Step
from tests.ascend.standin.launches import recording
from tests.closeness import assert_close


@pytest.mark.parametrize("hidden", ["none", "causal", "mask"])
def test_torchs_attention_and_its_gradients_are_the_cpus(hidden):
    inputs, dy = [torch.randn(2, heads, 5, 8) for heads in (4, 2, 2)], torch.randn(2, 4, 5, 8)
    mask = torch.rand(2, 1, 5, 5) < 0.7
    mask[0, 0, 0] = False  # as for left padding
    if os.environ["STANDIN_CANN"].startswith("8.3"):  # there, a query that sees no key gets the values' mean
        mask[..., 0] = True

    def results(device):
        leaves = [each.to(device).requires_grad_() for each in inputs]
        visible = mask.to(device) if hidden == "mask" else None
        y = F.scaled_dot_product_attention(*leaves, visible, is_causal=hidden == "causal", enable_gqa=True)
        return y, *torch.autograd.grad(y, leaves, dy.to(device))

    for actual, expected in zip(results("npu"), results("cpu"), strict=True):
        assert_close(actual, expected, torch.float32)


def test_a_layer_is_three_launches_and_one_more_for_prompts_with_no_wait():
    attend = Attend(0, None, Rope(torch.rand(8).npu()), "ascend")
    cache = [{name: torch.zeros(2, 1, PAGE_SIZE, 16, dtype=torch.bfloat16).npu() for name in ("keys", "values")}]
    decode, prompt = Chunk([1], 0, 5, [0]), Chunk([1, 2, 3], 1, 0, [1])
    for chunks, more in (([decode], []), ([decode, prompt], ["attention_prefill_bf16"])):
        x = torch.randn(sum(len(chunk.token_ids) for chunk in chunks), 64).bfloat16().npu()
        step = Step(Batch.of(chunks, x.device), cache, x)
        with recording() as launches:
            attend(*x.split([32, 16, 16], dim=1), step)
        assert [launch.name for launch in launches] == ["rope", "attention_decode_bf16", "attention_finish", *more]


@pytest.mark.parametrize("check", ["paged_attention_bfloat16", "rope_float16"])
def test_the_self_check_passes(check):
    assert checks.disagreement(check, torch.device("npu", 0)) is None


def test_the_self_check_finds_an_op_whose_graph_keeps_the_values_that_it_was_captured_with(monkeypatch):
    case, seen = checks.CHECKS["rope_float16"][0], []

    def keeping(query, key, positions, *rest):
        if not torch.npu.is_current_stream_capturing():
            seen.append(positions.clone())
        return case.native(query, key, seen[-1], *rest)

    monkeypatch.setitem(checks.CHECKS, "rope_float16", [case._replace(native=keeping)])
    assert "in a graph" in checks.disagreement("rope_float16", torch.device("npu", 0))
