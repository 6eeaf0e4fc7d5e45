"""Two gloo processes on the loopback interface against one process with twice the batch."""

import pytest
import torch
import transformers
import yaml

from mamba2_npu.finetune.job import Interrupted
from mamba2_npu.hf.loading import load_model

from .hybrids import save_hybrid
from .launching import assert_same_run, launch, run_on_two_processes, seen
from .runs import (
    PLAIN_DESCENT,
    assert_same_weights,
    losses,
    settings,
    signal_during_step,
    train,
    write_jsonl,
    write_reviews,
)

pytestmark = pytest.mark.slow

LORA = {"r": 2}
ONE_STEP = PLAIN_DESCENT | {"max_steps": 1}  # over more steps, the tiny Zamba2 amplifies rounding errors
BF16_STEP = ONE_STEP | {"precision": "bf16"}
UNTIED = {"architecture.tie_word_embeddings": False}


@pytest.fixture(scope="module")
def runs(corpus, trained, tmp_path_factory):
    """The folder that holds the two processes' runs."""
    root = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        signal_during_step(patch, 2)
        train(corpus, root / "one-then-fsdp")
    lora = {"fsdp": True, "model": trained, "lora": LORA}
    split = {"context_parallel": 2, "batch_size": 4}
    plan = {
        "ddp": {"save_steps": 2},
        "ddp-accumulated": {"batch_size": 1, "gradient_accumulation_steps": 2},
        "ddp-lora": lora | {"fsdp": False, "activation_checkpointing": True},
        "ddp-broken": {"interrupt_at": 5},
        "ddp-resumed": {"output_dir": root / "ddp-broken"},
        "fsdp": {"fsdp": True, "save_steps": 2},
        "fsdp-accumulated": {
            "fsdp": True,
            "batch_size": 1,
            "gradient_accumulation_steps": 2,
            "activation_checkpointing": True,
        },
        "fsdp-untied": {"fsdp": True, **UNTIED},
        "fsdp-hybrid": {"fsdp": True, "model": save_hybrid("bamba", root / "bamba")},
        "fsdp-shared-layers": {"fsdp": True, "model": save_hybrid("zamba2", root / "zamba2"), **ONE_STEP},
        "fsdp-unsharded-backward": {"fsdp": True, "trainer": {"fsdp_config": {"reshard_after_forward": False}}},
        "fsdp-bf16": {"fsdp": True, "precision": "bf16"},
        "fsdp-experts-bf16": {"fsdp": True, "model": save_hybrid("granite", root / "granite"), **BF16_STEP},
        "ddp-experts-bf16": {"model": root / "granite", **BF16_STEP},
        "fsdp-lora-bf16": lora | {"precision": "bf16"},
        "fsdp-lora-broken": lora | {"interrupt_at": 3},
        "fsdp-lora": lora | {"output_dir": root / "fsdp-lora-broken", "merge": True},
        "fsdp-broken": {"fsdp": True, "interrupt_at": 5},
        "fsdp-resumed": {"fsdp": True, "output_dir": root / "fsdp-broken"},
        "fsdp-then-one": {"fsdp": True, "interrupt_at": 3},
        "one-then-fsdp": {"fsdp": True},
        "context": split,
        "context-fsdp": split | {"fsdp": True, "activation_checkpointing": True},
        "context-lora": split | {"model": trained, "lora": LORA, "batch_size": 2, "gradient_accumulation_steps": 2},
        "context-broken": split | {"interrupt_at": 3},
        "context-then-ddp": {"output_dir": root / "context-broken"},
        "classifier": {"data": write_reviews(root / "reviews.csv"), "fsdp": True},
        "context-classifier": split | {"data": root / "reviews.csv", "model": trained, "refused": True},
        "bad-row": {"data": write_jsonl(root / "bad.jsonl", [{"text": 1}]), "refused": True},
    }
    plan = {name: {"data": corpus, "output_dir": root / name, "batch_size": 2} | run for name, run in plan.items()}
    run_on_two_processes(plan, root)
    return root


@pytest.mark.parametrize(
    "name", ["ddp", "ddp-accumulated", "fsdp", "fsdp-accumulated", "fsdp-unsharded-backward", "one-then-fsdp"]
)
def test_two_processes_match_one(runs, trained, name):
    assert_same_run(runs / name, trained)


def test_so_do_adapters_untied_heads_and_hybrids(runs, corpus, trained, tmp_path):
    train(corpus, tmp_path / "lora", model=trained, lora=LORA)
    train(corpus, tmp_path / "untied", **UNTIED)
    train(corpus, tmp_path / "hybrid", model=runs / "bamba")
    train(corpus, tmp_path / "shared", model=runs / "zamba2", **ONE_STEP)
    assert_same_run(runs / "fsdp-shared-layers", tmp_path / "shared")
    assert_same_run(runs / "ddp-lora", tmp_path / "lora")
    assert_same_run(runs / "context-lora", tmp_path / "lora")
    assert_same_run(runs / "fsdp-lora-broken", tmp_path / "lora")
    assert_same_run(runs / "fsdp-untied", tmp_path / "untied")
    assert_same_run(runs / "fsdp-hybrid", tmp_path / "hybrid")


