"""mamba_ssm's residual block and its MLP."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backends import checked_name
from ..backends.precision import state_dtype
from ..nn.layers import HasBackend, Projection, is_plain
from .norms import RMSNorm, add_and_norm


class GatedMLP(HasBackend):
    """fc1 gives a value and then a gate, each `hidden_features` wide, rounded up to `multiple_of`."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = F.silu,
        bias: bool = False,
        multiple_of: int = 128,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        wanted = 8 * in_features // 3 if hidden_features is None else hidden_features
        width = multiple_of * math.ceil(wanted / multiple_of)
        self.activation, self.backend = activation, checked_name(None)
        self.fc1 = nn.Linear(in_features, 2 * width, bias, device, dtype)
        self.fc2 = nn.Linear(width, in_features if out_features is None else out_features, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        """[..., in_features] -> [..., out_features]"""
        value, gate = Projection(self.fc1, self.backend)(x).chunk(2, dim=-1)
        return Projection(self.fc2, self.backend)(self.activation(gate) * value)


def residual_norm(norm: Any, x: Tensor, residual: Tensor | None, fused: bool, in_fp32: bool) -> tuple[Tensor, Tensor]:
    """x and residual [..., d] -> norm(x + residual), and the sum. Fused, the sum is not rounded before the norm."""
    if fused and is_plain(norm, RMSNorm, nn.LayerNorm):
        is_rms_norm, backend = isinstance(norm, RMSNorm), getattr(norm, "backend", None)
        return add_and_norm(x, norm.weight, norm.bias, residual, norm.eps, in_fp32, is_rms_norm, backend)
    total = x if residual is None else x + residual
    return norm(total.to(norm.weight.dtype)), total.to(state_dtype(total)) if in_fp32 else total


class Block(nn.Module):
    """Add, norm and mixer, then the same with an MLP unless `mlp_cls` is `nn.Identity`. Each class takes `dim`."""

    def __init__(
        self,
        dim: int,
        mixer_cls: Callable[[int], Any],
        mlp_cls: Callable[[int], nn.Module],
        norm_cls: Callable[[int], nn.Module] = nn.LayerNorm,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:
        super().__init__()
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        self.norm, self.mixer = norm_cls(dim), mixer_cls(dim)
        if fused_add_norm and not isinstance(self.norm, (nn.LayerNorm, RMSNorm)):
            raise TypeError(f"norm_cls gives a {type(self.norm)}; expected LayerNorm or RMSNorm with fused_add_norm")
        self.mlp: nn.Module | None = None
        if mlp_cls is not nn.Identity:
            self.norm2, self.mlp = norm_cls(dim), mlp_cls(dim)

    def forward(
        self, hidden_states: Tensor, residual: Tensor | None = None, inference_params: Any = None, **mixer_kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Two [B, T, dim] whose sum is the residual stream -> the same pair after this block."""
        options = self.fused_add_norm, self.residual_in_fp32
        x, residual = residual_norm(self.norm, hidden_states, residual, *options)
        x = self.mixer(x, inference_params=inference_params, **mixer_kwargs)
        if self.mlp is None:
            return x, residual
        x, residual = residual_norm(self.norm2, x, residual, *options)
        return self.mlp(x), residual

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> Any:
        return self.mixer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)


class BlockWithoutMLP(Block):
    """`Block` as mamba_ssm 1.x has it."""

    def __init__(
        self,
        dim: int,
        mixer_cls: Callable[[int], nn.Module],
        norm_cls: Callable[[int], nn.Module] = nn.LayerNorm,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:
        super().__init__(dim, mixer_cls, nn.Identity, norm_cls, fused_add_norm, residual_in_fp32)
