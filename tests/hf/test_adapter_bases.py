"""An adapter of a model that we loaded meets that very model again, or is refused; also when it is merged."""

import json
import shutil

import peft
import pytest
import torch
import transformers

from mamba2_npu import Mamba2ForCausalLM, Mamba2ForSequenceClassification, load_model, load_tokenizer, quantize
from mamba2_npu.cli import main
from mamba2_npu.hf.checkpoints.adapters import Adapter
from mamba2_npu.quantization import quantized_kind
from tests.closeness import assert_close
from tests.quantization.models import float_model

from .test_adapters import IDS
from .test_published import config_of, publish, tensors_of
from .tiny import close

SLOW_HYBRIDS = [pytest.param(name, marks=pytest.mark.slow) for name in ("granite", "nemotron_h")]
families = pytest.mark.parametrize("name", ["untied", *SLOW_HYBRIDS])


def lora(targets=("in_proj",), **options):
    return peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False, task_type="CAUSAL_LM", **options)


def adapt(model, folder, **options):
    adapted = peft.get_peft_model(model, lora(**options)).eval()
    adapted.save_pretrained(folder)
    return adapted(IDS).logits


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config_of(folder) | changes))


@families
@pytest.mark.parametrize(
    "load", [lambda base: load_model(base, quantize="int4"), lambda b: quantize(load_model(b), "int4")]
)
def test_a_base_that_was_quantised_in_memory_is_quantised_again(name, load, tmp_path):
    expected = adapt(load(publish(tmp_path / "base", name)), tmp_path / "adapter")
    model = load_model(tmp_path / "adapter")
    assert quantized_kind(model) == "int4"
    assert_close(model(IDS).logits, expected)


def test_integers_that_loading_does_not_give_need_their_saved_folder(tmp_path):
    model = load_model(publish(tmp_path / "base", "untied"))
    quantize(model, "int4", calibration=torch.arange(256)[None]).save_pretrained(tmp_path / "int4")
    expected = adapt(model, tmp_path / "adapter")
    load_model(tmp_path / "base", quantize="int4").save_pretrained(tmp_path / "plain")
    for base in (None, tmp_path / "plain"):
        with pytest.raises(ValueError, match=r"trained on int4 weights that .* does not give"):
            load_model(tmp_path / "adapter", base=base)
    assert_close(load_model(tmp_path / "adapter", base=tmp_path / "int4")(IDS).logits, expected)


@families
def test_a_base_that_was_overwritten_since_is_refused(name, tmp_path):
    adapt(load_model(publish(tmp_path / "base", name)), tmp_path / "adapter")
    publish(tmp_path / "base", name)
    with pytest.raises(ValueError, match="base holds other weights"):
        load_model(tmp_path / "adapter")
    with pytest.raises(ValueError, match="base holds other weights"):
        Adapter.at(str(tmp_path / "adapter"), {}).check_base(load_model(tmp_path / "base"))


@pytest.mark.parametrize(("name", "key"), [("untied", "layer_norm_epsilon"), ("granite", "residual_multiplier")])
@pytest.mark.parametrize("place", ["adapter", "base"])
def test_an_edited_config_is_refused_if_it_changes_the_answers(name, key, place, tmp_path):
    expected = adapt(load_model(base := publish(tmp_path / "base", name)), tmp_path / place)
    edit_config(base, eos_token_id=5, use_cache=False, max_position_embeddings=9999, note="mine")
    assert_close(load_model(tmp_path / place)(IDS).logits, expected)
    edit_config(base, **{key: 0.25})
    with pytest.raises(ValueError, match=f"{key} was .* and is now 0.25"):
        load_model(tmp_path / place)


def test_a_setting_that_was_given_at_load_must_be_given_again(tmp_path):
    base, limit = publish(tmp_path / "base", "untied"), {"time_step_limit": (0.0, 0.5)}
    expected = adapt(Mamba2ForCausalLM.from_pretrained(base, dtype="float32", **limit), tmp_path / "adapter")
    with pytest.raises(ValueError, match="time_step_limit was"):
        load_model(tmp_path / "adapter")
    assert_close(
        Mamba2ForCausalLM.from_pretrained(tmp_path / "adapter", dtype="float32", **limit)(IDS).logits, expected
    )


