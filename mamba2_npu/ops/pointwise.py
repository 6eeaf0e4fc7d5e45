"""The small operations between a decoder's other ops. As kernels of ours, they can stand in a CPU's graph."""

import torch
from torch import Tensor

from .checks import check_tensor
from .library import define_inference_kernel

_scaled_add = define_inference_kernel(
    "scaled_add", "Tensor x, float scale, Tensor? gains, Tensor? other, ScalarType dtype", "Tensor"
)
_concat = define_inference_kernel("concat", "Tensor left, Tensor right", "Tensor")
_replace_columns = define_inference_kernel("replace_columns", "Tensor x, Tensor columns, Tensor values", "Tensor")


def scaled_add(
    x: Tensor,
    scale: float = 1.0,
    gains: Tensor | None = None,
    other: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    backend: str,
) -> Tensor:
    """x * scale * gains + other, by default in the dtype of x. x, other: [T, W]. gains: [W].

    With nothing to do, it returns x itself.
    """
    if scale == 1 and gains is None and other is None and dtype in (None, x.dtype):
        return x
    check_tensor("x", x, ("tokens", "channels"))
    if gains is not None:
        check_tensor("gains", gains, x.shape[1:], device=x.device)
    if other is not None:
        check_tensor("other", other, x.shape, device=x.device)
    return _scaled_add(x, scale, gains, other, dtype or x.dtype, backend)


def concat(left: Tensor, right: Tensor, *, backend: str) -> Tensor:
    """[T, V] and [T, W] -> [T, V + W]"""
    check_tensor("left", left, ("tokens", "channels"))
    check_tensor("right", right, (left.shape[0], "channels"), (left.dtype,), left.device)
    return _concat(left, right, backend)


def replace_columns(x: Tensor, columns: Tensor, values: Tensor, *, backend: str) -> Tensor:
    """x [T, W], with values [T, K] in the distinct `columns`, int32 [K]."""
    check_tensor("x", x, ("tokens", "channels"))
    check_tensor("columns", columns, ("count",), (torch.int32,), x.device)
    check_tensor("values", values, (x.shape[0], columns.shape[0]), (x.dtype,), x.device)
    return _replace_columns(x, columns, values, backend)
