"""How quantised weights lie in memory, for all back ends.

A weight [O, I] is integers times one fp16 scale for each GROUP inputs. Its rows are int32 words [O, I * bits / 32]:
each holds consecutive integers, the first in its lowest bits, as unsigned numbers that are 2^(bits - 1) too large.
Files store those. A weight that was rounded in longer groups repeats its scales. In memory, it has one of three forms:

panels: The words and the scales [O, I / GROUP] of each PANEL outputs lie side by side, as [O / PANEL, columns, PANEL],
    so that a vector instruction works on many outputs at once. Every device but the NPU has this form.
rows: [O, columns, 1], with signed integers. With one scale for each row, O is filled up to a multiple of ROW_BLOCK.
columns: The words [1, I, O * bits / 32] run along the outputs, which are filled up to a multiple of COLUMN_BLOCK, and
    each half byte is signed. The scales are [1, groups, O].

An NPU gets the form that CANN's fastest GEMM for this weight takes, and keeps a scale that repeats only once.
"""

from collections.abc import Iterator, Sequence
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 32
PANEL = 16
ROW_BLOCK = 32
COLUMN_BLOCK = 64
_SLAB_ELEMENTS = 1 << 22
_HALF_BYTE_SIGNS = 0x88888888 - 2**32


def npu_group(inputs: int, bits: int) -> int:
    """The group that CANN's fast GEMMs take: a whole row in int8, and in int4 128 or 64 inputs, but less than a row."""
    return inputs if bits == 8 else next((size for size in (128, 64) if size < inputs and inputs % size == 0), GROUP)


def is_in_rows(scales: Tensor) -> bool:
    return scales.shape[-1] == 1


def is_in_columns(scales: Tensor) -> bool:
    return scales.shape[-1] >= COLUMN_BLOCK


def in_features(packed: Sequence[int], scales: Sequence[int]) -> int:
    """From the shapes of the words and the scales."""
    if scales[-1] >= COLUMN_BLOCK:
        return packed[-2]
    return max(scales[-2] * GROUP, 4 * packed[-2]) if scales[-1] == 1 else scales[-2] * GROUP


def filled_outputs(scales: Sequence[int]) -> int:
    """With those that fill up the last block, from the shape of the scales."""
    return scales[-3] * scales[-1]


def bits_of(packed: Tensor, scales: Tensor) -> int:
    if is_in_columns(scales):
        return 32 * packed.shape[-1] // scales.shape[-1]
    return 4 if packed.shape[-2] == 4 * scales.shape[-2] else 8


def group_of(packed: Tensor, scales: Tensor) -> int:
    """The number of inputs for each scale in memory."""
    return in_features(packed.shape, scales.shape) // scales.shape[-2]


def has_npu_groups(packed: Tensor, scales: Tensor) -> bool:
    """Whether each `npu_group` has one scale."""
    repeats = npu_group(in_features(packed.shape, scales.shape), bits_of(packed, scales)) // group_of(packed, scales)
    if repeats == 1 or scales.is_meta:
        return repeats == 1
    runs = scales.unflatten(-2, (-1, repeats))
    return all(bool((part == part[..., :1, :]).all()) for part in (runs[:1], runs))  # most differ at once


def to_panels(rows: Tensor) -> Tensor:
    """[..., O, columns] -> [..., panels, columns, PANEL], filled up with zeros."""
    return F.pad(rows, (0, 0, 0, -rows.shape[-2] % PANEL)).unflatten(-2, (-1, PANEL)).mT.contiguous()


def _other_signedness(words: Tensor, bits: int) -> Tensor:
    """Flips the highest bit of each integer."""
    return words ^ (0x80808080 - 2**32 if bits == 8 else _HALF_BYTE_SIGNS)


def _transposed(words: Tensor, bits: int) -> Tensor:
    """The words [..., A, B * bits / 32] of a matrix -> those of its transpose, [..., B, A * bits / 32]."""
    values = words.cpu().contiguous().view(torch.uint8)
    if bits == 4:
        even, odd = values[..., ::2, :], values[..., 1::2, :]
        values = torch.stack([even & 15 | odd << 4, even >> 4 | odd & 240], dim=-1).flatten(-2)
    return values.mT.contiguous().view(torch.int32).to(words.device)


