"""A float hybrid and the files that it was loaded from."""

import json

import pytest
import torch
from safetensors.torch import load_file

from mamba2_npu import load_model

from .tiny import tiny_hybrid

EXPERTS = {"hybrid_override_pattern": "M*E", "moe_intermediate_size": 8, "n_routed_experts": 4}


@pytest.mark.parametrize(("family", "changes"), [("granite", {}), ("nemotron_h", EXPERTS)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_its_weights_outlast_a_file_that_is_overwritten(family, changes, dtype, tmp_path):
    tiny_hybrid(family, **changes).to(dtype).save_pretrained(tmp_path / "first")
    path = tmp_path / "first/model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(path).items()}
    model = load_model(path.parent, dtype=dtype, device="cpu")
    path.write_bytes(bytes(path.stat().st_size))  # in place, as cp does
    model.save_pretrained(tmp_path / "second")
    saved = load_file(tmp_path / "second/model.safetensors")
    torch.testing.assert_close(saved, stored, rtol=0, atol=0, check_dtype=False)


def test_a_truncated_file_is_named(tmp_path):
    tiny_hybrid("bamba").save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        load_model(tmp_path)


def test_the_stored_dtype_stands_in_for_one_that_the_config_lacks(tmp_path):
    tiny_hybrid("bamba").bfloat16().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["dtype"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert load_model(tmp_path, dtype="auto", device="cpu").dtype == torch.bfloat16


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_sampling_settings_in_the_config_are_obeyed(quantize, tmp_path):
    tiny_hybrid("bamba", hidden_size=32, mamba_n_heads=8).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"do_sample": True, "temperature": 0.3}))
    settings = load_model(tmp_path, quantize=quantize, device="cpu").generation_config
    assert (settings.do_sample, settings.temperature, settings.pad_token_id) == (True, 0.3, 0)


def test_sampling_settings_that_transformers_warns_of_are_saved_again(tmp_path):
    tiny_hybrid("bamba").save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.3}')  # without do_sample
    load_model(tmp_path, device="cpu").save_pretrained(tmp_path / "again")
    assert json.loads((tmp_path / "again/generation_config.json").read_text())["temperature"] == 0.3
