"""Wrote the files in this folder. It needs release 0.2.0, commit 3c8bee9, and that commit's tests on the path."""

import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import peft
import torch
from safetensors.torch import save_file

from mamba2_npu import load_model, quantize
from mamba2_npu.finetune.job import Interrupted, finetune
from mamba2_npu.finetune.recipe import load_recipe
from mamba2_npu.finetune.trainer import RecipeTrainer
from mamba2_npu.hf.loading import byte_tokenizer
from tests.quantization.models import float_model

training_step = RecipeTrainer.training_step


def interrupted_step(self, *args, **kwargs):
    if self.state.global_step == 1:
        signal.raise_signal(signal.SIGINT)
    return training_step(self, *args, **kwargs)


os.chdir(Path(__file__).parent)
torch.manual_seed(0)
quantize(float_model("tied"), "int8").save_pretrained("mamba2-int8")
quantize(float_model("untied"), "int4").save_pretrained("mamba2-int4")
byte_ids = {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256, "pad_token_id": 256}
quantize(float_model("nemotron_h", **byte_ids), "int4").save_pretrained("hybrid-int4")
byte_tokenizer().save_pretrained("hybrid-int4")
config = peft.LoraConfig(r=2, target_modules=["in_proj", "out_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
peft.get_peft_model(load_model("mamba2-int8"), config).save_pretrained("adapter")
Path("adapter/README.md").unlink()

for name in ("full", "lora"):
    with patch.object(RecipeTrainer, "training_step", interrupted_step), suppress(Interrupted):
        finetune(load_recipe(f"{name}.yaml"))
    resumed, expected = shutil.copytree(Path(name), Path("resumed")), Path(f"{name}-resumed")
    finetune(load_recipe(f"{name}.yaml", {"output_dir": str(resumed)}))
    expected.mkdir()
    for path in (*resumed.glob("*.safetensors"), resumed / "trainer_state.json"):
        shutil.copy(path, expected)
    shutil.rmtree(resumed)

ids = torch.randint(1, 64, (1, 8))
with torch.no_grad():
    names = "mamba2-int8", "mamba2-int4", "hybrid-int4", "adapter", "lora/checkpoint-2"
    save_file({"input_ids": ids} | {name: load_model(name)(ids).logits for name in names}, "expected.safetensors")

# An adapter records its base's absolute path. These are the only edits to what the commit wrote. The second keeps the
# files' sizes, which a checkpoint lists.
path = Path("adapter/adapter_config.json")
path.write_text(path.read_text().replace(os.getcwd() + "/", ""))
elsewhere = "/elsewhere".ljust(len(os.getcwd()), "_")
for path in (*Path().rglob("adapter_config.json"), *Path().rglob("README.md")):
    path.write_text(path.read_text().replace(os.getcwd(), elsewhere))
