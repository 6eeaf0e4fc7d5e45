"""A decode step through a whole stack of layers in one native call, with the modules' result bit for bit.

Decoding on a CPU should take as long as streaming the weights. They flush the caches, which makes Python between the
layers slow. The step holds the parameters themselves, so it sees every write to them.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .backends import runs_on_cpu_kernels
from .backends.cpu import extension, linear, quantized_linear
from .nn.layers import RMSNorm, is_plain, is_plain_conv
from .nn.mixer import check_state
from .nn.pool import StatePool, is_writable
from .ops.checks import step_size_range
from .ops.linear import may_skip_ops
from .ops.step import checked_slots
from .quantization.weight import QuantizedWeight

_PLAIN_VALUES = {Tensor, nn.Parameter, type(None), float, int, bool}


class LayerWeights(NamedTuple):
    """The kernel's `DecodeLayer`, up to its two states. A projection with scales has a packed weight."""

    norm_weight: Tensor
    norm_eps: float
    in_weight: Tensor
    in_scales: Tensor | None
    in_bias: Tensor | None
    conv_weight: Tensor
    conv_bias: Tensor | None
    A_log: Tensor
    dt_bias: Tensor
    D: Tensor
    dt_min: float
    dt_max: float
    gate_weight: Tensor
    gate_eps: float
    group_size: int
    norm_before_gate: bool
    out_weight: Tensor
    out_scales: Tensor | None
    out_bias: Tensor | None


def _parameters(module: Any, kind: type, *names: str) -> list[Any]:
    """The module's parameters, or `...` for one that the kernel cannot use. `Module.__getattr__` would be too slow."""
    can_bypass = is_plain_conv(module) if kind is nn.Conv1d else is_plain(module, kind)
    if can_bypass and module.__dict__.get("backend") in (None, "auto", "cpu"):
        return [module._parameters.get(name, ...) for name in names]
    return [...] * len(names)


def _projection(module: Any, dtype: torch.dtype) -> tuple[Any, Any, Any]:
    """Its weight, scales and bias, with `...` for what the kernel cannot use."""
    weight, bias = _parameters(module, nn.Linear, "weight", "bias")
    if getattr(bias, "dtype", dtype) != dtype:
        bias = ...
    if type(weight) is QuantizedWeight:
        return weight.packed, weight.scales, bias
    return weight if getattr(weight, "dtype", None) == dtype else ..., None, bias


def _layer_weights(norm: Any, block: Any, dtype: torch.dtype) -> LayerWeights | None:
    in_proj, conv, gate, out_proj = map(block._modules.get, ("in_proj", "conv1d", "norm", "out_proj"))
    if type(norm) is not RMSNorm or type(gate) is not RMSNorm or norm.group_size is not None:
        return None
    weights = LayerWeights._make(
        (
            *(*_parameters(norm, RMSNorm, "weight"), norm.eps),
            *_projection(in_proj, dtype),
            *_parameters(conv, nn.Conv1d, "weight", "bias"),
            *_parameters(block, type(block), "A_log", "dt_bias", "D"),
            *step_size_range(block.dt_limit),
            *(*_parameters(gate, RMSNorm, "weight"), gate.eps, gate.group_size or block.d_ssm, gate.norm_before_gate),
            *_projection(out_proj, dtype),
        )
    )
    if not _PLAIN_VALUES.issuperset(map(type, weights)) or weights.D.shape != weights.A_log.shape:
        return None
    return weights if weights.norm_weight.dtype == dtype else None


class NativeDecode(NamedTuple):
    """`final_norm(x)`, after `x = x + block.step(norm(x), state, slots)` for each layer."""

    blocks: list[Any]
    layers: list[LayerWeights]
    final_weight: Tensor
    final_eps: float
    residual_in_fp32: bool

    @classmethod
    def of(
        cls, x: Tensor, layers: Iterable[tuple[Any, Any]], block_class: type, final_norm: Any, residual_in_fp32: bool
    ) -> "NativeDecode | None":
        """The step for x [B, d] through (norm, block) pairs, or None if only calling the modules would be right."""
        if type(x) is not Tensor or not x.numel():
            return None
        with torch.no_grad():
            if not may_skip_ops():
                return None
        if not runs_on_cpu_kernels(x.device, x.dtype, "auto"):  # each module's own back end is checked below
            return None
        (final_weight,) = _parameters(final_norm, RMSNorm, "weight")
        if type(final_weight) is not nn.Parameter or final_weight.dtype != x.dtype or final_norm.group_size is not None:
            return None
        step = cls([], [], final_weight, final_norm.eps, residual_in_fp32)
        for norm, block in layers:
            if type(block) is not block_class or (weights := _layer_weights(norm, block, x.dtype)) is None:
                return None
            step.blocks.append(block)
            step.layers.append(weights)
        scales = (each for layer in step.layers for each in (layer.in_scales, layer.out_scales))
        kinds = {linear if each is None else quantized_linear for each in scales}
        return None if any(kind.torch_is_tuned(x) for kind in kinds) else step

    def takes(self, pool: StatePool) -> bool:
        """Whether the states can be updated in place, and split their channels into heads as the blocks do."""
        return all(
            type(state.conv) is type(state.ssm) is Tensor
            and is_writable(state.conv)
            and is_writable(state.ssm)
            and state.ssm.shape[2:] == (block.headdim, block.d_state)
            for block, state in zip(self.blocks, pool, strict=True)
        )

    def __call__(
        self, x: Tensor, pool: StatePool, slots: Tensor | None, then: Callable[[], object] | None = None
    ) -> Tensor:
        """x [B, d] -> [B, d]. Either all the states advance and `then` is called, or nothing happens."""
        if slots is not None:
            slots = checked_slots(slots, len(x), len(pool[0].ssm), x.device)
        arguments: list[Any] = [x, slots, self.residual_in_fp32, self.final_weight, self.final_eps]
        for weights, state in zip(self.layers, pool, strict=True):
            arguments += (*weights, state.conv, state.ssm)
        y = x.new_empty(x.shape)
        torch.autograd.graph.increment_version(pool.tensors())  # a backward that saved the old values must fail
        try:
            extension.run("decode_layers", tuple(arguments), (y,), then)
        except ValueError:  # the kernel does not say what does not fit, and checking first would slow every token
            for block, state in zip(self.blocks, pool, strict=True):
                check_state(block.parts(), state, len(x) if slots is None else len(pool[0].ssm), x)
            raise
        return y
