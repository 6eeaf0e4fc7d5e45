"""Each pair of a run's choices, on two processes that stop and resume, against one process that does not."""

from itertools import combinations, product
from typing import NamedTuple

import pytest
import torch

from mamba2_npu import load_model, quantize
from mamba2_npu.finetune import model as building
from mamba2_npu.hf.loading import byte_tokenizer

from ..quantization.models import float_model, quantized_weights
from .launching import assert_same_run, run_on_two_processes, seen
from .runs import losses, sentences, train, write_jsonl, write_reviews

FAMILIES = {
    "nemotron_h": {},
    "granite": {},
    "tied": {},
    "bamba": {},
    "falcon_h1": {},
    "zamba2": {"layers_block_type": ["mamba", "hybrid", "hybrid"]},  # two layers that share one attention
}
LAYOUTS = {"ddp": {"batch_size": 1}, "fsdp": {"batch_size": 1, "fsdp": True}, "context": {"context_parallel": 2}}
WEIGHTS = ("full", "lora", "quantised")
NEW_TOKEN = "<new>"


class Case(NamedTuple):
    family: str
    layout: str
    weights: str
    new_tokens: bool
    checkpointing: bool

    def __str__(self):
        return "-".join([*self[:3], *["new_tokens"] * self.new_tokens, *["checkpointing"] * self.checkpointing])


CASES = [
    Case(family, layout, WEIGHTS[(f + n) % 3], (f + n) % 2 == 0, (f // 2 + n) % 2 == 0)
    for (f, family), (n, layout) in product(enumerate(FAMILIES), enumerate(LAYOUTS))
]


def save_base(family, folder, kind=None):
    torch.manual_seed(0)
    special = {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": 256}
    model = float_model(family, vocab_size=257, **special, **FAMILIES[family])
    (model if kind is None else quantize(model, kind)).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def options(case, root):
    """SGD shows a wrong gradient, and its momentum has to be resumed. int4 is stored, int8 made in the run."""
    values = {"data": root / "data.jsonl", "eval_data": root / "held-out.jsonl", "model": root / case.family}
    values |= {"max_steps": 2, "batch_size": 2, "warmup_steps": 0, "learning_rate": 0.01}
    values["trainer"] = {"optim": "sgd", "optim_args": "momentum=0.9", "max_grad_norm": 0}
    if case.weights != "full":
        values["lora"] = {"r": 2, "lora_alpha": 1, "init_lora_weights": False}
    if case.weights == "quantised":
        values |= {"model": root / f"{case.family}-int4"} if case.checkpointing else {"quantize": "int8"}
    return values | ({"tokenizer": root / "tokenizer"} if case.new_tokens else {})


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("combinations")
    write_jsonl(root / "data.jsonl", ({"text": text.replace("s", NEW_TOKEN, 1)} for text in sentences(20)))
    write_jsonl(root / "held-out.jsonl", [{"text": f"gate{NEW_TOKEN}"}])
    (tokenizer := byte_tokenizer()).add_tokens([NEW_TOKEN])
    tokenizer.save_pretrained(root / "tokenizer")
    for family in FAMILIES:
        save_base(family, root / family)
        save_base(family, root / f"{family}-int4", "int4")
    plan = {}
    for case in CASES:
        run = options(case, root) | LAYOUTS[case.layout] | {"output_dir": root / str(case)}
        run["activation_checkpointing"] = case.checkpointing
        run["fsdp"] = run.get("fsdp") or (case.layout == "context" and case.new_tokens)
        plan |= {f"{case}, stopped": run | {"interrupt_at": 1}, str(case): run}
    run_on_two_processes(plan, root)
    return root


def test_the_cases_hold_every_pair_of_choices():
    choices = [FAMILIES, LAYOUTS, WEIGHTS, (False, True), (False, True)]
    for a, b in combinations(range(len(choices)), 2):
        assert {(case[a], case[b]) for case in CASES} == set(product(choices[a], choices[b]))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_two_processes_give_the_result_of_one(runs, case, tmp_path):
    passes = {} if case.layout == "context" else {"batch_size": 1, "gradient_accumulation_steps": 2}
    train(output_dir=tmp_path, **options(case, runs) | passes)
    assert seen(runs, f"{case}, stopped", "outcome") == ["interrupted"] * 2
    assert seen(runs, str(case), "loaded") == [True, False]
    assert_same_run(runs / str(case), tmp_path, 3e-5)

    model = load_model(runs / str(case))
    ids = torch.tensor([[*b"gate", *([257] if case.new_tokens else NEW_TOKEN.encode()), 256]])
    assert model(ids, labels=ids).loss.item() == pytest.approx(losses(tmp_path, "eval_loss")[-1], rel=1e-4)
    assert bool(quantized_weights(model)) == (case.weights == "quantised")


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case.layout == "fsdp"], ids=str)
def test_each_process_holds_half_of_the_weights(runs, case):
    values = options(case, runs)
    base = load_model(values["model"], quantize=values.get("quantize"))
    sizes = (p.packed.nbytes + p.scales.nbytes if hasattr(p, "packed") else p.nbytes for p in base.parameters())
    trained = 0 if case.weights == "full" else (runs / str(case) / "adapter_model.safetensors").stat().st_size
    whole = sum(sizes) + trained
    if case.new_tokens and case.weights == "quantised":  # embeddings that grow become floats
        whole += 2 * 4 * base.get_input_embeddings().weight.numel()
    assert max(seen(runs, str(case), "held")) < 0.6 * whole


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("int8", {}, "is quantized, so the run needs lora"),
        (None, {"lora": {"target_modules": ["out_proj"]}}, "LoRA cannot adapt .*out_proj"),
        (None, {"data": None}, "a classifier needs a Mamba2"),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_are_read(corpus, tmp_path, monkeypatch, kind, keys, message):
    monkeypatch.setattr(building, "load_trained", lambda *args: pytest.fail("the weights were read"))
    keys = {"data": corpus} | keys
    keys["data"] = keys["data"] or write_reviews(tmp_path / "reviews.csv")
    with pytest.raises(ValueError, match=message):
        train(output_dir=tmp_path / "run", model=save_base("nemotron_h", tmp_path / "base", kind), **keys)
