"""Several tokens in one call against a call for each, bit for bit. The callers give the kernels."""

import torch

from tests.closeness import assert_identical

from .tensors import boundaries, integers


def check_steps(step, step_varlen, lengths, dtype, heads=4, headdim=9, d_state=17, taps=4):
    """The second sequence is idle, and two tokens are padding."""
    width, tokens, slots = heads * headdim + 4 * d_state, sum(lengths) + 2, [3, -1, 0, 2][: len(lengths)]
    xBC, dt = torch.randn(tokens, width + heads).to(dtype).split([width, heads], dim=1)
    weights = torch.randn(width, taps) / 2, torch.randn(width), *torch.randn(3, heads)
    states = [torch.randn(4, taps - 1, width), torch.randn(4, heads, headdim, d_state)]
    expected, bounds = torch.zeros(tokens, heads * headdim, dtype=dtype), boundaries(lengths)
    after_all, after_first = ([state.clone() for state in states] for _ in range(2))
    for slot, start, length in zip(slots, bounds.tolist(), lengths, strict=False):
        for t in range(start, start + length):
            expected[t] = step(xBC[t : t + 1], dt[t : t + 1], *after_all, *weights, integers([slot]), 0.0, 9.0)[0]
            for first, state in zip(after_first, after_all, strict=True):
                if t == start and slot >= 0:
                    first[slot] = state[slot]
    for num_accepted, wanted in ((None, after_all), (integers([1] * len(slots)), after_first)):
        own = [state.clone() for state in states]
        y = step_varlen(xBC, dt, *own, *weights, integers(slots), 0.0, 9.0, bounds, num_accepted, max(lengths))
        assert_identical([y, *own], [expected, *wanted])


def check_attention(attend, lengths, contexts, dtype, sharing=3, head_dim=16):
    """The first sequence's last token has a value that is not finite."""
    pages, tokens = max(contexts) // 64 + 2, sum(lengths)
    query, (key, value) = (
        torch.randn(tokens, 2 * sharing, head_dim).to(dtype),
        torch.randn(2, tokens, 2, head_dim).to(dtype),
    )
    value[lengths[0] - 1, 0, 3] = torch.inf
    caches = torch.randn(2, len(lengths) * pages, 2, 64, head_dim).to(dtype)
    tables, stepped, expected = torch.randperm(caches.shape[1]).int().view(-1, pages), caches.clone(), []
    for table, length, context in zip(tables, lengths, contexts, strict=True):
        for place in range(length):
            token = (each[len(expected)][None] for each in (query, key, value))
            paging = table[None], integers([context + place]), integers([0, 1])
            expected.append(attend(*token, *stepped, *paging, 0.5, 1, 1, False))
    y = attend(query, key, value, *caches, tables, integers(contexts), boundaries(lengths), 0.5, 0, max(lengths), True)
    torch.testing.assert_close([y, caches], [torch.cat(expected), stepped], rtol=0, atol=0, equal_nan=True)
