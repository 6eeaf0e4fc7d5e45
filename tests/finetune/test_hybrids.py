import sys

import pytest
import torch
import transformers

from mamba2_npu import ops
from mamba2_npu.finetune.job import Interrupted
from mamba2_npu.hf.loading import load_model

from .hybrids import HYBRIDS, save_hybrid
from .runs import PLAIN_DESCENT, assert_same_weights, signal_during_step, train, weights

pytestmark = pytest.mark.parametrize(
    "family", [pytest.param(family, marks=() if family == "nemotron_h" else pytest.mark.slow) for family in HYBRIDS]
)


def test_a_step_is_the_same_packed_or_not(corpus, tmp_path, family):
    options = PLAIN_DESCENT | {"model": save_hybrid(family, tmp_path / "base"), "batch_size": 64, "max_steps": 1}
    for name in ("packed", "unpacked"):
        train(corpus, tmp_path / name, packing=name == "packed", held_out=0, **options)
    assert_same_weights(tmp_path / "packed", tmp_path / "unpacked", 1e-5)
    base, tuned = weights(tmp_path / "base"), weights(tmp_path / "packed")
    assert all((base[name] - tuned[name]).abs().max() > 1e-3 for name in base if "in_proj" in name)


def test_it_resumes_exactly(corpus, tmp_path, monkeypatch, family):
    options = {"model": save_hybrid(family, tmp_path / "base"), "max_steps": 2, "warmup_steps": 0, "held_out": 0}
    train(corpus, tmp_path / "unbroken", **options)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        signal_during_step(patch, 1)
        train(corpus, tmp_path / "broken", **options)
    train(corpus, tmp_path / "broken", **options)
    assert_same_weights(tmp_path / "broken", tmp_path / "unbroken")


def test_lora_reaches_the_mixers_and_merges(corpus, tmp_path, capsys, family):
    base = save_hybrid(family, tmp_path / "base")
    results = train(corpus, tmp_path / "run", model=base, lora={"r": 2}, merge=True)
    assert results["loss_after"] < results["loss_before"]
    shown = capsys.readouterr().out
    adapted = next(line for line in shown.splitlines() if line.startswith("LoRA adapts"))
    assert "in_proj" in adapted
    assert ("q_proj" in adapted) == (family != "zamba2")  # whose layers share one attention
    assert ("out_proj" in adapted) == (family not in ("falcon_h1", "nemotron_h"))
    assert ("LoRA leaves out" in shown) == (family in ("falcon_h1", "nemotron_h", "zamba2"))
    assert train(corpus, tmp_path / "again", model=tmp_path / "run/merged", max_steps=1)[
        "loss_before"
    ] == pytest.approx(results["loss_after"], rel=1e-5)
    ids = torch.tensor([list(b"state space")])
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/merged")
    torch.testing.assert_close(stock(ids).logits, load_model(tmp_path / "run")(ids).logits, atol=1e-4, rtol=1e-4)


def test_the_recurrence_stays_fp32_in_a_frozen_bf16_model(corpus, tmp_path, family):
    seen = set()

    def look(module, args, output):
        if hasattr(module, "A_log"):
            seen.add((module.A_log.dtype, module.D.dtype, module.dt_bias.dtype, module.in_proj.weight.dtype))

    base = save_hybrid(family, tmp_path / "base")
    with torch.nn.modules.module.register_module_forward_hook(look):
        train(corpus, tmp_path / "run", model=base, lora={"r": 2}, precision="bf16", max_steps=1)
    assert seen == {(torch.float32, torch.float32, torch.float32, torch.bfloat16)}


def test_a_full_bf16_run_multiplies_its_experts_in_bf16(corpus, tmp_path, monkeypatch, family):
    seen, linear = set(), ops.linear

    def watched(*args, **kwargs):
        seen.add((y := linear(*args, **kwargs)).dtype)
        return y

    monkeypatch.setattr(sys.modules["mamba2_npu.ops.experts"], "linear", watched)
    base = save_hybrid(family, tmp_path / "base")
    train(corpus, tmp_path / "run", model=base, precision="bf16", max_steps=1, warmup_steps=0, held_out=0)
    before, after = weights(base), weights(tmp_path / "run")
    experts = [name for name in before if ("experts" in name and "shared" not in name) or "block_sparse" in name]
    assert seen == ({torch.bfloat16} if experts else set())
    assert all(after[name].dtype == torch.float32 and not after[name].equal(before[name]) for name in experts[:1])
