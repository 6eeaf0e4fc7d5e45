"""Choosing the integers and the scale of each group of weights."""

import torch
from torch import Tensor

from ..backends.packing import GROUP, dequantize_rows, npu_group, to_words

# The integers that a group's largest weight is tried at. A scale may be negative, so either sign can have the -8.
_INT4_EXTREMES = (-8.0, -8.5, -9.0, -7.5, -7.0)
_LARGEST_WEIGHT = 6e4


def check_range(name: str, weight: Tensor) -> None:
    low, high = weight.aminmax()
    if not (float(low) >= -_LARGEST_WEIGHT and float(high) <= _LARGEST_WEIGHT):
        raise ValueError(f"{name} has values from {low} to {high}; expected finite ones within ±{_LARGEST_WEIGHT:g}")


def _fp16_away_from_zero(scales: Tensor) -> Tensor:
    """Rounding a tiny scale down would clip its group, or lose it."""
    rounded = scales.half()
    return (rounded.view(torch.int16) + (rounded.abs() < scales.abs())).view(torch.float16)


def _within_bf16(scales: Tensor) -> Tensor:
    """For long groups: an NPU takes scales in the model's dtype, so both 16-bit types must hold them exactly."""
    return scales.bfloat16().float()


def _nearest(groups: Tensor, scales: Tensor, bits: int) -> Tensor:
    integers = groups / scales.float().masked_fill(scales == 0, 1)
    return integers.round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _int8_scales(groups: Tensor) -> Tensor:
    """They are chosen so that the dequantised weights, stored in fp16, have the same scales again."""
    largest = groups.abs().amax(-1, keepdim=True)
    scales = largest.half().float() / 127 if groups.shape[-1] == GROUP else _within_bf16(largest / 127)
    # fp16 holds a tiny scale too coarsely to put the largest weight at 127, but holds a power of two exactly.
    return torch.where(scales < 2**-17, scales.log2().ceil().clamp(min=-24).exp2(), scales).half()


def _int4_scales(groups: Tensor) -> Tensor:
    """Of a few ways to round each group, the least-squares scale of the one with the least error."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    extreme = torch.where(-low > high, low, high)
    best, explained = torch.zeros_like(extreme), torch.zeros_like(extreme)
    for integer in _INT4_EXTREMES:
        integers = _nearest(groups, extreme / integer, 4)
        overlap = (integers * groups).sum(-1, keepdim=True)
        scales = overlap / integers.square_().sum(-1, keepdim=True).clamp_(min=1)
        is_better = scales * overlap > explained
        best, explained = torch.where(is_better, scales, best), torch.where(is_better, scales * overlap, explained)
    return _fp16_away_from_zero(best if groups.shape[-1] == GROUP else _within_bf16(best))


def round_rows(rows: Tensor, bits: int, for_npu: bool = False) -> tuple[Tensor, Tensor]:
    """[O, I] -> the words [O, I * bits / 32] and the fp16 scales [O, I / GROUP], which repeat within an NPU's group."""
    group = npu_group(rows.shape[-1], bits) if for_npu else GROUP
    groups = rows.float().unflatten(-1, (-1, group))
    scales = _int8_scales(groups) if bits == 8 else _int4_scales(groups)
    words = to_words(_nearest(groups, scales, bits).flatten(-2), bits)
    return words, scales.expand(*scales.shape[:-1], group // GROUP).flatten(-2).contiguous()


def round_again(rows: Tensor) -> tuple[Tensor, Tensor]:
    """`round_rows` for int8 weights that were stored in fp16, in the groups that give those values back."""
    for part in (rows[:1], rows):  # in groups of 32, the first row will hardly ever pass
        rounded = round_rows(part, 8, for_npu=True)
        if not torch.equal(dequantize_rows(*rounded, torch.float16), part.half()):
            return round_rows(rows, 8)
    return rounded
