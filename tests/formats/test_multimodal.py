"""Nemotron's multimodal checkpoints open as their language model."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

from mamba2_npu import load_model, load_tokenizer

from .checks import assert_same_logits, assert_the_engine_agrees
from .publishers import publish, save_tensors


@pytest.mark.slow
def test_omni_as_transformers_saves_it(tmp_path):
    text = publish(tmp_path, "nemotron_h", "fp8")
    vision = {"model_type": "radio", "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"video_temporal_patch_size": 2, "max_img_size": 64, "image_size": 32}
    sizes = {"vision_hidden_size": 32, "projector_hidden_size": 32, "image_token_id": 250, "force_image_size": 32}
    config = transformers.AutoConfig.for_model(
        "nemotron_h_omni", text_config=text.config.to_dict(), vision_config=vision, **sizes
    )
    omni = transformers.NemotronH_Omni_Reasoning_V3(config).eval()
    omni.language_model.load_state_dict(text.state_dict())
    omni.save_pretrained(tmp_path / "omni")
    assert_the_engine_agrees(tmp_path / "omni", text)
    load_model(tmp_path / "omni").save_pretrained(tmp_path / "saved")
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), text)


def test_a_quantised_one_with_code_of_its_own(tmp_path):
    expected, folder = publish(tmp_path, "nemotron_h", "nvfp4", modelopt=True), tmp_path / "published"
    tensors = {f"language_model.{name}": value for name, value in load_file(folder / "model.safetensors").items()}
    vision = {"vision_model.layers.0.mixer.D": torch.ones(1), "mlp1.1.weight": torch.ones(2, 2, dtype=torch.uint8)}
    save_tensors(tensors | vision, folder / "model.safetensors")
    config = {"model_type": "NemotronH_Nano_VL_V2", "auto_map": {"AutoConfig": "configuration.Config"}}
    config["llm_config"] = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config))
    assert_same_logits(load_model(folder), expected)
    assert load_model(folder, dtype="bf16").model.layers[0].mixer.D.dtype == torch.float32
    assert load_tokenizer(folder).encode("a") == [97]


def test_the_layout_of_nemo(tmp_path):
    expected, folder = publish(tmp_path, "nemotron_h", "fp8"), tmp_path / "float"
    tensors = {"perception.proj.weight": torch.ones(2, 2), "llm.lm_head._extra_state": torch.ones(1, dtype=torch.uint8)}
    for name, value in expected.state_dict().items():
        name = re.sub(r"(A_log|D|dt_bias)$", r"_fp32_params.\1", name)
        name = name.replace("embeddings", "embed_tokens").replace("norm_f", "norm")
        name = name.replace(".experts.up_proj", ".experts.gate_and_up_projs")
        tensors["llm." + name.replace(".experts.down_proj", ".experts.down_projs")] = (
            value.mT if ".experts." in name else value
        )
    save_tensors(tensors, folder / "model.safetensors")
    config = {"model_type": "nemo_speechlm", "text_config": json.loads((folder / "config.json").read_text())}
    (folder / "config.json").write_text(json.dumps(config))
    assert_same_logits(load_model(folder), expected)
