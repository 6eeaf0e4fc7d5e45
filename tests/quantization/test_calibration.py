"""Rounding for the inputs that a calibration text gives."""

import copy
import weakref

import pytest
import torch

from mamba2_npu import Mamba2Block, load_model, quantize
from mamba2_npu.backends.packing import dequantize_rows
from mamba2_npu.cli import main
from mamba2_npu.hf.loading import byte_tokenizer
from mamba2_npu.quantization import calibration, quantized_kind
from mamba2_npu.quantization.gptq import Moments, round_for
from mamba2_npu.quantization.rounding import round_rows
from mamba2_npu.quantization.text import calibration_ids
from tests.hf.tiny import tokens

from .models import NAMES, WIDE, assert_same_model, float_model, quantized_weights


def output_error(x, matrix, rounded):
    return (x @ (dequantize_rows(*rounded, torch.float32) - matrix).T).square().mean()


@pytest.mark.parametrize(("bits", "for_npu"), [(4, False), (4, True), (8, True)])
def test_correlated_inputs_lose_less_despite_a_huge_token(bits, for_npu):
    matrix, x = torch.randn(40, 256), torch.randn(3000, 24) @ torch.randn(24, 256) + torch.randn(3000, 256)
    x[0] = 1e4
    calibrated = round_for(Moments(256).add(x[:2500]), matrix, bits, for_npu)
    plain = round_rows(matrix, bits, for_npu)
    assert output_error(x[2500:], matrix, calibrated) < 0.4 * output_error(x[2500:], matrix, plain)


@pytest.mark.parametrize("x", [torch.zeros(5, 64), torch.ones(1, 64), torch.eye(64)[:8] * 1e-12], ids=str)
def test_text_that_tells_little_does_little_harm(x):
    matrix, other = torch.randn(200, 64), torch.eye(64)
    calibrated = round_for(Moments(64).add(x), matrix, 4, False)
    assert output_error(other, matrix, calibrated) < 1.5 * output_error(other, matrix, round_rows(matrix, 4))


def few_words(rows):
    """Text with few different tokens gives correlated inputs even in a random model."""
    return torch.randint(1, 5, (rows, 24))


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_every_family_gains_and_a_file_gives_the_same(name, tmp_path, monkeypatch):
    original, ids, held_out, rounded = float_model(name).train(), few_words(12), few_words(12), []
    monkeypatch.setattr(calibration, "round_for", lambda *args: rounded.append(1) or round_for(*args))
    model = quantize(copy.deepcopy(original), "int4", calibration=ids)
    projections = {id(w): w for w in quantized_weights(model).values() if w.bits == 4}
    assert len(rounded) == sum(w.shape[:-2].numel() for w in projections.values())
    for after, before in zip(model.modules(), original.modules(), strict=True):
        assert after.training and len(after._forward_pre_hooks) == len(before._forward_pre_hooks)
    exact, plain = original.eval()(held_out).logits, quantize(copy.deepcopy(original), "int4")
    assert (model.eval()(held_out).logits - exact).norm() < 0.9 * (plain(held_out).logits - exact).norm()

    original.save_pretrained(tmp_path / "float")
    loaded = load_model(tmp_path / "float", quantize="int4", calibration=ids)
    assert_same_model(loaded, model)
    loaded.save_pretrained(tmp_path / "saved")
    assert_same_model(load_model(tmp_path / "saved"), model)


@torch.no_grad()
def test_an_expert_that_the_text_never_reaches_is_calibrated():
    original, ids, inputs = float_model("nemotron_h"), few_words(12), []
    mixer = original.model.layers[3].mixer
    mixer.gate.e_score_correction_bias[1] = -1e4
    with mixer.experts.register_forward_pre_hook(lambda _, args: inputs.append(args)):
        original(ids)
    x, chosen = inputs[0][:2]
    assert not (chosen == 1).any()
    errors = []
    for options in ({"calibration": ids}, {}):
        experts = quantize(copy.deepcopy(original), "int4", **options).model.layers[3].mixer.experts
        args = x, torch.ones(len(x), 1, dtype=torch.long), torch.ones(len(x), 1)
        errors.append((experts(*args) - mixer.experts(*args)).norm())
    assert errors[0] < 0.9 * errors[1]


