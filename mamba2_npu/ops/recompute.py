"""Activation checkpointing that also works under `torch.func`, and for derivatives of any order."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..upstream import is_functionalized

# It takes a tensor without a gradient, or None, and then float tensors.
Function = Callable[..., tuple[Tensor, ...]]


def can_recompute() -> bool:
    """`functionalize` takes no autograd function, and `torch.func.vjp` refuses to run under hooks on saved tensors."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are set"):
            return not is_functionalized()
    except RuntimeError:
        return False


def _pulled_back(function: Function, count: int) -> Function:
    """Takes the `count` inputs of `function` and its outputs' gradients, and gives the inputs' gradients."""

    def pull(constant: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        return torch.func.vjp(lambda *inputs: function(constant, *inputs), *tensors[:count])[1](tensors[count:])

    return pull


def _pushed_forward(function: Function, count: int) -> Function:
    """The same for tangents. It transposes the backward, since forward mode cannot be nested."""

    def push(constant: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, pull = torch.func.vjp(lambda *inputs: function(constant, *inputs), *tensors[:count])[:2]
        return torch.func.vjp(pull, tuple(map(torch.zeros_like, outputs)))[1](tensors[count:])[0]

    return push


class Recomputed(torch.autograd.Function):
    """`function(constant, *tensors)`, of which only the inputs are kept. Its derivatives are such calls again."""

    generate_vmap_rule = True

    @staticmethod
    def forward(function: Function, constant: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        return function(constant, *tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.function = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        return None, None, *Recomputed.apply(_pulled_back(ctx.function, len(saved) - 1), *saved, *gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, ...]:
        saved = ctx.saved_tensors
        return Recomputed.apply(_pushed_forward(ctx.function, len(saved) - 1), *saved, *tangents[2:])
