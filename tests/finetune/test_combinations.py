"""Each pair of a run's choices, on two processes that stop and resume, against one process that does not."""

import json
from itertools import combinations, product
from typing import NamedTuple

import pytest
import torch

from mamba2_npu import load_model, quantize
from mamba2_npu.finetune import arguments
from mamba2_npu.finetune import model as building
from mamba2_npu.hf.loading import byte_tokenizer

from ..formats.publishers import publish
from ..hf.tiny import padded
from ..quantization.models import float_model, quantized_weights
from .launching import assert_same_run, run_on_two_processes, seen
from .runs import PLAIN_DESCENT, losses, sentences, train, write_jsonl, write_reviews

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
SPECIAL = {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": 256}
FURTHER_LOSSES = {
    "granite": {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    "bamba": {"z_loss_coefficient": 0.01},
}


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


def save_base(family, folder, kind=None, **changes):
    torch.manual_seed(0)
    model = float_model(family, vocab_size=257, **SPECIAL, **FAMILIES[family] | changes)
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


def one_step(root, model, data="data.jsonl"):
    paths = {"model": root / model, "data": root / data, "eval_data": root / "held-out.jsonl"}
    return paths | PLAIN_DESCENT | {"max_steps": 1, "batch_size": 4, "packing": False}


def on_modelopt(root):
    """Its head is held in 16 bits, and the shared experts as codes."""
    lora = {"r": 2, "modules_to_save": ["lm_head", "shared_experts.up_proj"]}
    return one_step(root, "modelopt/published") | {"lora": lora}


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
    config = save_base("granite", root / "head-apart") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    write_jsonl(root / "alike.jsonl", [{"text": "state space"}] * 4)
    for family, keys in FURTHER_LOSSES.items():
        save_base(family, root / f"{family}-further", **keys)
    publish(root / "modelopt", "nemotron_h", "nvfp4", modelopt=True, **SPECIAL)
    for layout, keys in LAYOUTS.items():
        passes = keys | {"batch_size": 2 if layout == "context" else 1, "gradient_accumulation_steps": 2}
        starts = {"head-apart": "data.jsonl"} | {f"{family}-further": "alike.jsonl" for family in FURTHER_LOSSES}
        for model, data in starts.items():
            plan[f"{model}-{layout}"] = (
                one_step(root, model, data) | passes | {"output_dir": root / f"{model}-{layout}"}
            )
        plan[f"modelopt-{layout}"] = on_modelopt(root) | passes | {"output_dir": root / f"modelopt-{layout}"}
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


@pytest.mark.slow
def test_a_head_that_only_the_config_calls_tied_reaches_every_process(runs, tmp_path):
    train(output_dir=tmp_path, **one_step(runs, "head-apart"))
    for layout in LAYOUTS:
        assert_same_run(runs / f"head-apart-{layout}", tmp_path)


@pytest.mark.slow
def test_a_publisher_s_codes_reach_every_process(runs, tmp_path):
    train(output_dir=tmp_path, **on_modelopt(runs))
    for layout in LAYOUTS:
        assert_same_run(runs / f"modelopt-{layout}", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", FURTHER_LOSSES)
def test_a_further_loss_counts_once_in_a_step(runs, family, tmp_path):
    train(output_dir=tmp_path, **one_step(runs, f"{family}-further", "alike.jsonl"))
    model, ids = load_model(runs / f"{family}-further"), torch.tensor([[*b"state space", 256]])
    assert losses(tmp_path) == pytest.approx([model(ids, labels=ids).loss.item()], rel=1e-4)
    for layout in LAYOUTS:
        assert_same_run(runs / f"{family}-further-{layout}", tmp_path)


@pytest.mark.parametrize(
    "lora",
    [
        {"modules_to_save": ["lm_head", "embeddings", "shared_experts.up_proj"]},
        {"modules_to_save": ["embeddings"], "target_modules": ["lm_head"]},
    ],
    ids=str,
)
def test_a_quantised_module_is_trained_whole_in_floats(corpus, tmp_path, lora):
    base, ids = save_base("nemotron_h", tmp_path / "base"), torch.tensor([[*b"zebra", 256]])
    held_out = write_jsonl(tmp_path / "held-out.jsonl", [{"text": "zebra"}])
    keys = {"model": base, "quantize": "int8", "lora": lora, "eval_data": held_out, "max_steps": 2, "merge": True}
    results = train(corpus, tmp_path / "run", **keys)
    assert results["loss_after"] != pytest.approx(results["loss_before"], rel=1e-3)
    for folder in ("run", "run/merged"):
        loss = load_model(tmp_path / folder)(ids, labels=ids).loss
        assert loss.item() == pytest.approx(results["loss_after"], rel=1e-4)


@pytest.mark.parametrize("family", FURTHER_LOSSES)
def test_padding_does_not_enter_a_further_loss(family, tmp_path):
    save_base(family, tmp_path / "base", **FURTHER_LOSSES[family])
    texts = ["a", "a much longer row", "state", "space model"]
    for name in ("data", "held-out"):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": text + "!" * (name != "data")} for text in texts])
    train(output_dir=tmp_path / "run", **one_step(tmp_path, "base"))
    ids, mask = padded([torch.tensor([*text.encode(), 256]) for text in texts], "right")
    expected = load_model(tmp_path / "base")(ids, attention_mask=mask, labels=ids).loss
    assert losses(tmp_path / "run") == pytest.approx([expected.item()], rel=1e-4)


@pytest.mark.parametrize("family", FURTHER_LOSSES)
def test_the_held_out_loss_is_of_the_tokens_alone(corpus, tmp_path, family):
    bases = save_base(family, tmp_path / "a"), save_base(family, tmp_path / "b", **FURTHER_LOSSES[family])
    plain, balanced = (train(corpus, base.with_suffix(".run"), model=base, max_steps=1) for base in bases)
    assert balanced["loss_before"] == pytest.approx(plain["loss_before"], rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        (None, {"trainer": {"optim": "adafactor"}}, "adafactor, which cannot update sharded weights"),
        (None, {"lora": {}, "precision": "bf16"}, "needs torch 2.8"),
        (None, {"lora": {}, "quantize": "int8"}, "needs torch 2.8"),
        ("int4", {"lora": {}}, "needs torch 2.8"),
    ],
)
def test_what_cannot_be_sharded_is_refused_at_once(corpus, tmp_path, monkeypatch, kind, keys, message):
    base = save_base("nemotron_h", tmp_path / "base", kind)
    monkeypatch.setattr(arguments, "launched_processes", lambda: 2)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.7.1"))
    with pytest.raises(ValueError, match=message):
        train(corpus, tmp_path / "run", model=base, fsdp=True, **keys)
    assert not (tmp_path / "run").exists()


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
