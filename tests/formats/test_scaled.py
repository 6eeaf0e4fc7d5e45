"""The folders of ModelOpt and compressed-tensors, and the refusal of other formats."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

from mamba2_npu import Mamba2ForCausalLM, convert, load_model
from mamba2_npu.cli import main
from mamba2_npu.hf.checkpoints.reading import read_tensors
from mamba2_npu.hf.checkpoints.weights import StoredTensor
from mamba2_npu.quantization import QuantizedWeight
from tests.finetune.runs import sentences, train, write_jsonl
from tests.hf.tiny import close, tokens
from tests.quantization.models import float_model, quantized_weights

from .checks import assert_same_logits, assert_the_engine_agrees
from .publishers import SCHEMES, compress, compressed_tensors_config, edit_json, publish, save_tensors

NAME = "layers.0.in_proj"


def mixed(name):
    return "fp8-tensor" if name.endswith(("in_proj.weight", "shared_experts.down_proj.weight")) else "nvfp4"


MODELOPT = {"modelopt": True, "quantized": r"(proj|lm_head|embeddings)\.weight$"}


def read_back(folder, parts, scheme):
    save_tensors({f"{NAME}.{key}": value for key, value in parts.items()}, folder / "model.safetensors")
    config = {"quantization_config": compressed_tensors_config(scheme)}
    (weight,) = read_tensors([str(folder / "model.safetensors")], config, torch.float32).values()
    return weight[...]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_weight_has_the_values_that_compressed_tensors_gives_it(scheme, tmp_path):
    parts, expected = compress(torch.randn(1403, 96) * torch.rand(1403, 1), scheme)  # it is read in several pieces
    weight = read_back(tmp_path, parts, scheme)
    assert (type(weight) is QuantizedWeight) == (scheme != "w4a16-8")
    torch.testing.assert_close(weight.dequantize(), expected, rtol=1e-6, atol=0)
    if scheme not in ("w4a16-8", "w4a16-48", "fp8-block"):  # whose scales are repeated
        assert weight.packed.nbytes + weight.scales.nbytes < 1.2 * sum(part.nbytes for part in parts.values())


def test_a_last_group_may_be_short(tmp_path):
    parts, expected = compress(torch.randn(20, 144), "w4a16-48")
    parts |= {"weight_packed": parts["weight_packed"][:, :16], "weight_shape": torch.tensor([20, 128])}
    torch.testing.assert_close(read_back(tmp_path, parts, "w4a16-48").dequantize(), expected[:, :128])


@pytest.mark.parametrize(("scheme", "inputs"), [("fp8", 20), ("nvfp4", 48), ("w4a16-channel", 20), ("w4a16-zero", 48)])
def test_rows_that_the_kernels_do_not_take_become_floats(scheme, inputs, tmp_path):
    parts, expected = compress(torch.randn(21, inputs), scheme)
    torch.testing.assert_close(read_back(tmp_path, parts, scheme), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("family", "scheme", "options"),
    [
        ("tied", "w4a16-zero", {}),
        ("granite", "w8a8", {}),
        ("nemotron_h", mixed, MODELOPT),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("untied", mixed, MODELOPT),
                ("granite", "w4a16-zero", {"split": True}),
                ("granite", "nvfp4", {"split": True}),
                ("granite", "fp8-tensor", {}),
                ("nemotron_h", "nvfp4", {"moe_intermediate_size": 48}),
                ("nemotron_h", "fp8-block", {"moe_latent_size": 32}),
                ("falcon_h1", "fp8-block", {}),
                ("bamba", "w4a16", {}),
                ("zamba2", "fp8", {}),
            ]
        ),
    ],
)
def test_a_model_runs_on_the_published_values(family, scheme, options, tmp_path, monkeypatch):
    expected, read = publish(tmp_path, family, scheme, **options), StoredTensor.__getitem__

    def only_small(tensor, index):
        assert not tensor.name.endswith(("proj.weight", "_linear.weight", "_packed"))
        return read(tensor, index)

    with monkeypatch.context() as patch:
        patch.setattr(StoredTensor, "__getitem__", only_small)
        model = load_model(tmp_path / "published")
    projections = {name for name, _ in model.named_parameters() if re.search(r"(in|up|q)_proj(\.weight)?$", name)}
    assert projections <= quantized_weights(model).keys()
    assert_same_logits(model, expected)
    assert_the_engine_agrees(tmp_path / "published", expected)


def test_shards_a_draft_head_and_a_quantised_router(tmp_path):
    expected = publish(tmp_path, "nemotron_h", mixed, modelopt=True, quantized=r"(proj|gate)\.weight$")
    folder = tmp_path / "published"
    tensors = load_file(folder / "model.safetensors") | {
        "mtp.layers.0.eh_proj.weight": torch.ones(3, 5, dtype=torch.int16),
        "backbone.layers.1.mixer.k_proj.k_scale": torch.tensor(1.0),
    }
    (folder / "model.safetensors").unlink()
    places = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}  # scales apart from codes
    for file in set(places.values()):
        save_tensors({name: tensors[name] for name in places if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    assert_same_logits(load_model(folder), expected)
    half, ids = load_model(folder, dtype="bf16"), tokens(1, 5)
    assert half.model.layers[0].mixer.A_log.dtype == torch.float32
    close(half(ids).logits.float(), expected(ids).logits, 0.2)


def test_what_was_left_in_16_bits_is_not_widened(tmp_path):
    expected, file = publish(tmp_path, "granite", "fp8"), tmp_path / "published/model.safetensors"
    tensors = load_file(file)
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        tensors[name] = tensors[name].bfloat16()
        expected.get_parameter(name).data = tensors[name].float()
    save_tensors(tensors, file)
    model = load_model(file.parent)
    assert model.dtype == torch.float32 and model.lm_head.weight.packed.dtype == torch.bfloat16
    assert_same_logits(model, expected)
    assert type(load_model(file.parent, dtype="bf16").lm_head.weight) is torch.nn.Parameter


def test_from_pretrained_opens_a_pure_mamba2(tmp_path):
    expected = publish(tmp_path, "tied", "nvfp4", modelopt=True)
    assert_same_logits(Mamba2ForCausalLM.from_pretrained(tmp_path / "published"), expected)


@pytest.mark.parametrize(
    ("scheme", "damage", "message"),
    [
        ("fp8", lambda parts: parts.pop("weight_scale"), "lacks layers.0.in_proj.weight_scale"),
        ("fp8", lambda parts: parts["weight_scale"][2].fill_(torch.inf), "weight_scale has values from"),
        ("fp8", lambda parts: parts["weight"].view(torch.uint8)[9].fill_(255), "values that are NaN"),
        ("fp8", lambda parts: parts.update(weight_scale=torch.ones(5, 3)), "one of the config's blocks"),
        ("nvfp4", lambda parts: parts.pop("weight_global_scale"), "weight_global_scale"),
        ("nvfp4", lambda parts: parts["weight_global_scale"].zero_(), "weight_global_scale has values from"),
        ("w4a16", lambda parts: parts.update(weight_g_idx=torch.arange(64) % 2), "actorder"),
        ("w4a16-zero", lambda parts: parts.pop("weight_zero_point"), "lacks layers.0.in_proj.weight_zero_point"),
    ],
)
def test_a_weight_that_cannot_be_read_is_refused(scheme, damage, message, tmp_path):
    parts, _ = compress(torch.randn(16, 64), scheme)
    damage(parts)
    with pytest.raises(ValueError, match=message):
        read_back(tmp_path, parts, scheme)


W4A16 = compressed_tensors_config("w4a16")
OTHER_FORMATS = {
    "'gptq'": {"quant_method": "gptq", "bits": 4},
    "'awq'": {"quant_method": "awq"},
    "'fp8'": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "MLX": {"bits": 4, "group_size": 64},
    "ModelOpt's NVFP4_AWQ": {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"},
    "ModelOpt's MXFP8": {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}},
    "marlin-24": W4A16 | {"format": "marlin-24"},
    "sparse-24-bitmask": W4A16 | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    "SpinQuant": W4A16 | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
    "3 bits": W4A16 | {"config_groups": {"group_0": {"weights": {"num_bits": 3}}}},
}


@pytest.mark.parametrize("family", ["tied", "bamba"])
def test_other_formats_are_refused_by_name(family, tmp_path):
    float_model(family).save_pretrained(tmp_path)
    for name, config in OTHER_FORMATS.items():
        edit_json(tmp_path / "config.json", quantization_config=config)
        with pytest.raises(ValueError, match=f"quantised with .*{name}.*Take the model's float checkpoint"):
            load_model(tmp_path)


@pytest.mark.parametrize("family", ["tied", "bamba"])
def test_published_values_are_not_rounded_again(family, tmp_path, capsys):
    publish(tmp_path, family, "w8a8")
    with pytest.raises(ValueError, match="quantised already, in compressed-tensors int-quantized"):
        load_model(tmp_path / "published", quantize="int8")
    assert main(["quantize", str(tmp_path / "published"), str(tmp_path / "again"), "--type", "int4"]) == 1
    assert "quantised already" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "scheme", "options", "is_lost"),
    [
        ("nemotron_h", "fp8-tensor", {"modelopt": True}, True),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("nemotron_h", "nvfp4", {}, True),
                ("nemotron_h", "w8a8", {}, True),
                ("granite", "fp8", {}, True),
                ("granite", "w4a16", {"split": True}, True),
                ("nemotron_h", "fp8", {}, False),
                ("bamba", "w4a16", {}, False),
            ]
        ),
    ],
)
def test_convert_refuses_a_model_whose_scales_transformers_has_dropped(family, scheme, options, is_lost, tmp_path):
    expected, ids = publish(tmp_path, family, scheme, **options), tokens(1, 6)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "published")
    if is_lost:
        with pytest.raises(ValueError, match=r"without their scales.*load_model"):
            convert(model)
    else:
        close(convert(model)(ids).logits.float(), expected(ids).logits, 0.1)
    convert(load_model(tmp_path / "published"), backend="portable")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "scheme", "options"), [("nemotron_h", mixed, MODELOPT), ("granite", "w4a16-zero", {"split": True})]
)
def test_lora_trains_on_top_and_the_commands_run(family, scheme, options, tmp_path, capsys):
    publish(tmp_path, family, scheme, **options)
    base, run = tmp_path / "published", tmp_path / "run"
    corpus = write_jsonl(tmp_path / "corpus.jsonl", ({"text": text} for text in sentences(20)))
    held_out = write_jsonl(tmp_path / "new.jsonl", [{"text": "state space model"}])
    results = train(corpus, run, model=base, lora={"r": 2}, eval_data=held_out)
    assert results["loss_after"] < results["loss_before"] - 0.02
    model, ids = load_model(run), torch.tensor([[*b"state space model", 256]])
    assert quantized_weights(model)
    assert model(ids, labels=ids).loss.item() == pytest.approx(results["loss_after"], rel=1e-3)

    def output(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    prompt = "--prompt", "A", "--max-new-tokens", "4"
    assert output("generate", base, *prompt) == output("generate", tmp_path / "float", *prompt)
    scores = [json.loads(output("eval", each, corpus, "--json"))["perplexity"] for each in (base, tmp_path / "float")]
    assert scores[0] == pytest.approx(scores[1], rel=1e-3)
