"""LoRA around a projection in training. Both ways, its product is added in place, so it makes no wide tensor."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import load
from ..backends.precision import state_dtype
from ..upstream import keeps_op_results
from .library import Context, Gradients, is_backward_differentiated
from .linear import autocast_dtype


class Origin(NamedTuple):
    """`function(*inputs)` gives a tensor again, cheaply and from what is kept for the backward anyway."""

    function: Callable[..., Tensor]
    inputs: Sequence[Tensor | None]


def _itself(x: Tensor) -> Tensor:
    return x


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return total.addmm_(left, right) if total.dtype == left.dtype else total.add_(left @ right)


class _Down(torch.autograd.Function):
    """x [R, I] -> x itself, for the base, and x @ down.T. So the base's gradient arrives here, and here alone."""

    @staticmethod
    def forward(
        ctx: Context[Callable[..., Tensor]], x: Tensor, down: Tensor, remake: Callable[..., Tensor], *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(down, *inputs)
        ctx.options, same = remake, x.view_as(x)
        if not x.requires_grad:
            ctx.mark_non_differentiable(same)
        ctx.set_materialize_grads(False)
        return same, x.to(down.dtype) @ down.T

    @staticmethod
    def backward(ctx: Context[Callable[..., Tensor]], dx: Tensor | None, d_thin: Tensor | None) -> Gradients:
        (down, *inputs), d_down = ctx.saved_tensors, None
        if d_thin is not None and ctx.needs_input_grad[1]:
            d_down = d_thin.T @ ctx.options(*inputs).reshape(-1, down.shape[1]).to(down.dtype)
        if d_thin is not None and ctx.needs_input_grad[0]:
            if dx is None:
                dx = d_thin @ down
            else:
                dx = _add_product(dx.clone() if is_backward_differentiated() else dx, d_thin, down)
        return dx, d_down, None, *[None] * len(inputs)


class _Up(torch.autograd.Function):
    """y + thin @ up.T, in the memory of y. Autograd's own way to change a view in place copies its gradient twice."""

    @staticmethod
    def forward(ctx: Context[None], y: Tensor, thin: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(thin, up)
        return _add_product(y.clone() if keeps_op_results() else y.detach(), thin, up.T)

    @staticmethod
    def backward(ctx: Context[None], dy: Tensor) -> Gradients:
        (thin, up), (_, for_thin, for_up) = ctx.saved_tensors, ctx.needs_input_grad
        wide = dy.to(up.dtype)
        return dy, wide @ up if for_thin else None, wide.T @ thin if for_up else None


def _factors_dtype(down: Tensor) -> torch.dtype:
    """Without instructions for them, torch's 16-bit products would take longer than the projection itself."""
    dtype = autocast_dtype(down)
    is_fast = not down.is_cpu or (dtype == torch.bfloat16 and load("cpu").has_bf16_instructions())
    return dtype if is_fast else state_dtype(down)


def with_low_rank(
    project: Callable[[Tensor], Tensor],
    x: Tensor,
    down: Tensor,
    up: Tensor,
    scale: float,
    origin: Origin | None = None,
    dropped: Tensor | None = None,
) -> Tensor:
    """project(x) + x @ down.T @ up.T * scale. x: [..., I]. down: [rank, I]. up: [O, rank].

    project: [R, I] -> [R, O]. Its result and its input's gradient must be new tensors that it does not keep.
    origin: that of x, which is then not kept. dropped: x after dropout, which the factors take in its place.
    """
    rows = x.reshape(-1, x.shape[-1]).to(autocast_dtype(x))
    dtype, without_autocast = _factors_dtype(down), partial(torch.autocast, x.device.type, enabled=False)
    with without_autocast():
        if dropped is None:
            remake, inputs = origin or (_itself, [rows])
            rows, thin = _Down.apply(rows, down.to(dtype), remake, *inputs)
        else:
            dropped = dropped.reshape(rows.shape).to(rows.dtype)
            _, thin = _Down.apply(dropped, down.to(dtype), _itself, dropped)
    y = project(rows)
    with without_autocast():
        y = _Up.apply(y, thin if scale == 1 else thin * scale, up.to(dtype))
    return y.view(*x.shape[:-1], len(up))
