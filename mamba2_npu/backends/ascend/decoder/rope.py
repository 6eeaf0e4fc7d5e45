"""Launches kernels/ascend/rope. The vendor's rotary ops need tables of cosines and sines, which take more launches."""

from functools import partial

import torch
from torch import Tensor

from ... import portable
from .. import runtime
from ..offers import FLOATS, Offer
from ..samples import RAGGED, Samples
from ..tiling import TILE_ELEMENTS, dtype_code, pitch, with_dense_rows

_MOST_HEAD_DIM = 512
_MOST_TILE_ROWS = 64


def takes(query: Tensor, key: Tensor, positions: Tensor, inv_freq: Tensor, scale: float, interleaved: bool) -> bool:
    return not interleaved and query.shape[2] <= _MOST_HEAD_DIM and len(inv_freq) > 0 and inv_freq.dtype in FLOATS


def rope(
    query: Tensor, key: Tensor, positions: Tensor, inv_freq: Tensor, scale: float, interleaved: bool
) -> tuple[Tensor, Tensor]:
    query, key = with_dense_rows(query), with_dense_rows(key)
    tokens, _, head_dim = query.shape
    turned = query.new_empty(query.shape), key.new_empty(key.shape)
    tiling = [
        *(size for each in (query, key) for size in (each.shape[1], *each.stride()[:2])),
        *(tokens, head_dim, len(inv_freq), min(_MOST_TILE_ROWS, TILE_ELEMENTS // pitch(head_dim))),
        *(dtype_code(query), dtype_code(inv_freq), float(scale)),
    ]
    tensors = [query, key, positions.contiguous(), inv_freq.contiguous(), *turned]
    runtime.launch("rope/rope", "rope", min(runtime.vector_cores(query.device), tokens), tensors, tiling)
    return turned


def _sample(samples: Samples, tokens: int, heads: int, head_dim: int, pairs: int) -> tuple[object, ...]:
    projected = samples.activation(tokens, (heads + 2) * head_dim).unflatten(1, (-1, head_dim))
    positions = torch.randint(2**18, (tokens,), generator=samples.generator, dtype=torch.int32)
    inv_freq = 1e4 ** -torch.linspace(0, 1, pairs)
    return *projected.split([heads, 2], dim=1), positions.to(samples.device), inv_freq.to(samples.device), 1.25, False


_SAMPLES = [
    partial(_sample, tokens=3, heads=40, head_dim=128, pairs=64),
    partial(_sample, tokens=400, heads=1, head_dim=24, pairs=5),
]
OFFERS = {"rope": [Offer("rope", rope, portable.rope, _SAMPLES, takes, sizes=(RAGGED,))]}
