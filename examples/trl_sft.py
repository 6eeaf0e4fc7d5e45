"""Train LoRA adapters under TRL's SFTTrainer, with packing. Needs `pip install trl`.

python examples/trl_sft.py [MODEL]

MODEL is a folder or a Hub id, of Mamba2 or any hybrid. Without one, a small random model stands in.
"""

import sys

from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from mamba2_npu import load_model, load_tokenizer
from mamba2_npu.hf.loading import byte_tokenizer, new_model, pick_device

if len(sys.argv) > 1:
    model, tokenizer = load_model(sys.argv[1]), load_tokenizer(sys.argv[1])
else:
    tokenizer = byte_tokenizer()
    model = new_model({"hidden_size": 64, "num_hidden_layers": 2, "state_size": 16}, vocab_size=len(tokenizer))

sums = [{"prompt": f"{a} + {b} =", "completion": f" {a + b}"} for a in range(20) for b in range(20)]
data = Dataset.from_list(sums).train_test_split(0.1, seed=0)

on_cpu = pick_device().type == "cpu"
trainer = SFTTrainer(
    model,
    SFTConfig(
        "runs/trl-sft",
        packing=True,
        max_length=64,
        max_steps=20,
        learning_rate=1e-2,
        save_strategy="no",
        use_cpu=on_cpu,
        bf16=not on_cpu,
    ),
    train_dataset=data["train"],
    eval_dataset=data["test"],
    processing_class=tokenizer,
    peft_config=LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
)
before = trainer.evaluate()["eval_loss"]
trainer.train()
after = trainer.evaluate()["eval_loss"]
print(f"Held-out loss: {before:.2f} before, {after:.2f} after")
