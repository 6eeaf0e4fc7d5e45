# Train a 130M model from scratch.
#   mamba2-npu finetune pretrain --data corpus/ --output-dir runs/pretrain
architecture: mamba2-130m
tokenizer: EleutherAI/gpt-neox-20b
max_length: 2048
batch_size: 4
gradient_accumulation_steps: 16
learning_rate: 2e-3
lr_scheduler_type: cosine_with_min_lr
warmup_steps: 0.02
weight_decay: 0.1
trainer:
  lr_scheduler_kwargs:
    min_lr: 1e-5
