"""A batch's next tokens, in tensor ops alone: their number does not grow with the batch, and a graph can hold them.

A draw is two races. Groups of tokens race with their summed weights, and then the winner's tokens with their own: the
highest weight over an exponential number wins. That is exact, and needs few enough random numbers for the host to
draw. One number against the cumulative sum would be cheaper still, but then the rounding of every other token's logit,
which varies with the batch, could move the choice.

These ops all run on an NPU's AI cores. Shifts and sorts of integers do not, and `where` copies a scalar from the host.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

GROUP_SIZE = 256
NO_TOKEN = -1


class Method(IntEnum):
    """How much work a choice takes. Each can also choose for the rows of those before it, with the same result."""

    GREEDY = 0
    RACE = 1
    SORT = 2  # for top_k and top_p


class Settings(NamedTuple):
    """The first columns of a row's settings. Its noise follows them. The defaults are those of a greedy row.

    below_top_k: how many tokens top_k cuts. cut_share: 1 - top_p. floor: min_p, as a logit less the highest.
    """

    samples: float = 0
    temperature: float = 1
    below_top_k: float = 0
    cut_share: float = 0
    floor: float = 0


COLUMNS = len(Settings._fields)


def noise_size(vocab_size: int) -> int:
    return GROUP_SIZE + -(-vocab_size // GROUP_SIZE)


def _race(weights: Tensor, noise: Tensor) -> Tensor:
    """Tokens [B, 1], drawn in proportion to weights [B, V]. noise: [B, noise_size(V)], exponential and above 0."""
    if padding := -weights.shape[1] % GROUP_SIZE:
        weights = F.pad(weights, (0, padding))
    groups = weights.unflatten(1, (-1, GROUP_SIZE))
    group = (groups.sum(2) / noise[:, GROUP_SIZE:]).argmax(1, keepdim=True)
    members = groups.gather(1, group[..., None].expand(-1, 1, GROUP_SIZE))[:, 0]
    return (members / noise[:, :GROUP_SIZE]).argmax(1, keepdim=True).add(group, alpha=GROUP_SIZE)


def race_on_host(weights: NDArray[np.float32], noise: NDArray[np.float32]) -> int:
    """`_race` for one row, without the time that torch takes to start each op."""
    starts = np.arange(0, len(weights), GROUP_SIZE)
    start = starts[(np.add.reduceat(weights, starts) / noise[GROUP_SIZE:]).argmax()]
    members = weights[start : start + GROUP_SIZE]
    return int(start + (members / noise[: len(members)]).argmax())


def _lowest_kept(logits: Tensor, temperature: Tensor, below_top_k: Tensor, cut_share: Tensor) -> Tensor:
    """[B, 1], of logits [B, V] whose highest is 0. The sums start from the lightest, or rounding would lose those."""
    ascending = logits.sort(dim=1).values
    is_cut = ascending < ascending.gather(1, below_top_k.long())
    sums = (ascending / temperature).exp().masked_fill_(is_cut, 0).cumsum(1)
    return ascending.gather(1, (sums[:, :-1] <= cut_share * sums[:, -1:]).sum(1, keepdim=True))


def choose(
    logits: Tensor, settings: Tensor | None, method: Method, refine: Callable[[Tensor], None] | None = None
) -> Tensor:
    """logits [B, V] -> tokens [B], with NO_TOKEN where a row's are not finite. Ties with the last kept are kept too.

    settings: [B, COLUMNS + noise_size(V)] in fp32, unless the method is greedy.
    refine: may change the weights [B, V] that are about to race.
    """
    logits = logits if settings is None else logits.float()
    highest, tokens = logits.max(1, keepdim=True)
    logits = logits - highest
    is_broken = logits.sum(1, keepdim=True).isnan()  # whatever the device's max makes of a NaN
    if settings is not None:
        samples, temperature, below_top_k, cut_share, floor = settings[:, :COLUMNS].split(1, dim=1)
        logits.masked_fill_(is_broken, 0)  # an index made from NaN could fault the whole batch
        if method == Method.SORT:
            floor = torch.maximum(floor, _lowest_kept(logits, temperature, below_top_k, cut_share))
        weights = (logits / temperature).exp().masked_fill_(logits < floor, 0)
        if refine is not None:
            refine(weights)
        tokens = torch.where(samples > 0, _race(weights, settings[:, COLUMNS:]), tokens)
    return tokens.masked_fill_(is_broken, NO_TOKEN)[:, 0]
