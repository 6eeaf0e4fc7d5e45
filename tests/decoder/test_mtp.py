"""Nemotron's head for multi-token prediction, from every kind of checkpoint."""

import json
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file

from mamba2_npu import load_model, quantize
from mamba2_npu.backends import graph_capture
from mamba2_npu.backends.cpu import extension
from mamba2_npu.hf.mtp import read_mtp_head
from tests.engine.support import prompt
from tests.formats.llama_cpp import Kind, head_entries, write_model
from tests.quantization.models import float_model, quantized_weights

from .mtp import draft_logits, expected_logits, model_and_head, save_with_head, stored_form
from .support import OnlyKernels

TEXT = prompt(70, 1)


def assert_drafts_like(loaded, model, head, tolerance=3e-5, capture=None):
    expected = expected_logits(model, head, TEXT)
    errors = (draft_logits(loaded, TEXT, capture) - expected).abs().amax(1) / expected.abs().max()
    assert (errors.max() if tolerance < 1e-3 else errors.median()) < tolerance  # rounding may choose other experts


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: value.clone() for name, value in load_file(path).items()}), path, {"format": "pt"})


@pytest.mark.parametrize(
    "changes", [{}, {"moe_latent_size": 16, "residual_in_fp32": True}, {"mtp_layers_block_type": ["moe", "attention"]}]
)
def test_the_drafts_are_those_of_transformers_layers(changes, tmp_path):
    model, head = save_with_head(tmp_path, **changes)
    loaded = load_model(tmp_path)
    assert loaded.state_dict().keys() == model.state_dict().keys()
    assert_drafts_like(loaded, model, head)
    if extension.native is not None:
        with OnlyKernels():
            assert_drafts_like(loaded, model, head, capture=graph_capture(torch.device("cpu")))


def test_it_follows_the_models_dtype_and_quantised_type(tmp_path):
    model, head = save_with_head(tmp_path / "float")
    half = load_model(tmp_path / "float", dtype="bf16")
    assert {p.dtype for name, p in read_mtp_head(half).named_parameters() if ".gate." not in name} == {torch.bfloat16}
    assert_drafts_like(half, model, head, 0.05)
    quantize(load_model(tmp_path / "float"), "int8").save_pretrained(tmp_path / "int8")
    assert_drafts_like(load_model(tmp_path / "int8"), model, head, 0.03)
    rounded = quantized_weights(read_mtp_head(load_model(tmp_path / "float", quantize="int4")))
    matrices = {name for name, weight in head.named_parameters() if weight.dim() > 1 and ".gate." not in name}
    assert {name: weight.bits for name, weight in rounded.items()} == dict.fromkeys(matrices, 4)


def test_a_head_that_its_publisher_has_quantised(tmp_path):
    model, head = save_with_head(tmp_path)

    def in_fp8(tensors):
        for name in [name for name in tensors if name.startswith("mtp.") and name.endswith("proj.weight")]:
            tensors |= {name: (tensors[name] * 64).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(1 / 64)}
        return tensors | {"mtp.layers.0.mixer.k_proj.k_scale": torch.ones(1)}

    rewrite(tmp_path, in_fp8)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    for name, weight in head.named_parameters():
        if "_proj" in name:
            weight.data = (weight.data * 64).to(torch.float8_e4m3fn).float() / 64
    loaded = load_model(tmp_path)
    assert {weight.encoding.code for weight in quantized_weights(read_mtp_head(loaded)).values()} == {"fp8"}
    assert_drafts_like(loaded, model, head, 0.02)


def test_a_multimodal_checkpoints_head_drafts_and_is_saved(tmp_path):
    model, head = save_with_head(folder := tmp_path / "omni")
    rewrite(folder, lambda tensors: {f"language_model.{name}": value for name, value in tensors.items()})
    config = {"model_type": "NemotronH_Nano_VL_V2", "llm_config": json.loads((folder / "config.json").read_text())}
    (folder / "config.json").write_text(json.dumps(config))
    load_model(folder).save_pretrained(tmp_path / "text")
    for source in (folder, tmp_path / "text"):
        assert_drafts_like(load_model(source), model, head)


@pytest.mark.parametrize(("kind", "tolerance"), [(Kind.F32, 3e-5), (Kind.Q8_0, 0.03)])
def test_a_gguf_files_head_drafts_and_is_saved(kind, tolerance, tmp_path):
    model, head = model_and_head(vocab_size=257)
    keys = {"block_count": 5, "nextn_predict_layers": 1}
    path = write_model(model, tmp_path / "m.gguf", lambda _: kind, keys, head_entries(head, 4, kind))
    loaded = load_model(path)
    loaded.published = pickle.loads(pickle.dumps(loaded.published))
    loaded.save_pretrained(tmp_path / "saved")
    assert load_file(tmp_path / "saved" / "model.safetensors").keys() >= stored_form(head).keys()
    for each in (loaded, load_model(tmp_path / "saved")):
        assert_drafts_like(each, model, head, tolerance)
    path.unlink()
    with pytest.raises(OSError, match="has changed since the model was loaded"):
        loaded.save_pretrained(tmp_path / "again")


def test_without_a_usable_head_there_are_no_drafts(tmp_path, caplog):
    save_with_head(tmp_path)
    dropped, overwritten = load_model(tmp_path), load_model(tmp_path)
    dropped.config.num_nextn_predict_layers = 0
    assert read_mtp_head(dropped) is read_mtp_head(float_model("nemotron_h")) is read_mtp_head(float_model()) is None
    assert not caplog.records
    with open(tmp_path / "model.safetensors", "ab") as file:
        file.write(b"\0")
        file.flush()
        assert read_mtp_head(overwritten) is None and "has changed since" in caplog.text
        file.truncate(file.tell() - 1)
    rewrite(tmp_path, lambda tensors: {name: value for name, value in tensors.items() if "hnorm" not in name})
    assert read_mtp_head(load_model(tmp_path)) is None and "missing: mtp.layers.0.hnorm.weight" in caplog.text
