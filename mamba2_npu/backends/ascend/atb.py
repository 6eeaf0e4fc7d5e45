"""ATB's Linear and RmsNorm, and the limits within which ATB takes a call."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import runtime

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
ALIGNMENT = 32
MAX_ELEMENTS = 2**31 - 1  # ATB's tilings count in 32 bits


class CacheStatistics(NamedTuple):
    hits: int
    misses: int
    evictions: int
    size: int
    capacity: int


def cache_statistics() -> CacheStatistics:
    """Of the calling thread's cache of operations."""
    return CacheStatistics(*runtime.binding().atb_cache_statistics())


def _fit(*tensors: Tensor) -> bool:
    """A view that is not contiguous is copied, which aligns it."""
    return all(
        tensor.dtype == tensors[0].dtype
        and 0 < tensor.numel() <= MAX_ELEMENTS
        and (tensor.data_ptr() % ALIGNMENT == 0 or not tensor.is_contiguous())
        for tensor in tensors
    )


def takes_gemm(a: Tensor, b: Tensor, bias: Tensor | None, transpose_a: bool, transpose_b: bool) -> bool:
    if a.dtype == torch.float32 and (bias is not None or transpose_a or not transpose_b):
        return False  # ATB's only fp32 kernel is a @ b.T
    outputs = a.shape[1 if transpose_a else 0] * b.shape[0 if transpose_b else 1]
    return a.dtype in DTYPES and outputs <= MAX_ELEMENTS and _fit(a, b, *([] if bias is None else [bias]))


def gemm(a: Tensor, b: Tensor, bias: Tensor | None, transpose_a: bool, transpose_b: bool) -> Tensor:
    """a @ b + bias, where either matrix may be transposed first."""
    return runtime.binding().atb_linear.default(a, b, bias, transpose_a, transpose_b)


def takes_rms_norm(x: Tensor, weight: Tensor, eps: float) -> bool:
    whole_blocks = x.shape[1] * x.element_size() % ALIGNMENT == 0
    return x.dtype in DTYPES and whole_blocks and eps > 1e-37 and _fit(x, weight)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x: [R, W]. weight: [W]."""
    return runtime.binding().atb_rms_norm.default(x, weight, eps)
