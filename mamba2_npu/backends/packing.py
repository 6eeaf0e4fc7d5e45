"""How quantised weights lie in memory, for all back ends.

A weight [O, I] is rows of words and scale lines, as `encoding` describes them. Files store those. Functions here take
an encoding by its number, where 0 is int4 or int8 with one fp16 scale for each GROUP inputs; such a weight that was
rounded in longer groups repeats its scales. In memory, a weight has one of three forms:

panels: The words and the scale lines of each PANEL outputs lie side by side, as [O / PANEL, columns, PANEL], so that a
    vector instruction works on many outputs at once.
rows: [O, columns, 1], with signed integers. With one scale for each row, O is filled up to a multiple of ROW_BLOCK.
columns: The words [1, I, O * bits / 32] run along the outputs, which are filled up to a multiple of COLUMN_BLOCK, and
    each half byte is signed. The scales are [1, groups, O], or with the negated zero points [2, groups, O].

An NPU gets the form that CANN's fastest GEMM for this weight takes, and keeps a scale that repeats only once. The
shapes of those two forms tell all about them. Other devices have panels, as has an NPU where CANN takes neither form.
"""

from collections.abc import Iterator, Sequence
from math import gcd, prod

import torch
import torch.nn.functional as F
from torch import Tensor

from .encoding import GROUP, PLAIN, Encoding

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


def is_in_panels(scales: Tensor) -> bool:
    return scales.shape[-1] == PANEL


def in_features(packed: Sequence[int], scales: Sequence[int], encoding: int = 0) -> int:
    """From the shapes of the words and the scales."""
    if encoding and scales[-1] == PANEL:
        return Encoding.numbered(encoding).inputs(packed[-2])
    if scales[-1] >= COLUMN_BLOCK:
        return packed[-2]
    return max(scales[-2] * GROUP, 4 * packed[-2]) if scales[-1] == 1 else scales[-2] * GROUP


def filled_outputs(scales: Sequence[int]) -> int:
    """With those that fill up the last block, from the shape of the scales."""
    return scales[-1] if scales[-1] >= COLUMN_BLOCK else scales[-3] * scales[-1]


def bits_of(packed: Tensor, scales: Tensor) -> int:
    if is_in_columns(scales):
        return 32 * packed.shape[-1] // scales.shape[-1]
    return 4 if packed.shape[-2] == 4 * scales.shape[-2] else 8


def encoding_of(packed: Tensor, scales: Tensor, encoding: int) -> Encoding:
    return Encoding.numbered(encoding) if encoding else PLAIN[bits_of(packed, scales)]


def has_zeros(scales: Tensor) -> bool:
    return is_in_columns(scales) and scales.shape[-3] == 2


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


