"""torch_npu's weight-quantised GEMM, and the limits within which it takes a call."""

import torch
from torch import Tensor

from ..packing import GROUP, is_in_rows

DTYPES = (torch.float16, torch.bfloat16)
_MOST_INPUTS = 65535
_OUTPUTS_PER_CALL = 65280  # it takes at most 65,535


def takes(x: Tensor, packed: Tensor) -> bool:
    """Its group must be shorter than a row."""
    return x.dtype in DTYPES and is_in_rows(packed) and GROUP < x.shape[1] <= _MOST_INPUTS


def _from_start(weight: Tensor) -> Tensor:
    """CANN counts an int4 weight's storage offset in half bytes, so it would misread a later part of a stack."""
    return weight.clone() if weight.dtype == torch.int32 and weight.storage_offset() else weight


def quantized_linear_fwd(x: Tensor, packed: Tensor, scales: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
    """The words are its own form of int4, and as bytes its int8."""
    words, scales = packed[..., 0], scales[..., 0].to(x.dtype)
    weight = words.view(torch.int8) if words.shape[1] == 8 * scales.shape[1] else words
    if bias is not None:
        bias = bias.contiguous() if x.dtype == torch.float16 else bias.float()
    parts = [
        torch.ops.npu.npu_weight_quant_batchmatmul(
            x.contiguous(),
            _from_start(weight[rows]).T,
            scales[rows].T,
            bias=None if bias is None else bias[rows],
            antiquant_group_size=GROUP,
        )
        for rows in (slice(first, first + _OUTPUTS_PER_CALL) for first in range(0, outputs, _OUTPUTS_PER_CALL))
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
