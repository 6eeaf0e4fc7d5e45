"""Rounding float weights on the native kernels."""

import torch
from torch import Tensor

from . import extension


def largest_sizes(rows: Tensor, group: int) -> Tensor:
    sizes = rows.new_empty((len(rows), rows.shape[1] // group), dtype=torch.float32)
    extension.run("largest_sizes", (rows,), (sizes,))
    return sizes


def column_sizes(rows: Tensor) -> Tensor:
    sums = rows.new_empty(rows.shape[1], dtype=torch.float64)
    extension.run("column_sizes", (rows,), (sums.view(torch.uint8),))
    return sums


def int4_scales(rows: Tensor, importance: Tensor, extremes: Tensor, group: int) -> Tensor:
    scales = rows.new_empty((len(rows), rows.shape[1] // group), dtype=torch.float32)
    extension.run("int4_scales", (rows, importance, extremes), (scales,))
    return scales


def nearest_words(rows: Tensor, scales: Tensor, bits: int) -> Tensor:
    words = rows.new_empty((len(rows), rows.shape[1] * bits // 32), dtype=torch.int32)
    extension.run("nearest_words", (rows, scales), (words,))
    return words


def write_panels(rows: Tensor, panels: Tensor) -> None:
    extension.run("write_panels", (rows,), (panels,))
