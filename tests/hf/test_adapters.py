"""An adapter meets the base that it was trained on, whoever wrote it and whichever loader opens it."""

import json
import logging
import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from mamba2_npu import Mamba2ForCausalLM, Mamba2ForSequenceClassification, load_model, load_tokenizer
from mamba2_npu.hf.loading import byte_tokenizer
from tests.closeness import assert_close

from .tiny import tiny_hybrid, tiny_model

IDS = torch.arange(3, 12)[None]
loaders = pytest.mark.parametrize("load", [load_model, Mamba2ForCausalLM.from_pretrained])


def adapt(model, folder, revision=None, **options):
    """Saves a random adapter, and returns its logits."""
    config = peft.LoraConfig(target_modules=["in_proj"], init_lora_weights=False, **options)
    adapted = peft.get_peft_model(model, config, revision=revision).eval()
    adapted.save_pretrained(folder, save_embedding_layers=len(model.get_input_embeddings().weight) != 64)
    return adapted(IDS).logits


@pytest.fixture
def base(tmp_path):
    tiny_model().save_pretrained(tmp_path / "work" / "base")
    return tmp_path / "work" / "base"


@loaders
def test_an_adapter_trained_on_a_loaded_adapter_keeps_the_first(load, base, tmp_path):
    adapt(load_model(base), tmp_path / "first")
    expected = adapt(load_model(tmp_path / "first"), tmp_path / "second")
    assert_close(load(tmp_path / "second")(IDS).logits, expected)
    with pytest.raises(ValueError, match="holds the adapter that this one was trained on"):
        adapt(load_model(tmp_path / "first"), tmp_path / "first")
    shutil.copytree(tmp_path / "second", tmp_path / "first", dirs_exist_ok=True)
    with pytest.raises(ValueError, match="names itself as its base"):
        load(tmp_path / "first")


@loaders
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_an_adapter_with_a_bias_opens_on_projections_that_have_none(load, base, tmp_path):
    expected = adapt(load_model(base), tmp_path / "adapter", lora_bias=True)
    assert_close(load(tmp_path / "adapter")(IDS).logits, expected)


@loaders
def test_a_relative_base_is_found_from_any_working_folder(load, base, tmp_path, monkeypatch):
    monkeypatch.chdir(base.parent)
    expected = adapt(load("base"), tmp_path / "adapter")
    monkeypatch.chdir(tmp_path)
    tiny_model().save_pretrained("base")
    assert_close(load("adapter")(IDS).logits, expected)


@loaders
def test_a_recorded_base_may_move_and_another_is_refused(load, base, tmp_path):
    adapter = base.parent / "adapter"
    expected = adapt(load_model(base), adapter)
    (base / "generation_config.json").write_text('{"max_new_tokens": 3}')
    byte_tokenizer().save_pretrained(base)
    base.parent.rename(tmp_path / "moved")
    tiny_model().save_pretrained(base)
    adapter = tmp_path / "moved" / "adapter"
    assert_close(load(adapter)(IDS).logits, expected)

    elsewhere = (tmp_path / "moved" / "base").rename(tmp_path / "elsewhere")
    for options in ({}, {"base": base}):
        with pytest.raises(ValueError, match="base holds other weights"):
            load(adapter, **options)
    assert_close(load(adapter, base=elsewhere)(IDS).logits, expected)
    assert load_tokenizer(adapter, base=elsewhere).encode("a") == [97]


@loaders
def test_a_model_that_merely_lies_beside_an_adapter_is_not_its_base(load, base, tmp_path):
    tiny_model().save_pretrained(tmp_path / "other")
    expected = adapt(load_model(base), tmp_path / "other")
    assert_close(load(tmp_path / "other")(IDS).logits, expected)
    expected = adapt(load_model(base), base)
    assert_close(load(base)(IDS).logits, expected)


def test_save_pretrained_records_the_base_of_an_adapter(base, tmp_path):
    expected = adapt(load_model(base), tmp_path / "adapter")
    moved = base.rename(tmp_path / "moved")
    Mamba2ForCausalLM.from_pretrained(tmp_path / "adapter", base=moved).save_pretrained(tmp_path / "again")
    assert_close(load_model(tmp_path / "again")(IDS).logits, expected)
    tiny_model().save_pretrained(moved)
    with pytest.raises(ValueError, match="moved holds other weights"):
        load_model(tmp_path / "again")


def with_adapter(source, **options):
    model = load_model(source)
    model.add_adapter(peft.LoraConfig(target_modules=["in_proj"], init_lora_weights=False, **options))
    return model


def test_a_base_that_was_overwritten_before_the_save_is_not_vouched_for(base, tmp_path):
    shutil.copytree(base, tmp_path / "copy")
    model = with_adapter(base)
    tiny_model().save_pretrained(base)
    with pytest.warns(UserWarning, match="does not hold the weights under this adapter"):
        model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="did not hold the weights under"):
        load_model(tmp_path / "adapter")
    assert_close(load_model(tmp_path / "adapter", base=tmp_path / "copy")(IDS).logits, model(IDS).logits)


def test_a_record_does_not_outlive_its_adapter(base, tmp_path):
    with_adapter(base).save_pretrained(tmp_path / "adapter")
    tiny_model().save_pretrained(tmp_path / "other")
    expected = adapt(AutoModelForCausalLM.from_pretrained(tmp_path / "other"), tmp_path / "adapter")
    assert_close(load_model(tmp_path / "adapter")(IDS).logits, expected)


