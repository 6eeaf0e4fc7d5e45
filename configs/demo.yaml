# A small byte-level model of the language reference that ships with Python. It needs no download.
#   mamba2-npu finetune demo
#   mamba2-npu generate runs/demo --prompt "The for statement" --echo --temperature 0.7
output_dir: runs/demo
architecture:
  hidden_size: 128
  num_hidden_layers: 3
  head_dim: 32
  state_size: 32
tokenizer: bytes
data: builtin:python-docs
max_length: 256
batch_size: 8
max_steps: 800
learning_rate: 6e-3
