"""Attention over paged keys and values, and rotary positions."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ..precision import state_dtype
from .padding import padded_rows, zeroed


def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    context_lens: Tensor,
    cu_seqlens: Tensor,
    scale: float,
    num_decodes: int,
    max_seqlen: int,
) -> Tensor:
    (_, groups, page_size, _), width = key_cache.shape, block_tables.shape[1]
    y = query.new_zeros(len(query) + 1, *query.shape[1:])
    if not len(query):
        return y[:-1]
    tokens = torch.arange(len(query), dtype=torch.int32, device=query.device)
    sequences = (tokens[:, None] >= cu_seqlens[1:]).sum(1)
    positions = tokens + (context_lens - cu_seqlens[:-1])[sequences]
    pages = block_tables[sequences, (positions // page_size).long()].long()
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache.transpose(1, 2)[pages, (positions % page_size).long()] = new.to(cache.dtype)

    places = torch.arange(width * page_size, dtype=torch.int32, device=query.device)
    for rows in padded_rows(cu_seqlens, num_decodes, max_seqlen):
        context = context_lens[rows.sequences, None]
        filled = places < context + rows.lengths[:, None]  # the rest of a page may hold anything
        tables = (block_tables[rows.sequences] * filled[:, ::page_size]).flatten()
        keys, values = (
            zeroed(rearrange(cache.index_select(0, tables), "(r w) g p d -> r (w p) g d", w=width), filled)
            for cache in (key_cache, value_cache)
        )
        # The heads that share a key act as more queries of it, so each key is read once.
        queries = rearrange(rows.take(query), "r t (g h) d -> r g (h t) d", g=groups)
        visible = places <= (context + rows.steps).repeat(1, query.shape[1] // groups)[:, None, :, None]
        keys, values = (each.transpose(1, 2).to(query.dtype) for each in (keys, values))
        output = F.scaled_dot_product_attention(queries, keys, values, visible, scale=scale)
        rows.put(y, rearrange(output, "r g (h t) d -> r t (g h) d", t=len(rows.steps)))
    return y[:-1]


def rotate(values: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turn pairs of the first 2 * R channels of values [..., H, D], by angles whose cos and sin are [..., 1, R]."""
    width, pair_axis = 2 * cos.shape[-1], -1 if interleaved else -2
    pairs = values[..., :width].to(cos.dtype).unflatten(-1, (width // 2, 2) if interleaved else (2, width // 2))
    first, second = pairs.unbind(pair_axis)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], dim=pair_axis)
    return torch.cat([turned.flatten(-2).to(values.dtype), values[..., width:]], dim=-1)


def rope(
    query: Tensor, key: Tensor, positions: Tensor, inv_freq: Tensor, scale: float, interleaved: bool
) -> tuple[Tensor, Tensor]:
    dtype = state_dtype(query)
    angles = positions[:, None, None].to(dtype) * inv_freq.to(dtype)
    cos, sin = angles.cos() * scale, angles.sin() * scale
    return rotate(query, cos, sin, interleaved), rotate(key, cos, sin, interleaved)
