"""One layer of the language model: norm, mixer, residual."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ...backends.precision import cast, state_dtype
from ...nn.block import Mamba2Block
from ...nn.layers import HasBackend, RMSNorm
from ...nn.layout import SeqLayout
from ...nn.mixer import RECURRENCE_PARAMETERS, decode
from ...upstream import WrapsConversions
from .config import Mamba2Config

_HALF = (torch.float16, torch.bfloat16)


class Mamba2Mixer(WrapsConversions, Mamba2Block):
    """A `Mamba2Block` whose dt_bias, A_log and D stay fp32 in a 16-bit model."""

    def __init__(self, config: Mamba2Config, layer_idx: int) -> None:
        if config.hidden_act not in ("silu", "swish"):
            raise ValueError(f"hidden_act is {config.hidden_act!r}; expected 'silu'")
        super().__init__(
            config.hidden_size,
            d_state=config.state_size,
            d_conv=config.conv_kernel,
            expand=config.expand,
            headdim=config.head_dim,
            ngroups=config.n_groups,
            dt_min=config.time_step_min,
            dt_max=config.time_step_max,
            dt_init_floor=config.time_step_floor,
            dt_limit=tuple(config.time_step_limit),  # type: ignore[arg-type]
            bias=config.use_bias,
            conv_bias=config.use_conv_bias,
            layer_idx=layer_idx,
            norm_eps=config.layer_norm_epsilon,
        )
        if self.A_log.dtype in _HALF:
            for name in RECURRENCE_PARAMETERS:
                setattr(self, name, nn.Parameter(getattr(self, name).float()))
            self._reset_ssm_parameters()

    def wrap_conversion(self, convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        kept = [getattr(self, name) for name in RECURRENCE_PARAMETERS]
        kept += [parameter.grad for parameter in kept]

        def keeping_fp32(value: Tensor) -> Tensor:
            result = convert(value)
            if result.dtype in _HALF and any(value is other for other in kept):
                return value.to(result.device, torch.float32)
            return result

        return keeping_fp32

    def forward(
        self,
        x: Tensor,
        *args: Any,
        layout: SeqLayout | None = None,
        in_place: bool = False,
        slots: Tensor | None = None,
        rollback: int = 0,
        on_states: Callable[[list], object] | None = None,
        **kwargs: Any,
    ) -> Any:
        """`Mamba2Block.forward`, and the model's two calls, which return only y because hooks expect a tensor.

        With `layout` it is `mixer.prefill`, whose states go to `on_states`. With `in_place` it is `mixer.decode`.
        """
        if in_place:
            return decode(self.parts(), x[:, 0], kwargs["state"], slots if slots is None else slots.to(x.device))[
                :, None
            ]
        if layout is None:
            return super().forward(x, *args, **kwargs)
        y, states = self.prefill(x, layout.to(x.device), kwargs.get("state"), rollback)
        if on_states is not None:
            on_states(states)
        return y


class Mamba2Layer(HasBackend, GradientCheckpointingLayer):
    """What transformers calls `Mamba2Block`."""

    def __init__(self, config: Mamba2Config, layer_idx: int) -> None:
        super().__init__()
        self.residual_in_fp32 = config.residual_in_fp32
        self.norm = RMSNorm(config.hidden_size, config.layer_norm_epsilon)
        self.mixer = Mamba2Mixer(config, layer_idx)

    def forward(self, hidden: Tensor, **mixer_arguments: Any) -> Tensor:
        """[B, T, d] -> [B, T, d]"""
        norm = self.norm
        mixed = self.mixer(norm(cast(hidden, norm.weight.dtype)), **mixer_arguments)
        return (cast(hidden, state_dtype(hidden)) if self.residual_in_fp32 else hidden) + mixed
