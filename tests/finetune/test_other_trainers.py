"""The model under trainers that know nothing about it."""

import math
import runpy
import sys
from pathlib import Path

import peft
import pytest
import torch
from transformers import Trainer, TrainingArguments

from mamba2_npu import Engine, load_model, parameter_groups

from .hybrids import HYBRIDS, save_hybrid

EXAMPLES = Path(__file__).parents[2] / "examples"
# TRL adds the routers' loss times 0.001. Where every token takes both of two experts, that loss is 2.
BALANCE = {"granite": 0.002}


def run_example(name, family, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", [name] if family is None else [name, str(save_hybrid(family, folder / "base"))])
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "family"), [("own_trainer", None), *(("trl_sft", each) for each in (None, *HYBRIDS))]
)
def test_the_example_learns_and_its_packed_batches_keep_documents_apart(example, family, tmp_path, monkeypatch):
    script = run_example(example, family, tmp_path, monkeypatch)
    assert script["after"] < script["before"] - 0.3

    trainer = script["trainer"]
    model, batch = trainer.model.eval(), next(iter(trainer.get_eval_dataloader()))
    ids, labels = batch["input_ids"].flatten(), batch["labels"].flatten()
    starts = (batch["position_ids"].flatten() == 0).nonzero()[1:, 0].tolist()
    assert len(starts) > len(batch["input_ids"])
    logits = torch.cat([model(document[None]).logits[0] for document in ids.tensor_split(starts)])
    alone = torch.nn.functional.cross_entropy(logits[:-1], labels[1:])
    torch.testing.assert_close(trainer.compute_loss(model, batch), alone + BALANCE.get(family, 0))
    with Engine(model) as engine:  # whatever the trainer has left on the model
        assert engine.submit(ids[:3], max_new_tokens=1).result() == [model(ids[None, :3]).logits[0, -1].argmax()]


@pytest.mark.parametrize("kind", ["mamba2", "hybrid"])
def test_a_trainer_given_parameter_groups_decays_only_matrices_and_filters(trained, tmp_path, kind):
    model = load_model(trained if kind == "mamba2" else save_hybrid("bamba", tmp_path))
    given = torch.optim.AdamW(parameter_groups(model, weight_decay=0.1))
    optimizer = Trainer(model, TrainingArguments(tmp_path, use_cpu=True), optimizers=(given, None)).create_optimizer()
    decayed = {id(p) for group in optimizer.param_groups if group["weight_decay"] for p in group["params"]}
    assert decayed == {id(p) for p in model.parameters() if p.ndim > 1}


@pytest.mark.slow
@pytest.mark.parametrize("family", [None, *HYBRIDS])
def test_the_preference_example_learns(family, tmp_path, monkeypatch):
    script = run_example("trl_dpo", family, tmp_path, monkeypatch)
    # The model starts as its own reference.
    assert script["before"] == pytest.approx(math.log(2) + BALANCE.get(family, 0), rel=1e-4)
    assert script["after"] < script["before"] - 0.1


@pytest.mark.slow
@pytest.mark.parametrize("example", ["trl_sft", "trl_dpo"])
def test_an_example_takes_a_checkpoint_that_ships_no_tokenizer(example, tmp_path, monkeypatch):
    base = load_model(save_hybrid("nemotron_h", tmp_path / "base"))
    peft.get_peft_model(base, peft.LoraConfig(target_modules=["in_proj"])).save_pretrained(tmp_path / "adapter")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [example, "adapter"])
    script = runpy.run_path(str(EXAMPLES / f"{example}.py"))
    assert len(script["tokenizer"]) == 257 and script["after"] < script["before"]
