"""Train under your own transformers Trainer, on packed batches."""

from pydoc_data.topics import topics

from transformers import DataCollatorWithFlattening, Trainer, TrainingArguments

from mamba2_npu.hf.loading import byte_tokenizer, new_model, pick_device

# To fine-tune, use Mamba2ForCausalLM.from_pretrained(...) and that model's tokenizer.
tokenizer = byte_tokenizer()
model = new_model({"hidden_size": 64, "num_hidden_layers": 2, "state_size": 16}, vocab_size=len(tokenizer))

paragraphs = [text for text in dict.fromkeys(topics["compound"].split("\n\n")) if 0 < len(text) < 300]
documents = [{"input_ids": tokenizer.encode(text + tokenizer.eos_token)} for text in paragraphs]

trainer = Trainer(
    model,
    TrainingArguments(
        "runs/own-trainer",
        max_steps=20,
        learning_rate=1e-2,
        weight_decay=0.1,  # the model keeps A_log, D and dt_bias out of it
        save_strategy="no",
        use_cpu=pick_device().type == "cpu",
    ),
    # One row without padding. The model restarts its state wherever position_ids do.
    data_collator=DataCollatorWithFlattening(),
    train_dataset=documents[16:],
    eval_dataset=documents[:16],
)
before = trainer.evaluate()["eval_loss"]
trainer.train()
after = trainer.evaluate()["eval_loss"]
print(f"Held-out loss: {before:.2f} before, {after:.2f} after")
