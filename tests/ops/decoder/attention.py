"""Paged attention and RoPE, against one query and one pair at a time in fp64."""

import math

import torch

from mamba2_npu import ops
from tests.closeness import assert_identical
from tests.ops.decoder.tensors import assert_output, assert_same_or_unused, boundaries, integers, placed, spoil

ATTENTION = {
    "odd": dict(lengths=[1, 1, 0, 7, 3], contexts=[0, 11, 4, 6, 0], num_decodes=2),
    "one-of-each": dict(lengths=[1, 2], contexts=[3, 0], groups=1, sharing=1, head_dim=1, page_size=1),
    "whole-vectors": dict(lengths=[1, 21], contexts=[32, 13], head_dim=32, page_size=16, keys_transposed=True),
    # Few tokens take their keys in spans of 256. The last span here is hidden from the first two queries.
    "spans": dict(lengths=[1, 4], contexts=[530, 254], groups=1, head_dim=16, page_size=64, values_transposed=True),
    "blocks": dict(lengths=[29], contexts=[9], groups=1, sharing=7, page_size=19, scale=3.0),
    "other-cache-dtype": dict(lengths=[2, 6], contexts=[5, 3], cache_dtype=torch.bfloat16, keys_transposed=True),
    "spoilt-sequence": dict(lengths=[1, 1, 6, 5, 2], contexts=[4, 7, 0, 3, 1], num_decodes=2, spoilt=(0, 3)),
    "no-tokens": dict(lengths=[0], contexts=[3]),
}


def attend(query, keys, values, scale):
    """query: [H, D]. keys, values: [S, G, D]."""
    keys, values = (each.double().repeat_interleave(len(query) // each.shape[1], 1) for each in (keys, values))
    weights = ((keys * query.double()).sum(-1) * scale).softmax(0)
    return (weights[..., None] * values).sum(0)


def check_attention(
    target,
    dtype,
    layout,
    lengths,
    contexts,
    groups=2,
    sharing=3,
    head_dim=19,
    page_size=5,
    num_decodes=0,
    scale=None,
    cache_dtype=None,
    keys_transposed=False,
    values_transposed=False,
    spoilt=(),
):
    """The pages are shuffled, what no token has filled holds NaN, and the tables end in pages that do not exist."""
    cache_dtype, bounds = cache_dtype or dtype, boundaries(lengths)
    needed = [-(-(context + length) // page_size) for context, length in zip(contexts, lengths, strict=True)]
    free = (torch.randperm(sum(needed)) + 1).split(needed)
    tables = integers([[*own.tolist(), *[-7, 10**6] * max(needed)][: max(needed) + 1] for own in free])
    before = torch.full((2, sum(needed) + 2, groups, page_size, head_dim), math.nan, dtype=cache_dtype)
    after = before.clone()
    query = torch.randn(sum(lengths), groups * sharing, head_dim).to(dtype)
    new = torch.randn(2, sum(lengths), groups, head_dim).to(dtype)
    expected, is_clean = torch.zeros(query.shape, dtype=torch.float64), torch.ones(len(query), dtype=torch.bool)
    for s, (context, start, end) in enumerate(zip(contexts, bounds[:-1].tolist(), bounds[1:].tolist(), strict=True)):
        if s in spoilt:
            is_clean[start:end] = False
            query[start:end] = new[:, start:end] = math.nan
        both = torch.cat([torch.randn(2, context, groups, head_dim).to(dtype), new[:, start:end]], 1).to(cache_dtype)
        for cache, count in ((before, context), (after, both.shape[1])):
            positions = torch.arange(count)
            cache.transpose(2, 3)[:, free[s][positions // page_size], positions % page_size] = both[:, :count]
        for t in range(start, end):
            expected[t] = attend(query[t], *both[:, : context + t - start + 1], scale or head_dim**-0.5)

    caches = [
        cache.mT.contiguous().mT if transposed else cache
        for cache, transposed in zip(placed(target, layout, *before), (keys_transposed, values_transposed), strict=True)
    ]
    tables, contexts, bounds = placed(target, layout, tables, integers(contexts), bounds)
    y = ops.paged_attention(
        *placed(target, layout, query, *new),
        *caches,
        block_tables=tables,
        context_lens=contexts,
        cu_seqlens=bounds,
        scale=scale,
        num_decodes=num_decodes,
        max_seqlen=max(lengths) if num_decodes else None,
        backend=target.backend,
    )
    assert y.is_contiguous() and y.cpu()[~is_clean].isnan().all()
    assert_output(y.cpu()[is_clean], expected[is_clean], dtype)
    for cache, wanted in zip(caches, after, strict=True):
        assert_same_or_unused(cache, wanted, torch.float64)


ROPE = {
    "partial": dict(),
    "interleaved": dict(pairs=17, interleaved=True, scale=1.2),
    "whole": dict(head_dim=64, pairs=32, tokens=45),
    "no-pairs": dict(pairs=0),
    "no-tokens": dict(tokens=0),
}


def check_rope(target, dtype, layout, tokens=5, head_dim=41, pairs=19, interleaved=False, scale=1.0):
    query, key = torch.randn(tokens, 3, head_dim).to(dtype), torch.randn(tokens, 2, head_dim).to(dtype)
    spoil(query, slice(1))
    positions, inv_freq = torch.randint(0, 100_000, (tokens,), dtype=torch.int32), torch.rand(pairs) ** 4
    operands = placed(target, layout, query, key, positions, inv_freq)
    turned = ops.rope(*operands, scale=scale, interleaved=interleaved, backend=target.backend)
    for x, y in zip((query, key), turned, strict=True):
        expected = x.double().clone()
        for i in range(pairs):
            pair = [2 * i, 2 * i + 1] if interleaved else [i, i + pairs]
            angles = (positions * inv_freq[i]).double()  # rounded to fp32, as in transformers
            turn = torch.polar(torch.full_like(angles, scale), angles)[:, None]
            expected[..., pair] = torch.view_as_real(torch.complex(*expected[..., pair].unbind(-1)) * turn)
        assert_output(y[1:], expected[1:], dtype)
        assert_identical(y[1:, :, 2 * pairs :], x[1:, :, 2 * pairs :])
