"""Guessing from the weights alone which inputs of a projection are large, so that their weights are rounded with care.

A few inputs of a trained projection are often tens of times as large as the rest. Where its outputs are values that are
passed on, training keeps the weights of those inputs small, so an unusually small column marks a large input. Queries,
keys and gates use such inputs as a bias and do not show them, but they read the same input as a projection that does.
"""

import re

import torch
from torch import Tensor

from .floats import Floats, rows_of, run_kernel

_VALUES_BESIDE = {"q_proj": "v_proj", "k_proj": "v_proj", "gate_proj": "up_proj"}
_GATES_THEN_VALUES = re.compile(r"\b(gate_up_proj|input_linear)\b")
_SLAB_ELEMENTS = 1 << 20
_SMALLEST_RATIO = 1 / 32


def values_beside(name: str) -> str:
    """The name of the weight that shows this one's large inputs, which may be its own."""
    return ".".join(_VALUES_BESIDE.get(part, part) for part in name.split("."))


def input_importance(weight: Floats, *expert: int) -> Tensor:
    """fp32 [I], from 1 up: a guess at each input's mean square."""
    outputs, inputs = weight.shape[-2:]
    first, step = outputs // 2 if _GATES_THEN_VALUES.search(weight.name) else 0, max(1, _SLAB_ELEMENTS // inputs)
    # In fp64, and rounded coarsely at the end, so that every machine gets the same.
    sizes = torch.zeros(inputs, dtype=torch.float64, device="cpu")
    for row in range(first, outputs, step):
        sizes += run_kernel("column_sizes", rows_of(weight, (*expert, slice(row, row + step))))
    ratios = (sizes / sizes.median()).nan_to_num(1).clamp(_SMALLEST_RATIO, 1)
    return (1 + (4 * ratios.log()) ** 4).bfloat16().float()