@pytest.mark.parametrize("added", [False, True], ids=["PeftModel", "add_adapter"])
def test_weights_that_changed_in_memory_need_their_saved_folder(added, tmp_path):
    model = peft.get_peft_model(load_model(publish(tmp_path / "base", "untied")), lora()).merge_and_unload()
    model.save_pretrained(tmp_path / "merged")
    model.add_adapter(lora()) if added else (model := peft.get_peft_model(model, lora()))
    with pytest.warns(UserWarning, match="does not hold the weights under this adapter"):
        model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="did not hold the weights under"):
        load_model(tmp_path / "adapter")
    assert_close(load_model(tmp_path / "adapter", base=tmp_path / "merged")(IDS).logits, model.eval()(IDS).logits)


def merged_and_quantised(model):
    adapted = peft.get_peft_model(model, lora(lora_alpha=0.01))  # too small for the sample of quantised values to show
    return peft.get_peft_model(quantize(adapted.merge_and_unload(), "int8"), lora())


def with_another_norm(model):
    model.backbone.norm_f.weight.data += 0.5
    return peft.get_peft_model(model, lora())


def changed_under_the_adapter(model):
    adapted = peft.get_peft_model(model, lora())
    model.backbone.layers[0].mixer.out_proj.weight.data += 0.5
    return adapted


@pytest.mark.parametrize("adapted", [merged_and_quantised, with_another_norm, changed_under_the_adapter])
def test_any_weight_that_changed_at_any_time_is_noticed(adapted, tmp_path):
    model = adapted(load_model(publish(tmp_path / "base", "untied")))
    with pytest.warns(UserWarning, match="does not hold the weights under this adapter"):
        model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="did not hold the weights under"):
        load_model(tmp_path / "adapter")


def test_what_the_adapter_holds_or_can_unmerge_is_no_change(tmp_path):
    model = peft.get_peft_model(base := load_model(publish(tmp_path / "base", "untied")), lora(bias="all")).eval()
    for weight in (base.backbone.layers[0].mixer.conv1d.bias, base.get_input_embeddings().weight):
        weight.data += 0.5
    expected = model(IDS).logits
    model.merge_adapter()
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    assert_close(load_model(tmp_path / "adapter")(IDS).logits, expected)


def test_another_dtype_and_an_initialisation_that_peft_repeats_are_no_changes(tmp_path):
    float_model().save_pretrained(tmp_path / "base")
    adapt(load_model(tmp_path / "base").bfloat16().float(), tmp_path / "adapter")
    load_model(tmp_path / "adapter")
    config = peft.LoraConfig(r=2, target_modules=["in_proj"], init_lora_weights="pissa")
    (model := peft.get_peft_model(load_model(tmp_path / "base"), config)).save_pretrained(tmp_path / "pissa")
    assert_close(load_model(tmp_path / "pissa")(IDS).logits, model(IDS).logits)


def test_an_adapter_in_a_quantised_hybrid_s_folder_is_applied(tmp_path):
    base = publish(tmp_path / "base", "falcon_h1")
    with pytest.raises(ValueError, match="holds the float weights"):
        adapt(load_model(base, quantize="int8"), base)
    load_model(base, quantize="int8").save_pretrained(tmp_path / "int8")
    expected = adapt(load_model(tmp_path / "int8"), tmp_path / "int8")
    assert_close(load_model(tmp_path / "int8")(IDS).logits, expected)


def test_a_peft_model_s_several_adapters_and_its_card(tmp_path):
    model = peft.get_peft_model(load_model(publish(tmp_path / "base", "untied"), quantize="int4"), lora()).eval()
    model.add_adapter("second", lora())
    (tmp_path / "out").mkdir()
    (tmp_path / "out/README.md").write_text("---\nlicense: mit\n---\nMy words.\n")
    for _ in range(2):
        model.save_pretrained(tmp_path / "out")
    model.set_adapter("second")
    assert_close(load_model(tmp_path / "out/second")(IDS).logits, model(IDS).logits)
    assert "My words." in (tmp_path / "out/README.md").read_text()