@pytest.mark.parametrize("name", ["fsdp", "fsdp-hybrid", "fsdp-shared-layers", "fsdp-lora", "fsdp-resumed"])
def test_fsdp_really_shards_and_only_one_process_loads_the_weights(runs, name):
    assert seen(runs, name, "sharded") == [True, True]
    assert seen(runs, name, "loaded") == [name != "fsdp", False]


@pytest.mark.parametrize("name", ["fsdp-bf16", "fsdp-lora-bf16"])
def test_fsdp_keeps_the_recurrence_in_fp32(runs, name):
    assert seen(runs, name, "dtypes") == [["torch.float32 torch.float32 torch.float32 torch.bfloat16"]] * 2


def test_gathering_in_16_bits_gives_the_step_of_unsharded_weights(runs):
    sharded, whole = runs / "fsdp-experts-bf16", runs / "ddp-experts-bf16"
    for key in ("loss", "grad_norm"):
        assert losses(sharded, key) == pytest.approx(losses(whole, key), rel=1e-5)
    assert_same_weights(sharded, whole, 1e-5)


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_a_signal_to_one_process_stops_both_and_they_resume_exactly(runs, name):
    assert seen(runs, f"{name}-broken", "outcome") == ["interrupted"] * 2
    assert_same_weights(runs / f"{name}-broken", runs / name)


@pytest.mark.parametrize("folder", ["ddp", "ddp/checkpoint-4", "fsdp", "fsdp/checkpoint-4"])
def test_their_checkpoints_open_in_one_process(runs, trained, folder):
    ids = torch.tensor([list(b"state space")])
    stock = transformers.AutoModelForCausalLM.from_pretrained(runs / folder)
    expected = load_model(trained.joinpath(*folder.split("/")[1:]))
    torch.testing.assert_close(stock(ids).logits, expected(ids).logits, atol=1e-3, rtol=0)
    assert (model := load_model(runs / folder)).lm_head.weight is model.get_input_embeddings().weight


def test_one_process_resumes_a_sharded_run(runs, corpus, trained):
    assert train(corpus, runs / "fsdp-then-one")["steps"] == 6
    assert_same_run(runs / "fsdp-then-one", trained)


def test_every_process_hears_of_a_bad_row(runs):
    assert all("bad.jsonl, line 1: the text is 1" in outcome for outcome in seen(runs, "bad-row", "outcome"))


def test_accelerate_launch_runs_the_command(corpus, trained, tmp_path):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(settings(corpus, tmp_path / "run", batch_size=2)))
    launcher = ["--use_fsdp", "--fsdp_version", "2", "--num_processes", "2"]
    launcher += ["--main_process_ip", "127.0.0.1", "--main_process_port", "PORT"]
    shown = launch("accelerate.commands.launch", *launcher, "-m", "mamba2_npu", "finetune", tmp_path / "recipe.yaml")
    assert shown.count("2 processes with FSDP2") == 1
    assert_same_run(tmp_path / "run", trained)


@pytest.mark.parametrize("name", ["context", "context-fsdp", "context-broken"])
def test_rows_split_over_two_processes_match_one(runs, trained, name):
    assert_same_run(runs / name, trained)
    assert seen(runs, name, "longest") == [24, 24]


def test_a_split_classifier_is_refused_before_the_weights_are_read(runs):
    assert all("context_parallel cannot split" in outcome for outcome in seen(runs, "context-classifier", "outcome"))
    assert seen(runs, "context-classifier", "loaded") == [False, False]


def test_a_sharded_classifier_matches_one_process(runs, tmp_path):
    train(runs / "reviews.csv", tmp_path)
    assert_same_run(runs / "classifier", tmp_path)
    assert losses(runs / "classifier", "eval_accuracy") == losses(tmp_path, "eval_accuracy")


def test_two_groups_of_two_processes_match_one(corpus, trained, tmp_path):
    values = settings(corpus, tmp_path / "run", batch_size=2, context_parallel=2)
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(values))
    rendezvous = ["--nproc-per-node", "4", "--master-addr", "127.0.0.1", "--master-port", "PORT"]
    shown = launch("torch.distributed.run", *rendezvous, "-m", "mamba2_npu", "finetune", tmp_path / "recipe.yaml")
    assert "4 processes with DDP, each row split over 2" in shown
    assert_same_run(tmp_path / "run", trained)