def test_a_file_is_read_one_matrix_at_a_time_and_the_head_never_runs(tmp_path, monkeypatch):
    float_model("granite").save_pretrained(tmp_path)
    matrices, alive = [], []

    def watched(moments, matrix, *args):
        matrices.append(weakref.ref(matrix))
        alive.append(sum(each() is not None for each in matrices))
        return round_for(moments, matrix, *args)

    def check(model, ids, weights):
        assert {type(waiting.weight).__name__ for waiting in weights} == {"UnreadWeight"}
        model.lm_head.register_forward_hook(lambda *_: pytest.fail("the logits were computed"))
        calibration.calibrate(model, ids, weights)

    monkeypatch.setattr(calibration, "round_for", watched)
    monkeypatch.setattr("mamba2_npu.quantization.model.calibrate", check)
    load_model(tmp_path, quantize="int4", calibration=tokens(2, 8), dtype="bf16")
    assert set(alive) == {1}


def test_a_long_row_is_seen_whole(monkeypatch):
    monkeypatch.setattr("mamba2_npu.nn.mixer._SEGMENT_ELEMENTS", 1)
    counts = []
    monkeypatch.setattr(calibration, "round_for", lambda *args: counts.append(args[0].tokens) or round_for(*args))
    model = quantize(float_model(**WIDE), "int4-npu", calibration=tokens(2, 1500))
    assert set(counts) == {3000} and quantized_kind(model) == "int4-npu"


def test_refusals_leave_the_model_unchanged(tmp_path):
    model = float_model()
    for ids, error, message in (
        ("text", TypeError, "is a str"),
        (torch.ones(2, 3), TypeError, "float32"),
        (tokens(5), ValueError, r"shape \[5\]"),
        (tokens(0, 5), ValueError, "at least one token"),
        (torch.tensor([[1, 64]]), ValueError, "from 1 to 64; expected 0 to 63"),
    ):
        with pytest.raises(error, match=message):
            quantize(model, "int4", calibration=ids)
    assert not quantized_weights(model)
    with pytest.raises(ValueError, match="no embeddings"):
        quantize(Mamba2Block(32, d_state=8, headdim=16), "int4", calibration=tokens(1, 5))
    with pytest.raises(ValueError, match="needs its float weights"):
        quantize(quantize(model, "int4"), "int4", calibration=tokens(1, 5))
    with pytest.raises(ValueError, match="without quantize"):
        load_model(tmp_path, calibration=tokens(1, 5))


def test_passages_come_from_all_over_a_file(tmp_path):
    (path := tmp_path / "text").write_text("a" * 50_000 + "b" * 50_000)
    ids = calibration_ids(tokenizer := byte_tokenizer(), path, 1100)
    assert ids.shape == (2, 512) and [tokenizer.decode(row[-1]) for row in ids] == ["a", "b"]
    path.write_text("short")
    assert tokenizer.decode(calibration_ids(tokenizer, path, 1100)[0], skip_special_tokens=True) == "short"


def test_the_command(tmp_path, capsys):
    source, text = tmp_path / "float", tmp_path / "text"
    float_model(vocab_size=257).save_pretrained(source)
    byte_tokenizer().save_pretrained(source)
    command = ["quantize", str(source), str(tmp_path / "out"), "--type", "int4", "--calibration", str(text)]
    for content, message in ((b" \n", "is empty"), (b"\xff\xfe", "not UTF-8")):
        text.write_bytes(content)
        assert main(command) == 1 and message in capsys.readouterr().err
    assert main([*command[:-2], "--calibration-tokens", "9"]) == 1 and "needs --calibration" in capsys.readouterr().err
    text.write_text("The quick brown fox. " * 50)
    assert main([*command, "--calibration-tokens", "100"]) == 0
    expected = load_model(source, quantize="int4", calibration=calibration_ids(byte_tokenizer(), text, 100))
    assert_same_model(load_model(tmp_path / "out"), expected)
