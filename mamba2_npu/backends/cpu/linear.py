"""Projections on the native GEMM, or on torch's where those are tuned for the case."""

from functools import cache, partial

import torch
from torch import Tensor

from ... import upstream
from .. import outputs
from ..graphs import refuse_capture
from . import extension, gemm_choice

_MOST_DECODE_ROWS = 24
_native_forward = extension.kernel("linear_fwd")
_native_backward = extension.kernel("linear_bwd")


def _has_slow_blas() -> bool:
    """MKL is tuned for Intel's processors. The BLAS of torch's other builds is tuned for all that it runs on."""
    return not extension.is_intel and torch.backends.mkl.is_available() and extension.instruction_set != "sse2"


@cache
def has_bf16_instructions() -> bool:
    """AVX-512's, which every processor with AMX has too, or Arm's. torch reaches them through oneDNN."""
    if not torch.backends.mkldnn.is_available():
        return False
    if extension.instruction_set.startswith("neon"):
        return upstream.onednn_has_bf16()
    return upstream.has_avx512_bf16()


def _gemms(dtype: torch.dtype, weight_gradient: bool) -> tuple[gemm_choice.Gemm, gemm_choice.Gemm]:
    """torch's and ours."""
    rows, inputs, outputs = gemm_choice.SIZES
    shapes = (rows, inputs), (outputs, inputs), (rows, outputs)
    x, weight, dy = (torch.ones(shape, dtype=dtype, device="cpu") for shape in shapes)
    if weight_gradient:
        return partial(torch.mm, dy.T, x), partial(_native_backward, dy, x, weight, False, True)
    return partial(torch.mm, x, weight.T), partial(_native_forward, x, weight, None)


@cache
def _prefers_torch(dtype: torch.dtype, weight_gradient: bool) -> bool:
    case = str(dtype).removeprefix("torch.") + ("-weight-gradient" if weight_gradient else "-product")
    by_rule = dtype != torch.float32 or weight_gradient or not _has_slow_blas()
    return gemm_choice.prefers_torch(case, by_rule, partial(_gemms, dtype, weight_gradient))


def torch_is_candidate(x: Tensor, weight_gradient: bool = False) -> bool:
    """torch streams weights at half the memory's rate, and has fast 16-bit GEMMs only with bf16 instructions."""
    if x.shape[0] <= _MOST_DECODE_ROWS and not weight_gradient:
        return False
    return x.dtype == torch.float32 or (x.dtype == torch.bfloat16 and has_bf16_instructions())


def torch_is_tuned(x: Tensor, weight_gradient: bool = False) -> bool:
    return torch_is_candidate(x, weight_gradient) and _prefers_torch(x.dtype, weight_gradient)


def linear_fwd(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not torch_is_tuned(x):
        return _native_forward(x, weight, bias)
    refuse_capture("torch's GEMM is the faster here")
    y = extension.on_huge_pages(outputs.linear_fwd(x, weight, bias))
    return torch.mm(x, weight.T, out=y) if bias is None else torch.addmm(bias, x, weight.T, out=y)


def linear_bwd(dy: Tensor, x: Tensor, weight: Tensor, need_dx: bool, need_dweight: bool) -> tuple[Tensor, Tensor]:
    torch_dx = need_dx and torch_is_tuned(x)
    torch_dweight = need_dweight and torch_is_tuned(x, weight_gradient=True)
    dx, d_weight = _native_backward(dy, x, weight, need_dx and not torch_dx, need_dweight and not torch_dweight)
    if torch_dx:
        dx = torch.mm(dy, weight, out=extension.on_huge_pages(x.new_empty(x.shape)))
    if torch_dweight:
        d_weight = torch.mm(dy.T, x, out=extension.on_huge_pages(x.new_empty(weight.shape)))
    return dx, d_weight
