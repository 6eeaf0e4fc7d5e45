"""Launches kernels/ascend/attention: one launch writes to the pages, and one each attends for decodes and prompts.

They read the lengths on the device. The vendor's paged attention takes those from the host, so a graph would need an
update for each layer and token, and before CANN 9.0 its form for flat tokens refuses heads of 64.
"""

from functools import partial

import torch
from torch import Tensor

from ... import portable
from .. import runtime
from ..offers import Offer
from ..samples import RAGGED, Samples
from ..tiling import MOST_PITCH, SUFFIXES, ceil_div, dtype_code, empty_fp32, with_dense_rows

SPAN, _TASK_ROWS, _KEPT_PARTS = 512, 128, 3  # as in the kernels
_TILE_ROWS = 16
_PAGE_SIZES = (16, 32, 64, 128)


def takes(
    query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, tables: Tensor, *_: object
) -> bool:
    pages, groups, page_size, head_dim = key_cache.shape
    fits = page_size in _PAGE_SIZES and head_dim % 16 == 0 and head_dim <= 256 and query.shape[1] <= 64 * groups
    is_plain = key_cache.dtype == query.dtype and key_cache.is_contiguous() and value_cache.is_contiguous()
    return fits and is_plain and query.shape[1] * head_dim <= MOST_PITCH and min(pages, *tables.shape) > 0


def _new_parts(query: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Room for `Parts` of kernels/ascend/attention/pages.h."""
    return empty_fp32(query, rows, 2, 8), empty_fp32(query, rows, query.shape[2])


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
    query, key, value = map(with_dense_rows, (query, key, value))
    (tokens, heads, head_dim), (pages, groups, page_size, _) = query.shape, key_cache.shape
    if not all(head_dim <= stride <= MOST_PITCH for stride in query.stride()[:2]):
        query = query.clone(memory_format=torch.contiguous_format)
    (count, width), sharing, cores = block_tables.shape, heads // groups, runtime.vector_cores(query.device)
    spans = ceil_div(width * page_size, SPAN)
    num_decodes = tokens if stepwise else num_decodes
    sizes = [groups, sharing, head_dim, pages, page_size, width, spans, stepwise]
    paging = [key_cache, value_cache, *(each.contiguous() for each in (block_tables, context_lens, cu_seqlens))]
    y = query.new_empty(query.shape)

    def attend(name: str, blocks: int, height: int, *results: Tensor) -> None:
        scores, weights = empty_fp32(query, blocks, 2, height, SPAN), query.new_empty(blocks, 2, height, SPAN)
        tensors = [query, *paging, scores, weights, *results]
        tiling = [tokens, count, num_decodes, *sizes, *query.stride()[:2], float(scale)]
        runtime.launch(f"attention/{name}", f"attention_{name}_{SUFFIXES[query.dtype]}", blocks, tensors, tiling)

    def finish(decodes: int) -> None:
        strides = [stride for each in (query, key, value) for stride in each.stride()[:2]]
        tiling = [tokens, count, decodes, *sizes, *strides, dtype_code(y), _TILE_ROWS, float(scale)]
        blocks = min(cores, max(tokens, decodes * groups))
        runtime.launch("attention/finish", "attention_finish", blocks, [query, key, value, *paging, *parts, y], tiling)

    parts = _new_parts(query, num_decodes * spans * heads)
    if stepwise:  # a token finds those before it in the pages, as it would in a step of its own
        finish(0)
    if num_decodes:  # a block is a cube core and two vector cores
        attend("decode", min(cores // 2, num_decodes * groups * spans), sharing, *parts)
    finish(num_decodes)
    if num_decodes < count and max_seqlen and not stepwise:
        blocks = min(cores // 2, (count - num_decodes) * ceil_div(max_seqlen, _TASK_ROWS) * heads)
        attend("prefill", blocks, _TASK_ROWS, *_new_parts(query, blocks * _KEPT_PARTS * _TASK_ROWS), y)
    return y


def _sample(
    samples: Samples,
    groups: int,
    sharing: int,
    head_dim: int,
    contexts: list[int],
    lengths: list[int],
    decodes: int,
    page_size: int = 64,
    stepwise: bool = False,
) -> tuple[object, ...]:
    """The activations are parts of one projection, the pages are shuffled, and two tokens are padding."""
    tokens = sum(lengths) + 2
    needed = [ceil_div(context + length, page_size) for context, length in zip(contexts, lengths, strict=True)]
    owned = torch.randperm(sum(needed), generator=samples.generator, dtype=torch.int32).split(needed)
    tables = torch.nn.utils.rnn.pad_sequence(list(owned), batch_first=True, padding_value=-1)
    projected = samples.activation(tokens, groups * (sharing + 2) * head_dim).unflatten(1, (-1, head_dim))
    caches = samples.random(2, sum(needed), groups, page_size, head_dim, dtype=samples.dtype)
    for pages, context, length in zip(owned, contexts, lengths, strict=True):
        if filled := (context + length) % page_size:  # an earlier request may have left anything in the rest
            caches[:, int(pages[-1]), :, filled:] = torch.nan
    integers = tables, torch.tensor(contexts), torch.tensor([0, *lengths]).cumsum(0)
    return (
        *projected.split([groups * sharing, groups, groups], dim=1),
        *caches,
        *(each.int().to(samples.device) for each in integers),
        3 * head_dim**-0.5,  # so few keys count that no output is near 0, where an error would not show
        decodes,
        max(lengths),
        stepwise,
    )


_LONG = _KEPT_PARTS * SPAN - 20
# The heads of Nemotron 3 Nano, Falcon-H1 0.5B and Zamba2 7B. In the third, each block has several spans of either kind.
# The second's prompt has whole tasks of enough spans to use each place in the scratch again, where a race would show.
_SAMPLES = [
    partial(_sample, groups=2, sharing=16, head_dim=128, contexts=[SPAN + 70, 5], lengths=[1, 1], decodes=2),
    partial(_sample, groups=1, sharing=4, head_dim=64, contexts=[0, 9, _LONG], lengths=[1, 0, 139], decodes=2),
    partial(_sample, groups=32, sharing=1, head_dim=224, contexts=[30, 7, 0, 3], lengths=[1, 1, 9, 2], decodes=2),
    *(
        partial(
            _sample,
            groups=2,
            sharing=2,
            head_dim=64,
            contexts=[SPAN + 9, 150],
            lengths=[1, 20],
            decodes=1,
            page_size=size,
        )
        for size in _PAGE_SIZES
        if size != 64
    ),
    # Drafts, some of which start a span.
    partial(
        _sample,
        groups=2,
        sharing=4,
        head_dim=64,
        contexts=[SPAN - 2, 7, 0],
        lengths=[5, 0, 2],
        decodes=0,
        stepwise=True,
    ),
    # A real step of Nemotron 3 Nano, which keeps every core busy.
    partial(
        _sample,
        groups=2,
        sharing=16,
        head_dim=128,
        contexts=[*range(1500, 2300, 100), 70],
        lengths=[1] * 8 + [128],
        decodes=8,
    ),
]
OFFERS = {
    "paged_attention": [
        Offer(
            "paged_attention",
            paged_attention,
            portable.paged_attention,
            _SAMPLES,
            takes,
            tuple(SUFFIXES),
            updated=(3, 4),
            sizes=(RAGGED,),
        )
    ]
}