def _regrouped(scales: Tensor, inputs: int, group: int, wanted: int) -> Tensor:
    """[..., groups] of one length -> those of another, where each of the longer groups has only one value."""
    group, wanted = min(group, inputs), min(wanted, inputs)
    if group > wanted:
        return scales.repeat_interleave(-(-group // wanted), dim=-1)[..., : -(-inputs // wanted)]
    return scales[..., :: -(-wanted // group)]


def _lines(scales: Tensor, zeros: Tensor | None, inputs: int, encoding: Encoding) -> Tensor:
    """An NPU's scales and negated zero points, [..., groups] -> the scale lines."""
    parts = [scales] if zeros is None else [scales, -zeros]
    parts = [_regrouped(part, inputs, inputs // scales.shape[-1], encoding.group) for part in parts]
    return (parts[0] if zeros is None else torch.stack(parts, dim=-1).flatten(-2)).to(encoding.scale_dtype)


def to_rows(packed: Tensor, scales: Tensor, outputs: int, encoding: int = 0) -> tuple[Tensor, Tensor]:
    """The words and scale lines of any form."""
    if is_in_panels(scales):
        words, lines = (part.mT.flatten(-3, -2) for part in (packed, scales))
    else:
        described, inputs = encoding_of(packed, scales, encoding), in_features(packed.shape, scales.shape)
        if is_in_columns(scales):
            words = _transposed(packed[..., 0, :, :] ^ _HALF_BYTE_SIGNS, described.bits)
            zeros = scales[..., 1, :, :].mT if has_zeros(scales) else None
            lines = _lines(scales[..., 0, :, :].mT, zeros, inputs, described)
        else:
            words = _other_signedness(packed[..., 0], described.bits)
            lines = _lines(scales[..., 0], None, inputs, described)
    return words[..., :outputs, :].contiguous(), lines[..., :outputs, :].contiguous()


def select_rows(packed: Tensor, scales: Tensor, rows: Tensor, encoding: int = 0) -> tuple[Tensor, Tensor]:
    """`to_rows` for the outputs with these numbers."""
    if is_in_columns(scales):
        words, lines = to_rows(packed, scales, scales.shape[-1], encoding)
        return words[rows], lines[rows]
    panel, row = rows // packed.shape[-1], rows % packed.shape[-1]
    words, lines = packed[panel, :, row], scales[panel, :, row]
    if is_in_panels(scales):
        return words, lines
    described, inputs = encoding_of(packed, scales, encoding), in_features(packed.shape, scales.shape)
    return _other_signedness(words, described.bits), _lines(lines, None, inputs, described)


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


def to_npu_form(words: Tensor, scales: Tensor, bits: int, zeros: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The words as files store them, and a scale and perhaps a zero point for each group, in rows or in columns."""
    inputs = words.shape[-1] * 32 // bits
    block = _npu_block((*words.shape[:-1], inputs), bits, inputs // scales.shape[-1]) if zeros is None else COLUMN_BLOCK
    scales = scales.unsqueeze(-3) if zeros is None else torch.stack([scales, -zeros], dim=-3)
    words, scales = (F.pad(part, (0, 0, 0, -part.shape[-2] % block)) for part in (words, scales))
    if block != COLUMN_BLOCK:
        return _other_signedness(words, bits)[..., None], scales[..., 0, :, :, None].contiguous()
    return _transposed(words.unsqueeze(-3), bits) ^ _HALF_BYTE_SIGNS, scales.mT.contiguous()


def _has_npu_form(encoding: Encoding) -> bool:
    """CANN's GEMMs take int4 and int8, in groups of 32 or more. We give them zero points only in int4."""
    offsets = {"int4": (None, "zero"), "int8": (None,)}.get(encoding.code, ())
    return encoding.offsets in offsets and encoding.group >= GROUP and not encoding.has_factors


def _for_npu(packed: Tensor, scales: Tensor, outputs: int, encoding: int) -> tuple[Tensor, Tensor]:
    """From panels, in the longest groups that both the weight and CANN's fast GEMMs allow."""
    described, inputs = encoding_of(packed, scales, encoding), in_features(packed.shape, scales.shape, encoding)
    fastest = npu_group(inputs, described.bits)
    if described.group >= inputs or (not encoding and has_npu_groups(packed, scales)):
        group = fastest
    else:
        group = gcd(fastest, described.group) if described.bits == 4 else GROUP
    words, lines = to_rows(packed.cpu(), scales.cpu(), outputs, encoding)
    parts = lines.unflatten(-1, (-1, 2 if described.offsets else 1)).unbind(-1)
    scales, *zeros = (_regrouped(part, inputs, described.group, group) for part in parts)
    return to_npu_form(words, scales, described.bits, *zeros)


def to_device(
    packed: Tensor, scales: Tensor, outputs: int, device: torch.device, dtype: torch.dtype, encoding: int = 0
) -> tuple[Tensor, Tensor]:
    """A copy in the form of that device, for a model in `dtype`."""
    described = encoding_of(packed, scales, encoding)
    if device.type != "npu" and not is_in_panels(scales):
        packed, scales = map(to_panels, to_rows(packed.cpu(), scales.cpu(), outputs, encoding))
    elif device.type == "npu" and _has_npu_form(described):
        if is_in_panels(scales):
            packed, scales = _for_npu(packed, scales, outputs, encoding)
        # CANN takes scales in the model's dtype. Those that it would round keep their own, and are cast in each call.
        scales = scales.to(described.scale_dtype)
        is_wanted = dtype.itemsize == 2 and (encoding or group_of(packed, scales) > GROUP)
        if is_wanted and torch.equal(scales.to(dtype).to(scales.dtype), scales):
            scales = scales.to(dtype)
    return packed.to(device, copy=True), scales.to(device, copy=True)


def to_words(integers: Tensor, bits: int) -> Tensor:
    """Signed whole numbers [..., I], in a float dtype -> int32 [..., I * bits / 32]."""
    return PLAIN[bits].to_words((integers + 2 ** (bits - 1)).to(torch.uint8))


def dequantize_rows(words: Tensor, lines: Tensor, dtype: torch.dtype, encoding: int = 0) -> Tensor:
    """The words and scale lines of some rows -> the weights [..., I]."""
    described = Encoding.numbered(encoding) if encoding else PLAIN[words.shape[-1] // lines.shape[-1]]
    return described.dequantize(words, lines).to(dtype)


def dequantize(packed: Tensor, scales: Tensor, outputs: int, dtype: torch.dtype, encoding: int = 0) -> Tensor:
    """The weight [..., outputs, I]."""
    if not is_in_columns(scales):
        return dequantize_rows(*to_rows(packed, scales, outputs, encoding), dtype, encoding)
    integers = PLAIN[bits_of(packed, scales)].values(packed[..., 0, :, :] ^ _HALF_BYTE_SIGNS)
    groups = integers.unflatten(-2, (scales.shape[-2], -1))
    if has_zeros(scales):
        groups = groups + scales[..., 1, :, None, :]
    return (groups * scales[..., 0, :, None, :]).flatten(-3, -2)[..., :outputs].to(dtype).mT.contiguous()


def slabs(
    packed: Tensor, scales: Tensor, outputs: int, encoding: int = 0
) -> Iterator[tuple[slice, tuple[Tensor, Tensor, int]]]:
    """Ranges of outputs, each with the first arguments of `dequantize`, so that a whole float weight never exists."""
    width = min(scales.shape[-1], COLUMN_BLOCK)
    step = width * max(1, _SLAB_ELEMENTS // (in_features(packed.shape, scales.shape, encoding) * width))
    for start in range(0, outputs, step):
        end = start + step
        if is_in_columns(scales):
            bits = bits_of(packed, scales)
            parts = packed[..., start * bits // 32 : end * bits // 32], scales[..., start:end]
        else:
            parts = packed[start // width : end // width], scales[start // width : end // width]
        yield slice(start, min(end, outputs)), (*parts, min(end, outputs) - start)
