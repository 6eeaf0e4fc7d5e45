"""A random draw from each row of scores.

It is two races. Groups of tokens race with their summed weights, and then the winner's tokens with their own: the
highest weight over an exponential number wins. That is exact, and needs few enough random numbers for the host to
draw. One number against the cumulative sum would be cheaper still, but then the rounding of every other token's logit,
which varies with the batch, could move the choice.
"""

import torch.nn.functional as F
from torch import Tensor

GROUP_SIZE = 256


def noise_size(vocab_size: int) -> int:
    return GROUP_SIZE + -(-vocab_size // GROUP_SIZE)


def race(scores: Tensor, floor: Tensor, noise: Tensor) -> Tensor:
    """Tokens [B, 1], drawn in proportion to exp(scores [B, V]) among those that reach floor [B, 1]. All are fp32.

    noise: [B, noise_size(V)], exponential and above 0.
    """
    weights = scores.exp().masked_fill_(scores < floor, 0)
    if padding := -weights.shape[1] % GROUP_SIZE:
        weights = F.pad(weights, (0, padding))
    groups = weights.unflatten(1, (-1, GROUP_SIZE))
    group = (groups.sum(2) / noise[:, GROUP_SIZE:]).argmax(1, keepdim=True)
    members = groups.gather(1, group[..., None].expand(-1, 1, GROUP_SIZE))[:, 0]
    return (members / noise[:, :GROUP_SIZE]).argmax(1, keepdim=True).add(group, alpha=GROUP_SIZE)
