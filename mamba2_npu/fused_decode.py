"""A decode step through a whole stack of layers in one native call, for when nothing could tell the difference.

Decoding on a CPU should take as long as streaming the weights. Those flush the caches, so Python between the layers
is slow. Nothing is kept between calls: each reads the modules and parameters as they are.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .backends.cpu import extension, linear
from .layers import Linear, RMSNorm, runs_only_forward
from .ops.checks import step_size_range
from .state import Mamba2State

_NATIVE = ("auto", "cpu")
_PLAIN_TENSORS = {Tensor, nn.Parameter, type(None), float, int, bool}


def _is_observed() -> bool:
    """Whether something wants to see, or to change, each op."""
    return bool(
        torch.compiler.is_compiling()
        or torch.is_autocast_enabled("cpu")
        or torch.autograd.profiler._is_profiler_enabled
        or torch._C._len_torch_dispatch_stack()
    )


def _layer_arguments(norm: Any, block: Any, state: Mamba2State) -> tuple[Any, ...] | None:
    """The fields of the kernel's DecodeLayer. `Module.__getattr__` would take longer than all the rest."""
    in_proj, conv, gate, out_proj = map(block._modules.get, ("in_proj", "conv1d", "norm", "out_proj"))
    plain = (
        runs_only_forward(norm, RMSNorm)
        and runs_only_forward(in_proj, Linear)
        and runs_only_forward(conv, nn.Conv1d)
        and runs_only_forward(gate, RMSNorm)
        and runs_only_forward(out_proj, Linear)
    )
    if not plain or block.backend not in _NATIVE or norm.group_size is not None:
        return None
    conv_state, ssm_state = state
    if conv_state.requires_grad or ssm_state.requires_grad or ssm_state.shape[2:] != (block.headdim, block.d_state):
        return None
    own = block._parameters
    return (
        *(norm._parameters["weight"], norm.eps, in_proj._parameters["weight"], in_proj._parameters["bias"]),
        *(conv._parameters["weight"], conv._parameters["bias"], own["A_log"], own["dt_bias"], own["D"]),
        *step_size_range(block.dt_limit),
        *(gate._parameters["weight"], gate.eps, gate.group_size, gate.norm_before_gate),
        *(out_proj._parameters["weight"], out_proj._parameters["bias"], conv_state, ssm_state),
    )


def decode_layers(
    x: Tensor,
    layers: Iterable[tuple[nn.Module, nn.Module]],
    final_norm: Any,
    states: Sequence[Mamba2State],
    slots: Tensor | None,
    residual_in_fp32: bool,
) -> Tensor | None:
    """`final_norm` of x [B, d], after `x = x + block.step(norm(x), state, slots)` for each (norm, block) of `layers`.

    Returns None, having changed nothing, unless all is plain and well-formed. The caller then runs the modules, which
    also explain any fault.
    """
    if not x.is_cpu or _is_observed() or extension.unavailable() or not x.numel() or linear.torch_is_tuned(x):
        return None
    if isinstance(slots, Tensor) and slots.dtype == torch.int64:
        slots = slots.clamp(-2, 2**31 - 1).int()
    if not runs_only_forward(final_norm, RMSNorm) or final_norm.group_size is not None:
        return None
    try:
        arguments = [x, slots, residual_in_fp32, final_norm._parameters["weight"], final_norm.eps]
        for (norm, block), state in zip(layers, states, strict=True):
            if (fields := _layer_arguments(norm, block, state)) is None:
                return None
            arguments += fields
        if not _PLAIN_TENSORS.issuperset(map(type, arguments)):
            return None
        result = x.new_empty(x.shape)
        extension.run("decode_layers", tuple(arguments), (result,))
    except (ValueError, TypeError, KeyError, AttributeError):  # something does not fit, or is no parameter
        return None
    torch.autograd.graph.increment_version([part for state in states for part in state])
    return result
