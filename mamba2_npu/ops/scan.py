"""The chunked state-space scan."""

from typing import Any

import torch
from torch import Tensor

from ..backends import checked_name
from ..backends.precision import state_dtype
from .checks import check_positive, check_skip, check_steps, check_tensor, is_transformed
from .documents import DocumentNumbers, document_numbers
from .fused_scan import SCAN_ARGUMENTS, FusedScan, is_fused
from .library import Gradients, define_differentiable, define_kernel, input_gradients, twice_differentiable

_RETURNS = "(Tensor, Tensor)"


_forward = define_kernel("scan_fwd", SCAN_ARGUMENTS, _RETURNS, check_steps)
_backward = define_kernel("scan_bwd", f"Tensor dy, Tensor? d_final, {SCAN_ARGUMENTS}", f"({', '.join(['Tensor'] * 8)})")


class Scan(torch.autograd.Function):
    @classmethod
    def apply(cls, *args: Any) -> Any:
        return FusedScan.apply(*args[:-1]) if is_fused(args[:-1], args[-1]) else super().apply(*args)

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*args[:-1])
        ctx.options = args[-1:]
        return _forward(*args)

    @staticmethod
    @twice_differentiable("scan")
    def backward(ctx: Any, saved: tuple[Tensor, ...], dy: Tensor | None, d_final: Tensor | None) -> Gradients:
        x, *operands = saved
        dy = torch.zeros_like(x) if dy is None else dy
        return input_gradients(ctx, _backward(dy, d_final, x, *operands, *ctx.options))


_op = define_differentiable("scan", SCAN_ARGUMENTS, _RETURNS, Scan)


def _has_readable_ids(seq_idx: Any, x: Tensor) -> bool:
    """Whether the fused scan could take these ids as they are. A graph or a transform needs the public op."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_transformed() or not isinstance(seq_idx, Tensor):
        return False
    return seq_idx.dtype in (torch.int32, torch.int64) and (seq_idx.shape, seq_idx.device) == (x.shape[:2], x.device)


def check_scan_operands(x: Tensor, B: Tensor, C: Tensor, D: Tensor | None, state: Tensor | None) -> None:
    check_tensor("x", x, ("batch", "length", "heads", "headdim"))
    batch, length, heads, headdim = x.shape
    check_tensor("B", B, (batch, length, "groups", "d_state"), (x.dtype,), x.device)
    check_tensor("C", C, B.shape, (x.dtype,), x.device)
    groups, d_state = B.shape[2:]
    check_positive(heads=heads, headdim=headdim, groups=groups, d_state=d_state)
    if not torch.jit.is_tracing() and heads % groups:
        raise ValueError(f"B has {groups} groups; expected a divisor of the {heads} heads of x")
    check_skip(D, heads, headdim, x.device)
    if state is not None:
        check_tensor("state", state, (batch, heads, headdim, d_state), (state_dtype(x),), x.device)


def scan(
    x: Tensor,
    dt: Tensor,
    dacs: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    state: Tensor | None = None,
    seq_idx: Tensor | DocumentNumbers | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The recurrence S = exp(dt * A) * S + dt * outer(x, B), y = S @ C + D * x, a chunk at a time.

    x: [batch, T, H, P]. A: [H]. B, C: [batch, T, G, N]. D: [H] or [H, P].
    dt, dacs: [batch, chunks, L, H], from `chunk_cumsum`; only their first T positions are read.
    state: fp32 [batch, H, P, N]; zeros by default. seq_idx: [batch, T]; S restarts wherever the id changes.

    `dacs` decays the state that enters a chunk. Decays between two tokens come from dt * A instead, because the
    difference of two running sums loses its digits after one large step.

    Returns y [batch, T, H, P] and the last state.
    """
    check_scan_operands(x, B, C, D, state)
    batch, length, heads, headdim = x.shape
    check_tensor("dt", dt, (batch, "chunks", "chunk_length", heads), (state_dtype(x),), x.device)
    check_tensor("dacs", dacs, dt.shape, (dt.dtype,), x.device)
    check_tensor("A", A, (heads,), device=x.device)
    operands, backend = (x, dt, dacs, A, B, C, D, state), checked_name(backend)
    if _has_readable_ids(seq_idx, x) and is_fused((*operands, seq_idx), backend):
        return FusedScan.apply(*operands, seq_idx)
    documents = document_numbers(seq_idx, x)
    if not torch.jit.is_tracing() and (batch == 0 or length == 0):
        return x.clone(), dt.new_zeros(batch, heads, headdim, B.shape[3]) if state is None else state.clone()
    return _op(*operands, documents, backend)