def test_peft_is_left_alone_on_other_models(tmp_path):
    load_model(base := publish(tmp_path / "base", "granite"))
    adapt(transformers.AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter")
    assert not (tmp_path / "adapter/base_model.json").exists()


def merge(tmp_path, *options):
    return main(["merge", str(tmp_path / "adapter"), str(tmp_path / "merged"), *options])


@families
def test_a_bf16_base_is_merged_to_bf16_with_one_rounding(name, tmp_path):
    adapt(load_model(base := publish(tmp_path / "base", name)), tmp_path / "adapter")
    assert merge(tmp_path) == 0
    assert config_of(tmp_path / "merged") == config_of(base)
    load_model(tmp_path / "adapter").save_pretrained(tmp_path / "exact")
    exact, merged = tensors_of(tmp_path / "exact"), tensors_of(tmp_path / "merged")
    for key, value in merged.items():
        assert value.dtype == torch.bfloat16 or value.dim() == 1 or key.endswith("gate.weight"), key
        assert torch.equal(value, exact[key].to(value.dtype)), key
    assert load_tokenizer(tmp_path / "merged").encode("a") == [97]

    assert main(["quantize", str(tmp_path / "adapter"), str(tmp_path / "int8")]) == 0
    assert config_of(tmp_path / "int8")["torch_dtype"] == "bfloat16"
    assert torch.equal(
        load_model(tmp_path / "int8")(IDS).logits, load_model(tmp_path / "adapter", quantize="int8")(IDS).logits
    )


@families
@pytest.mark.parametrize("saved", [False, True], ids=["quantised on load", "a quantised folder"])
def test_a_quantised_base_is_merged_with_its_rounded_values(name, saved, tmp_path):
    base = publish(tmp_path / "base", name)
    assert main(["quantize", str(base), str(tmp_path / "int4"), "--type", "int4"]) == 0
    expected = adapt(
        load_model(tmp_path / "int4") if saved else load_model(base, quantize="int4"), tmp_path / "adapter"
    )
    if saved:
        (tmp_path / "adapter/base_model.json").unlink()  # as another program saves it
    assert merge(tmp_path, "--dtype", "float32") == 0
    assert "quantization_config" not in config_of(tmp_path / "merged")
    assert tensors_of(tmp_path / "merged").keys() == tensors_of(base).keys()
    close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(IDS).logits, expected, 1e-3)


def test_a_classifier_on_a_quantised_base_is_merged(tmp_path):
    base = Mamba2ForSequenceClassification.from_pretrained(publish(tmp_path / "base", "untied"), dtype="float32")
    config = peft.LoraConfig(r=2, target_modules=["in_proj"], init_lora_weights=False, task_type="SEQ_CLS")
    (model := peft.get_peft_model(quantize(base, "int4"), config).eval()).save_pretrained(tmp_path / "adapter")
    assert merge(tmp_path, "--dtype", "float32") == 0
    close(load_model(tmp_path / "merged")(IDS).logits, model(IDS).logits, 1e-3)


def test_what_merge_refuses(tmp_path, capsys):
    shutil.copytree(base := publish(tmp_path / "base", "untied"), tmp_path / "adapter")
    assert merge(tmp_path) == 1 and "is not an adapter" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "adapter")
    adapt(load_model(base), tmp_path / "adapter", targets=["in_proj", "lm_head"])
    assert main(["merge", str(tmp_path / "adapter"), str(base)]) == 1 and "not an empty" in capsys.readouterr().err
    float_model("tied", vocab_size=257).save_pretrained(base)
    assert merge(tmp_path) == 1 and "holds other weights" in capsys.readouterr().err
    adapt(load_model(base), tmp_path / "adapter", targets=["lm_head"])
    assert merge(tmp_path) == 1 and "cannot be merged" in capsys.readouterr().err
    assert not (tmp_path / "merged").exists()
