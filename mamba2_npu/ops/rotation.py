"""RoPE by given cosines and sines, with a gradient."""

import torch
from torch import Tensor

from .library import Context, Gradients


class Rotation(torch.autograd.Function):
    """RoPE on the first R channels of x [batch, T, heads, D], without temporaries. cos, sin: [batch, T, 1, R]."""

    @staticmethod
    def forward(ctx: Context[None], x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        width, y = cos.shape[-1], x.new_empty(x.shape)
        if width < x.shape[-1]:
            y[..., width:] = x[..., width:]
        torch.mul(x[..., :width], cos, out=y[..., :width])
        (first, second), (low, high) = x[..., :width].chunk(2, -1), sin.chunk(2, -1)
        y[..., : width // 2].addcmul_(second, low, value=-1)
        y[..., width // 2 : width].addcmul_(first, high)
        return y

    @staticmethod
    def backward(ctx: Context[None], dy: Tensor) -> Gradients:
        cos, sin = ctx.saved_tensors
        return Rotation.apply(dy, cos, -sin.roll(sin.shape[-1] // 2, -1)), None, None
