"""A batch's next tokens, in tensor ops alone: their number does not grow with the batch, and a graph can hold them.

These ops all run on an NPU's AI cores. Shifts and sorts of integers do not, and `where` copies a scalar from the host.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..backends import checked_name, select
from ..backends.portable.race import GROUP_SIZE

NO_TOKEN = -1


class Method(IntEnum):
    """How much work a choice takes. Each can also choose for the rows of those before it, with the same result."""

    GREEDY = 0
    RACE = 1
    SORT = 2  # for top_k and top_p


class Settings(NamedTuple):
    """The first columns of a row's settings. Its noise follows them. The defaults are those of a greedy row.

    below_top_k: how many tokens top_k cuts. cut_share: 1 - top_p. floor: the logarithm of min_p.
    """

    samples: float = 0
    temperature: float = 1
    below_top_k: float = 0
    cut_share: float = 0
    floor: float = 0


COLUMNS = len(Settings._fields)


class Edit(NamedTuple):
    """What a request does to one token's logit, in this order. The defaults change nothing.

    repetition_penalty: divides a positive logit, and multiplies a negative one.
    """

    token: float = 0
    bias: float = 0
    repetition_penalty: float = 1
    addend: float = 0


def edited(logits: Tensor, edits: Tensor) -> Tensor:
    """logits [B, V] after edits [B, the fields of `Edit`, K]. A token may come again, with the same edit."""
    tokens, bias, penalty, addend = edits.unbind(1)
    tokens = tokens.long()
    values = logits.gather(1, tokens) + bias
    return logits.scatter(1, tokens, torch.where(values < 0, values * penalty, values / penalty) + addend)


def race_on_host(weights: NDArray[np.float32], noise: NDArray[np.float32]) -> int:
    """`portable.race` for one row's weights, without the time that torch takes to start each op."""
    starts = np.arange(0, len(weights), GROUP_SIZE)
    start = starts[(np.add.reduceat(weights, starts) / noise[GROUP_SIZE:]).argmax()]
    members = weights[start : start + GROUP_SIZE]
    return int(start + (members / noise[: len(members)]).argmax())


def _lowest_kept(scores: Tensor, below_top_k: Tensor, cut_share: Tensor) -> Tensor:
    """[B, 1], of scores [B, V] whose highest is 0. The sums start from the lightest, or rounding would lose those."""
    ascending = scores.sort(dim=1).values
    is_cut = ascending < ascending.gather(1, below_top_k.long())
    sums = ascending.exp().masked_fill_(is_cut, 0).cumsum(1)
    return ascending.gather(1, (sums[:, :-1] <= cut_share * sums[:, -1:]).sum(1, keepdim=True))


def choose(
    logits: Tensor, settings: Tensor | None, method: Method, refine: Callable[[Tensor], None] | None = None
) -> Tensor:
    """logits [B, V] -> tokens [B], with NO_TOKEN where a row's are not finite. Ties with the last kept are kept too.

    settings: [B, COLUMNS + noise_size(V)] in fp32, unless the method is greedy.
    refine: may change the scores [B, V] that are about to race, which are the logarithms of their weights.
    """
    logits = logits if settings is None else logits.float()
    highest, tokens = logits.max(1, keepdim=True)
    logits = logits - highest
    is_broken = logits.sum(1, keepdim=True).isnan()  # whatever the device's max makes of a NaN
    if settings is not None:
        samples, temperature, below_top_k, cut_share, floor = settings[:, :COLUMNS].split(1, dim=1)
        scores = logits.masked_fill_(is_broken, 0).div_(temperature)  # an index made from NaN could fault the batch
        if method == Method.SORT:
            floor = torch.maximum(floor, _lowest_kept(scores, below_top_k, cut_share))
        if refine is not None:
            refine(scores.masked_fill_(scores < floor, -torch.inf))
        args, backend = (
            (scores, floor, settings[:, COLUMNS:]),
            "portable" if checked_name(None) == "portable" else "auto",
        )
        tokens = torch.where(samples > 0, select("race", args, scores.device.type, backend)(*args), tokens)
    return tokens.masked_fill_(is_broken, NO_TOKEN)[:, 0]
