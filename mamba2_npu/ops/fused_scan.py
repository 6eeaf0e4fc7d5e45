"""The scan where an NPU fuses both of its directions.

That forward keeps each chunk's entering state for the backward, and reads document ids without numbering them.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends import load, outputs
from . import plain
from .checks import check_steps
from .documents import document_numbers
from .library import Gradients, input_gradients, is_backward_differentiated, recomputed_gradients

SCAN_ARGUMENTS = (
    "Tensor x, Tensor dt, Tensor dacs, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? state, Tensor? seq_idx"
)
_LIBRARY = torch.library.Library("mamba2_npu", "FRAGMENT")


def _run(name: str, *args: Any) -> Any:
    if name == "fused_scan_fwd":
        check_steps(*args)
    return getattr(load("ascend"), name)(*args)


def _define(name: str, arguments: str, results: int, fake: Any) -> Any:
    _LIBRARY.define(f"{name}({arguments}) -> ({', '.join(['Tensor'] * results)})", tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, partial(_run, name), "CompositeExplicitAutograd")
    torch.library.register_fake(f"mamba2_npu::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.mamba2_npu, name).default


def _fake_forward(x: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return *outputs.scan_fwd(x, *others), *load("ascend").new_kept(x)


_forward = _define("fused_scan_fwd", SCAN_ARGUMENTS, 4, _fake_forward)
_backward = _define(
    "fused_scan_bwd", f"Tensor dy, Tensor? d_final, {SCAN_ARGUMENTS}, Tensor states, Tensor terms", 8, outputs.scan_bwd
)


def is_fused(operands: tuple[Any, ...], backend: str) -> bool:
    """Whether `FusedScan` runs a scan of these operands, which need not have values."""
    x = operands[0]
    if x.device.type != "npu" or backend not in ("auto", "ascend") or x.shape[1] == 0:
        return False
    return x.shape[0] > 0 and load("ascend").fuses_scan(operands, only_if_faster=backend == "auto")


def _plain(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    numbered: tuple[Any, ...] = (*others[:-1], document_numbers(others[-1], x))
    with torch.autocast(x.device.type, enabled=False):
        return plain.scan_fwd(x, *numbered)


class FusedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *operands: Any) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        y, final, *kept = _forward(*operands)
        ctx.save_for_backward(*operands, *kept)
        return y, final

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, d_final: Tensor | None) -> Gradients:
        saved = ctx.saved_tensors  # activation checkpointing allows one read
        if is_backward_differentiated():
            return recomputed_gradients(_plain, ctx, saved[:-2], (dy, d_final))
        return input_gradients(ctx, _backward(torch.zeros_like(saved[0]) if dy is None else dy, d_final, *saved))
