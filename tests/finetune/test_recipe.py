import subprocess
import sys

import pytest

from mamba2_npu.cli import main
from mamba2_npu.finetune.arguments import training_arguments
from mamba2_npu.finetune.lora import lora_config
from mamba2_npu.finetune.recipe import load_recipe, shipped_recipes
from mamba2_npu.hf.loading import model_config
from mamba2_npu.utils import dtypes

REQUIRED = {"data": ["a.txt"], "output_dir": "out"}


def test_the_four_kinds_of_recipe_and_the_demo_ship():
    assert set(shipped_recipes()) == {"demo", "pretrain", "full", "lora-chat", "fsdp"}


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipes_are_valid(name):
    recipe = load_recipe(name, REQUIRED)
    assert training_arguments(recipe).learning_rate == recipe.learning_rate
    assert recipe.lora is None or lora_config(recipe).target_modules == "all-linear"
    assert recipe.architecture is None or model_config(recipe.architecture).hidden_size >= 64


def test_overrides_replace_keys_their_alternatives_and_nested_keys():
    recipe = load_recipe("demo", {"model": "base", "epochs": "2", "lora.r": 4, "dataset": "some/set"})
    assert (recipe.model, recipe.architecture, recipe.epochs, recipe.max_steps) == ("base", None, 2, None)
    assert (recipe.lora, recipe.data) == ({"r": 4}, [])
    assert load_recipe("lora-chat", REQUIRED | {"lora.r": 4}).lora["lora_alpha"] == 32


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_as_windows_saves_it(tmp_path, encoding):
    path = tmp_path / "mine.yaml"
    path.write_bytes("model: base\r\n\r\nlearning_rate: 3e-4\r\ntrainer: {adam_epsilon: 1e-6}\r\n".encode(encoding))
    recipe = load_recipe(str(path), REQUIRED)
    assert (recipe.learning_rate, recipe.trainer) == (3e-4, {"adam_epsilon": 1e-6})


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("learning_rat: 1", [], "unknown key 'learning_rat' in recipe mine.yaml; did you mean 'learning_rate'?"),
        ("lora: {rank: 8}", [], "unknown key 'rank' in lora"),
        ("lora: {use_dora: 'false'}", [], "lora.use_dora is the text 'false'; expected a value of type bool"),
        ("trainer: {max_grad_norm: '1'}", [], "trainer.max_grad_norm is the text '1'"),
        ("trainer: {adam_beta: 0.9}", [], "unknown key 'adam_beta' in trainer"),
        ("trainer: {save_only_model: true}", [], "trainer.save_only_model cannot be set"),
        ("trainer: {learning_rate: 1}", [], "trainer.learning_rate cannot be set"),
        ("trainer: {fsdp_config: {cpu_offload: true}}", [], "expected only reshard_after_forward"),
        ("", ["--precision", "half"], "precision is 'half': expected one of auto, float32, "),
        ("", ["--quantize", "int2"], "quantize is 'int2': expected int8 or int4"),
        ("", ["--precision", "float16", "--device", "cpu"], "fp16 needs an NPU or a GPU"),
        ("", ["--set", "epoch=1"], "unknown key 'epoch'"),
        ("", ["--set", "epochs"], "expected KEY=VALUE"),
        ("seed: 1\nseed: 2", [], "the key 'seed' is given twice in \"mine.yaml\", line 3"),
        ("seed: [", [], '"mine.yaml", line 2'),
        ("batch_size: 0", [], "batch_size is 0: Input should be greater than 0"),
        ("", ["--learning-rate", "nan"], "learning_rate is 'nan'"),
        ("", ["--learning-rate", "0,001"], "learning_rate is '0,001'"),
        ("architecture: mamba2-130m", [], "give either --model, to fine-tune, or --architecture"),
        ("", ["--encoding", "ansi-ish"], "is not a text encoding"),
        ("", ["--dataset-split", "test"], "dataset_split needs --dataset"),
        ("", ["--held-out", "0.3", "--eval-data", "b.txt"], "held_out takes a share of the data"),
        ("", ["--preview", "--set", "trainer.max_grad=1"], "unknown key 'max_grad' in trainer"),
        ("", ["--context-parallel", "2"], "must be a multiple of that, and not 1"),
        ("merge: true", [], "merge needs lora"),
        ("precision: fp16\ndevice: cpu", [], "fp16 needs an NPU or a GPU"),
    ],
)
def test_a_wrong_recipe_is_refused_before_anything_is_written(tmp_path, monkeypatch, capsys, text, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text(f"model: base\n{text}")
    assert main(["finetune", "mine.yaml", "--data", "a.txt", "--output-dir", "out", *flags]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("long", "short"), dtypes.SHORT_NAMES.items())
def test_precision_takes_both_names_of_a_dtype(long, short):
    assert {load_recipe("demo", {"precision": name}).precision for name in (long, short)} == {short}


def test_a_flag_is_never_abbreviated(capsys):
    with pytest.raises(SystemExit):
        main(["finetune", "demo", "--max-len", "8"])
    assert "unrecognized arguments: --max-len" in capsys.readouterr().err


def test_help_imports_neither_torch_nor_transformers():
    command = [sys.executable, "-X", "importtime", "-m", "mamba2_npu", "finetune", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(text in done.stdout for text in ("--max-length", "1024)", ".xlsx", "mamba2-npu finetune lora-chat"))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"pydantic", "torch", "transformers"} == {"pydantic"}


def test_a_launcher_option_that_would_have_no_effect_is_refused(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setenv("FSDP_OFFLOAD_PARAMS", "true")
    with pytest.raises(ValueError, match="fsdp_offload_params is unsupported"):
        training_arguments(load_recipe("demo"))


def test_missing_things_are_named():
    with pytest.raises(FileNotFoundError, match="no recipe file lora; the shipped recipes are demo, fsdp"):
        load_recipe("lora")
    with pytest.raises(ValueError, match="output_dir is not set: give --output-dir"):
        load_recipe("full", {"data": "a.txt"})
