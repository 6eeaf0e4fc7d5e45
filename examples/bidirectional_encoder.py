"""A bidirectional encoder on padded input. Masked positions are skipped, so flipping the whole batch is enough."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mamba2_npu import Mamba2Block


class BidirectionalLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.onward, self.backward = (Mamba2Block(width, d_state=16, headdim=16) for _ in range(2))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """x [B, T, d] and mask [B, T] -> [B, T, d]"""
        normed = self.norm(x)
        from_left = self.onward(normed, attention_mask=mask)
        from_right = self.backward(normed.flip(1), attention_mask=mask.flip(1)).flip(1)
        return x + from_left + from_right


class Encoder(nn.Module):
    def __init__(self, vocabulary: int = 256, width: int = 32, depth: int = 2) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(BidirectionalLayer(width) for _ in range(depth))

    def forward(self, ids: Tensor) -> Tensor:
        """ids [B, T], padded with 0 -> one vector per row, [B, d]."""
        x, mask = self.embed(ids), ids != 0
        for layer in self.layers:
            x = layer(x, mask)
        return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


torch.manual_seed(0)
encoder = Encoder()
texts = [torch.tensor(list(text.encode())) for text in ("A short one.", "And a rather longer sentence.", "Hi")]
together = encoder(pad_sequence(texts, batch_first=True))
alone = torch.cat([encoder(text[None]) for text in texts])
torch.testing.assert_close(together, alone)
print(f"padding moves the embeddings by at most {(together - alone).abs().max():.1e}")
