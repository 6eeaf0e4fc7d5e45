"""A layer of transformers' own cache as a `Mamba2State`. Its conv window is [B, W, K], one input longer than ours."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    DynamicLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionLayer,
)

from ..backends.precision import cast, state_dtype
from ..nn.layout import SeqLayout
from ..nn.mixer import MixerParts, conv_dim, decode, prefill_projected
from ..nn.pool import is_writable
from ..state import Mamba2State
from ..upstream import is_transformed
from .seen_tokens import SeenTokens, cropped


class _LayerWithIds(LinearAttentionLayer):
    """A layer that also holds its state's `seq_idx` and the tokens that the cache has seen, which follow the rows."""

    seq_idx: Tensor | None = None
    seen: SeenTokens | None = None

    def reorder_cache(self, beam_idx: Any) -> None:
        super().reorder_cache(beam_idx)
        self.seq_idx = None if self.seq_idx is None else self.seq_idx[beam_idx.to(self.seq_idx.device)]
        self.seen = self.seen and self.seen.map(lambda value: value[beam_idx.to(value.device)])

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)
        self.seen = cropped(self.seen, int(self.get_seq_length()))

    def reset(self) -> None:
        super().reset()
        self.seen = None


class _FullAttentionLayerWithIds(_LayerWithIds, LinearAttentionAndFullAttentionLayer):  # type: ignore[misc]
    pass


class _SlidingLayerWithIds(_LayerWithIds, LinearAttentionAndSlidingWindowAttentionLayer):  # type: ignore[misc]
    pass


_WITH_IDS: dict[type, type] = {
    LinearAttentionLayer: _LayerWithIds,
    LinearAttentionAndFullAttentionLayer: _FullAttentionLayerWithIds,
    LinearAttentionAndSlidingWindowAttentionLayer: _SlidingLayerWithIds,
}
# Files written by torch.save refer to these classes by name.
torch.serialization.add_safe_globals([*_WITH_IDS.values(), SeenTokens])


def is_plain_layer(layer: object) -> bool:
    """Whether it keeps a state, or all keys and values as they come, or both."""
    kinds = LinearAttentionLayer, LinearAttentionAndFullAttentionLayer
    return type(layer) in (DynamicLayer, *kinds, *map(_WITH_IDS.get, kinds))


def seen_by(cache: Cache) -> SeenTokens | None:
    return next((layer.seen for layer in cache.layers if isinstance(layer, _LayerWithIds)), None)


def set_seen(cache: Cache, seen: SeenTokens | None) -> None:
    """The first layer with a state keeps them."""
    for layer in cache.layers:
        if isinstance(layer, LinearAttentionLayer) and layer.has_previous_state[0]:
            layer.__class__ = _WITH_IDS.get(type(layer), type(layer))
            if isinstance(layer, _LayerWithIds):
                layer.seen = seen
            return


def is_recording(cache: Cache) -> bool:
    return any(isinstance(layer, LinearAttentionLayer) and layer.record_past for layer in cache.layers)


def stop_recording(cache: Cache) -> None:
    """transformers can only turn it on."""
    for layer in cache.layers:
        if isinstance(layer, LinearAttentionLayer) and layer.record_past:
            layer.crop(0)
            layer.record_past = False


def repeat_rows(cache: Cache, batch: int, repeats: int) -> None:
    """For the beams or samples of `batch` prompts, unless that is done. Layers with a state lack a method for it."""
    layers = (layer for layer in cache.layers if isinstance(layer, LinearAttentionLayer))
    state = next((layer.recurrent_states[0] for layer in layers if layer.has_previous_state[0]), None)
    if repeats > 1 and state is not None and len(state) == batch:
        cache.reorder_cache(torch.arange(batch, device=state.device).repeat_interleave(repeats))  # type: ignore[arg-type]


def state_ids(cache: Any, index: int | None = None) -> Tensor | None:
    """The `seq_idx` [B] that a converted mixer left with its layer of the cache; by default, with any layer."""
    layers = () if cache is None else cache.layers if index is None else [cache.layers[index]]
    return next((layer.seq_idx for layer in layers if hasattr(layer, "seq_idx") and layer.has_previous_state[0]), None)


def read_state(cache: Any, index: int, taps: int) -> Mamba2State | None:
    """A copy of one layer's state, since the cache overwrites its tensors."""
    window, ssm = cache.get_conv_state(index), cache.get_recurrent_state(index)
    if window is None:
        return None
    dtype = state_dtype(ssm)
    conv = F.pad(window, (taps - 1 - window.shape[-1], 0)).mT
    return Mamba2State(conv.to(dtype), ssm.to(dtype), state_ids(cache, index)).clone()


def mix_on_stock_cache(parts: MixerParts, x: Tensor, layout: SeqLayout, cache: Any, index: int) -> Tensor:
    """x [B, T, d] -> y [B, T, d], advancing the cache's layer `index` as transformers' mixer would."""
    window = cache.get_conv_state(index)
    if (
        x.shape[1] == 1
        and window is not None
        and layout.is_dense
        and layout.seq_idx is None
        and not (torch.is_grad_enabled() or is_transformed())
    ):
        ssm = cache.get_recurrent_state(index)
        if ssm.dtype == state_dtype(ssm) and is_writable(ssm) and not cache.is_recording_past(index):
            conv = cast(window.mT[:, 1:], ssm.dtype).clone(memory_format=torch.contiguous_format)
            y = decode(parts, x[:, 0], Mamba2State(conv, ssm))
            window.copy_(torch.cat([window[..., 1:2], conv.mT], dim=-1) if conv.shape[1] else window)
            cache.increase_count(index, 0)
            return y[:, None]

    state, rollback = read_state(cache, index, parts.d_conv), states_to_keep(cache, index, layout)
    projected = parts.in_proj(x if layout.padding is None else x.masked_fill(~layout.padding.real[..., None], 0))
    y, states = prefill_projected(parts, projected, layout, state, rollback)
    inputs = projected.narrow(-1, parts.A_log.shape[0] * parts.headdim, conv_dim(parts))
    write_states(cache, index, layout, inputs, states)
    return y


def states_to_keep(cache: Any, index: int, layout: SeqLayout) -> int:
    """How many tokens the cache may be asked to roll back."""
    if layout.seq_idx is not None and cache.is_recording_past(index):
        raise ValueError("seq_idx was given with a cache that records its past, which could not roll the ids back")
    return cache.get_recurrent_states_to_keep(index)


def write_states(cache: Any, index: int, layout: SeqLayout, inputs: Tensor, states: list[Mamba2State]) -> None:
    """Advance one layer. inputs: the convolution's, [B, T, W]. states: those after each of the last few tokens."""
    taps = states[-1].conv.shape[1] + 1
    cache.update_conv_state(inputs.mT, index, conv_kernel_size=taps)
    cache.update_recurrent_state([state.ssm for state in states], index)
    layer = cache.layers[index]
    if states[-1].seq_idx is not None and type(layer) in _WITH_IDS:
        layer.__class__ = _WITH_IDS[type(layer)]
    layer.seq_idx = states[-1].seq_idx
    if not layout.is_dense:  # the window has just been given padding, or another document's inputs
        window = cache.get_conv_state(index)
        for end, state in enumerate(states, window.shape[-1] - len(states) + 1):
            width = min(end, taps - 1)
            window[..., end - width : end] = state.conv[:, taps - 1 - width :].mT
