output_dir: lora
model: hybrid-int4
lora: {r: 2}
data: corpus.txt
max_length: 16
batch_size: 2
max_steps: 7
learning_rate: 1e-2
eval_steps: 3
device: cpu
