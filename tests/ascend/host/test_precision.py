"""Training in fp16 on the simulated device, and the defaults on a chip without bf16."""

import os

import pytest
import torch

from mamba2_npu import load_model
from mamba2_npu.finetune.arguments import training_arguments
from mamba2_npu.finetune.recipe import load_recipe
from mamba2_npu.finetune.trainer import RecipeTrainer
from tests.finetune.runs import sentences, settings, train, weights
from tests.hf.tiny import tiny_model


@pytest.fixture
def text(tmp_path, monkeypatch):
    monkeypatch.setenv("MAMBA2_NPU_BACKEND", "portable")  # only to be quick
    (tmp_path / "text.txt").write_text(" ".join(sentences(40)))
    return tmp_path / "text.txt"


def arguments(text, **changes):
    return training_arguments(load_recipe(None, settings(text, text.parent / "run", device="npu", **changes)))


def test_fp16_trains_and_skips_a_step_that_overflows(text, tmp_path, monkeypatch):
    step, history = RecipeTrainer.training_step, []

    def overflowing(trainer, model, *args, **kwargs):
        weight = model.backbone.layers[0].mixer.in_proj.weight
        history.append((weight.detach().cpu().clone(), trainer.accelerator.scaler.get_scale()))
        loss = step(trainer, model, *args, **kwargs)
        if len(history) == 4:
            weight.grad[0, 0] = torch.inf
        return loss

    monkeypatch.setattr(RecipeTrainer, "training_step", overflowing)
    results = train(text, tmp_path / "run", device="npu", precision="fp16", max_steps=7, warmup_steps=0)
    (before, scale), (skipped, lowered), (after, _) = history[3:6]
    assert skipped.equal(before) and lowered == scale / 2 and not after.equal(skipped)
    assert results["loss_after"] < results["loss_before"]
    assert all(each.isfinite().all() for each in weights(tmp_path / "run").values())


def test_lora_in_fp16_keeps_its_base_in_fp16(text, tmp_path, monkeypatch):
    step, dtypes = RecipeTrainer.training_step, {}

    def looking(trainer, model, *args, **kwargs):
        dtypes.update({name.partition("layers.0.mixer.")[2]: p.dtype for name, p in model.named_parameters()})
        return step(trainer, model, *args, **kwargs)

    monkeypatch.setattr(RecipeTrainer, "training_step", looking)
    tiny_model(vocab_size=320).save_pretrained(tmp_path / "base")
    options = {"model": tmp_path / "base", "tokenizer": "bytes", "lora": {"r": 2}, "warmup_steps": 0}
    results = train(text, tmp_path / "run", device="npu", precision="fp16", **options)
    names = ("in_proj.base_layer.weight", "in_proj.lora_A.default.weight", "A_log")
    assert [dtypes[name] for name in names] == [torch.float16, torch.float32, torch.float32]
    assert results["loss_after"] < results["loss_before"]


def test_a_fused_optimiser_is_refused_in_fp16(text):
    with pytest.raises(ValueError, match="cannot train in fp16 on an NPU"):
        arguments(text, precision="fp16", trainer={"optim": "adamw_torch_fused"})


def test_a_long_timeout_reaches_hccl(text, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    arguments(text, trainer={"ddp_timeout": 7200})
    assert os.environ["HCCL_EXEC_TIMEOUT"] == "7200"


def test_a_chip_without_bf16_gets_fp16(text, tmp_path, monkeypatch):
    tiny_model().bfloat16().save_pretrained(tmp_path / "model")
    assert load_model(tmp_path / "model", device="npu").dtype == torch.bfloat16 and arguments(text).bf16
    monkeypatch.setattr(torch.npu, "is_bf16_supported", lambda *_: False)
    assert load_model(tmp_path / "model", device="npu").dtype == torch.float16 and arguments(text).fp16
    with pytest.raises(ValueError, match="lacks; use fp16"):
        load_model(tmp_path / "model", device="npu", dtype="bf16")
    with pytest.raises(ValueError, match="lacks; use fp16"):
        arguments(text, precision="bf16")
