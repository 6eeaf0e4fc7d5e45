"""Quantised weights on the simulated NPU, where the vendor's GEMM is a stand-in written from its documentation."""

import copy

import pytest
import torch

from mamba2_npu import load_model, quantize
from mamba2_npu.backends.ascend import checks, routing, weight_quant
from tests.ascend.standin import launches
from tests.hf.tiny import close, tokens
from tests.quantization.kernels import check_linear
from tests.quantization.models import assert_same_model, float_model

from .helpers import ASCEND
from .test_portable_audit import offences


@pytest.fixture
def calls(monkeypatch):
    found, call = [], weight_quant.quantized_linear_fwd
    monkeypatch.setattr(weight_quant, "quantized_linear_fwd", lambda *args: found.append(args) or call(*args))
    return found


@pytest.mark.parametrize("bits", [8, 4])
def test_the_vendors_gemm_takes_16_bit_calls_once_it_has_passed(bits, calls, monkeypatch):
    assert checks.disagreement(f"weight_quant_int{bits}", torch.device("npu", 0)) is None
    monkeypatch.setattr(weight_quant, "_OUTPUTS_PER_CALL", 32)
    for dtype, inputs in ((torch.float16, 64), (torch.bfloat16, 96), (torch.float32, 64), (torch.float16, 32)):
        check_linear(ASCEND, bits, dtype, 3, inputs, 70)
    assert len(calls) == 2
    monkeypatch.setitem(routing.verdicts(), f"weight_quant_int{bits}", "differs")
    check_linear(ASCEND, bits, torch.float16, 3, 64, 70)
    assert len(calls) == 2


@torch.no_grad()
def test_a_model_moves_runs_and_saves(calls, tmp_path):
    model, ids = quantize(float_model(), "int4"), tokens(2, 9)
    moved = copy.deepcopy(model).to("npu", torch.float16)
    on_device = ids.npu()
    with launches.recording() as log:
        logits = moved(on_device).logits
    assert calls and offences(log) == set()
    close(logits.cpu(), model(ids).logits, 3e-2)
    moved = copy.deepcopy(model).npu()
    moved.save_pretrained(tmp_path)
    assert_same_model(load_model(tmp_path, device="cpu"), model)
    assert torch.equal(moved.cpu()(ids).logits, model(ids).logits)
