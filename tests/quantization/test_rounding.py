"""Rounding without calibration: its kernels, its guess at the large inputs, and the rounding of earlier versions."""

import copy
import hashlib
import json

import peft
import pytest
import torch

from mamba2_npu import load_model, quantize
from mamba2_npu.backends import cpu, portable
from mamba2_npu.backends.cpu import extension
from mamba2_npu.finetune.job import Interrupted
from mamba2_npu.hf.loading import byte_tokenizer
from mamba2_npu.quantization import quantized_kind, released_kind
from mamba2_npu.quantization.rounding import round_rows
from tests.finetune.runs import assert_same_weights, signal_during_step, train, write_jsonl
from tests.hf.tiny import tokens

from .models import NAMES, WIDE, assert_same_model, float_model, quantized_weights


@pytest.mark.skipif(extension.native is None, reason="the CPU kernels were not built")
@pytest.mark.parametrize("group", [32, 64, 128])
def test_every_instruction_set_gives_the_portable_bits(group, monkeypatch):
    rows, importance = torch.randn(203, 256) * torch.logspace(-12, 4, 203)[:, None], torch.rand(256).mul(10).exp()
    rows[3], rows[4], rows[5] = 0, 1, torch.arange(256) % 33 / 2 - 8
    args = rows, importance, torch.arange(-11, -5, 0.5), group
    scales = portable.int4_scales(*args)
    for name in extension.native.INSTRUCTION_SETS:
        monkeypatch.setattr(extension, "instruction_set", name)
        assert torch.equal(cpu.int4_scales(*args), scales)
        for bits, steps in ((4, scales), (8, scales / 20), (4, torch.ones(203, 1))):
            assert torch.equal(cpu.nearest_words(rows, steps, bits), portable.nearest_words(rows, steps, bits))


