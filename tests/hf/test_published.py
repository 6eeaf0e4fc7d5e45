"""A folder that we write from a published one keeps what other programs look for in it."""

import copy
import json
import math
import pickle
import re
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mamba2_npu import convert, load_model, load_tokenizer, quantize
from mamba2_npu.cli import main
from mamba2_npu.hf.loading import byte_tokenizer
from mamba2_npu.hf.tokenizers.saving import save_tokenizer
from tests.finetune.runs import sentences, train, write_jsonl
from tests.quantization.encodings import ENCODINGS, encoded
from tests.quantization.models import float_model

CODE = {"configuration_x.py": "from .helpers import a\n", "helpers.py": "a = 1\n", "modeling_x.py": "1 / 0\n"}
# What transformers writes in other words, or leaves out.
SPELLINGS = {
    "granite": {"layer_types": ["mamba", "attention", "mamba"], "rope_theta": 10000, "rope_scaling": None},
    "falcon_h1": {"rope_theta": 1e11, "rope_scaling": None, "mamba_use_mlp": True},
    "zamba2": {"layers_block_type": ["mamba", "hybrid", "mamba"], "rope_theta": 10000},
    "untied": {},
    "nemotron_h": {
        "hybrid_override_pattern": "M*-E",
        "mtp_hybrid_override_pattern": "*E",
        "num_hidden_layers": 4,
        "num_nextn_predict_layers": 1,
        "auto_map": {"AutoConfig": "configuration_x.XConfig", "AutoModelForCausalLM": "modeling_x.XForCausalLM"},
    },
}


def config_of(folder):
    return json.loads((folder / "config.json").read_bytes())


def tensors_of(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


def mtp_of(folder):
    return {name: value.clone() for name, value in tensors_of(folder).items() if name.startswith("mtp.")}


def publish(folder, name="nemotron_h"):
    float_model(name, vocab_size=257).to(torch.bfloat16).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    new_words = ("dtype", "rope_parameters", "layer_types", "layers_block_type", "mtp_layers_block_type")
    config = {key: value for key, value in config_of(folder).items() if key not in new_words}
    config |= {"torch_dtype": "bfloat16", "transformers_version": "4.56.0", "time_step_limit": [0.0, math.inf]}
    (folder / "config.json").write_text(json.dumps(config | SPELLINGS[name]))
    if name == "nemotron_h":
        tensors = {name: value.clone() for name, value in tensors_of(folder).items()}
        for own, head in (("backbone.layers.1.", "mtp.layers.0."), ("backbone.layers.3.", "mtp.layers.1.")):
            tensors |= {name.replace(own, head): value + 1 for name, value in tensors.items() if own in name}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        for file, text in CODE.items():
            (folder / file).write_text(text)
    return folder


def assert_keeps_the_rest(folder, source):
    torch.testing.assert_close(mtp_of(folder), mtp_of(source), rtol=0, atol=0)
    assert {name: (folder / name).read_text() for name in CODE} == CODE
    assert config_of(folder).items() >= SPELLINGS["nemotron_h"].items()


@pytest.mark.parametrize("name", SPELLINGS)
def test_config_and_tensor_names_stay_as_published(name, tmp_path):
    source = publish(tmp_path / "source", name)
    load_model(source, dtype="auto").save_pretrained(tmp_path / "copy")
    assert config_of(tmp_path / "copy") == config_of(source)
    assert tensors_of(tmp_path / "copy").keys() == tensors_of(source).keys()


def test_changed_values_are_written_in_the_published_words(tmp_path):
    model = load_model(publish(tmp_path / "granite", "granite"))
    model.resize_token_embeddings(300, mean_resizing=False)
    del model.model.layers[2]
    model.config.update({"num_hidden_layers": 2, "layer_types": model.config.layer_types[:2]})
    model.config.rope_parameters["rope_theta"] = 5e5
    model.save_pretrained(tmp_path / "copy")
    changes = {"vocab_size": 300, "num_hidden_layers": 2, "layer_types": ["mamba", "attention"], "rope_theta": 5e5}
    assert config_of(tmp_path / "copy") == config_of(tmp_path / "granite") | changes | {"torch_dtype": "float32"}

    model = load_model(publish(tmp_path / "nemotron"), dtype="auto")
    del model.model.layers[3]
    model.config.layers_block_type = model.config.layers_block_type[:3]
    model.save_pretrained(tmp_path / "copy")
    changes = {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3}
    assert config_of(tmp_path / "copy") == config_of(tmp_path / "nemotron") | changes


def test_a_change_that_an_old_key_would_override_is_not_lost(tmp_path):
    source = publish(tmp_path / "source")
    (source / "config.json").write_text(json.dumps(config_of(source) | {"mamba_chunk_size": 8}))
    model = load_model(source)
    model.config.chunk_size = 16
    model.save_pretrained(tmp_path / "copy")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "copy", trust_remote_code=False).chunk_size == 16


