"""`mamba_ssm.Mamba2`: our block, with upstream's calls and cache layout."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backends.precision import cast, state_dtype
from ..nn.block import Mamba2Block
from ..nn.layout import SeqLayout
from ..nn.mixer import MixerParts, decode, prefill, prefill_projected
from ..ops.checks import check_positive, check_tensor
from ..ops.documents import document_lengths
from ..state import Mamba2State
from .arguments import fastest_chunk, packed_layout, with_padding_document, zero_padding
from .cache import layer_cache
from .unimplemented import refuse_arguments


class Mamba2(Mamba2Block):
    """Its cache is conv_state [B, W, d_conv], the latest inputs with the newest last, and ssm_state [B, H, P, N].

    Both values of `use_mem_eff_path` take the same kernels. `sequence_parallel` applies only to a `process_group`.
    """

    chunk_size: int
    sees_whole_rows = True  # so `context_parallel` refuses it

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
        chunk_size: int = 256,
        use_mem_eff_path: bool = True,
        layer_idx: int | None = None,
        process_group: Any = None,
        sequence_parallel: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        refuse_arguments("Mamba2", process_group=process_group)
        check_positive(chunk_size=chunk_size)
        super().__init__(
            *(d_model, d_state, d_conv, conv_init, expand, headdim, d_ssm, ngroups, A_init_range, D_has_hdim, rmsnorm),
            *(norm_before_gate, dt_min, dt_max, dt_init_floor, dt_limit, bias, conv_bias, chunk_size),
            layer_idx=layer_idx,
            device=device,
            dtype=dtype,
        )
        self.D.data = self.D.data.to(torch.promote_types(self.D.dtype, torch.get_default_dtype()))
        # Subclasses that bring their own forward read these.
        self.D_has_hdim, self.rmsnorm, self.norm_before_gate = D_has_hdim, rmsnorm, norm_before_gate
        self.use_mem_eff_path, self.sequence_parallel = use_mem_eff_path, sequence_parallel
        self.process_group, self.world_size, self.local_rank = None, 1, 0
        self.activation, self.act = "silu", nn.SiLU()
        if self.norm is not None:
            self.norm.register_parameter("bias", None)

    def forward(  # type: ignore[override]
        self,
        u: Tensor,
        seqlen: int | None = None,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: Any = None,
    ) -> Tensor:
        """u [B, T, d_model], or [B * T, d_model] with `seqlen` = T -> y of the same shape.

        seq_idx [B, T] and cu_seqlens [documents + 1] pack documents. With cu_seqlens, the cache has a row for each.
        """
        if seqlen is not None:
            check_positive(seqlen=seqlen)
            self._check_input(u, "batch * seqlen")
            if len(u) % seqlen:
                raise ValueError(f"u has {len(u)} tokens; expected a multiple of seqlen = {seqlen}")
            rows = u.unflatten(0, (len(u) // seqlen, seqlen))
            return Mamba2.forward(self, rows, None, seq_idx, cu_seqlens, inference_params).flatten(0, 1)
        is_decode = inference_params is not None and inference_params.seqlen_offset > 0 and u.shape[1:2] == (1,)
        if is_decode and seq_idx is None and cu_seqlens is None:  # `step` does its own checks
            return self.step(u, *self._get_states_from_cache(inference_params, u.shape[0]))[0]
        self._check_input(u, "batch", "length")
        if inference_params is None:
            return zero_padding(prefill(self._prefill_parts(u), u, packed_layout(u, seq_idx, cu_seqlens))[0], seq_idx)

        continues = inference_params.seqlen_offset > 0
        if continues and (seq_idx is not None or cu_seqlens is not None):
            raise ValueError("seq_idx or cu_seqlens was given with a seqlen_offset above 0; expected one row per state")
        layout = packed_layout(u, seq_idx, cu_seqlens)
        parts = self._prefill_parts(u)
        projected = parts.in_proj(u)  # upstream's cache holds one more input than a `Mamba2State`, taken from here
        if cu_seqlens is None:
            conv, ssm = self._get_states_from_cache(inference_params, len(u), initialize_states=not continues)
            return zero_padding(self._prefill_cached(parts, projected, layout, conv, ssm), seq_idx)
        if len(u) != 1:
            raise ValueError(f"cu_seqlens and inference_params were given for a batch of {len(u)}; expected 1")
        documents = projected.split(document_lengths(with_padding_document(cu_seqlens, seq_idx), u.shape[1]), dim=1)
        conv, ssm = self._get_states_from_cache(inference_params, len(cu_seqlens) - 1, initialize_states=True)
        outputs = [
            self._prefill_cached(parts, document, SeqLayout(), conv[row, None], ssm[row, None])
            for row, document in enumerate(documents[: len(conv)])
        ]
        outputs += [prefill_projected(parts, padding, SeqLayout())[0] for padding in documents[len(conv) :]]
        return zero_padding(torch.cat(outputs, dim=1), seq_idx)

    def parts(self) -> MixerParts:
        is_gate_changed = self.norm is not None and self.norm_before_gate != getattr(
            self.norm, "norm_before_gate", self.norm_before_gate
        )
        if self.activation not in ("silu", "swish") or is_gate_changed:
            raise NotImplementedError("a Mamba2's activation and norm_before_gate cannot be changed after it is built")
        return super().parts()

    def _prefill_parts(self, u: Tensor) -> MixerParts:
        chunk_size = fastest_chunk(self.chunk_size, u.device, self.backend, self.headdim * self.d_state)
        return self.parts()._replace(chunk_size=chunk_size)

    def _check_cache(self, conv_state: Tensor, ssm_state: Tensor, x: Tensor) -> None:
        batch, channels = x.shape[0], self.d_ssm + 2 * self.ngroups * self.d_state
        check_tensor("conv_state", conv_state, (batch, channels, self.d_conv))
        check_tensor("ssm_state", ssm_state, (batch, self.nheads, self.headdim, self.d_state))

    def _prefill_cached(
        self, parts: MixerParts, projected: Tensor, layout: SeqLayout, conv_state: Tensor, ssm_state: Tensor
    ) -> Tensor:
        """in_proj's output [B, T, ...] -> y [B, T, d_model], continuing the cache and advancing it in place."""
        self._check_cache(conv_state, ssm_state, projected)
        window, dtype = conv_state.mT, state_dtype(projected)
        # Copies, since a backward may need the values that are overwritten below.
        state = Mamba2State(window[:, 1:].to(dtype, copy=True), ssm_state.to(dtype, copy=True))
        y, (state,) = prefill_projected(parts, projected, layout, state)
        with torch.no_grad():
            xBC = projected[:, -self.d_conv :, -self.nheads - window.shape[2] : -self.nheads]
            window[:, 0] = torch.cat([window, xBC.to(window.dtype)], dim=1)[:, -self.d_conv]
            window[:, 1:] = state.conv
            ssm_state.copy_(state.ssm)
        return y

    def step(  # type: ignore[override]
        self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """hidden_states [B, 1, d_model] -> y [B, 1, d_model] and the two states, which it advances in place."""
        check_tensor("hidden_states", hidden_states, ("batch", 1, self.d_model))
        self._check_cache(conv_state, ssm_state, hidden_states)
        window, dtype = conv_state.mT, state_dtype(hidden_states)
        recent = window[:, 1:]
        state = Mamba2State(cast(recent, dtype).contiguous(), cast(ssm_state, dtype).contiguous())
        if self.d_conv > 1:
            window[:, 0] = window[:, 1]
        y = decode(self.parts(), hidden_states[:, 0], state)
        if state.conv is not recent:
            recent.copy_(state.conv)
        if state.ssm is not ssm_state:
            ssm_state.copy_(state.ssm)
        return y[:, None], conv_state, ssm_state

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Zero conv_state and ssm_state, by default in the weights' dtype. They serve any `max_seqlen`."""
        refuse_arguments("Mamba2.allocate_inference_cache", **kwargs)
        conv, ssm = self.init_state(batch_size)
        dtype = dtype or self.conv1d.weight.dtype
        return F.pad(conv, (0, 0, 1, 0)).to(dtype).mT, ssm.to(dtype)

    def _get_states_from_cache(
        self, inference_params: Any, batch_size: int, initialize_states: bool = False
    ) -> tuple[Tensor, Tensor]:
        """A cache that the layer makes for itself is fp32, which the decode kernel updates without a copy."""
        conv, ssm = layer_cache(
            inference_params,
            self.layer_idx,
            batch_size,
            lambda rows: Mamba2.allocate_inference_cache(self, rows, 0, state_dtype(self.A_log)),
        )
        return (conv.zero_(), ssm.zero_()) if initialize_states else (conv, ssm)
