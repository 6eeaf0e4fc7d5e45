"""Choosing the integers and the scale of each group of weights."""

from collections.abc import Callable
from functools import lru_cache
from typing import cast

import torch
from torch import Tensor

from ..backends.packing import GROUP, dequantize_rows, npu_group
from .floats import Floats, Rows, rows_of, run_kernel
from .importance import input_importance

# The integers that a group's largest weight is tried at. A scale may be negative, so either sign can have the -8.
_EXTREMES = torch.tensor([-8, -8.5, -9, -7.5, -7, -6.5, -6, -5.5, -10, -11], dtype=torch.float32, device="cpu")
_UNWEIGHTED_EXTREMES = (-8.0, -8.5, -9.0, -7.5, -7.0)
_LARGEST_WEIGHT = 6e4


def check_range(name: str, weight: Tensor) -> None:
    low, high = weight.aminmax()
    if not (float(low) >= -_LARGEST_WEIGHT and float(high) <= _LARGEST_WEIGHT):
        raise ValueError(f"{name} has values from {low} to {high}; expected finite ones within ±{_LARGEST_WEIGHT:g}")


def checked_rows(weight: Floats, at: Rows) -> Tensor:
    rows = rows_of(weight, at)
    if not float(run_kernel("largest_sizes", rows, rows.shape[1]).max()) <= _LARGEST_WEIGHT:
        check_range(weight.name, rows)  # the slower way, which says more
    return rows


def _fp16_away_from_zero(scales: Tensor) -> Tensor:
    """Rounding a tiny scale down would clip its group, or lose it."""
    rounded = scales.half()
    return (rounded.view(torch.int16) + (rounded.abs() < scales.abs())).view(torch.float16)


def _within_bf16(scales: Tensor) -> Tensor:
    """For long groups: an NPU takes scales in the model's dtype, so both 16-bit types must hold them exactly."""
    return scales.bfloat16().float()


def _int8_scales(rows: Tensor, group: int) -> Tensor:
    """They are chosen so that the dequantised weights, stored in fp16, have the same scales again."""
    largest = run_kernel("largest_sizes", rows, group)
    scales = largest.half().float() / 127 if group == GROUP else _within_bf16(largest / 127)
    if float(scales.min()) >= 2**-17:
        return scales.half()
    # fp16 holds a tiny scale too coarsely to put the largest weight at 127, but holds a power of two exactly.
    return torch.where(scales < 2**-17, scales.log2().ceil().clamp(min=-24).exp2(), scales).half()


def _unweighted_scales(groups: Tensor) -> Tensor:
    """The int4 scales of earlier versions. Adapters that they saved were trained on these, so this must not change."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    extreme = torch.where(-low > high, low, high)
    best, explained = torch.zeros_like(extreme), torch.zeros_like(extreme)
    for integer in _UNWEIGHTED_EXTREMES:
        step = extreme / integer
        integers = (groups / step.masked_fill(step == 0, 1)).round_().clamp_(-8, 7)
        overlap = (integers * groups).sum(-1, keepdim=True)
        scales = overlap / integers.square_().sum(-1, keepdim=True).clamp_(min=1)
        is_better = scales * overlap > explained
        best, explained = torch.where(is_better, scales, best), torch.where(is_better, scales * overlap, explained)
    return best


def group_scales(rows: Tensor, bits: int, for_npu: bool, importance: Tensor | None) -> Tensor:
    """[O, I] -> fp16 [O, groups]. importance [I]: what an error costs at each input, which only int4 heeds."""
    group = npu_group(rows.shape[-1], bits) if for_npu else GROUP
    if bits == 8:
        return _int8_scales(rows, group)
    if importance is None:
        scales = _unweighted_scales(rows.float().unflatten(-1, (-1, group)))[..., 0]
    else:
        scales = run_kernel("int4_scales", rows, importance, _EXTREMES, group)
    return _fp16_away_from_zero(scales if group == GROUP else _within_bf16(scales))


def repeated(scales: Tensor, inputs: int) -> Tensor:
    """[O, groups] -> [O, I / GROUP]"""
    if scales.shape[1] == inputs // GROUP:
        return scales
    return scales[..., None].expand(-1, -1, inputs // GROUP // scales.shape[1]).flatten(1).contiguous()


def round_rows(
    rows: Tensor, bits: int, for_npu: bool = False, importance: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """[O, I] -> the words [O, I * bits / 32] and the fp16 scales [O, I / GROUP], which repeat within an NPU's group."""
    scales = group_scales(rows, bits, for_npu, importance)
    return run_kernel("nearest_words", rows, scales.float(), bits), repeated(scales, rows.shape[1])


def rounding(
    weight: Floats, bits: int, for_npu: bool, values: Floats | None
) -> Callable[[Rows], tuple[Tensor, Tensor]]:
    """`round_rows` for any of a weight's rows. values: the weight whose columns tell the importance of its inputs."""

    @lru_cache(maxsize=1)
    def importance(*expert: int) -> Tensor | None:
        return None if values is None else input_importance(values, *expert)

    return lambda at: round_rows(checked_rows(weight, at), bits, for_npu, importance(*cast(tuple[int, ...], at[:-1])))


def round_again(rows: Tensor) -> tuple[Tensor, Tensor]:
    """`round_rows` for int8 weights that were stored in fp16, in the groups that give those values back."""
    for part in (rows[:1], rows):  # in groups of 32, the first row will hardly ever pass
        rounded = round_rows(part, 8, for_npu=True)
        if not torch.equal(dequantize_rows(*rounded, torch.float16), part.half()):
            return round_rows(rows, 8)
    return rounded