def test_a_chain_follows_its_moved_model_and_is_not_saved_over(base, tmp_path):
    with_adapter(base).save_pretrained(tmp_path / "first")
    model = with_adapter(tmp_path / "first")
    with pytest.raises(ValueError, match="holds the adapter that this one was trained on"):
        model.save_pretrained(tmp_path / "first")
    model.save_pretrained(tmp_path / "second")
    moved = base.rename(tmp_path / "moved")
    assert_close(load_model(tmp_path / "second", base=moved)(IDS).logits, model(IDS).logits)


def test_an_adapter_in_its_base_s_folder_moves_with_it(base, tmp_path):
    model = with_adapter(base)
    model.save_pretrained(base)
    assert_close(load_model(base.rename(tmp_path / "moved"))(IDS).logits, model(IDS).logits)


def test_an_adapter_of_a_variant_does_not_meet_the_default_weights(base, tmp_path):
    tiny_model().save_pretrained(base, variant="v2")
    with pytest.warns(UserWarning, match="does not hold the weights under this adapter"):
        adapt(Mamba2ForCausalLM.from_pretrained(base, variant="v2"), tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"base \(v2\) did not hold the weights"):
        load_model(tmp_path / "adapter")


@loaders
def test_dora_opens_and_an_activated_lora_is_refused(load, base, tmp_path):
    model = with_adapter(base, use_dora=True)
    with torch.no_grad():
        model.backbone.layers[0].mixer.in_proj.lora_magnitude_vector["default"].weight *= 2
    model.save_pretrained(tmp_path / "dora")
    assert_close(load(tmp_path / "dora")(IDS).logits, model(IDS).logits)
    adapt(load_model(base), tmp_path / "activated", alora_invocation_tokens=[5], task_type="CAUSAL_LM")
    with pytest.raises(ValueError, match="activated LoRA"):
        load(tmp_path / "activated")


def publish(folder, cache, repo, **revisions):
    """Puts folders into a hub cache, by the names of their revisions."""
    root = cache / f"models--{repo.replace('/', '--')}"
    (root / "refs").mkdir(parents=True)
    for index, (name, source) in enumerate(revisions.items()):
        (root / "refs" / name).write_text(str(index) * 40)
        shutil.copytree(folder / source, root / "snapshots" / (str(index) * 40))


@loaders
def test_the_revisions_of_an_adapter_and_of_its_base_are_obeyed(load, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name in ("old", "new"):
        tiny_model().save_pretrained(tmp_path / name)
    publish(tmp_path, tmp_path / "hub", "someone/base", v1="old", main="new")
    model = load_model(tmp_path / "old")
    model.name_or_path = "someone/base"
    expected = adapt(model, tmp_path / "adapter", revision="v1")
    adapt(load_model("someone/base"), tmp_path / "later")
    publish(tmp_path, tmp_path / "hub", "someone/adapter", first="adapter", main="later")
    assert_close(load("someone/adapter", revision="first")(IDS).logits, expected)

    for source, revision in (("someone/base", "v1"), ("someone/adapter", "first")):  # PEFT is not told the revision
        expected = adapt(load_model(source, revision=revision), tmp_path / "next")
        assert_close(load(tmp_path / "next")(IDS).logits, expected)


@pytest.mark.parametrize("load", [load_model, Mamba2ForSequenceClassification.from_pretrained])
def test_a_classifier_s_adapter_gets_its_head(load, base, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    model = Mamba2ForSequenceClassification.from_pretrained(base, num_labels=5)
    expected = adapt(model, tmp_path / "adapter", task_type="SEQ_CLS")
    assert "score.weight" in caplog.text  # this head is new
    caplog.clear()
    assert_close(load(tmp_path / "adapter")(IDS).logits, expected)
    assert "score.weight" not in caplog.text


def test_a_classifier_s_adapter_takes_the_caller_s_classes_if_they_fit(base, tmp_path):
    load, folder, names = Mamba2ForSequenceClassification.from_pretrained, tmp_path / "adapter", dict(enumerate("abc"))
    expected = adapt(model := load(base, num_labels=3), folder, task_type="SEQ_CLS")
    for options in ({"config": type(model.config).from_pretrained(base, id2label=names)}, {"id2label": names}):
        loaded = load(folder, **options)
        assert loaded.config.id2label == names
        assert_close(loaded(IDS).logits, expected)
    with pytest.raises(RuntimeError, match=r"size mismatch for score"):
        load(folder, id2label={0: "a", 1: "b"})


@loaders
def test_added_tokens_and_a_generation_config_are_kept(load, base, tmp_path):
    model = load_model(base)
    model.resize_token_embeddings(70, mean_resizing=False)
    expected = adapt(model, tmp_path / "adapter", task_type="CAUSAL_LM")
    (tmp_path / "adapter" / "generation_config.json").write_text(json.dumps({"eos_token_id": 69}))
    loaded = load(tmp_path / "adapter")
    assert_close(loaded(IDS).logits, expected)
    assert loaded.generation_config.eos_token_id == 69


def test_a_hybrid_s_adapters_chain_too(tmp_path):
    tiny_hybrid("bamba").save_pretrained(tmp_path / "base")
    adapt(load_model(tmp_path / "base"), tmp_path / "first")
    expected = adapt(load_model(tmp_path / "first"), tmp_path / "second")
    assert_close(load_model(tmp_path / "second")(IDS).logits, expected)


def test_trl_never_takes_the_base_for_the_reference_model(base, tmp_path):
    from trl.trainer.utils import create_model_from_path, get_config_model_id

    adapt(load_model(base), tmp_path / "adapter")
    name = get_config_model_id(load_model(tmp_path / "adapter").config)
    assert name == str(tmp_path / "adapter")
    with pytest.raises((ValueError, OSError), match="adapter"):  # TRL cannot open an adapter, and must be given a model
        create_model_from_path(name)
