"""A projection that reaches ATB's Linear on an NPU and the native GEMM on a CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import NATIVE_FOR_DEVICE, checked_name, load, packing, portable
from ..upstream import is_observed, is_transformed
from . import quantized_linear
from .checks import check_tensor
from .library import (
    Gradients,
    define_differentiable,
    define_inference_kernel,
    define_kernel,
    input_gradients,
    is_backward_differentiated,
)

_ARGUMENTS = "Tensor x, Tensor weight, Tensor? bias"


_forward = define_kernel("linear_fwd", _ARGUMENTS, "Tensor")
_backward = define_kernel(
    "linear_bwd", "Tensor dy, Tensor x, Tensor weight, bool need_dx, bool need_dweight", "(Tensor, Tensor)"
)


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
        # A frozen weight needs no input kept: the kernel then reads only its shape.
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else x.new_empty(()).expand(x.shape), weight)
        ctx.backend = backend
        return _forward(x, weight, bias, backend)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        operands: Any = dy, *ctx.saved_tensors, *ctx.needs_input_grad[:2]
        # torch's own GEMMs give gradients that can be differentiated again.
        gradients = (
            portable.linear_bwd(*operands) if is_backward_differentiated() else _backward(*operands, ctx.backend)
        )
        return input_gradients(ctx, (*gradients, dy.sum(0)) if ctx.needs_input_grad[2] else gradients)


_op = define_differentiable("linear", _ARGUMENTS, "Tensor", Linear)


def autocast_dtype(value: Tensor) -> torch.dtype:
    """The dtype in which a GEMM would take `value`."""
    device_type = value.device.type
    eligible = device_type != "meta" and value.is_floating_point() and value.dtype != torch.float64
    return torch.get_autocast_dtype(device_type) if eligible and torch.is_autocast_enabled(device_type) else value.dtype


def is_eager_inference() -> bool:
    """Whether ops simply run on a CPU, with no gradient, autocast, transform or trace."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return not (torch.is_autocast_enabled("cpu") or is_transformed())


def may_skip_ops() -> bool:
    """Whether a kernel may be called directly, since nothing wants to see, or to change, each op."""
    return is_eager_inference() and not is_observed()


def leaves_to_torch(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> bool:
    """Whether a layer should call `F.linear`, since our op would only add its time on the host to the same GEMMs."""
    device_type = x.device.type
    if backend == "portable" or device_type not in NATIVE_FOR_DEVICE:
        return True
    # A traced graph keeps the op, which then chooses by the size of each call.
    if backend != "auto" or device_type != "npu" or torch.compiler.is_compiling():
        return False
    return not load("ascend").speeds_up_linear(x, weight, bias, autocast_dtype(weight))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, backend: str | None = None) -> Tensor:
    """`F.linear`, autocast included. x: [..., I]. weight: [O, I]. bias: [O]. Returns [..., O]."""
    check_tensor("weight", weight, ("out_features", "in_features"))
    outputs, inputs = weight.shape
    dtype = autocast_dtype(weight)
    check_tensor("x", x, (*["..."] * (getattr(x, "ndim", 1) - 1), inputs), device=weight.device)
    if bias is not None:
        check_tensor("bias", bias, (outputs,), device=weight.device)
    for name, value in (("x", x), ("bias", bias)):
        if value is not None and autocast_dtype(value) != dtype:
            raise TypeError(f"{name} has dtype {value.dtype}; expected {dtype}, like the weight")
    rows = x.to(dtype).unsqueeze(0).flatten(0, -2)
    y = _op(rows, weight.to(dtype), None if bias is None else bias.to(dtype), checked_name(backend))
    return y.view(*x.shape[:-1], outputs)


def filled_linear(x: Tensor, packed: Tensor, scales: Tensor, backend: str, encoding: int = 0) -> Tensor:
    """x [T, I] through a quantised weight, with the outputs that fill up its last block."""
    return quantized_linear.differentiable(
        x, packed, scales, None, packing.filled_outputs(scales.shape), encoding, backend
    )


def _apart(x: Tensor, weights: list[Tensor], scales: list[Tensor], backend: str) -> list[Tensor]:
    if len(scales) > 2:  # without the query's weight, those of key and value are smaller and have one shape
        return [filled_linear(x, weights[0], scales[0], backend), *linears(x, weights[1:], scales[1:], backend)]
    if scales:
        return [filled_linear(x, *each, backend) for each in zip(weights, scales, strict=True)]
    return [F.linear(x, w) if leaves_to_torch(x, w, None, backend) else linear(x, w, backend=backend) for w in weights]


# x [T, I] through several weights [O, I] of its dtype, which an NPU does in one launch. With scales, the weights are
# the words of quantised ones in a plain encoding, and the results are those of `filled_linear`.
linears = define_inference_kernel("linears", "Tensor x, Tensor[] weights, Tensor[] scales", "Tensor[]", _apart)