def test_a_model_that_was_never_published_is_saved_for_llama_cpp_too(tmp_path):
    float_model("granite").save_pretrained(tmp_path)
    assert config_of(tmp_path)["layer_types"] == SPELLINGS["granite"]["layer_types"]
    float_model("nemotron_h", num_nextn_predict_layers=1).save_pretrained(tmp_path)
    assert config_of(tmp_path)["num_nextn_predict_layers"] == 0


@pytest.mark.parametrize("key", ["llm_config", "text_config"])
def test_a_multimodal_checkpoint_is_not_saved_over(key, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({key: {"model_type": "nemotron_h"}}))
    with pytest.raises(ValueError, match="holds a multimodal model"):
        float_model("nemotron_h").save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


def test_a_publisher_s_quantised_weights_are_not_saved(tmp_path):
    model = quantize(float_model(), "int4")
    model.backbone.layers[0].mixer.out_proj.weight = torch.nn.Parameter(encoded(ENCODINGS["nvfp4"], 32, 64)[0], False)
    with pytest.raises(ValueError, match="quantised as its publisher did it"):
        model.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_class_whose_file_is_missing_is_not_named(tmp_path):
    source = publish(tmp_path / "source")
    (source / "modeling_x.py").unlink()
    load_model(source).save_pretrained(tmp_path / "copy")
    assert config_of(tmp_path / "copy")["auto_map"] == {"AutoConfig": "configuration_x.XConfig"}


def test_the_tensors_that_do_not_run_outlive_their_file(tmp_path):
    source = publish(tmp_path / "source")
    model = load_model(shutil.copytree(source, tmp_path / "work"))
    assert not any(isinstance(tensor, torch.Tensor) for tensor in model.published.tensors.values())
    pickled = pickle.dumps(model.published)
    name, value = next(iter(mtp_of(source).items()))
    assert torch.equal(pickle.loads(pickled).tensors[name][...], value)
    for options in ({}, {"max_shard_size": "40KB"}):
        model.save_pretrained(tmp_path / "work", **options)
        assert_keeps_the_rest(tmp_path / "work", source)
    shutil.rmtree(tmp_path / "work")
    copy.deepcopy(model).save_pretrained(tmp_path / "copy")
    assert_keeps_the_rest(tmp_path / "copy", source)
    with pytest.raises(OSError, match="has changed since the model was loaded"):
        pickle.loads(pickled).tensors[name][...]


