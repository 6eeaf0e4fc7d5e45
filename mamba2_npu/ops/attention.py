"""Attention over paged keys and values, and rotary positions, for flat tokens."""

from itertools import pairwise

import torch
from torch import Tensor

from ..backends import checked_name
from .checks import check_positive, check_tensor, check_updatable, checked_lengths, is_on_host, mark_updated
from .library import define_inference_kernel

_attention = define_inference_kernel(
    "paged_attention",
    "Tensor query, Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor block_tables, "
    "Tensor context_lens, Tensor cu_seqlens, float scale, SymInt num_decodes, SymInt max_seqlen, bool stepwise",
    "Tensor",
)
_rope = define_inference_kernel(
    "rope",
    "Tensor query, Tensor key, Tensor positions, Tensor inv_freq, float scale, bool interleaved",
    "(Tensor, Tensor)",
)


def _check_heads(query: Tensor, key: Tensor) -> None:
    check_tensor("query", query, ("tokens", "heads", "head_dim"))
    check_tensor("key", key, (query.shape[0], "kv_heads", query.shape[2]), (query.dtype,), query.device)
    check_positive(heads=query.shape[1], kv_heads=key.shape[1], head_dim=query.shape[2])


def _check_pages(tokens: int, cache: Tensor, block_tables: Tensor, context_lens: Tensor, cu_seqlens: Tensor) -> None:
    bounds, (pages, _, page_size, _) = cu_seqlens.tolist(), cache.shape
    if bounds[-1] != tokens:
        raise ValueError(f"cu_seqlens ends at {bounds[-1]}; expected the {tokens} tokens of query")
    for table, context, (start, end) in zip(
        block_tables.tolist(), context_lens.tolist(), pairwise(bounds), strict=True
    ):
        if not 0 <= context <= len(table) * page_size - (end - start):
            raise ValueError(
                f"context_lens has {context}, before {end - start} new tokens; expected at least 0, and room for "
                f"both in the {len(table)} pages of {page_size} tokens that block_tables gives a sequence"
            )
        used = table[: -(-(context + end - start) // page_size)]
        if used and not 0 <= min(used) <= max(used) < pages:
            raise ValueError(f"block_tables has {used} for a sequence; expected numbers of the caches' {pages} pages")


def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    *,
    block_tables: Tensor,
    context_lens: Tensor,
    cu_seqlens: Tensor,
    scale: float | None = None,
    num_decodes: int = 0,
    max_seqlen: int | None = None,
    stepwise: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Causal attention of S sequences' new tokens, whose keys and values it adds to their pages. It has no gradient.

    query: [T, H, D]. key, value: [T, G, D], with G a divisor of H.
    key_cache, value_cache: [pages, G, page_size, D], with any strides. What no token has filled may hold anything.
    block_tables: int32 [S, most pages], each sequence's pages in order, and then anything. Sequences may share the
        pages that they only read.
    context_lens: int32 [S], how many tokens those hold already. cu_seqlens: int32 [S + 1], from 0 to T.
        Off a CPU it may end earlier, as for a graph's idle rows. Later tokens reach no page, and their output is 0.
    scale: of the scores, by default 1 / sqrt(D). num_decodes, max_seqlen: as in `causal_conv_varlen`.
    stepwise: for a few tokens of each sequence. On our kernels, each gets the bits that a call of its own would give.

    Returns y [T, H, D].
    """
    _check_heads(query, key)
    (tokens, groups, head_dim), device = key.shape, query.device
    if query.shape[1] % groups:
        raise ValueError(f"key has {groups} heads; expected a divisor of the {query.shape[1]} heads of query")
    check_tensor("value", value, key.shape, (key.dtype,), device)
    check_tensor("key_cache", key_cache, ("pages", groups, "page_size", head_dim), device=device)
    check_tensor("value_cache", value_cache, key_cache.shape, (key_cache.dtype,), device)
    check_positive(page_size=key_cache.shape[2])
    check_updatable(key_cache=key_cache, value_cache=value_cache)
    count, longest = checked_lengths(cu_seqlens, tokens, num_decodes, max_seqlen, device)
    check_tensor("context_lens", context_lens, (count,), (torch.int32,), device)
    check_tensor("block_tables", block_tables, (count, "pages"), (torch.int32,), device)
    if is_on_host(cu_seqlens):
        _check_pages(tokens, key_cache, block_tables, context_lens, cu_seqlens)
    scale = head_dim**-0.5 if scale is None else scale
    pages = key_cache, value_cache, block_tables, context_lens
    y = _attention(query, key, value, *pages, cu_seqlens, scale, num_decodes, longest, stepwise, checked_name(backend))
    mark_updated(key_cache, value_cache)
    return y


def rope(
    query: Tensor,
    key: Tensor,
    positions: Tensor,
    inv_freq: Tensor,
    *,
    scale: float = 1.0,
    interleaved: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Turn the first 2 * R channels of each head, in pairs, by the angles positions * inv_freq. It has no gradient.

    query: [T, H, D]. key: [T, G, D]. positions: int32 [T]. inv_freq: [R].
    scale: multiplies the channels that turn. interleaved: a pair is channels 2 * i and 2 * i + 1, not i and i + R.

    Returns the new query and key.
    """
    _check_heads(query, key)
    check_tensor("positions", positions, (query.shape[0],), (torch.int32,), query.device)
    check_tensor("inv_freq", inv_freq, ("pairs",), device=query.device)
    if 2 * inv_freq.shape[0] > query.shape[2]:
        raise ValueError(f"inv_freq has {len(inv_freq)} values; expected at most half of head_dim = {query.shape[2]}")
    return _rope(query, key, positions, inv_freq, scale, interleaved, checked_name(backend))
