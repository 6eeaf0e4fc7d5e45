"""The scan of a 16-bit model on an NPU, whose cube and vector cores can run it together.

That forward keeps each chunk's entering state for the backward, and reads document ids without numbering them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import load
from . import plain
from .checks import check_steps
from .documents import document_numbers
from .library import (
    Gradients,
    allows_kernels,
    define_kernel,
    input_gradients,
    is_backward_differentiated,
    needs_gradients,
    recomputed_gradients,
)

SCAN_ARGUMENTS = (
    "Tensor x, Tensor dt, Tensor dacs, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? state, Tensor? seq_idx"
)
SCAN_GRADIENTS = f"({', '.join(['Tensor'] * 8)})"

_forward = define_kernel(
    "fused_scan_fwd",
    SCAN_ARGUMENTS,
    "(Tensor, Tensor, Tensor, Tensor)",
    check_steps,
    like="scan_fwd",
    more_outputs=lambda x, dt, dacs, A, B, *_: load("ascend").new_kept(x, B),
)
_backward = define_kernel(
    "fused_scan_bwd",
    f"Tensor dy, Tensor? d_final, {SCAN_ARGUMENTS}, Tensor states, Tensor terms",
    SCAN_GRADIENTS,
    like="scan_bwd",
)


def is_fused(operands: Sequence[Any], backend: str) -> bool:
    """Whether `FusedScan` is the way to scan these operands on an NPU. They need not have values."""
    if backend not in ("auto", "ascend") or not allows_kernels():
        return False
    return load("ascend").fuses_scan(operands, needs_gradients(operands), only_if_faster=backend == "auto")


def _plain(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    numbered: tuple[Any, ...] = (*others[:-1], document_numbers(others[-1], x))
    with torch.autocast(x.device.type, enabled=False):
        return plain.scan_fwd(x, *numbered)


class FusedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *operands: Any) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        y, final, *kept = _forward(*operands, "ascend")
        ctx.save_for_backward(*operands, *kept)
        return y, final

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, d_final: Tensor | None) -> Gradients:
        saved = ctx.saved_tensors  # activation checkpointing allows one read
        if is_backward_differentiated():
            return recomputed_gradients(_plain, ctx, saved[:-2], (dy, d_final))
        dy = torch.zeros_like(saved[0]) if dy is None else dy
        return input_gradients(ctx, _backward(dy, d_final, *saved, "ascend"))