@pytest.mark.slow
def test_every_way_of_saving_keeps_the_rest(tmp_path):
    source = publish(tmp_path / "source")
    stock = transformers.AutoModelForCausalLM.from_pretrained(source, trust_remote_code=False)
    convert(stock).save_pretrained(tmp_path / "converted")
    assert main(["quantize", str(source), str(tmp_path / "int8")]) == 0
    load_model(tmp_path / "int8").save_pretrained(tmp_path / "again")
    peft.get_peft_model(load_model(source), peft.LoraConfig(target_modules=["in_proj"])).save_pretrained(tmp_path / "a")
    assert main(["merge", str(tmp_path / "a"), str(tmp_path / "merged")]) == 0
    for name in ("converted", "int8", "again", "merged"):
        assert_keeps_the_rest(tmp_path / name, source)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_finetune_keeps_the_rest(lora, tmp_path):
    source, data = publish(tmp_path / "source"), write_jsonl(tmp_path / "a.jsonl", ({"text": s} for s in sentences(8)))
    train(data, tmp_path / "run", model=source, lora=lora, merge=bool(lora), max_steps=1, held_out=0)
    result = tmp_path / "run/merged" if lora else tmp_path / "run"
    assert_keeps_the_rest(result, source)
    changed = {key for key, value in config_of(result).items() if config_of(source).get(key, ...) != value}
    assert changed - {"bos_token_id", "eos_token_id", "pad_token_id"} == (set() if lora else {"torch_dtype"})


# vLLM's names for modules that are packed, and for some that are not.
VLLM_NAMES = {
    "falcon_h1": ("model.2.mixer.in_proj model.layers.0.qkv_proj model.layers.0.feed_forward.up_proj", "lm_head"),
    "granite": (
        "model.layers.0.mixer.out_proj model.layers.0.shared_mlp.input_linear"
        " model.layers.0.block_sparse_moe.experts.0.gate_proj",
        "model.layers.0.block_sparse_moe.gate model.layers.0.mixer.conv1d",
    ),
    "zamba2": (
        "1.mixer.in_proj 0.qkv_proj 0.o_proj 0.feed_forward.gate_up_proj 2.linear",
        "0.feed_forward.gate_up_proj_adapter_list.0.A",
    ),
    "nemotron_h": (
        "model.layers.3.mixer.experts.0.up_proj model.layers.3.mixer.shared_experts.down_proj",
        "model.layers.3.mixer.gate mtp.layers.0.mixer.q_proj mtp.layers.1.mixer.experts.0.up_proj",
    ),
}


def is_target(folder, name):
    config = config_of(folder)["quantization_config"]

    def matches(patterns):
        return any(re.match(each[3:], name) if each.startswith("re:") else each == name for each in patterns)

    return matches(config["config_groups"]["group_0"]["targets"]) and not matches(config["ignore"])


@pytest.mark.parametrize("name", VLLM_NAMES)
def test_the_targets_match_vllm_s_names(name, tmp_path):
    quantize(float_model(name), "int4").save_pretrained(tmp_path)
    packed, floats = (names.split() for names in VLLM_NAMES[name])
    assert [each for each in packed + floats if is_target(tmp_path, each)] == packed


def test_a_float_module_is_no_target_although_its_namesake_is(tmp_path):
    quantize(float_model("nemotron_h", moe_shared_expert_intermediate_size=24), "int4").save_pretrained(tmp_path)
    for name in tensors_of(tmp_path):
        if name.endswith((".weight", ".weight_packed")):
            module = name.rpartition(".")[0].replace("backbone.", "model.")
            assert is_target(tmp_path, module) == name.endswith("_packed"), name


def test_a_tokenizer_keeps_what_transformers_would_drop(tmp_path):
    byte_tokenizer().save_pretrained(source := tmp_path / "source")
    config = json.loads((source / "tokenizer_config.json").read_bytes()) | {"add_bos_token": False}
    (source / "tokenizer_config.json").write_text(json.dumps(config))
    (source / "tokenizer.model").write_bytes(b"pieces")
    tokenizer = load_tokenizer(source)
    tokenizer.add_tokens(["<new>"], special_tokens=True)
    save_tokenizer(tokenizer, tmp_path / "copy")
    saved = json.loads((tmp_path / "copy/tokenizer_config.json").read_bytes())
    assert (saved["add_bos_token"], saved["tokenizer_class"]) == (False, "PreTrainedTokenizerFast")
    assert saved["added_tokens_decoder"]["257"]["content"] == "<new>"
    assert (tmp_path / "copy/tokenizer.model").read_bytes() == b"pieces"
    assert load_tokenizer(tmp_path / "copy").encode("a<new>") == [97, 257]
