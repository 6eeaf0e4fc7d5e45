"""mamba_ssm's two families of norms: with a gate, and with a residual added first."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..backends import checked_name
from ..backends.precision import state_dtype
from ..nn.layers import HasBackend
from ..ops.checks import check_positive, check_tensor
from .unimplemented import refuse_arguments


def _check_input(x: Tensor) -> None:
    check_tensor("x", x, (*["..."] * (getattr(x, "ndim", 1) - 1), "channels"))


def _norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None,
    eps: float,
    group_size: int | None,
    norm_before_gate: bool,
    is_rms_norm: bool,
    backend: str | None,
) -> Tensor:
    _check_input(x)
    dtype, width = x.dtype, x.shape[-1]
    check_tensor("weight", weight, (width,), device=x.device)
    if z is not None:
        check_tensor("z", z, x.shape, device=x.device)
        common = torch.promote_types(dtype, z.dtype)
        x, z = x.to(common), z.to(common)
    if is_rms_norm and bias is None:
        options: dict[str, Any] = {"eps": eps, "group_size": group_size, "norm_before_gate": norm_before_gate}
        return ops.gated_norm(x, z, weight, backend=backend, **options).to(dtype)

    # Our kernel has neither a mean nor a bias.
    group_size = width if group_size is None else group_size
    check_positive(group_size=group_size)
    if width % group_size:
        raise ValueError(f"group_size is {group_size}; expected a divisor of the {width} channels of x")
    x = x.to(state_dtype(x))
    gate = None if z is None else F.silu(z.to(x.dtype))
    if gate is not None and not norm_before_gate:
        x = x * gate
    normalize = F.rms_norm if is_rms_norm else F.layer_norm
    y = normalize(x.unflatten(-1, (width // group_size, group_size)), [group_size], eps=eps).flatten(-2) * weight
    if bias is not None:
        check_tensor("bias", bias, (width,), device=x.device)
        y = y + bias
    return (y * gate if gate is not None and norm_before_gate else y).to(dtype)


def layernorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
) -> Tensor:
    """norm(x) * silu(z), or norm(x * silu(z)) without `norm_before_gate`. x, z: [..., W]. weight, bias: [W]."""
    return _norm(x, weight, bias, z, eps, group_size, norm_before_gate, is_rms_norm, None)


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """`layernorm_fn` with an RMS norm."""
    return _norm(x, weight, bias, z, eps, group_size, norm_before_gate, True, None)


def add_and_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    residual_in_fp32: bool,
    is_rms_norm: bool,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    """x and residual [..., W] -> the norm of their fp32 sum, in the dtype of x, and the sum as the next residual."""
    _check_input(x)
    if residual is None:
        total, residual_dtype = x, state_dtype(x) if residual_in_fp32 else x.dtype
    else:
        check_tensor("residual", residual, x.shape, device=x.device)
        total, residual_dtype = x + residual.to(state_dtype(x)), residual.dtype
    y = _norm(total, weight, bias, None, eps, None, False, is_rms_norm, backend)
    return y.to(x.dtype), total.to(residual_dtype)


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """norm(dropout(x * rowscale) + residual), and with `prenorm` also that sum.

    x, residual: [..., W]. weight, bias: [W]. rowscale: [...].
    """
    refuse_arguments("layer_norm_fn", x1=x1, weight1=weight1, bias1=bias1, return_dropout_mask=return_dropout_mask)
    _check_input(x)
    if rowscale is not None:
        check_tensor("rowscale", rowscale, x.shape[:-1], device=x.device)
        x = (x * rowscale[..., None]).to(x.dtype)
    if dropout_p:
        x = F.dropout(x, dropout_p)
    y, total = add_and_norm(x, weight, bias, residual, eps, residual_in_fp32, is_rms_norm, None)
    return (y, total) if prenorm else y


def rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """`layer_norm_fn` with an RMS norm."""
    options = (eps, dropout_p, rowscale, prenorm, residual_in_fp32, True, return_dropout_mask)
    return layer_norm_fn(x, weight, bias, residual, x1, weight1, bias1, *options)


def layer_norm_linear_fn(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`layer_norm_fn`, and then a projection by linear_weight [out, W] and linear_bias [out]."""
    y, total = add_and_norm(x, norm_weight, norm_bias, residual, eps, residual_in_fp32, is_rms_norm, None)
    y = ops.linear(y, linear_weight.to(y.dtype), None if linear_bias is None else linear_bias.to(y.dtype))
    return (y, total) if prenorm else y


def swiglu(xy: Tensor) -> Tensor:
    """A gate and then a value, [..., 2 * W] -> silu(gate) * value, [..., W]."""
    gate, value = xy.chunk(2, dim=-1)
    return ops.gated_norm(value, gate)


class _Norm(HasBackend):
    is_rms_norm = True

    def __init__(self, size: int, eps: float, device: torch.device | str | None, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.eps, self.backend = eps, checked_name(None)
        self.weight = nn.Parameter(torch.ones(size, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", None if self.is_rms_norm else nn.Parameter(torch.zeros_like(self.weight)))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class _GatedNorm(_Norm):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, device, dtype)
        self.group_size, self.norm_before_gate = group_size, norm_before_gate

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        """x and the gate z: [..., hidden_size] -> [..., hidden_size]"""
        options = (self.eps, self.group_size, self.norm_before_gate, self.is_rms_norm, self.backend)
        return _norm(x, self.weight, self.bias, z, *options)


class GatedRMSNorm(_GatedNorm):
    """`layernorm_gated.RMSNorm`: `rmsnorm_fn` with a learned weight."""


class GatedLayerNorm(_GatedNorm):
    """`layernorm_gated.LayerNorm`: `layernorm_fn` with a learned weight and bias."""

    is_rms_norm = False


class RMSNorm(_Norm):
    """`layer_norm.RMSNorm`: `rms_norm_fn` with a learned weight."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, device, dtype)
        self.drop = nn.Dropout(dropout_p) if dropout_p else None

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        """x, residual: [..., hidden_size] -> their sum's norm, and with `prenorm` also the sum."""
        x = x if self.drop is None else self.drop(x)
        y, total = add_and_norm(x, self.weight, self.bias, residual, self.eps, residual_in_fp32, True, self.backend)
        return (y, total) if prenorm else y
