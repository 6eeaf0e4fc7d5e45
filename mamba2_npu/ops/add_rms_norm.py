"""A layer's output joins the residual stream, and the sum is normalised for the next layer."""

from torch import Tensor

from ..backends import checked_name
from ..backends.precision import cast, state_dtype
from .checks import check_positive, check_tensor
from .gated_norm import gated_norm
from .library import define_inference_kernel
from .pointwise import scaled_add


def _composed(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    scale: float,
    residual_in_fp32: bool,
    round_input: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    dtype = state_dtype(x) if residual_in_fp32 else x.dtype
    total = (cast(x, dtype) * scale if residual is None else residual.add(x, alpha=scale)).contiguous()
    y = gated_norm(cast(total, x.dtype) if round_input else total, None, weight, eps=eps, backend=backend)
    return cast(y, x.dtype), total


_op = define_inference_kernel(
    "add_rms_norm",
    "Tensor x, Tensor? residual, Tensor weight, float eps, float scale, bool residual_in_fp32, bool round_input",
    "(Tensor, Tensor)",
    _composed,
)


def _two_composed(
    x: Tensor,
    x_scale: float,
    other: Tensor,
    other_scale: float,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    residual_in_fp32: bool,
    round_input: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    both = scaled_add(x, x_scale, other=scaled_add(other, other_scale, backend=backend), backend=backend)
    return add_rms_norm(
        both, residual, weight, eps=eps, residual_in_fp32=residual_in_fp32, round_input=round_input, backend=backend
    )


# `add_rms_norm` of x * x_scale + other * other_scale, for devices on which each launch counts.
add_two_rms_norm = define_inference_kernel(
    "add_two_rms_norm",
    "Tensor x, float x_scale, Tensor other, float other_scale, Tensor? residual, Tensor weight, float eps, "
    "bool residual_in_fp32, bool round_input",
    "(Tensor, Tensor)",
    _two_composed,
)


def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    *,
    eps: float = 1e-5,
    scale: float = 1.0,
    residual_in_fp32: bool = False,
    round_input: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """rms_norm(total) * weight, and total = x * scale + residual. x, residual: [T, W]. weight: [W]. It has no gradient.

    residual_in_fp32: residual and total are fp32 beside a 16-bit x. The norm's output has the dtype of x.
    round_input: the norm sees such a total rounded to the dtype of x, as in transformers' Mamba2.
    """
    check_tensor("x", x, ("tokens", "channels"))
    check_positive(channels=x.shape[1])
    check_tensor("weight", weight, x.shape[1:], device=x.device)
    if residual is not None:
        check_tensor("residual", residual, x.shape, (state_dtype(x) if residual_in_fp32 else x.dtype,), x.device)
    return _op(x, residual, weight, eps, scale, residual_in_fp32, round_input, checked_name(backend))
