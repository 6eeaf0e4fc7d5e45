"""Tokens to their experts and back, with gradients. No tensor holds the rows of all experts at once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends.precision import state_dtype
from .library import Context, Gradients

Tokens = Sequence[Tensor]  # for each expert, the numbers of its tokens


class Dispatch(torch.autograd.Function):
    """x [T, d] -> each expert's rows [R, d]."""

    @staticmethod
    def forward(tokens: Tokens, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.index_select(0, own) for own in tokens)

    @staticmethod
    def setup_context(ctx: Context[tuple[Tokens, int]], inputs: tuple[Tokens, Tensor], output: object) -> None:
        ctx.options = inputs[0], len(inputs[1])

    @staticmethod
    def backward(ctx: Context[tuple[Tokens, int]], *d_rows: Tensor) -> Gradients:
        return None, Combine.apply(*ctx.options, *d_rows)


class Combine(torch.autograd.Function):
    """The reverse: for each of `count` tokens, the sum of its rows, in the experts' order."""

    @staticmethod
    def forward(tokens: Tokens, count: int, *rows: Tensor) -> Tensor:
        total = rows[0].new_zeros((count, rows[0].shape[1]), dtype=state_dtype(rows[0]))
        for own, part in zip(tokens, rows, strict=True):
            total.index_add_(0, own, part.to(total.dtype))
        return total.to(rows[0].dtype)

    @staticmethod
    def setup_context(ctx: Context[Tokens], inputs: tuple[Tokens, ...], output: object) -> None:
        ctx.options = inputs[0]

    @staticmethod
    def backward(ctx: Context[Tokens], dy: Tensor) -> Gradients:
        return None, None, *Dispatch.apply(ctx.options, dy)
