"""torch_npu's weight-quantised GEMM, the limits within which it takes a call, and our weights as CANN takes them."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .. import packing

DTYPES = (torch.float16, torch.bfloat16)
MOST_CHANNELS = 65535
_OUTPUTS_PER_CALL = 65280
_LOW_SIGNS = 0x08080808  # in columns, the lower half of each byte of int8 is signed too


class Operands(NamedTuple):
    """weight: [..., I, N], int8, or with eight int4 to an int32. scales and offsets: [..., groups, N].

    CANN's grouped GEMM has no int8 in groups. So in columns, the two halves of each byte are int4 outputs of their own:
    the integer is (low + 8) + 16 * high, and `finished` adds the two up.
    """

    weight: Tensor
    scales: Tensor
    offsets: Tensor | None = None
    is_halved: bool = False

    def for_grouped(self) -> tuple[Tensor, Tensor, Tensor]:
        """The grouped GEMM insists on offsets, and takes int8's scales without an axis of groups."""
        scales = self.scales[..., 0, :] if self.weight.dtype == torch.int8 else self.scales
        offsets = constant((0,), scales.shape, scales.dtype, scales.device) if self.offsets is None else self.offsets
        return self.weight, scales, offsets

    def finished(self, y: Tensor, outputs: int) -> Tensor:
        """The GEMM's result [R, N] -> [R, outputs], which may be a view."""
        return y[:, : 2 * outputs].unflatten(1, (-1, 2)).sum(2) if self.is_halved else y[:, :outputs]


@cache
def constant(values: tuple[int, ...], shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`values`, over and over. Layers share it, and graphs point to it. Copied from the host, it is ready at once."""
    return torch.tensor(values, dtype=dtype, device="cpu").repeat(shape.numel() // len(values)).view(shape).to(device)


def from_start(words: Tensor) -> Tensor:
    """CANN counts an int4 weight's storage offset in half bytes, so it would misread a later part of a stack."""
    return words.clone() if words.storage_offset() else words


def operands(packed: Tensor, scales: Tensor, dtype: torch.dtype) -> Operands:
    bits = packing.bits_of(packed, scales)
    if packing.is_in_rows(scales):
        words = packed[..., 0]
        return Operands((words.view(torch.int8) if bits == 8 else from_start(words)).mT, scales[..., 0].to(dtype).mT)
    zeros = scales[..., 1, :, :].to(dtype).contiguous() if packing.has_zeros(scales) else None
    weight, scales = from_start(packed[..., 0, :, :]), scales[..., 0, :, :].to(dtype).contiguous()
    if bits == 4:
        return Operands(weight, scales, zeros)
    scales = (scales[..., None] * constant((1, 16), torch.Size([2]), dtype, scales.device)).flatten(-2)
    return Operands(weight, scales, constant((8, 0), scales.shape, dtype, scales.device), is_halved=True)


def widened(packed: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """A weight in columns, or of int8 in rows, as CANN's GEMMs round it: [..., O, I], with O filled up.

    Unlike `packing.dequantize`, it makes nothing as large as the result beside it.
    """
    if packing.is_in_rows(scales):
        return packed[..., 0].view(torch.int8).to(dtype).mul_(scales[..., 0].to(dtype))
    words, lines = packed[..., 0, :, :], scales.to(dtype)[..., None, :]
    if packing.bits_of(packed, scales) == 8:
        values = (words ^ _LOW_SIGNS).view(torch.int8).to(dtype)
    else:
        one = constant((1,), torch.Size([1]), torch.float32, packed.device)
        values = torch.ops.npu.npu_anti_quant(from_start(words).contiguous(), one, dst_dtype=dtype)
    groups = values.unflatten(-2, (scales.shape[-2], -1))
    if packing.has_zeros(scales):
        groups += lines[..., 1, :, :, :]
    groups *= lines[..., 0, :, :, :]
    return values.mT


def form(packed: Tensor, scales: Tensor) -> str:
    """Each reaches other kernels of CANN, and so has a self-check of its own."""
    name = f"int{packing.bits_of(packed, scales)}"
    if packing.is_in_columns(scales):
        return f"{name}_zeros" if packing.has_zeros(scales) else f"{name}_columns"
    return f"{name}_channels" if name == "int8" and scales.shape[-2] == 1 else name


def fits(x: Tensor, packed: Tensor, scales: Tensor) -> bool:
    """What the plain and the grouped GEMM both ask."""
    is_laid_out = 8 * packed.shape[-1] <= MOST_CHANNELS if packing.is_in_columns(scales) else packing.is_in_rows(scales)
    return x.dtype in DTYPES and is_laid_out and packing.in_features(packed.shape, scales.shape) <= MOST_CHANNELS


def takes(x: Tensor, packed: Tensor, scales: Tensor, *_: object) -> bool:
    """A group of int4 must be shorter than a row."""
    return fits(x, packed, scales) and (scales.shape[-2] > 1 or form(packed, scales) == "int8_channels")


def _product(x: Tensor, packed: Tensor, scales: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
    parts = operands(packed, scales, x.dtype)
    is_bias_taken = bias is not None and parts.scales.shape[1] == outputs
    if bias is not None and is_bias_taken:
        bias = bias.contiguous() if x.dtype == torch.float16 else bias.float().contiguous()
    y = torch.ops.npu.npu_weight_quant_batchmatmul(
        x,
        parts.weight,
        parts.scales,
        parts.offsets,
        bias=bias if is_bias_taken else None,
        antiquant_group_size=packing.group_of(packed, scales) if scales.shape[-2] > 1 else 0,
    )
    y = parts.finished(y, outputs)
    return y if bias is None or is_bias_taken else y + bias


def quantized_linear_fwd(
    x: Tensor, packed: Tensor, scales: Tensor, bias: Tensor | None, outputs: int, _: int
) -> Tensor:
    """It needs no encoding, since the shapes of its forms tell all."""
    x = x.contiguous()
    if packing.is_in_columns(scales) or outputs <= _OUTPUTS_PER_CALL:
        return _product(x, packed, scales, bias, outputs).contiguous()
    parts = []
    for first in range(0, outputs, _OUTPUTS_PER_CALL):
        at, count = slice(first, first + _OUTPUTS_PER_CALL), min(_OUTPUTS_PER_CALL, outputs - first)
        parts.append(_product(x, packed[at], scales[at], None if bias is None else bias[at], count))
    return torch.cat(parts, dim=1)
