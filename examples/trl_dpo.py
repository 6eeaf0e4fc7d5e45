"""Train LoRA adapters on preference pairs with TRL's DPOTrainer. Needs `pip install trl`.

python examples/trl_dpo.py [MODEL]

MODEL is a folder or a Hub id, of Mamba2 or any hybrid. Without one, a small random model stands in.
"""

import sys

from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer

from mamba2_npu import load_model, load_tokenizer
from mamba2_npu.hf.loading import byte_tokenizer, new_model, pick_device

if len(sys.argv) > 1:
    model, tokenizer = load_model(sys.argv[1]), load_tokenizer(sys.argv[1])
else:
    tokenizer = byte_tokenizer()
    model = new_model({"hidden_size": 32, "num_hidden_layers": 2, "state_size": 16}, vocab_size=len(tokenizer))

# For a file of your own: datasets.load_dataset("json", data_files="pairs.jsonl", split="train")
pairs = [{"prompt": f"Is {n} a number?", "chosen": " Yes.", "rejected": " No idea."} for n in range(100)]
data = Dataset.from_list(pairs).train_test_split(0.1, seed=0)

on_cpu = pick_device().type == "cpu"
trainer = DPOTrainer(
    model,
    args=DPOConfig(
        "runs/trl-dpo", max_steps=15, learning_rate=1e-2, save_strategy="no", use_cpu=on_cpu, bf16=not on_cpu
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
