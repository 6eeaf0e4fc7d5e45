"""Launches kernels/ascend/choice/race.cpp. The vendor's sampling ops cannot follow a request's own random stream."""

from functools import partial

import torch
from torch import Tensor

from ... import portable
from ...portable.race import GROUP_SIZE, noise_size
from .. import runtime
from ..offers import Offer
from ..samples import RAGGED, Samples
from ..tiling import TILE_ELEMENTS, with_dense_rows

MOST_TOKENS = TILE_ELEMENTS * GROUP_SIZE


def race(scores: Tensor, floor: Tensor, noise: Tensor) -> Tensor:
    rows, noise = len(scores), with_dense_rows(noise)
    tokens = scores.new_empty(rows, 1, dtype=torch.int64)
    blocks, tiling = min(runtime.vector_cores(scores.device), rows), [*scores.shape, floor.stride(0), noise.stride(0)]
    runtime.launch("choice/race", "race", blocks, [scores.contiguous(), floor, noise, tokens], tiling)
    return tokens


def _sample(rows: int, vocab_size: int, samples: Samples) -> tuple[Tensor, ...]:
    """The floor and the noise are columns of one tensor, and some tokens are banned."""
    scores = -3 * torch.rand(rows, vocab_size, generator=samples.generator)
    scores[:, 1::3] = -torch.inf
    settings = torch.empty(rows, 2 + noise_size(vocab_size)).exponential_(generator=samples.generator) + 1e-3
    settings[:, 1].neg_().sub_(0.1)
    settings = settings.to(samples.device)
    return scores.to(samples.device), settings[:, 1:2], settings[:, 2:]


# In the first, a token that is off by one is beyond the tolerance. The second is Nemotron's vocabulary.
_SAMPLES = [partial(_sample, 50, 4500), partial(_sample, 2, 131072)]
OFFERS = {
    "race": [
        Offer(
            "race",
            race,
            portable.race,
            _SAMPLES,
            lambda scores, *_: scores.shape[1] <= MOST_TOKENS,
            dtypes=[torch.float32],
            sizes=(RAGGED,),
        )
    ]
}
