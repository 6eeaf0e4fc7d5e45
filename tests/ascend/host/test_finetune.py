"""The groups in which `finetune` quantises its base."""

import pytest

from mamba2_npu import load_model, quantize
from mamba2_npu.finetune.job import Interrupted
from mamba2_npu.quantization import quantized_kind
from tests.engine.support import tiny_model
from tests.finetune.runs import sentences, signal_during_step, train, write_jsonl


@pytest.mark.parametrize(("start", "kind"), [("float", "int8-npu"), ("packed", "int8"), ("on a CPU", "int8")])
def test_a_base_gets_the_npus_groups_unless_it_has_some(start, kind, tmp_path, monkeypatch):
    monkeypatch.setenv("MAMBA2_NPU_BACKEND", "portable")  # only to be quick
    model = tiny_model(hidden_size=64, vocab_size=320, num_hidden_layers=1).float()
    (quantize(model, "int8") if start == "packed" else model).save_pretrained(tmp_path / "base")
    data = write_jsonl(tmp_path / "data.jsonl", [{"text": text} for text in sentences(9)])
    options = {"model": tmp_path / "base", "tokenizer": "bytes", "quantize": "int8", "lora": {"r": 2}}
    options |= {"max_steps": 2, "precision": "bf16", "held_out": 0}
    if start == "on a CPU":
        with monkeypatch.context() as patch, pytest.raises(Interrupted):
            signal_during_step(patch, 1)
            train(data, tmp_path / "run", **options)
    train(data, tmp_path / "run", device="npu", **options)
    assert quantized_kind(load_model(tmp_path / "run", device="cpu")) == kind
