"""Registration with torch.library.

Each differentiable op is three: `NAME`, which applies an autograd.Function, and the kernels `NAME_fwd` and `NAME_bwd`,
which are opaque to the compiler. All take the back end's name as their last argument.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import backends

_LIBRARY = torch.library.Library("mamba2_npu", "DEF")


def _define(name: str, arguments: str, returns: str) -> Callable[..., Any]:
    _LIBRARY.define(f"{name}({arguments}, str backend) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(torch.ops.mamba2_npu, name).default


def define_kernel(name: str, arguments: str, returns: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    """An op that runs the chosen back end's function `name`; `fake` gives its outputs' shapes and dtypes."""
    activation = [argument.split()[-1] in ("x", "dt", "xBC") for argument in arguments.split(",")].index(True)

    def run(*args: Any) -> Any:
        operands = args[:-1]
        device_type = args[activation].device.type
        kernel = backends.select(name, operands, device_type, args[-1] if args[activation].numel() else "portable")
        if not torch.is_autocast_enabled(device_type):
            return kernel(*operands)
        with torch.autocast(device_type, enabled=False):
            return kernel(*operands)

    op = _define(name, arguments, returns)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(op, lambda *args: fake(*args[:-1]), lib=_LIBRARY)
    return op


def define_differentiable(
    name: str, arguments: str, returns: str, function: type[torch.autograd.Function]
) -> Callable[..., Any]:
    """The public op over `function`, whose forward calls the kernel `{name}_fwd`."""
    kernel = getattr(torch.ops.mamba2_npu, f"{name}_fwd").default

    def run(*args: Any) -> Any:
        if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():  # ONNX knows only torch's own ops
            return getattr(backends.portable, f"{name}_fwd")(*args[:-1])
        if torch.is_grad_enabled() and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
            return function.apply(*args)
        return kernel(*args)

    op = _define(name, arguments, returns)
    _LIBRARY.impl(name, run, "CompositeImplicitAutograd")
    return op


def input_gradients(ctx: Any, gradients: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """What a backward returns, given the gradients of its leading inputs."""
    return tuple(
        gradients[i] if needed and i < len(gradients) else None for i, needed in enumerate(ctx.needs_input_grad)
    )
