"""A low-rank adapter's share of a projection."""

from torch import Tensor

from ..backends import checked_name
from .checks import check_positive, check_tensor
from .library import define_inference_kernel

_op = define_inference_kernel("lora", "Tensor x, Tensor down, Tensor up, Tensor base", "Tensor")


def lora(x: Tensor, down: Tensor, up: Tensor, base: Tensor, *, backend: str | None = None) -> Tensor:
    """base + x @ down.T @ up, in the dtype of base. It has no gradient.

    x: [T, I]. down: [rank, I]. up: [rank, O], with any scaling in it. base: [T, O].
    """
    check_tensor("x", x, ("tokens", "in_features"))
    check_tensor("down", down, ("rank", x.shape[1]), device=x.device)
    check_tensor("up", up, (down.shape[0], "out_features"), (down.dtype,), x.device)
    check_positive(rank=up.shape[0], out_features=up.shape[1])
    check_tensor("base", base, (x.shape[0], up.shape[1]), device=x.device)
    return _op(x, down, up, base, checked_name(backend))
