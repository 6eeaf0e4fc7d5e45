"""Mamba-1's scan. Each element of its state has a decay of its own, so it has no form in matrix products."""

from typing import Any

import torch
from torch import Tensor

from ..backends import checked_name, portable
from ..backends.precision import state_dtype
from ..upstream import is_transformed
from .checks import check_positive, check_tensor
from .documents import DocumentNumbers, document_numbers
from .library import (
    Gradients,
    define_differentiable,
    define_kernel,
    input_gradients,
    is_backward_differentiated,
    recomputed_gradients,
)
from .recompute import Recomputed, can_recompute

_ARGUMENTS = (
    "Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, Tensor? dt_bias, Tensor? state, "
    "Tensor? dt_mask, Tensor? seq_idx, bool softplus"
)
_RETURNS = "(Tensor, Tensor)"


_forward = define_kernel("selective_scan_fwd", _ARGUMENTS, _RETURNS)
_backward = define_kernel(
    "selective_scan_bwd", f"Tensor dy, Tensor? d_final, {_ARGUMENTS}", f"({', '.join(['Tensor'] * 9)})"
)


def _by_chunks(x: Tensor, *operands: Any) -> tuple[Tensor, Tensor]:
    """The plain form, of which autograd would keep every token's state."""
    return portable.selective_scan_fwd(x, *operands, call=Recomputed.apply)  # type: ignore[misc]


class SelectiveScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*args[:-2])
        ctx.options = args[-2:]
        return _forward(*args)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, d_final: Tensor | None) -> Gradients:
        x, *operands = saved = ctx.saved_tensors
        if is_backward_differentiated():
            return recomputed_gradients(lambda *inputs: _by_chunks(*inputs, ctx.options[0]), ctx, saved, (dy, d_final))
        dy = torch.zeros_like(x) if dy is None else dy
        return input_gradients(ctx, _backward(dy, d_final, x, *operands, *ctx.options))


_op = define_differentiable("selective_scan", _ARGUMENTS, _RETURNS, SelectiveScan)


def selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    softplus: bool = True,
    dt_mask: Tensor | None = None,
    state: Tensor | None = None,
    seq_idx: Tensor | DocumentNumbers | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The recurrence S = exp(step * A) * S + outer(step * x, B), y = S @ C + D * x, with step = softplus(dt + dt_bias).

    x, dt: [batch, T, W]. A: [W, N], negative. D, dt_bias: [W].
    B, C: [batch, T, N], or [batch, T, G, N] for G equal runs of channels.
    z: [batch, T, W], a gate: y is multiplied by silu(z).
    softplus: false for step sizes that are already positive.
    dt_mask: bool [batch, T]; where it is false the state stands still.
    state: fp32 [batch, W, N]; zeros by default. seq_idx: [batch, T]; S restarts wherever the id changes.

    Returns y [batch, T, W] and the last state.
    """
    backend = checked_name(backend)
    check_tensor("x", x, ("batch", "length", "channels"))
    batch, length, channels = x.shape
    check_tensor("dt", dt, x.shape, (x.dtype,), x.device)
    check_tensor("A", A, (channels, "d_state"), device=x.device)
    d_state, is_grouped = A.shape[1], isinstance(B, Tensor) and B.dim() == 4
    shape = (batch, length, "groups", d_state) if is_grouped else (batch, length, d_state)
    check_tensor("B", B, shape, (x.dtype,), x.device)
    check_tensor("C", C, B.shape, (x.dtype,), x.device)
    if not is_grouped:
        B, C = B[:, :, None], C[:, :, None]
    check_positive(channels=channels, groups=B.shape[2], d_state=d_state)
    if not torch.jit.is_tracing() and channels % B.shape[2]:
        raise ValueError(f"B has {B.shape[2]} groups; expected a divisor of the {channels} channels of x")
    for name, values in (("D", D), ("dt_bias", dt_bias)):
        if values is not None:
            check_tensor(name, values, (channels,), device=x.device)
    if z is not None:
        check_tensor("z", z, x.shape, (x.dtype,), x.device)
    if state is not None:
        check_tensor("state", state, (batch, channels, d_state), (state_dtype(x),), x.device)
    if dt_mask is not None:
        check_tensor("dt_mask", dt_mask, (batch, length), (torch.bool,), x.device)
        dt_mask = dt_mask.to(torch.int32)
    documents = document_numbers(seq_idx, x)
    if not torch.jit.is_tracing() and (batch == 0 or length == 0):
        final = x.new_zeros(batch, channels, d_state, dtype=state_dtype(x)) if state is None else state.clone()
        return x.clone(), final
    operands = x, dt, A, B, C, D, z, dt_bias, state, dt_mask, documents, softplus
    if is_transformed() and not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and can_recompute():
        return _by_chunks(*operands)
    return _op(*operands, backend)