@pytest.mark.skipif(extension.native is None, reason="the CPU kernels were not built")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rows_are_measured_and_rounded_in_their_own_dtype(dtype, monkeypatch):
    rows = (torch.randn(203, 288) * torch.logspace(-7, 3, 203)[:, None]).to(dtype)[:, 32:]
    damaged = rows.clone()
    damaged[0, 0], damaged[1, 77], damaged[2, 255] = torch.nan, -torch.nan, -torch.inf
    for name in extension.native.INSTRUCTION_SETS:
        monkeypatch.setattr(extension, "instruction_set", name)
        for each, group in ((rows, 32), (damaged, 32), (damaged.T.contiguous().T, 256)):
            sizes = cpu.largest_sizes(each, group), portable.largest_sizes(each, group)
            torch.testing.assert_close(*sizes, rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close(cpu.column_sizes(rows), portable.column_sizes(rows), rtol=1e-14, atol=0)
        for bits in (4, 8):
            options = bits, False, torch.ones(256)
            assert all(map(torch.equal, round_rows(rows, *options), round_rows(rows.float(), *options)))


@pytest.mark.skipif(extension.native is None, reason="the CPU kernels were not built")
@pytest.mark.parametrize("dtype", [torch.int32, torch.float16, torch.uint8])
def test_panels_get_the_very_bits_of_their_rows(dtype, monkeypatch):
    words = torch.randint(256, (203, 400), dtype=torch.uint8).view(dtype)
    for name in extension.native.INSTRUCTION_SETS:
        monkeypatch.setattr(extension, "instruction_set", name)
        for rows in (words, words[:16, :3], words[:5, 1:34], words[:40, ::2], words[:1].expand(19, -1)):
            expected = torch.ones(-(-len(rows) // 16), rows.shape[1], 16, dtype=dtype)
            cpu.write_panels(rows, actual := expected.clone())
            portable.write_panels(rows, expected)
            assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("kind", ["int4", "int4-npu"])
@pytest.mark.parametrize(
    ("name", "shows", "gains"),
    [
        ("falcon_h1", "self_attn.v_proj.weight", "self_attn.k_proj.weight"),
        ("falcon_h1", "feed_forward.up_proj.weight", "feed_forward.gate_proj.weight"),
        ("granite", "experts.gate_up_proj", "experts.gate_up_proj"),
    ],
)
@torch.no_grad()
def test_an_input_with_small_value_weights_is_rounded_with_care(name, shows, gains, kind):
    model = float_model(name, hidden_size=128, **({"mamba_d_head": 64} if name == "granite" else {}))
    for key, weight in model.named_parameters():
        if key.endswith(shows):
            weight[..., weight.shape[-2] // 2 if shows == gains else 0 :, 5] *= 0.1
    key = next(key for key, _ in model.named_parameters() if key.endswith(gains))
    exact = model.get_parameter(key)
    errors = [
        (quantize(copy.deepcopy(model), each).get_parameter(key).dequantize() - exact)[..., : exact.shape[-2] // 2, :]
        for each in (kind, released_kind(kind))
    ]
    assert errors[0][..., 5].norm() < 0.4 * errors[1][..., 5].norm()
    assert errors[0][..., 64:].norm() < 1.03 * errors[1][..., 64:].norm()


@pytest.mark.parametrize("name", NAMES)
def test_a_file_and_a_model_with_lora_are_rounded_alike(name, tmp_path):
    model = float_model(name)
    model.save_pretrained(tmp_path)
    loaded = load_model(tmp_path, quantize="int4")
    target = "in_proj" if name in ("tied", "untied") else "v_proj"
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=[target]))
    found, wanted = quantized_weights(quantize(adapted, "int4").unload()), quantized_weights(loaded)
    assert found.keys() == wanted.keys() and all(torch.equal(found[key], wanted[key]) for key in wanted)


def digest_of_rounding(for_npu, importance=None):
    rows = ((torch.arange(48 * 256) ** 2 * 7919 % 10007 - 5003) ** 3 // 2**24 / 2**14).view(48, 256)  # sums are exact
    parts = round_rows(rows, 4, for_npu, importance)
    return hashlib.sha256(b"".join(part.numpy().tobytes() for part in parts)).hexdigest()[:16]


def test_the_integers_that_adapters_were_trained_on_never_change():
    assert (digest_of_rounding(False), digest_of_rounding(True)) == (
        "789d594cd5f7c068",
        "360f59766dcd4649",
    )  # of earlier versions
    importance = torch.arange(1.0, 257)
    assert (digest_of_rounding(False, importance), digest_of_rounding(True, importance)) == (
        "04390342a54e903b",
        "cdd58e6698d3e054",
    )


def as_released(record, kind):
    return {key: record[key] for key in ("weights_sha256", "relative_path", "adapter_sha256")} | {"quantize": kind}


@pytest.mark.parametrize("kind", ["int4", "int4-npu"])
@torch.no_grad()
def test_an_adapter_of_an_earlier_version_meets_its_rounding_and_keeps_it(kind, tmp_path):
    original, ids = float_model(**WIDE), tokens(1, 5)
    original.save_pretrained(tmp_path / "float")
    base = load_model(tmp_path / "float", quantize=released_kind(kind))
    weight = base.backbone.layers[0].mixer.in_proj.weight
    unweighted = round_rows(original.backbone.layers[0].mixer.in_proj.weight, 4, kind.endswith("npu"))
    assert all(map(torch.equal, weight.to_rows(), unweighted))
    assert_same_model(base, quantize(original, released_kind(kind)))
    config = peft.LoraConfig(target_modules=["in_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(base, config)
    adapted.save_pretrained(tmp_path / "adapter")
    path = tmp_path / "adapter/base_model.json"
    record = json.loads(path.read_text())
    for each in (record, as_released(record, kind)):
        path.write_text(json.dumps(each))
        loaded = load_model(tmp_path / "adapter")
        assert quantized_kind(loaded) == released_kind(kind)
        assert torch.equal(loaded(ids).logits, adapted(ids).logits)


@pytest.mark.slow
def test_a_run_of_an_earlier_version_resumes_on_its_rounding(tmp_path, monkeypatch):
    float_model(vocab_size=257).save_pretrained(tmp_path / "float")
    byte_tokenizer().save_pretrained(tmp_path / "float")
    data = write_jsonl(tmp_path / "data.jsonl", [{"text": "state space model"}] * 40)
    options = {"model": tmp_path / "float", "quantize": "int4", "lora": {"r": 2}, "max_steps": 2, "held_out": 0}
    with monkeypatch.context() as patch:
        patch.setattr("mamba2_npu.finetune.model.kind_on", lambda _, kind: released_kind(kind))
        train(data, tmp_path / "unbroken", **options)
        signal_during_step(patch, 1)
        with pytest.raises(Interrupted):
            train(data, tmp_path / "broken", **options)
    path = tmp_path / "broken/checkpoint-1/base_model.json"
    path.write_text(json.dumps(as_released(json.loads(path.read_text()), "int4")).ljust(path.stat().st_size))
    train(data, tmp_path / "broken", **options)
    assert_same_weights(tmp_path / "broken", tmp_path / "unbroken")
    assert quantized_kind(load_model(tmp_path / "broken")) == released_kind("int4")
