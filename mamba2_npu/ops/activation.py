"""The MLPs' activations."""

from torch import Tensor

from ..backends import checked_name
from ..backends.portable.activation import ACTIVATIONS
from .checks import check_tensor
from .library import define_inference_kernel

_op = define_inference_kernel("activation", "Tensor x, Tensor? other, int kind, float scale", "Tensor")


def activation_number(kind: str) -> int:
    if kind not in ACTIVATIONS:
        raise ValueError(f"the activation is {kind!r}; expected one of {', '.join(ACTIVATIONS)}")
    return list(ACTIVATIONS).index(kind)


def activation(
    x: Tensor, kind: str, other: Tensor | None = None, *, scale: float = 1.0, backend: str | None = None
) -> Tensor:
    """kind(x * scale), times `other` in a gated MLP. x, other: [T, W]. It has no gradient.

    kind: "silu", "gelu", "gelu_tanh", "relu" or "relu2", which is the square of ReLU.
    """
    check_tensor("x", x, ("tokens", "channels"))
    if other is not None:
        check_tensor("other", other, x.shape, (x.dtype,), x.device)
    return _op(x, other, activation_number(kind), scale, checked_name(backend))
