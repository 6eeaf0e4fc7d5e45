"""The rounding, and the tensor that holds its result."""

import copy
import io

import gguf
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from mamba2_npu.backends import packing
from mamba2_npu.backends.cpu import linear
from mamba2_npu.ops import quantized_linear
from mamba2_npu.quantization import QuantizedWeight
from tests.closeness import DTYPES, assert_close, assert_identical
from tests.conftest import Target

from .kernels import check_extremes, check_linear, packed

BITS = pytest.mark.parametrize("bits", [8, 4])


@pytest.mark.parametrize(("bits", "peer", "share"), [(8, "Q8_0", 1.02), (4, "Q4_0", 0.93)])
def test_the_error_is_no_larger_than_that_of_gguf(bits, peer, share):
    values, kind = torch.randn(64, 512) * 0.02, gguf.GGMLQuantizationType[peer]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(values.numpy(), kind), kind))
    assert F.mse_loss(packed(values, bits).dequantize(), values) < share * F.mse_loss(theirs, values)


@BITS
@pytest.mark.parametrize("size", [0, 1e-5, 1, 1e4])
def test_weights_of_any_size(bits, size):
    values = torch.randn(20, 64) * size
    assert (packed(values, bits).dequantize() - values).abs().max() <= values.abs().max() * 2 ** (2 - bits)


def test_int8_survives_storage_as_fp16():
    largest = torch.arange(0x7B00, dtype=torch.int16).view(torch.float16).float()[:, None]  # every fp16 up to 57,344
    values = F.pad(torch.rand(len(largest), 31) * 2 - 1, (1, 0), value=1) * largest * 1.0002
    first = packed(values, 8).dequantize()
    assert_identical(packed(first.half().float(), 8).dequantize(), first)


@BITS
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_linear(target, bits, dtype, monkeypatch):
    monkeypatch.setattr(packing, "_SLAB_ELEMENTS", 2048)
    for rows in (0, 1, 30):
        check_linear(target, bits, dtype, rows, 64, 70)
    check_extremes(target, bits)


def test_linear_where_torch_has_bf16_instructions(monkeypatch):
    monkeypatch.setattr(linear, "has_bf16_instructions", lambda: True)
    check_linear(Target("cpu", "cpu"), 4, torch.bfloat16, 30, 64, 70)


def test_the_ops_pass_opcheck():
    weight, x = packed(torch.randn(20, 32), 4), torch.randn(3, 32, requires_grad=True)
    torch.library.opcheck(quantized_linear.differentiable, (x, weight.packed, weight.scales, None, 20, 0, "auto"))
    torch.library.opcheck(quantized_linear._backward, (torch.randn(3, 20), weight.packed, weight.scales, 0, "auto"))


def test_linear_under_torch_features():
    weight, x = packed(torch.randn(20, 32), 8), torch.randn(2, 3, 32)
    values = weight.dequantize()
    with torch.autocast("cpu"):
        assert F.linear(x, weight).dtype == torch.bfloat16
    with FlopCounterMode(display=False) as counter:
        F.linear(x, weight)
    assert counter.get_total_flops() == 2 * 6 * 32 * 20
    assert_close(torch.func.jacrev(lambda row: F.linear(row, weight))(x[0, 0]), values)
    assert_close(torch.vmap(lambda rows: F.linear(rows, weight))(x), x @ values.T)
    with pytest.raises(ValueError, match="x has shape"), torch.no_grad():
        F.linear(torch.ones(1, 64), weight)


@BITS
def test_embedding(bits):
    weight, ids = packed(torch.randn(21, 64), bits), torch.tensor([[0, 20, 7], [16, 15, 7]])
    assert_identical(F.embedding(ids, weight), weight.dequantize()[ids])
    for outside in (-1, 21):
        with pytest.raises(IndexError, match="below 21"):
            F.embedding(torch.tensor([outside]), weight)


def test_copies_and_casts_stay_quantised():
    module, file = nn.Linear(32, 20, bias=False), io.BytesIO()
    module.weight = nn.Parameter(packed(module.weight.detach(), 4), requires_grad=False)
    torch.save(module.state_dict(), file)
    other = copy.deepcopy(module).double()
    other.weight.packed.zero_()
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert type(other.weight) is QuantizedWeight and other.weight.dtype == torch.float64
    assert_identical(other.weight.dequantize().float(), module.weight.dequantize())
    with torch.inference_mode():
        assert type(module.weight.to(torch.bfloat16)) is QuantizedWeight
    assert module.to("meta").weight.packed.is_meta


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.add_(1),
        lambda w: w.data.zero_(),
        lambda w: w.view(-1),
        lambda w: w.__setitem__(0, 1.0),
        lambda w: torch._foreach_mul_([w], 2.0),
    ],
)
def test_a_write_is_refused_and_not_lost(write):
    with pytest.raises(RuntimeError, match="frozen"):
        write(packed(torch.randn(20, 32), 8))


def test_training_it_is_refused():
    with pytest.raises(RuntimeError, match="use LoRA"):
        F.linear(torch.ones(32), packed(torch.randn(20, 32), 8).requires_grad_())


def test_assigning_data_does_not_hide_that_it_was_to_be_trained():
    weight = nn.Parameter(packed(torch.randn(20, 32), 8))
    weight.data = weight.data.double()
    assert weight.requires_grad and weight.dtype == torch.float64


def test_shared_memory():
    weight = packed(torch.randn(20, 32), 8)
    values = weight.dequantize()
    assert not weight.is_shared() and weight.share_memory_().is_shared() and weight.scales.is_shared()
    assert_identical(weight.dequantize(), values)


def test_safetensors_is_refused_with_advice(tmp_path):
    with pytest.raises(RuntimeError, match="no storage of its own"):
        safetensors.torch.save_file({"weight": packed(torch.randn(20, 32), 8)}, tmp_path / "weights")
