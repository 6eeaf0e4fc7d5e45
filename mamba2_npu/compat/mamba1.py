"""`mamba_ssm.Mamba`, the Mamba-1 layer, with the options of the Vim and VideoMamba forks."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from .. import ops
from ..backends import checked_name
from ..backends.precision import state_dtype
from ..nn.layers import HasBackend, Projection
from ..nn.layout import SeqLayout
from ..nn.mamba1 import Mamba1Parts, mix, scan
from ..nn.mixer import convolve
from ..ops.checks import check_positive, check_tensor
from ..state import Mamba2State
from ..upstream import exempt_from_weight_decay, keep_initial_values
from .cache import InferenceParams, layer_cache
from .unimplemented import refuse_arguments


def _undecayed(values: Tensor) -> nn.Parameter:
    parameter = nn.Parameter(values)
    exempt_from_weight_decay(parameter)
    return parameter


def _halved(parts: Mamba1Parts) -> Mamba1Parts:
    """With half the output. That is linear in C and D, which are far smaller than it is."""
    return parts._replace(D=parts.D / 2, norms=(lambda dt: dt, lambda B: B, lambda C: C / 2))


class Mamba(HasBackend):
    """Its cache is conv_state [batch, W, d_conv], the latest inputs with the newest last, and ssm_state [batch, W, N].

    Both values of `use_fast_path` take the same kernels.
    bimamba_type: "v2", or bimamba=True, adds a branch that runs backwards in time. "v1" adds only a scan that does.
    if_divide_out: halves the sum of "v2"'s branches. Vim's first releases spell it `if_devide_out`.
    init_layer_scale: the first value of `gamma` [d_model], a learned scale of the output.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,
        layer_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        bimamba_type: str | None = "none",
        if_divide_out: bool = False,
        init_layer_scale: float | None = None,
        *,
        bimamba: bool = False,
        if_devide_out: bool = False,
    ) -> None:
        super().__init__()
        check_positive(d_model=d_model, d_state=d_state, d_conv=d_conv)
        if isinstance(dt_rank, str) and dt_rank != "auto":
            raise ValueError(f"dt_rank is {dt_rank!r}; expected 'auto' or a positive integer")
        width, rank = int(expand * d_model), math.ceil(d_model / 16) if isinstance(dt_rank, str) else dt_rank
        check_positive(d_inner=width, dt_rank=rank)
        if dt_init not in ("random", "constant"):
            raise ValueError(f"dt_init is {dt_init!r}; expected 'random' or 'constant'")
        if not 0 < dt_min <= dt_max:
            raise ValueError(f"(dt_min, dt_max) is {(dt_min, dt_max)}; expected 0 < min <= max")
        kind = str(bimamba_type).lower()
        if kind not in (allowed := ("none", "v2") if bimamba else ("none", "v1", "v2")):
            raise ValueError(f"bimamba_type is {bimamba_type!r}; expected one of {', '.join(allowed)}")
        self.d_model, self.d_state, self.d_conv, self.expand = d_model, d_state, d_conv, expand
        self.d_inner, self.dt_rank, self.use_fast_path, self.layer_idx = width, rank, use_fast_path, layer_idx
        self.bimamba, self.bimamba_type = bimamba, "v2" if bimamba else kind
        self.if_divide_out, self.init_layer_scale = if_divide_out or if_devide_out, init_layer_scale

        # Everything is made in upstream's order, so that a seed gives its weights and its optimizer states load.
        linear = partial(nn.Linear, device=device, dtype=dtype)
        conv = partial(
            nn.Conv1d,
            width,
            width,
            d_conv,
            padding=d_conv - 1,
            groups=width,
            bias=conv_bias,
            device=device,
            dtype=dtype,
        )
        if init_layer_scale is not None:
            self.gamma = nn.Parameter(torch.full((d_model,), float(init_layer_scale), device=device))
        self.in_proj, self.conv1d = linear(d_model, 2 * width, bias), conv()
        self.activation, self.act = "silu", nn.SiLU()
        self.x_proj, self.dt_proj = linear(width, rank + 2 * d_state, False), linear(rank, width)
        self._init_dt_proj(dt_init, dt_scale / math.sqrt(rank), dt_min, dt_max, dt_init_floor)
        A_log = torch.arange(1, d_state + 1, dtype=torch.float32, device=device).log()
        self.A_log, self.D = _undecayed(A_log.repeat(width, 1)), _undecayed(torch.ones(width, device=device))
        if self.bimamba_type != "none":
            self.A_b_log = _undecayed(A_log.repeat(width, 1))
        if self.bimamba_type == "v2":
            self.conv1d_b, self.D_b = conv(), _undecayed(torch.ones(width, device=device))
            self.x_proj_b, self.dt_proj_b = linear(width, rank + 2 * d_state, False), linear(rank, width)
        self.out_proj = linear(width, d_model, bias)
        self.backend = checked_name(None)

    @torch.no_grad()
    def _init_dt_proj(self, kind: str, bound: float, dt_min: float, dt_max: float, floor: float) -> None:
        weight, bias = self.dt_proj.weight, self.dt_proj.bias
        if kind == "constant":
            weight.fill_(bound)
        else:
            weight.uniform_(-bound, bound)
        dt = torch.empty_like(bias).uniform_(math.log(dt_min), math.log(dt_max)).exp().clamp(min=floor)
        bias.copy_(dt + torch.log(-torch.expm1(-dt)))  # the inverse of softplus
        keep_initial_values(bias)

    def _parts(self) -> Mamba1Parts:
        return Mamba1Parts(self.conv1d, self.x_proj, self.dt_proj, self.A_log, self.D, self.d_conv, self.backend)

    def _project_in(self, hidden_states: Tensor) -> tuple[Tensor, ...]:
        """x and z"""
        if self.activation not in ("silu", "swish"):
            raise NotImplementedError(f"a Mamba's activation is {self.activation!r}; expected 'silu'")
        return Projection(self.in_proj, self.backend)(hidden_states).chunk(2, dim=-1)

    def _project_out(self, y: Tensor) -> Tensor:
        y = Projection(self.out_proj, self.backend)(y)
        return y if self.init_layer_scale is None else y * self.gamma

    def forward(self, hidden_states: Tensor, inference_params: InferenceParams | None = None) -> Tensor:
        """[batch, T, d_model] -> [batch, T, d_model]"""
        check_tensor("hidden_states", hidden_states, ("batch", "length", self.d_model))
        if inference_params is not None:
            is_new = inference_params.seqlen_offset == 0
            cache = self._get_states_from_cache(inference_params, len(hidden_states), initialize_states=is_new)
            return self.step(hidden_states, *cache)[0]
        x, z = self._project_in(hidden_states)
        parts, layout = self._parts(), SeqLayout()
        if self.bimamba_type == "none":
            return self._project_out(mix(parts, x, z, layout)[0])
        if self.bimamba_type == "v1":
            x, _ = convolve(parts, x, None, layout)
            y, _ = scan(parts, x, None, layout, None)
            y_b, _ = scan(parts._replace(A_log=self.A_b_log), x.flip(1), None, layout, None)
        else:
            modules = self.conv1d_b, self.x_proj_b, self.dt_proj_b
            back = Mamba1Parts(*modules, self.A_b_log, self.D_b, self.d_conv, self.backend)
            if self.if_divide_out:
                parts, back = _halved(parts), _halved(back)
            y, y_b = mix(parts, x, None, layout)[0], mix(back, x.flip(1), None, layout)[0]
        return self._project_out(ops.gated_norm(y_b.flip(1).add_(y), z, backend=self.backend))

    def step(self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """hidden_states [batch, T, d_model] -> y of the same shape and the two states, which it advances in place."""
        if self.bimamba_type != "none":
            raise ValueError("a bidirectional Mamba was given a cache; expected whole sequences, which it reverses")
        check_tensor("hidden_states", hidden_states, ("batch", "length", self.d_model))
        check_tensor("conv_state", conv_state, (len(hidden_states), len(self.A_log), self.d_conv))
        check_tensor("ssm_state", ssm_state, (len(hidden_states), *self.A_log.shape))
        x, z = self._project_in(hidden_states)
        dtype, copy = state_dtype(x), torch.is_grad_enabled()  # a backward needs the values that are overwritten below
        state = Mamba2State(conv_state.mT[:, 1:].to(dtype, copy=copy), ssm_state.to(dtype, copy=copy))
        y, state = mix(self._parts(), x, z, SeqLayout(), state)
        with torch.no_grad():
            window = conv_state.mT
            window.copy_(torch.cat([window, x[:, -self.d_conv :].to(window.dtype)], dim=1)[:, -self.d_conv :])
            ssm_state.copy_(state.ssm)
        return self._project_out(y), conv_state, ssm_state

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        """Zero conv_state and ssm_state, by default in the weights' dtype. They serve any `max_seqlen`."""
        refuse_arguments("Mamba.allocate_inference_cache", **kwargs)
        zeros = partial(self.A_log.new_zeros, dtype=dtype or self.conv1d.weight.dtype)
        return zeros((batch_size, self.d_conv, len(self.A_log))).mT, zeros((batch_size, *self.A_log.shape))

    def _get_states_from_cache(
        self, inference_params: InferenceParams, batch_size: int, initialize_states: bool = False
    ) -> tuple[Tensor, Tensor]:
        """A cache that the layer makes for itself is fp32, as `Mamba2`'s is."""
        conv, ssm = layer_cache(
            inference_params,
            self.layer_idx,
            batch_size,
            lambda rows: Mamba.allocate_inference_cache(self, rows, 0, state_dtype(self.A_log)),
        )
        return (conv.zero_(), ssm.zero_()) if initialize_states else (conv, ssm)
