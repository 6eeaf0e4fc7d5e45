"""`Mamba2Simple`: a Mamba2 with other defaults, which may learn its initial state."""

import math

import torch
from torch import Tensor, nn

from ..backends.precision import state_dtype
from ..nn.layout import SeqLayout
from ..nn.mixer import prefill
from ..state import Mamba2State
from ..upstream import exempt_from_weight_decay
from .arguments import zero_padding
from .mamba2 import Mamba2


class Mamba2Simple(Mamba2):
    """With `learnable_init_states`, each row starts from the parameter init_states [H, P, N]."""

    def __init__(
        self,
        d_model: int,
        d_state: int = 64,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: float = 2,
        headdim: int = 128,
        ngroups: int = 1,
        A_init_range: tuple[float, float] = (1, 16),
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        learnable_init_states: bool = False,
        activation: str = "swish",
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,
        use_mem_eff_path: bool = True,
        layer_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if activation not in ("silu", "swish"):
            raise NotImplementedError(f"activation is {activation!r}; expected 'silu' or 'swish'")
        super().__init__(
            *(d_model, d_state, d_conv, conv_init, expand, headdim, None, ngroups, A_init_range, False, True, False),
            *(dt_min, dt_max, dt_init_floor, dt_limit, bias, conv_bias, chunk_size, use_mem_eff_path, layer_idx),
            device=device,
            dtype=dtype,
        )
        self.activation, self.learnable_init_states = activation, learnable_init_states
        if self.norm is not None and not use_mem_eff_path:  # only upstream's fused path norms each group apart
            self.norm.group_size = None
        if learnable_init_states:
            self.init_states = nn.Parameter(self.dt_bias.new_zeros(self.nheads, headdim, d_state))
            exempt_from_weight_decay(self.init_states)

    def forward(self, u: Tensor, seq_idx: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """u [batch, T, d_model] -> y of the same shape. With seq_idx [batch, T], only id 0 gets init_states."""
        if not self.learnable_init_states:
            return super().forward(u, seq_idx=seq_idx)
        self._check_input(u, "batch", "length")
        conv, ssm = self.init_state(len(u))
        state = Mamba2State(conv, self.init_states.to(state_dtype(u)).expand_as(ssm))
        layout = SeqLayout.of(u, seq_idx=seq_idx, state_ids=u.new_zeros(len(u), dtype=torch.int64))
        return zero_padding(prefill(self._prefill_parts(u), u, layout, state)[0], seq_idx)
