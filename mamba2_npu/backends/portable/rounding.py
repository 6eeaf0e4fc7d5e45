"""Rounding float weights. An adapter must meet the same integers on every machine, so no result depends on the order
in which torch adds, or on whether it fuses a product into a sum."""

import torch
from torch import Tensor

from ..packing import to_panels, to_words

_UNIT = 2048  # with 11 bits for a weight, 8 for its importance and 3 for its integer, their product is exact in fp32


def largest_sizes(rows: Tensor, group: int) -> Tensor:
    """rows [O, I] -> each group's largest absolute value, fp32 [O, I / group]. A NaN stays."""
    return rows.unflatten(-1, (-1, group)).abs().amax(-1).float()


def column_sizes(rows: Tensor) -> Tensor:
    """rows [O, I] -> the sum of each column's absolute values. In fp64, the order of adding all but never shows."""
    return rows.abs().sum(0, dtype=torch.float64)


def int4_scales(rows: Tensor, importance: Tensor, extremes: Tensor, group: int) -> Tensor:
    """rows [O, I] and the importance [I] of their inputs -> fp32 scales [O, I / group].

    Each group is rounded with its largest weight at each of `extremes` [K], which are multiples of a half. The result
    is the least-squares scale of the best way. An error counts by its input's importance, and more in a large weight.
    """
    groups = rows.float().unflatten(-1, (-1, group)).permute(2, 0, 1).contiguous()
    low, high = groups.amin(0), groups.amax(0)
    extreme = torch.where(-low > high, low, high)
    units = (groups / extreme.masked_fill(extreme == 0, 1)).mul_(_UNIT).round_()
    sizes = units.abs()
    weights = (sizes + sizes.sum(0) * (2 / group)) * importance.float().view(-1, group).T[:, None]
    weights = (weights.view(torch.int32) & -(2**16)).view(torch.float32)
    factors = extremes[:, None, None] / _UNIT
    overlap, norm = units.new_zeros(2, len(extremes), *extreme.shape)
    for unit, weight in zip(units, weights, strict=True):
        integers = (unit * factors).round_().clamp_(-8, 7)
        weighted = integers * weight
        overlap.addcmul_(weighted, unit)
        norm.addcmul_(weighted, integers)
    scales = (overlap / norm).nan_to_num_(0)
    return scales.gather(0, (scales * overlap).max(0, keepdim=True).indices)[0] / _UNIT * extreme


def nearest_words(rows: Tensor, scales: Tensor, bits: int) -> Tensor:
    """rows [O, I] and fp32 scales [O, groups] -> the nearest integers, as words [O, I * bits / 32]."""
    integers = rows.float().unflatten(-1, (scales.shape[-1], -1)) / scales.masked_fill(scales == 0, 1)[..., None]
    return to_words(integers.round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1).flatten(-2), bits)


def write_panels(rows: Tensor, panels: Tensor) -> None:
    """Words or scale lines [O, columns] into their place in a weight, [panels, columns, PANEL]."""
    panels.copy_(to_panels(rows))
