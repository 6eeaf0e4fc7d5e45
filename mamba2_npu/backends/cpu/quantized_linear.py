"""Projections by quantised weights on the native GEMM, or for bf16 on torch's where that is the faster."""

from functools import cache, partial

import torch
from torch import Tensor

from .. import portable
from ..graphs import refuse_capture
from ..packing import GROUP, PANEL, in_features
from . import extension, gemm_choice, linear

_native_forward = extension.kernel("quantized_linear_fwd")


def _dequantize(packed: Tensor, scales: Tensor, outputs: int, dtype: torch.dtype, encoding: int) -> Tensor:
    weight = packed.new_empty((outputs, in_features(packed.shape, scales.shape, encoding)), dtype=dtype)
    extension.run("dequantize", (packed, scales, encoding), (weight,))
    return weight


def _matmul(dy: Tensor, weight: Tensor) -> Tensor:
    return linear.linear_bwd(dy, dy.new_empty(()).expand(len(dy), weight.shape[1]), weight, True, False)[0]


_torch_forward = partial(portable.quantized_linear_fwd, dequantize=_dequantize)


def _gemms() -> tuple[gemm_choice.Gemm, gemm_choice.Gemm]:
    """torch's, with the time to dequantise, and ours."""
    rows, inputs, outputs = gemm_choice.SIZES
    x = torch.ones(rows, inputs, dtype=torch.bfloat16, device="cpu")
    packed = torch.ones(outputs // PANEL, inputs // 4, PANEL, dtype=torch.int32, device="cpu")
    scales = torch.ones(outputs // PANEL, inputs // GROUP, PANEL, dtype=torch.float16, device="cpu")
    args = x, packed, scales, None, outputs, 0
    return partial(_torch_forward, *args), partial(_native_forward, *args)


@cache
def _prefers_torch() -> bool:
    return gemm_choice.prefers_torch("bfloat16-quantized-product", True, _gemms)


def torch_is_tuned(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16 and linear.torch_is_candidate(x) and _prefers_torch()


def quantized_linear_fwd(
    x: Tensor, packed: Tensor, scales: Tensor, bias: Tensor | None, outputs: int, encoding: int
) -> Tensor:
    if not torch_is_tuned(x):
        return _native_forward(x, packed, scales, bias, outputs, encoding)
    refuse_capture("torch's GEMM is the faster here")
    return _torch_forward(x, packed, scales, bias, outputs, encoding)


def quantized_linear_bwd(dy: Tensor, packed: Tensor, scales: Tensor, encoding: int) -> Tensor:
    return portable.quantized_linear_bwd(dy, packed, scales, encoding, _dequantize, _matmul)
