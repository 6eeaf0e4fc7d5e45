"""The Mamba2 block: its parameters, their initialisation and its calls."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..backends import checked_name
from ..backends.precision import state_dtype
from ..ops.checks import check_positive, check_tensor, step_size_range
from ..ops.linear import autocast_dtype
from ..state import Mamba2State, as_state
from ..upstream import exempt_from_weight_decay
from . import parallel
from .layers import HasBackend, Projection, RMSNorm, is_plain
from .layout import SeqLayout
from .mixer import MixerParts, decode, prefill, state_shapes


def _check_sizes(d_inner: int, d_ssm: int, headdim: int, ngroups: int) -> None:
    if d_ssm > d_inner:
        raise ValueError(f"d_ssm is {d_ssm}; expected at most expand * d_model = {d_inner}")
    if d_ssm % headdim:
        usable = max(size for size in range(1, headdim) if d_ssm % size == 0)
        raise ValueError(
            f"headdim is {headdim}; expected a divisor of d_ssm = {d_ssm} (by default expand * d_model), "
            f"such as headdim={usable}"
        )
    if (d_ssm // headdim) % ngroups:
        raise ValueError(f"ngroups is {ngroups}; expected a divisor of the {d_ssm // headdim} heads (d_ssm / headdim)")


class Mamba2Block(HasBackend):
    """The block of the Mamba-2 paper: in_proj, causal conv, scan, gated RMSNorm, out_proj.

    It has no outer norm or residual. Arguments, defaults, initialisation and `state_dict` keys are those of
    `mamba_ssm.Mamba2`, except that `chunk_size` is by default the one that suits the back end.
    """

    context_group: Any = None  # set by `context_parallel`

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: float = 2,
        headdim: int = 64,
        d_ssm: int | None = None,
        ngroups: int = 1,
        A_init_range: tuple[float, float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int | None = None,
        *,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(d_model=d_model, d_state=d_state, d_conv=d_conv, headdim=headdim, ngroups=ngroups)
        d_model, d_state, d_conv, headdim, ngroups = map(int, (d_model, d_state, d_conv, headdim, ngroups))
        d_inner = round(expand * d_model)
        if d_inner < 1 or not math.isclose(d_inner, expand * d_model):
            raise ValueError(f"expand * d_model is {expand * d_model}; expected a positive whole number")
        d_ssm = d_inner if d_ssm is None else d_ssm
        check_positive(d_ssm=d_ssm, chunk_size=1 if chunk_size is None else chunk_size)
        d_ssm, chunk_size = int(d_ssm), chunk_size and int(chunk_size)  # NumPy's integers would trouble the compiler
        _check_sizes(d_inner, d_ssm, headdim, ngroups)
        for name, (low, high) in {"A_init_range": A_init_range, "(dt_min, dt_max)": (dt_min, dt_max)}.items():
            if not 0 < low <= high:
                raise ValueError(f"{name} is {(low, high)}; expected 0 < min <= max")
        step_size_range(dt_limit)

        self.d_model, self.d_state, self.d_conv, self.expand = d_model, d_state, d_conv, expand
        self.d_inner, self.d_ssm, self.headdim, self.ngroups = d_inner, d_ssm, headdim, ngroups
        self.nheads = d_ssm // headdim
        self.conv_init, self.A_init_range = conv_init, A_init_range
        self.dt_min, self.dt_max, self.dt_init_floor = dt_min, dt_max, dt_init_floor
        self.dt_limit = (float(dt_limit[0]), float(dt_limit[1]))
        self.chunk_size, self.layer_idx = chunk_size, layer_idx

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        conv_dim = d_ssm + 2 * ngroups * d_state
        projected = 2 * d_inner + 2 * ngroups * d_state + self.nheads
        self.in_proj = nn.Linear(d_model, projected, bias, **factory)
        self.conv1d = nn.Conv1d(
            conv_dim, conv_dim, d_conv, groups=conv_dim, padding=d_conv - 1, bias=conv_bias, **factory
        )
        self.dt_bias = nn.Parameter(torch.empty(self.nheads, **factory))
        self.A_log = nn.Parameter(torch.empty(self.nheads, **factory))
        self.D = nn.Parameter(torch.empty(d_ssm if D_has_hdim else self.nheads, **factory))
        self._reset_ssm_parameters()
        self.norm = RMSNorm(d_ssm, norm_eps, d_ssm // ngroups, norm_before_gate, **factory) if rmsnorm else None
        self.out_proj = nn.Linear(d_inner, d_model, bias, **factory)
        self.backend = checked_name(backend)

    def reset_parameters(self) -> None:
        """Initialise every parameter afresh, as is needed after `to_empty`."""
        self.in_proj.reset_parameters()
        self.conv1d.reset_parameters()
        self._reset_ssm_parameters()
        if self.norm is not None:
            self.norm.reset_parameters()
        self.out_proj.reset_parameters()

    def initial_recurrence(self) -> dict[str, Tensor]:
        """Fresh fp32 values for dt_bias, A_log and D."""
        log_dt = torch.empty_like(self.dt_bias, dtype=torch.float32)
        dt = log_dt.uniform_(math.log(self.dt_min), math.log(self.dt_max)).exp().clamp(min=self.dt_init_floor)
        return {
            "dt_bias": dt + torch.log(-torch.expm1(-dt)),  # the inverse of softplus
            "A_log": torch.empty_like(dt).uniform_(*self.A_init_range).log(),
            "D": torch.ones_like(self.D, dtype=torch.float32),
        }

    @torch.no_grad()
    def _reset_ssm_parameters(self) -> None:
        if self.conv_init is not None:
            nn.init.uniform_(self.conv1d.weight, -self.conv_init, self.conv_init)
        for name, values in self.initial_recurrence().items():
            getattr(self, name).copy_(values)
            exempt_from_weight_decay(getattr(self, name))

    def parts(self) -> MixerParts:
        norm = partial(ops.gated_norm, backend=self.backend) if self.norm is None else self.norm
        return MixerParts(
            Projection(self.in_proj, self.backend),
            self.conv1d,
            self.dt_bias,
            self.A_log,
            self.D,
            norm,
            Projection(self.out_proj, self.backend),
            self.headdim,
            self.d_state,
            self.d_conv,
            self.ngroups,
            self.dt_limit,
            self.backend,
            self.chunk_size,
        )

    def init_state(self, batch_size: int) -> Mamba2State:
        """The state before any token, on the block's device."""
        shapes = state_shapes(self.parts(), batch_size)
        return Mamba2State(
            *(torch.zeros(shape, dtype=state_dtype(self.A_log), device=self.A_log.device) for shape in shapes)
        )

    def _check_input(self, x: Tensor, *leading_axes: str) -> None:
        check_tensor("x", x, (*leading_axes, self.d_model), device=self.A_log.device)
        # A wrapped or quantised in_proj decides for itself which dtypes it takes.
        is_plain_weight = is_plain(self.in_proj, nn.Linear) and type(self.in_proj.weight) is nn.Parameter
        if is_plain_weight and autocast_dtype(x) != autocast_dtype(self.in_proj.weight):
            raise TypeError(f"x has dtype {x.dtype}; expected {self.in_proj.weight.dtype}, like the block's weights")

    def forward(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | Sequence[int] | None = None,
        state: Mamba2State | None = None,
    ) -> Tensor | tuple[Tensor, Mamba2State]:
        """x [B, T, d_model] -> y [B, T, d_model], or (y, next state) if a state is given.

        attention_mask: [B, T]; a token with 0 is skipped as if absent, and its output is 0.
        seq_idx: [B, T]; history restarts wherever the id changes between two real tokens.
        cu_seqlens: the same for B = 1, as [0, end_1, end_2, ..., T].
        state: the history to continue. It remembers each row's last id, so a packed row may be split anywhere.
            It is differentiable, and left unchanged.
        """
        self._check_input(x, "batch", "length")
        if cu_seqlens is not None and seq_idx is not None:
            raise ValueError("both seq_idx and cu_seqlens were given; expected one of them")
        if cu_seqlens is not None and len(x) != 1:
            raise ValueError(f"cu_seqlens was given for a batch of {len(x)}; expected a batch of 1, or seq_idx instead")
        state = None if state is None else as_state(state)
        state_ids = None if state is None else state.seq_idx
        if self.context_group is None:
            layout = SeqLayout.of(x, attention_mask, seq_idx, cu_seqlens, state_ids=state_ids)
        else:
            layout = parallel.join_layout(
                SeqLayout.of(x, attention_mask, seq_idx), None, cu_seqlens, state_ids, self.context_group
            )
        y, (next_state,) = self.prefill(x, layout, state)
        return y if state is None else (y, next_state)

    def prefill(
        self, x: Tensor, layout: SeqLayout, state: Mamba2State | None, rollback: int = 0
    ) -> tuple[Tensor, list[Mamba2State]]:
        """`forward` with a layout that exists already. See `mixer.prefill`."""
        if self.context_group is None:
            return prefill(self.parts(), x, layout, state, rollback)
        y, state = parallel.prefill(self.parts(), x, layout, state, self.context_group)
        return y, [state]

    def step(self, x: Tensor, state: Mamba2State, slots: Tensor | None = None) -> Tensor:
        """Decode one token, x [B, d_model] -> y [B, d_model], advancing `state` in place and without gradients.

        slots: [B], each row's place in a state of any batch size. A row with -1 is idle: it touches no state,
            and its output means nothing.
        """
        self._check_input(x, "batch")
        return decode(self.parts(), x, as_state(state), slots)

    def extra_repr(self) -> str:
        return f"headdim={self.headdim}, d_state={self.d_state}, ngroups={self.ngroups}, backend={self.backend!r}"
