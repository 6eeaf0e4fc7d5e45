"""Registration with torch.library.

Each differentiable op is three: `NAME`, which applies an autograd.Function, and the kernels `NAME_fwd` and `NAME_bwd`,
which are opaque to the compiler. All take the back end's name as their last argument.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from .. import backends
from ..backends import outputs
from ..backends.graphs import is_recording
from ..upstream import is_transformed
from . import containment, plain

Gradients = tuple[Tensor | None, ...]

Options = TypeVar("Options")


class Context(Protocol[Options]):
    """The `ctx` of an autograd function. options: what its forward leaves for its backward, besides tensors."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    options: Options

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...
    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...
    def set_materialize_grads(self, value: bool) -> None: ...


_LIBRARY = torch.library.Library("mamba2_npu", "DEF")


def _define(name: str, arguments: str, returns: str) -> Callable[..., Any]:
    _LIBRARY.define(f"{name}({arguments}, str backend) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(torch.ops.mamba2_npu, name).default


def _without_autocast(kernel: Callable[..., Any], device_type: str, operands: Sequence[Any]) -> Any:
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return kernel(*operands)
    with torch.autocast(device_type, enabled=False):
        return kernel(*operands)


def _run_plain(name: str, *args: Any) -> Any:
    return _without_autocast(getattr(plain, f"{name}_fwd"), args[0].device.type, args[:-1])


def define_kernel(
    name: str,
    arguments: str,
    returns: str,
    check: Callable[..., None] | None = None,
    like: str | None = None,
    more_outputs: Callable[..., Sequence[Tensor]] | None = None,
) -> Callable[..., Any]:
    """An op that runs the chosen back end's function `name`, after a `check` that symbolic sizes could not settle.

    like: for a kernel that only one back end has, the common one with the same leading arguments and outputs.
    more_outputs: the further outputs of such a kernel, uninitialised, given its arguments.
    """
    activation = backends.activation_index(like or name)
    contain = getattr(containment, name, None)

    def run(*args: Any) -> Any:
        operands = args[:-1]
        if check is not None:
            check(*operands)
        device_type = args[activation].device.type
        is_empty = not args[activation].numel() or (name.startswith("linear") and not args[activation + 1].numel())
        kernel = backends.select(name, operands, device_type, "portable" if is_empty else args[-1])
        return _without_autocast(kernel if contain is None else partial(contain, kernel), device_type, operands)

    def fake(*args: Any) -> Any:
        common = getattr(outputs, like or name)(*args[:-1])
        return common if more_outputs is None else (*common, *more_outputs(*args[:-1]))

    op = _define(name, arguments, returns)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mamba2_npu::{name}", fake, lib=_LIBRARY)
    return op


def define_inference_kernel(
    name: str, arguments: str, returns: str, composed: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """An op without a gradient, which runs where its first argument is.

    composed: its portable form, if that calls other ops, whose kernels a back end may have. It takes the back end too.
    """

    def run(*args: Any) -> Any:
        operands, device_type = args[:-1], args[0].device.type
        backend = args[-1] if args[0].numel() else "portable"
        kernel = backends.native_kernel(name, operands, device_type, backend)
        if kernel is None and composed is not None:
            return _without_autocast(composed, device_type, (*operands, backend))
        return _without_autocast(kernel or getattr(backends.portable, name), device_type, operands)

    op = _define(name, arguments, returns)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mamba2_npu::{name}", lambda *args: getattr(outputs, name)(*args[:-1]), lib=_LIBRARY)

    def call(*args: Any) -> Any:
        if is_recording():  # nothing runs yet, so nothing is there for the dispatcher's observers to see
            return run(*args)
        with torch.no_grad():
            return op(*args)

    return call


def define_composite(
    name: str, arguments: str, returns: str, run: Callable[..., Any], batched: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """An op that `run` builds from others, or `batched` under vmap. It may ask what a compiler could not follow."""
    op = _define(name, arguments, returns)
    _LIBRARY.impl(name, run, "CompositeImplicitAutograd")
    _LIBRARY.impl(name, batched or run, "FuncTorchBatchedDecomposition")
    _LIBRARY.impl(name, run, "Tracer")
    return op


def _is_for_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def allows_kernels() -> bool:
    """ONNX, traces and transforms know only torch's own ops."""
    return not (_is_for_onnx() or is_transformed() or torch.jit.is_tracing())


def runs_eagerly() -> bool:
    """Whether kernels are allowed, and no compiler is following the Python around them either."""
    return not torch.compiler.is_compiling() and allows_kernels()


def needs_gradients(args: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)


def define_differentiable(
    name: str, arguments: str, returns: str, function: type[torch.autograd.Function]
) -> Callable[..., Any]:
    """The public op over `function`, whose forward calls the kernel `{name}_fwd`."""
    kernel = getattr(torch.ops.mamba2_npu, f"{name}_fwd").default

    def run(*args: Any) -> Any:
        if allows_kernels():
            return function.apply(*args) if needs_gradients(args) else kernel(*args)
        if _is_for_onnx() and not torch.jit.is_tracing():
            return getattr(backends.portable, f"{name}_fwd")(*args[:-1])
        return _run_plain(name, *args)

    return define_composite(name, arguments, returns, run, partial(_run_plain, name))


def is_backward_differentiated() -> bool:
    """Within a backward: whether its own derivative may be taken, by `create_graph` or in forward mode."""
    return torch.is_grad_enabled() or is_transformed()


def twice_differentiable(name: str) -> Callable[[Callable[..., Gradients]], Callable[..., Gradients]]:
    """Decorates the backward of the op `name`, whose arguments are `ctx.saved_tensors` and then `ctx.options`.

    The kernels' gradients are constants to autograd, so with `create_graph` they come from `plain` instead.
    """

    def decorate(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
        def either(ctx: Any, *d_outputs: Tensor | None) -> Gradients:
            saved = ctx.saved_tensors  # activation checkpointing allows one read
            if not is_backward_differentiated():
                return backward(ctx, saved, *d_outputs)
            return recomputed_gradients(lambda *inputs: _run_plain(name, *inputs, *ctx.options), ctx, saved, d_outputs)

        return either

    return decorate


def recomputed_gradients(
    forward: Callable[..., Any], ctx: Any, saved: Sequence[Any], d_outputs: Sequence[Tensor | None]
) -> Gradients:
    """The differentiable gradients of `forward(*saved)`, as a backward returns them."""
    wanted = [index for index, needed in enumerate(ctx.needs_input_grad[: len(saved)]) if needed]

    def of_wanted(*values: Tensor) -> tuple[Tensor, ...]:
        replaced = dict(zip(wanted, values, strict=True))
        outputs = forward(*(replaced.get(index, value) for index, value in enumerate(saved)))
        return outputs if isinstance(outputs, tuple) else (outputs,)

    outputs, pull_back = torch.func.vjp(of_wanted, *(saved[index] for index in wanted))[:2]
    weights = (torch.zeros_like(y) if dy is None else dy for y, dy in zip(outputs, d_outputs, strict=True))
    found = dict(zip(wanted, pull_back(tuple(weights)), strict=True))
    return tuple(map(found.get, range(len(ctx.needs_input_grad))))


def input_gradients(ctx: Any, gradients: Sequence[Tensor]) -> Gradients:
    """What a backward returns, given the gradients of its leading inputs."""
    return tuple(
        gradients[i] if needed and i < len(gradients) else None for i, needed in enumerate(ctx.needs_input_grad)
    )
