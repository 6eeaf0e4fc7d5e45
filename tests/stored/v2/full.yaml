output_dir: full
architecture: {hidden_size: 4, num_hidden_layers: 1, head_dim: 4, state_size: 4, initializer_range: 0.3}
tokenizer: bytes
data: corpus.txt
max_length: 16
batch_size: 2
max_steps: 7
learning_rate: 1e-2
eval_steps: 3
device: cpu
