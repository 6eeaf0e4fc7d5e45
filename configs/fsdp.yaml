# Fine-tune a model whose weights and optimiser state are too large for one device.
#   torchrun --nproc-per-node 8 -m mamba2_npu finetune fsdp --data corpus/ --output-dir runs/fsdp
model: state-spaces/mamba2-2.7b
fsdp: true
activation_checkpointing: true
max_length: 2048
batch_size: 4
learning_rate: 2e-5
weight_decay: 0.01
