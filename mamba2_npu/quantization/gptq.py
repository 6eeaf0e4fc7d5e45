"""Rounding a matrix for the inputs that it really gets: GPTQ (Frantar et al., 2022).

The columns are rounded one after another, and those that remain make up for each one's error as far as the inputs are
correlated. The largest inputs go first, but the groups stay those of consecutive inputs, so the format is unchanged.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..backends.packing import to_words
from .rounding import group_scales, repeated

_BLOCK = 64
_SLAB_TOKENS = 2048
# A few tokens, such as the first, can be a thousand times as large as the median, and would drown the others.
_LARGEST_TOKEN = 4
# Correlations are damped, since other text has other ones, and more so if there are few tokens for so many inputs.
_DAMPING, _DAMPING_FOR_FEW = 0.2, 0.25


class Moments:
    """The sum of x xᵀ over a projection's inputs."""

    def __init__(self, inputs: int) -> None:
        self.total, self.tokens = torch.zeros(inputs, inputs, dtype=torch.float32, device="cpu"), 0

    def add(self, x: Tensor, weight: float = 1) -> "Moments":
        """x: [..., I]. weight: how much each of these tokens counts."""
        for slab in x.reshape(-1, x.shape[-1]).split(_SLAB_TOKENS):
            slab = slab.to("cpu", torch.float32)
            norms = slab.norm(dim=1, keepdim=True)
            slab = slab * (_LARGEST_TOKEN * norms[norms > 0].median() / norms).nan_to_num(1).clamp(max=1)
            self.total.addmm_(slab.T, slab, alpha=weight)
            self.tokens += len(slab)
        return self


@dataclass
class _Feedback:
    """How errors are passed on.

    order [I]: in which the columns are rounded, and in which the other two list them.
    shares [I, I]: how much of each earlier column's error a column takes over.
    costs [I]: of the error that a column leaves itself.
    """

    order: Tensor
    shares: Tensor
    costs: Tensor


def _feedback(moments: Moments) -> _Feedback:
    squares, inputs = moments.total.diagonal(), len(moments.total)
    order = squares.argsort(descending=True, stable=True)
    typical = squares[squares > 0].median().nan_to_num(1)
    sizes = (squares[order] + 0.01 * typical).sqrt()  # an input that was always zero may not be in other text
    correlations = moments.total[order][:, order].div_(sizes).div_(sizes[:, None])
    correlations.fill_diagonal_(1 + _DAMPING + _DAMPING_FOR_FEW * inputs / moments.tokens)
    factor = torch.linalg.cholesky(correlations.flip(0, 1)).flip(0, 1).mul_(sizes[:, None])  # upper: H = F Fᵀ
    pivots = factor.diagonal().clone()
    return _Feedback(order, factor.div_(pivots).T.contiguous(), pivots.square() / typical)


def round_for(moments: Moments, matrix: Tensor, bits: int, for_npu: bool) -> tuple[Tensor, Tensor]:
    """`round_rows` of a whole fp32 matrix [O, I], with the least error in its outputs for these inputs."""
    feedback, inputs, limit = _feedback(moments), matrix.shape[1], 2 ** (bits - 1)
    places = feedback.order.argsort()
    scales = group_scales(matrix, bits, for_npu, feedback.costs[places])
    steps = scales.float().T.contiguous()
    divisors, groups = steps.masked_fill(steps == 0, 1), (feedback.order // (inputs // len(steps))).tolist()
    errors = matrix.T[feedback.order].contiguous()  # a column is its own error until it is rounded
    integers = torch.empty_like(errors)
    for first in range(0, inputs, _BLOCK):
        shares = feedback.shares[first : first + _BLOCK]
        targets = errors[first : first + _BLOCK].addmm(shares[:, :first], errors[:first])
        for i, (target, share) in enumerate(zip(targets, shares, strict=True), first):
            target.addmv_(errors[first:i].T, share[first:i])
            torch.div(target, divisors[groups[i]], out=integers[i]).round_().clamp_(-limit, limit - 1)
            errors[i].addcmul_(integers[i], steps[groups[i]], value=-1)
    return to_words(integers[places].T, bits), repeated(scales, inputs)
