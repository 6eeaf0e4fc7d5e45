"""Quantised weights on the simulated NPU, where the vendor's GEMM is a stand-in that follows its source."""

import copy

import pytest
import torch

from mamba2_npu import load_model, quantize
from mamba2_npu.backends import packing
from mamba2_npu.backends.ascend import checks, routing, weight_quant
from mamba2_npu.decoder.projections import Linear, project_all
from mamba2_npu.quantization import quantized_kind
from tests.ascend.standin import launches
from tests.ascend.standin.vendor.experts import weight_quant_kernels
from tests.closeness import assert_close
from tests.hf.tiny import close, tokens
from tests.quantization import encodings
from tests.quantization.kernels import check_linear, packed
from tests.quantization.models import WIDE, assert_same_model, float_model

from .helpers import ASCEND
from .test_portable_audit import offences


@pytest.fixture
def calls(monkeypatch):
    found, call = [], weight_quant.quantized_linear_fwd
    monkeypatch.setattr(weight_quant, "quantized_linear_fwd", lambda *args: found.append(args) or call(*args))
    return found


@pytest.mark.parametrize("bits", [8, 4])
def test_the_vendors_gemm_takes_16_bit_calls_once_it_has_passed(bits, calls, monkeypatch):
    monkeypatch.setattr(weight_quant, "_OUTPUTS_PER_CALL", 32)
    for dtype, inputs in ((torch.float16, 64), (torch.bfloat16, 96), (torch.float32, 64)):
        check_linear(ASCEND, bits, dtype, 3, inputs, 70)
    assert len(calls) == 2
    monkeypatch.setitem(routing.verdicts(), f"weight_quant_int{bits}", "differs")
    check_linear(ASCEND, bits, torch.float16, 3, 64, 70)
    assert len(calls) == 2


@pytest.mark.parametrize("name", encodings.ENCODINGS)
def test_publishers_weights_reach_the_vendors_gemm_where_it_takes_them(name, calls):
    encoding = encodings.ENCODINGS[name]
    encodings.check_projection(ASCEND, encoding, torch.bfloat16, 3, 192, 70)
    assert len(calls) == (name in ("w8a8", "w8a16", "w4a16", "w4a16-channels", "w4a16-zeros"))
    encodings.check_rows(ASCEND, encoding)
    for count in (3, 20):
        encodings.check_experts(ASCEND, encoding, torch.float16, count)
    stack, _ = encodings.encoded(encoding, 2, 70, 192)
    assert torch.equal(stack.npu().cpu()[1].float(), stack.dequantize()[1])


@pytest.mark.parametrize("check", [name for name in checks.CHECKS if "int4" in name])
def test_the_self_check_notices_that_cann_counts_an_offset_in_half_bytes(check, monkeypatch):
    monkeypatch.setattr(weight_quant, "from_start", lambda weight: weight)
    assert "differs" in checks.disagreement(check, torch.device("npu", 0))


@pytest.mark.parametrize("for_npu", [False, True])
@pytest.mark.parametrize(("bits", "inputs"), [(8, 32), (8, 96), (4, 32), (4, 192), (4, 256)])
def test_each_form_keeps_its_values_and_each_expert_of_a_stack_is_right(bits, inputs, for_npu, monkeypatch):
    monkeypatch.setattr(weight_quant, "_OUTPUTS_PER_CALL", 64)
    stack = packed(torch.randn(3, 70, inputs).bfloat16(), bits, for_npu)
    moved, x = stack.npu(), torch.randn(2, inputs).bfloat16()
    for back in (moved.cpu(), moved.half().bfloat16().cpu()):
        assert torch.equal(back.packed, stack.packed) and torch.equal(back.scales, stack.scales)
    assert torch.equal(moved.dequantize().cpu(), stack.dequantize())
    assert torch.equal(moved[1].embedding(torch.tensor([69, 3]).npu()).cpu(), stack[1].dequantize()[[69, 3]])
    for expert in range(3):
        y = moved[expert].linear(x.npu(), None, "ascend")
        assert_close(y, x.double() @ stack[expert].dequantize().double().T, torch.bfloat16, times=2)
    check_linear(ASCEND, bits, torch.float16, 3, inputs, 70, for_npu=for_npu)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("bits", "inputs", "rows"), [(8, 192, 64), (4, 256, 16), (4, 192, 8)])
