"""Put a hybrid's Mamba2 layers on mamba2_npu, then train on packed documents and generate.

The model is small and random; a published one comes from `AutoModelForCausalLM.from_pretrained` instead.
"""

import torch
from transformers import BambaConfig, BambaForCausalLM, DataCollatorWithFlattening

from mamba2_npu import convert

torch.manual_seed(0)
config = BambaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=3,
    attn_layer_indices=[1],
    num_attention_heads=4,
    num_key_value_heads=2,
    mamba_n_heads=4,
    mamba_d_state=16,
)
model = convert(BambaForCausalLM(config))

documents = [list(text.encode()) for text in ("State space models scan. ", "Attention looks back. ")]
batch = DataCollatorWithFlattening()([{"input_ids": document} for document in documents])
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
for _ in range(40):
    optimizer.zero_grad()
    model(**batch).loss.backward()
    optimizer.step()

model.eval()
second = torch.tensor(documents[1:])
packed = model(**batch).logits[:, len(documents[0]) :]
torch.testing.assert_close(packed, model(second).logits, rtol=1e-4, atol=1e-4)  # the first document leaves no trace
print(bytes(model.generate(second[:, :4], max_new_tokens=17)[0].tolist()).decode(errors="replace"))
