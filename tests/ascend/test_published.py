"""A publisher's file goes onto the simulated NPU packed, takes what was counted for it, and answers as on the CPU."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from mamba2_npu import Engine, load_model
from mamba2_npu.cli.model_report import TOLERANCE, error, prompt
from mamba2_npu.cli.small_models import small_model
from mamba2_npu.hf.fit import check_checkpoint
from tests.formats.llama_cpp import Kind, write_model
from tests.quantization.models import quantized_weights


def mixture(name):
    kinds = {"token_embd": Kind.Q5_0, "ssm_in": Kind.Q4_1, "attn_k": Kind.BF16, "down": Kind.MXFP4, "up": Kind.Q4_0}
    return next((kind for part, kind in kinds.items() if part in name), Kind.Q8_0)


def test_a_gguf_file_of_several_types(tmp_path, monkeypatch):
    on_cpu, left, prompts = small_model("Granite 4.0-H-Tiny", shallow=True), [], [prompt(2), prompt(7)]
    path = str(write_model(on_cpu, tmp_path / "model.gguf", mixture))
    model = load_model(path)
    assert {weight.encoding.code for weight in quantized_weights(model).values()} == {"int4", "int5", "int8", "fp4"}
    with Engine(model, max_batch=2) as engine:
        requests = [engine.submit(each, max_new_tokens=2, logprobs=0) for each in prompts]
        assert (model.device.type, model.dtype) == ("npu", torch.bfloat16)
        assert error(on_cpu, prompts, requests) < TOLERANCE

    monkeypatch.setattr("mamba2_npu.hf.fit.free_bytes", lambda device: 2**30)
    check_checkpoint(path, None, (None, AutoModelForCausalLM), "auto", None, model.device, lambda _, n: left.append(n))
    sizes = (w.packed.nbytes + w.scales.nbytes if hasattr(w, "packed") else w.nbytes for w in model.parameters())
    assert 2**30 - left[0] == pytest.approx(sum(sizes), rel=0.02)
