"""The chunked state-space scan."""

from typing import Any

import torch
from torch import Tensor

from ..backends import checked_name
from ..backends.precision import state_dtype
from .checks import check_positive, check_skip, check_steps, check_tensor
from .documents import DocumentNumbers, document_numbers
from .fused_scan import SCAN_ARGUMENTS, SCAN_GRADIENTS, FusedScan, is_fused
from .library import (
    Gradients,
    define_composite,
    define_differentiable,
    define_kernel,
    input_gradients,
    twice_differentiable,
)

_RETURNS = "(Tensor, Tensor)"


_forward = define_kernel("scan_fwd", SCAN_ARGUMENTS, _RETURNS, check_steps)
_backward = define_kernel("scan_bwd", f"Tensor dy, Tensor? d_final, {SCAN_ARGUMENTS}", SCAN_GRADIENTS)


class Scan(torch.autograd.Function):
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


def _scan_fused_if_better(*args: Any) -> tuple[Tensor, Tensor]:
    *operands, ids, are_numbers, backend = args
    if is_fused((*operands, ids), backend):
        return FusedScan.apply(*operands, ids)
    return _op(*operands, ids if are_numbers else document_numbers(ids, operands[0]), backend)


_fusable_op = define_composite("fusable_scan", f"{SCAN_ARGUMENTS}, bool are_numbers", _RETURNS, _scan_fused_if_better)


def _are_readable_ids(seq_idx: Any, x: Tensor) -> bool:
    """Whether the fused scan could take these ids as they are."""
    if not isinstance(seq_idx, Tensor) or seq_idx.dtype not in (torch.int32, torch.int64):
        return False
    check_tensor("seq_idx", seq_idx, x.shape[:2], (seq_idx.dtype,), x.device)
    return True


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
    return scan_of_precision(x, dt, dacs, A, B, C, D, state, seq_idx, checked_name(backend), in_16_bits=False)


def scan_of_precision(
    x: Tensor,
    dt: Tensor,
    dacs: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    state: Tensor | None,
    seq_idx: Tensor | DocumentNumbers | None,
    backend: str,
    in_16_bits: bool,
) -> tuple[Tensor, Tensor]:
    """`scan`. in_16_bits: whether an input was rounded to 16 bits, even if x has more.

    The fused scan's gradient of A loses about three of fp32's bits, so it is used only where that cannot show.
    """
    check_scan_operands(x, B, C, D, state)
    batch, length, heads, headdim = x.shape
    check_tensor("dt", dt, (batch, "chunks", "chunk_length", heads), (state_dtype(x),), x.device)
    check_tensor("dacs", dacs, dt.shape, (dt.dtype,), x.device)
    check_tensor("A", A, (heads,), device=x.device)
    operands = x, dt, dacs, A, B, C, D, state
    if not torch.jit.is_tracing() and (batch == 0 or length == 0):
        document_numbers(seq_idx, x)  # for its checks
        return x.clone(), dt.new_zeros(batch, heads, headdim, B.shape[3]) if state is None else state.clone()
    if x.device.type != "npu" or not (in_16_bits or x.element_size() == 2):
        return _op(*operands, document_numbers(seq_idx, x), backend)
    if _are_readable_ids(seq_idx, x):
        return _fusable_op(*operands, seq_idx, False, backend)
    return _fusable_op(*operands, document_numbers(seq_idx, x), True, backend)
