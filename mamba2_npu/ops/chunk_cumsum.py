"""Step sizes and their running decay sums."""

import math
from typing import Any

import torch
from torch import Tensor

from ..backends import checked_name
from ..backends.precision import state_dtype
from .checks import FLOATS, INTEGERS, check_positive, check_tensor, step_size_range
from .library import Gradients, define_differentiable, define_kernel, input_gradients, twice_differentiable

_ARGUMENTS = "Tensor A, Tensor dt, Tensor dt_bias, Tensor? dt_mask, float dt_min, float dt_max"
_RETURNS = "(Tensor, Tensor, Tensor)"


_forward = define_kernel("chunk_cumsum_fwd", _ARGUMENTS, _RETURNS)
_backward = define_kernel(
    "chunk_cumsum_bwd", f"Tensor? d_dt_out, Tensor? d_dacs, Tensor? d_dacs_chunk, {_ARGUMENTS}", _RETURNS
)


class ChunkCumsum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*args[:4])
        ctx.options = args[4:]
        return _forward(*args)

    @staticmethod
    @twice_differentiable("chunk_cumsum")
    def backward(ctx: Any, saved: tuple[Tensor, ...], *d_outputs: Tensor | None) -> Gradients:
        return input_gradients(ctx, _backward(*d_outputs, *saved, *ctx.options))


_op = define_differentiable("chunk_cumsum", _ARGUMENTS, _RETURNS, ChunkCumsum)


def _without_softplus(
    A: Tensor, dt: Tensor, dt_bias: Tensor | None, dt_mask: Tensor | None, dt_min: float, dt_max: float
) -> tuple[Tensor, Tensor, Tensor]:
    """In plain torch, since the kernels always apply softplus. It touches one value per token and head."""
    dt = dt.to(state_dtype(dt))
    dt_out = (dt if dt_bias is None else dt + dt_bias.to(dt.dtype)).clamp(dt_min, dt_max)
    if dt_mask is not None:  # multiplying alone would let a NaN through a masked position
        dt_out = dt_out.masked_fill(dt_mask == 0, 0) * dt_mask
    dt_out = dt_out.contiguous()
    dacs = (dt_out * A.to(dt.dtype)).cumsum(2)
    return dt_out, dacs, dacs[:, :, -1:].clone(memory_format=torch.contiguous_format)


def chunk_cumsum(
    A: Tensor,
    dt: Tensor,
    dt_bias: Tensor | None = None,
    dt_mask: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    *,
    softplus: bool = True,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Step sizes and, within each of C chunks of L steps, the running sum of the log decay.

    A, dt_bias: [H]. dt: [batch, C, L, H]. dt_mask: broadcastable to dt; it gets no gradient.
    softplus: false for step sizes that are already positive.

    Returns, in fp32 (fp64 for an fp64 dt):
        dt_out     = clamp(min(softplus(dt + dt_bias), 1e7), dt_limit) * dt_mask    [batch, C, L, H]
        dacs       = cumsum(dt_out * A, over L)                                     [batch, C, L, H]
        dacs_chunk = dacs[:, :, -1:]                                                [batch, C, 1, H]
    """
    check_tensor("dt", dt, ("batch", "chunks", "chunk_length", "heads"))
    check_positive(chunk_length=dt.shape[2], heads=dt.shape[3])
    check_tensor("A", A, dt.shape[3:], device=dt.device)
    if dt_bias is not None:
        check_tensor("dt_bias", dt_bias, dt.shape[3:], device=dt.device)
    if dt_mask is not None:
        expected = list(dt.shape)
        if isinstance(dt_mask, Tensor) and dt_mask.dim() <= 4:
            dt_mask = dt_mask[(None,) * (4 - dt_mask.dim())]
            expected = [1 if dt_mask.shape[axis] == 1 else dt.shape[axis] for axis in range(4)]
        check_tensor("dt_mask", dt_mask, expected, (torch.bool, *FLOATS, *INTEGERS), dt.device)
        dt_mask = dt_mask.detach().to(state_dtype(dt)).expand(dt.shape)
    limits, backend = step_size_range(dt_limit), checked_name(backend)
    if not softplus:
        return _without_softplus(A, dt, dt_bias, dt_mask, *limits)
    return _op(A, dt, torch.zeros_like(A) if dt_bias is None else dt_bias, dt_mask, *limits, backend)
