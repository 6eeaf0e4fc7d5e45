"""`mamba_ssm.Mamba3`."""

import math
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..backends import checked_name
from ..backends.precision import state_dtype
from ..nn.layers import HasBackend, Projection
from ..ops.checks import check_positive, check_tensor
from ..upstream import exempt_from_weight_decay
from .arguments import packed_layout, with_padding_document, zero_padding
from .cache import InferenceParams, layer_cache
from .mamba3_scan import Recurrence, State, Tokens, rank_gates, scan, scan_documents, sum_ranks
from .norms import GatedRMSNorm
from .unimplemented import refuse_arguments


def heavy_tail_activation(x: Tensor) -> Tensor:
    """1 + x above 0, and 1 / (1 - x) below."""
    return torch.where(x >= 0, 1 + x, 1 / (1 - x.clamp(max=0)))


class Mamba3(HasBackend):
    """Its cache is the four tensors of a `State`.

    `fuse_pregate_headwise_norm` and `use_tilelang` choose between upstream's kernels, so all values run the same code.
    `dropout` and `n_layer` have no effect upstream either, and draw a warning.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        expand: float = 2,
        headdim: int = 64,
        ngroups: int = 1,
        rope_fraction: float = 0.5,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        A_floor: float = 1e-4,
        is_outproj_norm: bool = False,
        is_mimo: bool = False,
        mimo_rank: int = 4,
        fuse_pregate_headwise_norm: bool = True,
        chunk_size: int = 64,
        dropout: float = 0.0,
        layer_idx: int | None = None,
        n_layer: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        use_tilelang: bool = False,
    ) -> None:
        super().__init__()
        if unused := [name for name, value in (("dropout", dropout), ("n_layer", n_layer)) if value]:
            warnings.warn(f"Mamba3 makes no use of {', '.join(unused)}, here or in mamba_ssm", stacklevel=2)
        d_inner, rank = int(expand * d_model), mimo_rank if is_mimo else 1
        check_positive(d_model=d_model, d_inner=d_inner, d_state=d_state, headdim=headdim, ngroups=ngroups)
        check_positive(mimo_rank=rank, chunk_size=chunk_size)
        heads, angles = d_inner // headdim, int(d_state * rope_fraction) // 2
        if d_inner % headdim:
            raise ValueError(f"headdim is {headdim}; expected a divisor of expand * d_model = {d_inner}")
        if heads % ngroups:
            raise ValueError(f"ngroups is {ngroups}; expected a divisor of the {heads} heads")
        if rope_fraction not in (0.5, 1):
            raise ValueError(f"rope_fraction is {rope_fraction}; expected 0.5 or 1")
        if d_state % 2 or not angles:
            raise ValueError(f"d_state is {d_state}; expected an even number, at least {int(2 / rope_fraction)}")
        if not 0 < dt_min <= dt_max:
            raise ValueError(f"(dt_min, dt_max) is {(dt_min, dt_max)}; expected 0 < min <= max")

        self.d_model, self.d_state, self.expand, self.headdim = d_model, d_state, expand, headdim
        self.d_inner, self.nheads, self.num_bc_heads, self.mimo_rank = d_inner, heads, ngroups, rank
        self.is_mimo, self.is_outproj_norm, self.A_floor = is_mimo, is_outproj_norm, A_floor
        self.num_rope_angles, self.chunk_size, self.layer_idx = angles, chunk_size, layer_idx
        # Subclasses that bring their own forward read these.
        self.rotary_dim_divisor, self.split_tensor_size = int(2 / rope_fraction), 2 * angles
        self.fuse_pregate_headwise_norm = fuse_pregate_headwise_norm and is_mimo and is_outproj_norm

        self.in_proj = nn.Linear(d_model, sum(self._widths()), False, device, dtype)
        log_dt = torch.empty(heads, device=device, dtype=torch.float32).uniform_(math.log(dt_min), math.log(dt_max))
        self.dt_bias = nn.Parameter(log_dt.exp().clamp(min=dt_init_floor).expm1().log())  # the inverse of softplus
        self.B_bias = nn.Parameter(log_dt.new_ones(heads, rank, d_state))
        self.C_bias = nn.Parameter(log_dt.new_ones(heads, rank, d_state))
        self.B_norm = GatedRMSNorm(d_state, device=device, dtype=dtype)
        self.C_norm = GatedRMSNorm(d_state, device=device, dtype=dtype)
        self.mimo_x, self.mimo_z, self.mimo_o = (
            nn.Parameter(torch.full((heads, rank, headdim), value, device=device)) if is_mimo else None
            for value in (1 / rank, 1.0, 1 / rank)
        )
        self.D = nn.Parameter(torch.ones(heads, device=device))
        exempt_from_weight_decay(self.D, self.dt_bias)
        if is_outproj_norm:
            self.norm = GatedRMSNorm(d_inner, group_size=headdim, device=device, dtype=dtype)
        self.out_proj = nn.Linear(d_inner, d_model, False, device, dtype)
        self.backend = checked_name(None)

    def _widths(self) -> list[int]:
        """Of z, x, B, C, dt, A, trap and the angles, in in_proj's output."""
        keys = self.mimo_rank * self.num_bc_heads * self.d_state
        return [self.d_inner, self.d_inner, keys, keys, self.nheads, self.nheads, self.nheads, self.num_rope_angles]

    def _project(self, u: Tensor) -> tuple[Tokens, Tensor]:
        """u [batch, T, d_model] -> the scan's operands, and the gate [batch, T, H, P]."""
        z, x, B, C, dt, A, trap, angles = Projection(self.in_proj, self.backend)(u).split(self._widths(), dim=-1)
        keys, heads = (self.mimo_rank, self.num_bc_heads, self.d_state), (self.nheads, self.headdim)
        dt = F.softplus(dt.to(state_dtype(x)) + self.dt_bias)
        log_decay = -heavy_tail_activation(A.to(dt.dtype)).clamp(min=self.A_floor) * dt
        q, k = self.C_norm(C.unflatten(-1, keys)), self.B_norm(B.unflatten(-1, keys))
        angles = angles[:, :, None].expand(-1, -1, self.nheads, -1)
        return Tokens(q, k, x.unflatten(-1, heads), log_decay, dt, trap, angles), z.unflatten(-1, heads)

    def _recurrence(self) -> Recurrence:
        return Recurrence(self.C_bias, self.B_bias, self.D, self.mimo_x, self.chunk_size, self.backend)

    def _output(self, y: Tensor, z: Tensor) -> Tensor:
        """The scan's y [batch, T, R, H, P] and the gate -> [batch, T, d_model]"""
        operands = y.flatten(3), rank_gates(z, self.mimo_z, y)
        gated = self.norm(*operands) if self.is_outproj_norm else ops.gated_norm(*operands, backend=self.backend)
        return Projection(self.out_proj, self.backend)(
            sum_ranks(gated.view(y.shape), self.mimo_o).flatten(2).to(z.dtype)
        )

    def forward(
        self,
        u: Tensor,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: InferenceParams | None = None,
    ) -> Tensor:
        """u [batch, T, d_model] -> y of the same shape.

        seq_idx [batch, T] and cu_seqlens [documents + 1] pack documents. With cu_seqlens, the cache has a row for each.
        """
        check_tensor("u", u, ("batch", "length", self.d_model), device=self.D.device)
        continues = inference_params is not None and inference_params.seqlen_offset > 0
        if continues and (seq_idx is not None or cu_seqlens is not None):
            raise ValueError("seq_idx or cu_seqlens was given with a seqlen_offset above 0; expected one row per state")
        layout, (tokens, z) = packed_layout(u, seq_idx, cu_seqlens), self._project(u)
        if inference_params is None:
            return zero_padding(self._output(scan(tokens, self._recurrence(), None, layout)[0], z), seq_idx)

        cache = self._get_states_from_cache(inference_params, len(u) if cu_seqlens is None else len(cu_seqlens) - 1)
        if cu_seqlens is not None:
            y, final = scan_documents(tokens, self._recurrence(), None, with_padding_document(cu_seqlens, seq_idx))
        else:
            y, final = scan(tokens, self._recurrence(), _entering(cache) if continues else None, layout)
        _store(final, cache)
        return zero_padding(self._output(y, z), seq_idx)

    @torch.no_grad()
    def step(
        self, u: Tensor, angle_state: Tensor, ssm_state: Tensor, k_state: Tensor, v_state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """u [batch, d_model] -> y [batch, d_model] and the four states, which it advances in place."""
        check_tensor("u", u, ("batch", self.d_model), device=self.D.device)
        (tokens, z), cache = self._project(u[:, None]), State(angle_state, ssm_state, k_state, v_state)
        y, final = scan(tokens, self._recurrence(), cache, packed_layout(u[:, None], None, None))
        _store(final, cache)
        return self._output(y, z)[:, 0], *cache

    def allocate_inference_cache(
        self,
        batch_size: int,
        max_seqlen: int,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: object,
    ) -> tuple[Tensor, ...]:
        """Zero states, which serve any `max_seqlen`. The last two are in `dtype`, by default that of the weights."""
        refuse_arguments("Mamba3.allocate_inference_cache", **kwargs)
        device, dtype = device or self.D.device, dtype or self.B_norm.weight.dtype
        wide = torch.promote_types(dtype, torch.float32)
        return (
            torch.zeros(batch_size, self.nheads, self.num_rope_angles, device=device, dtype=wide),
            torch.zeros(batch_size, self.nheads, self.headdim, self.d_state, device=device, dtype=wide),
            torch.zeros(batch_size, self.mimo_rank, self.nheads, self.d_state, device=device, dtype=dtype),
            torch.zeros(batch_size, self.nheads, self.headdim, device=device, dtype=dtype),
        )

    def _get_states_from_cache(
        self, inference_params: InferenceParams, batch_size: int, initialize_states: bool = False
    ) -> State:
        """A cache that the layer makes for itself is fp32, so that decoding rounds no more than the forward."""
        cache = layer_cache(
            inference_params,
            self.layer_idx,
            batch_size,
            lambda rows: Mamba3.allocate_inference_cache(self, rows, 0, dtype=state_dtype(self.B_norm.weight)),
        )
        return State(*(each.zero_() if initialize_states else each for each in cache))


def _entering(cache: State) -> State:
    """A copy if a backward may need the values that `_store` overwrites."""
    return State(*(each.clone() for each in cache)) if torch.is_grad_enabled() else cache


@torch.no_grad()
def _store(final: State, cache: State) -> None:
    """`final` may have one more row, that of the padding after a packed row's documents."""
    for name, values, kept in zip(State._fields, final, cache, strict=True):
        check_tensor(f"the cache's {name} state", kept, ("rows", *values.shape[1:]))
        kept.copy_(values[: len(kept)])