def _repeated(scales: Tensor, group: int) -> Tensor:
    """[..., groups] -> fp16 [..., I / GROUP]"""
    return scales.half() if group == GROUP else scales.half().repeat_interleave(group // GROUP, dim=-1)


def to_rows(packed: Tensor, scales: Tensor, outputs: int) -> tuple[Tensor, Tensor]:
    """The words and scales of any form, as files store them."""
    bits, group = bits_of(packed, scales), group_of(packed, scales)
    if is_in_columns(scales):
        words = _transposed(packed[..., 0, :, :] ^ _HALF_BYTE_SIGNS, bits)
    else:
        words = (_other_signedness(packed, bits) if is_in_rows(scales) else packed).mT.flatten(-3, -2)
    scales = _repeated(scales.mT.flatten(-3, -2)[..., :outputs, :], group)
    return words[..., :outputs, :].contiguous(), scales.contiguous()


def select_rows(packed: Tensor, scales: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """`to_rows` for the outputs with these numbers."""
    if is_in_columns(scales):
        words, scales = to_rows(packed, scales, scales.shape[-1])
        return words[rows], scales[rows]
    panel, row = rows // packed.shape[-1], rows % packed.shape[-1]
    words = packed[panel, :, row]
    words = _other_signedness(words, bits_of(packed, scales)) if is_in_rows(scales) else words
    return words, _repeated(scales[panel, :, row], group_of(packed, scales))


def _npu_block(shape: Sequence[int], bits: int, group: int) -> int:
    """What the outputs of a weight [..., O, I] are filled up to. COLUMN_BLOCK means columns, and any other rows.

    CANN's grouped GEMM takes groups only in columns, and the fast kernel of its plain one takes int4 only so.
    """
    if bits == 8 and group == shape[-1]:
        return ROW_BLOCK
    return 1 if len(shape) == 2 and group == GROUP else COLUMN_BLOCK


def bytes_on(device: torch.device, shape: Sequence[int], bits: int, has_long_groups: bool) -> int:
    """Of the words and scales that `to_device` gives for a weight [..., O, I]."""
    *stack, outputs, inputs = shape
    group = npu_group(inputs, bits) if has_long_groups and device.type == "npu" else GROUP
    block = _npu_block(shape, bits, group) if device.type == "npu" else PANEL
    return prod(stack) * (outputs + -outputs % block) * (inputs * bits // 8 + inputs // group * torch.float16.itemsize)


def to_npu_form(words: Tensor, scales: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The words as files store them, and one scale for each group of any length, in rows or in columns."""
    inputs = words.shape[-1] * 32 // bits
    block = _npu_block((*words.shape[:-1], inputs), bits, inputs // scales.shape[-1])
    words, scales = (F.pad(part, (0, 0, 0, -part.shape[-2] % block)) for part in (words, scales))
    if block != COLUMN_BLOCK:
        return _other_signedness(words, bits)[..., None], scales[..., None].contiguous()
    words, scales = words.unsqueeze(-3), scales.unsqueeze(-3)
    return _transposed(words, bits) ^ _HALF_BYTE_SIGNS, scales.mT.contiguous()


def to_device(
    packed: Tensor, scales: Tensor, outputs: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """A copy in the form of that device, for a model in `dtype`."""
    bits, is_in_panels = bits_of(packed, scales), scales.shape[-1] == PANEL
    if device.type != "npu" and not is_in_panels:
        packed, scales = map(to_panels, to_rows(packed.cpu(), scales.cpu(), outputs))
    elif device.type == "npu":
        if is_in_panels:
            group = npu_group(scales.shape[-2] * GROUP, bits) if has_npu_groups(packed, scales) else GROUP
            words, scales = to_rows(packed.cpu(), scales.cpu(), outputs)
            packed, scales = to_npu_form(words, scales[..., :: group // GROUP], bits)
        # CANN takes scales in the model's dtype. Those that bf16 would round stay fp16, and are cast in each call.
        scales = scales.half()
        is_wanted = dtype == torch.bfloat16 and group_of(packed, scales) > GROUP
        if is_wanted and torch.equal(scales.bfloat16().half(), scales):
            scales = scales.bfloat16()
    return packed.to(device, copy=True), scales.to(device, copy=True)


def to_words(integers: Tensor, bits: int) -> Tensor:
    """Signed whole numbers [..., I], in a float dtype -> int32 [..., I * bits / 32]."""
    unsigned = integers + 2 ** (bits - 1)
    if bits == 4:
        unsigned = unsigned[..., ::2].add(unsigned[..., 1::2], alpha=16)
    return unsigned.to(torch.uint8).contiguous().view(torch.int32)


def _integers(words: Tensor, bits: int) -> Tensor:
    """The inverse of `to_words`, in fp32."""
    values = words.contiguous().view(torch.uint8).float()
    if bits == 4:
        high = (values * (1 / 16)).floor()
        values = torch.stack([values.sub(high, alpha=16), high], dim=-1).flatten(-2)
    return values - 2 ** (bits - 1)


def dequantize_rows(words: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """words [..., I * bits / 32] and scales [..., I / GROUP] -> the weights [..., I]. They are exact in fp32."""
    integers = _integers(words, words.shape[-1] // scales.shape[-1])
    return (integers.unflatten(-1, (-1, GROUP)) * scales[..., None]).flatten(-2).to(dtype)


def dequantize(packed: Tensor, scales: Tensor, outputs: int, dtype: torch.dtype) -> Tensor:
    """The weight [..., outputs, I]."""
    if not is_in_columns(scales):
        return dequantize_rows(*to_rows(packed, scales, outputs), dtype)
    groups = _integers(packed ^ _HALF_BYTE_SIGNS, bits_of(packed, scales)).unflatten(-2, (scales.shape[-2], -1))
    return (groups * scales.unsqueeze(-2)).flatten(-4, -2)[..., :outputs].to(dtype).mT.contiguous()


def slabs(packed: Tensor, scales: Tensor, outputs: int) -> Iterator[tuple[slice, tuple[Tensor, Tensor, int]]]:
    """Ranges of outputs, each with the arguments of `dequantize`, so that a whole float weight never exists."""
    width, bits = min(scales.shape[-1], COLUMN_BLOCK), bits_of(packed, scales)
    step = width * max(1, _SLAB_ELEMENTS // (in_features(packed.shape, scales.shape) * width))
    for start in range(0, outputs, step):
        end = start + step
        if is_in_columns(scales):
            parts = packed[..., start * bits // 32 : end * bits // 32], scales[..., start:end]
        else:
            parts = packed[start // width : end // width], scales[start // width : end // width]
        yield slice(start, min(end, outputs)), (*parts, min(end, outputs) - start)
