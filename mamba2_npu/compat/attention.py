"""mamba_ssm's attention layer, on torch's own attention, with the rotary embedding that upstream takes elsewhere."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..backends import checked_name
from ..backends.portable.attention import grouped_attention, rotate
from ..backends.precision import state_dtype
from ..nn.layers import HasBackend, Projection, is_plain_conv
from ..nn.layout import is_readable
from ..ops.checks import check_positive, check_tensor, check_values
from .cache import layer_cache, row_offsets, token_positions


class MHA(HasBackend):
    """Grouped-query self-attention, optionally with a causal convolution before it and a gated MLP beside it.

    Its cache is keys and values [B, max_seqlen, 2, num_heads_kv, head_dim], and conv_state [B, W, d_conv] or None.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_heads_kv: int | None = None,
        head_dim: int | None = None,
        mlp_dim: int = 0,
        qkv_proj_bias: bool = True,
        out_proj_bias: bool = True,
        softmax_scale: float | None = None,
        causal: bool = False,
        layer_idx: int | None = None,
        d_conv: int = 0,
        rotary_emb_dim: int = 0,
        rotary_emb_base: float = 10000.0,
        rotary_emb_interleaved: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        num_heads_kv = num_heads if num_heads_kv is None else num_heads_kv
        check_positive(embed_dim=embed_dim, num_heads=num_heads, num_heads_kv=num_heads_kv)
        if num_heads % num_heads_kv:
            raise ValueError(f"num_heads_kv is {num_heads_kv}; expected a divisor of num_heads = {num_heads}")
        if head_dim is None and embed_dim % num_heads:
            raise ValueError(f"num_heads is {num_heads}; expected a divisor of embed_dim = {embed_dim}, or a head_dim")
        head_dim = embed_dim // num_heads if head_dim is None else head_dim
        check_positive(head_dim=head_dim)
        if rotary_emb_dim % 2 or not 0 <= rotary_emb_dim <= head_dim:
            raise ValueError(f"rotary_emb_dim is {rotary_emb_dim}; expected an even number up to head_dim = {head_dim}")

        self.embed_dim, self.num_heads, self.num_heads_kv, self.head_dim = embed_dim, num_heads, num_heads_kv, head_dim
        self.softmax_scale, self.causal, self.layer_idx, self.d_conv = softmax_scale, causal, layer_idx, d_conv
        self.rotary_emb_dim, self.rotary_emb_base = rotary_emb_dim, rotary_emb_base
        self.rotary_emb_interleaved = rotary_emb_interleaved
        self.mlp_dim = 256 * math.ceil(mlp_dim / 256)
        self.qkv_dim = width = (num_heads + 2 * num_heads_kv) * head_dim
        self.backend = checked_name(None)

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_proj = nn.Linear(embed_dim, width + self.mlp_dim, qkv_proj_bias, **factory)
        if d_conv:
            check_positive(d_conv=d_conv)
            self.conv1d = nn.Conv1d(width, width, d_conv, padding=d_conv - 1, groups=width, **factory)
        self.out_proj = nn.Linear(num_heads * head_dim + self.mlp_dim // 2, embed_dim, out_proj_bias, **factory)

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor | None]:
        floats = (weight for weight in self.parameters() if weight.is_floating_point())  # none, if it is quantised
        like = next(floats, torch.empty(0, device=next((weight.device for weight in self.parameters()), None)))
        keys_values = like.new_zeros(batch_size, max_seqlen, 2, self.num_heads_kv, self.head_dim, dtype=dtype)
        return keys_values, keys_values.new_zeros(batch_size, self.qkv_dim, self.d_conv) if self.d_conv else None

    def inv_freq(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """[rotary_emb_dim / 2], each pair's angle for one position."""
        exponents = torch.arange(0, self.rotary_emb_dim, 2, device=device, dtype=dtype)
        return 1 / self.rotary_emb_base ** (exponents / self.rotary_emb_dim)

    def forward(self, x: Tensor, inference_params: Any = None) -> Tensor:
        """x [B, T, embed_dim] -> [B, T, embed_dim]"""
        check_tensor("x", x, ("batch", "length", self.embed_dim))
        params, cache, conv_state = inference_params, None, None
        if params is not None:
            cache, conv_state = layer_cache(
                params, self.layer_idx, len(x), lambda n: self.allocate_inference_cache(n, params.max_seqlen, x.dtype)
            )
        continues = params is not None and params.seqlen_offset > 0
        projected = Projection(self.in_proj, self.backend)(x)
        qkv, value, gate = projected.split([self.qkv_dim, self.mlp_dim // 2, self.mlp_dim // 2], dim=-1)
        if self.d_conv:
            qkv = self._convolve(qkv, conv_state, continues)
        heads = [self.num_heads, self.num_heads_kv, self.num_heads_kv]
        q, k, v = qkv.unflatten(-1, (sum(heads), self.head_dim)).split(heads, dim=2)
        positions, mask = token_positions(params, x), None
        if self.rotary_emb_dim:
            angles = positions[..., None, None] * self.inv_freq(x.device, state_dtype(x))
            q, k = (rotate(values, angles.cos(), angles.sin(), self.rotary_emb_interleaved) for values in (q, k))
        if cache is not None:
            filled = self._store(torch.stack([k, v], dim=2), cache, positions, params)
            if continues:
                k, v = cache[:, :filled].to(q.dtype).unbind(2)
                last_seen = positions if self.causal else positions[:, -1:]
                mask = torch.arange(filled, device=x.device) <= last_seen[:, None, :, None]
        q, k, v = (values.transpose(1, 2) for values in (q, k, v))
        y = grouped_attention(q, k, v, mask, self.softmax_scale, is_causal=self.causal and mask is None)
        y = y.transpose(1, 2).flatten(2)
        if self.mlp_dim:
            y = torch.cat([y, ops.gated_norm(value, gate, backend=self.backend)], dim=-1)
        return Projection(self.out_proj, self.backend)(y)

    def _convolve(self, qkv: Tensor, conv_state: Tensor | None, continues: bool) -> Tensor:
        """qkv [B, T, W] through the convolution, which has no activation."""
        if not is_plain_conv(self.conv1d):
            inputs = qkv.mT if conv_state is None or not continues else torch.cat([conv_state.to(qkv.dtype), qkv.mT], 2)
            if conv_state is not None:
                conv_state.copy_(F.pad(inputs.detach(), (self.d_conv, 0))[..., -self.d_conv :])
            return self.conv1d(inputs)[..., inputs.shape[2] - qkv.shape[1] : inputs.shape[2]].mT
        weights = self.conv1d.weight[:, 0], self.conv1d.bias
        if conv_state is not None and continues:
            return ops.conv_update(qkv, conv_state.mT, *weights, silu=False, backend=self.backend)
        if conv_state is not None:
            conv_state.copy_(F.pad(qkv.detach()[:, -self.d_conv :].mT, (self.d_conv, 0))[..., -self.d_conv :])
        return ops.causal_conv(qkv, *weights, silu=False, backend=self.backend)[0]

    @staticmethod
    @torch.no_grad()
    def _store(keys_values: Tensor, cache: Tensor, positions: Tensor, params: Any) -> int:
        """Write keys_values [B, T, 2, H, D] at their positions. Returns how much of the cache may be in use."""
        batch, length, room = *keys_values.shape[:2], cache.shape[1]
        if row_offsets(params, batch) is None:
            end = params.seqlen_offset + length
            if end > room:
                raise ValueError(f"the sequence has reached {end} tokens; expected at most max_seqlen = {room}")
            cache[:, end - length : end] = keys_values
            return end
        valid = (positions >= 0) & (positions < room)
        check_values("lengths_per_sample", positions, valid, f"positions below max_seqlen = {room}")
        cache[torch.arange(batch, device=cache.device)[:, None], positions] = keys_values.to(cache.dtype)
        return int(positions.max()) + 1 if is_readable(positions) and positions.numel() else room
