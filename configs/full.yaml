# Fine-tune every weight of a trained model.
#   mamba2-npu finetune full --data notes.jsonl --output-dir runs/full
model: state-spaces/mamba2-130m
max_length: 1024
batch_size: 2
gradient_accumulation_steps: 4
epochs: 2
learning_rate: 5e-5
weight_decay: 0.01
