"""The types with an NPU's groups, on a CPU."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from mamba2_npu import load_model, quantize
from mamba2_npu.backends import packing
from mamba2_npu.quantization import quantized_kind
from mamba2_npu.quantization.rounding import round_again, round_rows
from tests.hf.tiny import close, tokens

from .kernels import packed
from .models import WIDE, assert_same_model, float_model, float_twin


def rows_of_every_size(inputs):
    return torch.randn(300, inputs) * torch.logspace(-9, 4, 300)[:, None]


@pytest.mark.parametrize(("bits", "inputs", "group"), [(8, 96, 96), (4, 256, 128), (4, 192, 64), (4, 128, 64)])
def test_each_group_has_one_scale_that_bf16_holds(bits, inputs, group):
    rows = rows_of_every_size(inputs)
    words, scales = round_rows(rows, bits, for_npu=True)
    assert torch.equal(scales, scales[:, :: group // 32].bfloat16().half().repeat_interleave(group // 32, 1))
    errors = (packing.dequantize_rows(words, scales, torch.float32) - rows).norm(dim=1) / rows.norm(dim=1)
    assert errors[100:].max() < (0.015 if bits == 8 else 0.15)


@pytest.mark.parametrize("for_npu", [False, True])
def test_embeddings_in_fp16_give_their_integers_back(for_npu):
    rows = rows_of_every_size(96)
    rows[0] = 0
    rounded = round_rows(rows, 8, for_npu)
    again = round_again(packing.dequantize_rows(*rounded, torch.float16))
    assert torch.equal(*(packing.dequantize_rows(*each, torch.float32) for each in (again, rounded)))


@pytest.mark.parametrize("bits", [8, 4])
def test_columns_are_dequantised_in_slabs(bits, monkeypatch):
    monkeypatch.setattr(packing, "_SLAB_ELEMENTS", 1)
    weight = packed(torch.randn(2, 150, 64), bits)
    words, scales = packing.to_npu_form(*packing.to_rows(weight.packed, weight.scales, 150), bits)
    parts = [packing.dequantize(*slab, torch.float32) for _, slab in packing.slabs(words[1], scales[1], 150)]
    assert len(parts) == 3 and torch.equal(torch.cat(parts), weight[1].dequantize())


@pytest.mark.parametrize("kind", ["int8-npu", "int4-npu"])
@pytest.mark.parametrize(
    ("name", "sizes"), [("tied", WIDE), ("nemotron_h", {"hidden_size": 128, "moe_intermediate_size": 96})]
)
@torch.no_grad()
def test_a_model_runs_and_opens_again(name, sizes, kind, tmp_path):
    original, ids = float_model(name, **sizes), tokens(2, 5)
    original.save_pretrained(tmp_path / "float")
    model = quantize(copy.deepcopy(original), kind)
    close(model(ids).logits, float_twin(original, model)(ids).logits, 2e-3)
    model.save_pretrained(tmp_path / "saved")
    for loaded in (load_model(tmp_path / "saved", quantize=kind[:4]), load_model(tmp_path / "float", quantize=kind)):
        assert quantized_kind(loaded) == kind
        assert_same_model(loaded, model)


def test_short_groups_are_not_made_long():
    model = quantize(float_model(**WIDE), "int8")
    with pytest.raises(ValueError, match="groups of 32 already"):
        quantize(model, "int8-npu")
    assert quantized_kind(model) == "int8"


def test_an_adapter_meets_the_groups_that_it_was_trained_on(tmp_path):
    float_model(**WIDE).save_pretrained(tmp_path / "float")
    base = load_model(tmp_path / "float", quantize="int4-npu")
    get_peft_model(base, LoraConfig(target_modules=["in_proj"], task_type="CAUSAL_LM")).save_pretrained(tmp_path / "a")
    assert quantized_kind(load_model(tmp_path / "a")) == "int4-npu"
