"""An adapter and the checkpoint that a publisher has quantised become one float model."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from mamba2_npu import load_model
from tests.hf.test_adapter_bases import IDS, adapt, merge
from tests.hf.test_published import config_of, mtp_of
from tests.hf.tiny import close

from .publishers import publish, save_tensors


def assert_merges(root):
    expected = adapt(load_model(root / "published"), root / "adapter")
    assert merge(root) == 0
    assert config_of(root / "merged") == config_of(root / "float")
    close(transformers.AutoModelForCausalLM.from_pretrained(root / "merged")(IDS).logits, expected, 5e-3)


def test_under_the_earlier_key_of_compressed_tensors(tmp_path):
    publish(tmp_path, "granite", "w4a16-zero", split=True)
    config = config_of(tmp_path / "published")
    config["compression_config"] = config.pop("quantization_config")
    (tmp_path / "published/config.json").write_text(json.dumps(config))
    assert_merges(tmp_path)


@pytest.mark.parametrize(("scheme", "modelopt"), [("nvfp4", True), pytest.param("fp8", False, marks=pytest.mark.slow)])
def test_a_quantised_head_that_we_do_not_run_is_kept_as_floats(scheme, modelopt, tmp_path):
    publish(tmp_path, "nemotron_h", scheme, modelopt=modelopt)
    for path in (tmp_path / "float/model.safetensors", tmp_path / "published/model.safetensors"):
        tensors, layer = load_file(path), "backbone.layers.3."
        head = {name.replace(layer, "mtp.layers.1."): value for name, value in tensors.items() if layer in name}
        save_tensors(tensors | head, path)
    for path in (tmp_path / "float/config.json", tmp_path / "published/config.json"):
        path.write_text(json.dumps(config_of(path.parent) | {"num_nextn_predict_layers": 1}))
    assert_merges(tmp_path)
    torch.testing.assert_close(mtp_of(tmp_path / "merged"), mtp_of(tmp_path / "float"))
