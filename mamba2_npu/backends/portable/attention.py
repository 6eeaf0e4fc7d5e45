"""Attention over paged keys and values, and rotary positions."""

from functools import partial

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ..precision import lacks_bf16, state_dtype
from .padding import PaddedRows, padded_rows

MOST_GATHERED = 2**16  # keys that are copied out of their pages at once, unless one row has more


def grouped_attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, scale: float | None, is_causal: bool = False
) -> Tensor:
    """Of query [B, H, L, D] over key and value [B, G, S, D]. visible: bool [B, 1, L, S].

    A chip without fused attention takes one head at a time. It holds all of a call's scores in memory, and CANN 8.3's
    torch_npu drops `enable_gqa` there.
    """
    attend = partial(F.scaled_dot_product_attention, attn_mask=visible, is_causal=is_causal, scale=scale)
    if torch.compiler.is_compiling() or not lacks_bf16(query.device):
        return attend(query, key, value, enable_gqa=query.shape[1] != key.shape[1])
    groups = zip(query.chunk(key.shape[1], 1), key.split(1, 1), value.split(1, 1), strict=True)
    return torch.cat([attend(head, *shared) for heads, *shared in groups for head in heads.split(1, 1)], dim=1)


def _positions(tokens: Tensor, context_lens: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor]:
    """For some indices of tokens: the sequence of each, and its position there."""
    sequences = (tokens[:, None] >= cu_seqlens[1:-1]).sum(1)
    return sequences, tokens + (context_lens - cu_seqlens[:-1])[sequences]


def _write(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    context_lens: Tensor,
    cu_seqlens: Tensor,
) -> None:
    """No shape may follow the lengths. So padding repeats the first token's write, or else rewrites what is there."""
    page_size, has_tokens = key_cache.shape[2], cu_seqlens[-1:] > 0
    tokens = torch.arange(len(key), dtype=torch.int32, device=key.device)
    tokens = tokens * (tokens < cu_seqlens[-1:])
    sequences, positions = _positions(tokens, context_lens, cu_seqlens)
    positions = positions * has_tokens
    pages = block_tables[sequences, (positions // page_size).long()] * has_tokens
    places = pages.long(), (positions % page_size).long()
    for cache, new in ((key_cache.transpose(1, 2), key), (value_cache.transpose(1, 2), value)):
        cache[places] = torch.where(has_tokens, new.index_select(0, tokens).to(cache.dtype), cache[0, 0])


def _attend(
    rows: PaddedRows,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    context_lens: Tensor,
    scale: float,
) -> Tensor:
    """[R, L, H, D], for rows whose new keys and values are in the pages already."""
    (_, groups, page_size, _), width = key_cache.shape, block_tables.shape[1]
    places = torch.arange(width * page_size, dtype=torch.int32, device=query.device)
    context = context_lens[rows.sequences, None]
    filled = places < context + rows.lengths[:, None]  # the rest of a page may hold anything
    tables = (block_tables[rows.sequences] * filled[:, ::page_size]).flatten()
    keys, values = (
        rearrange(cache.index_select(0, tables), "(r w) g p d -> r g (w p) d", w=width)
        .masked_fill_(~filled[:, None, :, None], 0)
        .to(query.dtype)
        for cache in (key_cache, value_cache)
    )
    queries, visible = rows.take(query), places <= (context + rows.steps)[:, None, :, None]
    if len(rows.steps) > 1:
        return grouped_attention(queries.transpose(1, 2), keys, values, visible, scale).transpose(1, 2)
    # The heads that share a key act as more queries of it, so each key is read once.
    by_group = queries[:, 0].unflatten(1, (groups, -1))
    visible = visible.expand(-1, -1, by_group.shape[2], -1)
    return F.scaled_dot_product_attention(by_group, keys, values, visible, scale=scale).reshape(queries.shape)


def _singly(
    count: int, block_tables: Tensor, context_lens: Tensor, cu_seqlens: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The same three with each of `count` tokens as a decoded one, which reads no later token's key or value."""
    bounds = torch.arange(count + 1, dtype=torch.int32, device=cu_seqlens.device)
    sequences, positions = _positions(bounds[:-1], context_lens, cu_seqlens)
    return block_tables[sequences], positions * (bounds[:-1] < cu_seqlens[-1:]), torch.minimum(bounds, cu_seqlens[-1:])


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
    stepwise: bool = False,
) -> Tensor:
    y = query.new_zeros(len(query) + 1, *query.shape[1:])
    if len(query):
        _write(key, value, key_cache, value_cache, block_tables, context_lens, cu_seqlens)
        if stepwise:
            block_tables, context_lens, cu_seqlens = _singly(len(query), block_tables, context_lens, cu_seqlens)
            num_decodes = len(query)
        most_rows = max(MOST_GATHERED // (block_tables.shape[1] * key_cache.shape[2]), 1)
        for rows in padded_rows(cu_seqlens, num_decodes, max_seqlen, most_rows):
            rows.put(y, _attend(rows, query, key_cache, value_cache, block_tables, context_lens, scale))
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