def test_long_groups_reach_canns_fast_kernel_in_one_launch(bits, inputs, rows, dtype):
    values, x = torch.randn(128, inputs).to(dtype), torch.randn(rows, inputs).to("npu", dtype)
    long, short = packed(values, bits, for_npu=True).npu(), packed(values, bits).npu()
    weight_quant_kernels.clear()
    with launches.recording() as log:
        long.linear(x, None, "ascend")
    short.linear(x, None, "ascend")
    assert len(log) == 1 and weight_quant_kernels == ["Msd", "Custom"]
    with pytest.raises(RuntimeError, match="quantised in different groups"):
        long.copy_(short)


@pytest.mark.parametrize(
    ("bits", "for_npu", "widths", "grouped", "plain"),
    [
        (8, True, (130, 40, 40), 1, 0),
        (4, True, (130, 40, 40), 1, 1),
        (4, True, (70, 70), 1, 0),
        (4, True, (130, 40), 0, 2),
        (8, True, (2**14, 32, 32), 1, 1),  # a large weight keeps CANN's fast kernel
        (8, False, (64, 32, 32), 0, 3),
        (4, False, (64, 64), 0, 2),
    ],
)
def test_small_projections_of_one_input_share_a_launch(bits, for_npu, widths, grouped, plain):
    weights = [packed(torch.randn(width, 256).half(), bits, for_npu) for width in widths]
    x, projections = torch.randn(3, 256).half(), [Linear(weight.npu(), None, "ascend") for weight in weights]
    on_device = x.npu()
    project_all(on_device, *projections)  # makes the offsets
    with launches.recording() as log:
        results = project_all(on_device, *projections)
    assert (sum("grouped_matmul" in launch.name for launch in log), len(log)) == (grouped, grouped + plain)
    for y, weight in zip(results, weights, strict=True):
        assert_close(y, x.double() @ weight.dequantize().double().T, torch.float16, times=2)


@pytest.mark.parametrize(
    ("widths", "mode", "cause"),
    [((64, 64), (0, -1), "separate results for int4"), ((128, 64), (2, 0), "one result for several widths")],
)
def test_the_vendor_refuses_other_lists_of_int4(widths, mode, cause):
    moved = [packed(torch.randn(width, 128).half(), 4, True).npu() for width in widths]
    parts = (weight_quant.operands(each.packed, each.scales, torch.float16).for_grouped() for each in moved)
    weights, scales, offsets = zip(*parts, strict=True)
    options = {"antiquant_scale": scales, "antiquant_offset": offsets, "split_item": mode[0], "group_type": mode[1]}
    with pytest.raises(RuntimeError, match=cause):
        torch.ops.npu.npu_grouped_matmul.default([torch.ones(1, 128).half().npu()] * 2, weights, **options)


@pytest.mark.parametrize("for_npu", [False, True])
@pytest.mark.parametrize("bits", [8, 4])
def test_a_weights_size_is_known_from_its_shape(bits, for_npu):
    for shape in ((70, 32), (70, 96), (70, 192), (3, 70, 32), (3, 70, 256)):
        weight = packed(torch.randn(shape), bits, for_npu)
        for each in (weight, weight.npu()):
            assert packing.bytes_on(each.device, shape, bits, for_npu) == each.packed.nbytes + each.scales.nbytes


@pytest.mark.parametrize("kind", ["int8", "int4"])
@torch.no_grad()
def test_an_npu_gets_long_groups_unless_the_folder_has_its_own(kind, tmp_path):
    model = float_model(**WIDE).bfloat16()
    model.save_pretrained(tmp_path / "float")
    expected = quantize(copy.deepcopy(model), f"{kind}-npu")
    loaded = load_model(tmp_path / "float", device="npu", quantize=kind)
    assert quantized_kind(loaded) == quantized_kind(quantize(copy.deepcopy(model).npu(), kind)) == f"{kind}-npu"
    weight_quant_kernels.clear()
    ids = tokens(1, 3)
    close(loaded(ids.npu()).logits.cpu().float(), expected(ids).logits.float(), 5e-2)
    assert set(weight_quant_kernels) == {"Msd"}
    loaded.save_pretrained(tmp_path / "long")
    assert_same_model(load_model(tmp_path / "long", device="cpu", dtype="bf16"), loaded.cpu())
    quantize(model, kind).save_pretrained(tmp_path / "short")
    short = load_model(tmp_path / "short", device="npu", quantize=kind)
    assert quantized_kind(short) == kind
    assert_same_model(short.cpu(), load_model(tmp_path / "short", device="cpu", dtype="bf16"))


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
