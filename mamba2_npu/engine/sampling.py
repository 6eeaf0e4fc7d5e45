"""The choice of each request's next token."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .arguments import checked_integer, checked_number


class Sampler:
    """One request's settings and its own random stream, which is the same on every device."""

    def __init__(self, temperature: float | None, top_k: int, top_p: float, seed: int | None) -> None:
        self.top_k = checked_integer("top_k", top_k, 0)
        self.top_p = checked_number("top_p", top_p)
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p is {top_p}; expected more than 0 and at most 1")
        if temperature is None:
            temperature = 1.0 if self.top_k or self.top_p < 1 else 0.0
        self.temperature = checked_number("temperature", temperature)
        if seed is not None:
            seed = checked_integer("seed", seed, 0)
        self.greedy = self.temperature == 0 or self.top_k == 1
        if not self.greedy:
            self._random = np.random.default_rng(int(torch.randint(2**62, (), device="cpu")) if seed is None else seed)

    def draw(self, logits: NDArray[np.float32]) -> int:
        """logits: [V], with a finite maximum. Tokens that tie with the last one kept are kept too."""
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits.max()) / self.temperature)
        if 0 < self.top_k < len(weights):
            weights *= weights >= np.partition(weights, -self.top_k)[-self.top_k]
        if self.top_p < 1:
            total = weights.sum()
            # Lighter tokens, which are most of them, cannot add up to the share that is cut: no need to sort those.
            descending = np.sort(weights[weights >= (1 - self.top_p) * total / len(weights)])[::-1]
            weights *= weights >= descending[descending[:-1].cumsum().searchsorted(self.top_p * total)]
        # A race between the tokens. One draw against their cumulative sum would be cheaper, but then the rounding
        # of every other token's logit, which varies with the batch, could move the choice.
        return int((weights / self._random.standard_exponential(len(weights))).argmax())


def next_tokens(logits: Tensor, samplers: Sequence[Sampler]) -> list[int | None]:
    """logits [B, V] -> a token for each row, or None where the row's logits are not finite."""
    highest, best = logits.max(dim=-1)
    tokens = [
        token if math.isfinite(value) else None for token, value in zip(best.tolist(), highest.tolist(), strict=True)
    ]
    if not all(sampler.greedy for sampler in samplers):
        rows = logits.cpu().float().numpy()
        for row, sampler in enumerate(samplers):
            if not sampler.greedy and tokens[row] is not None:
                tokens[row] = sampler.draw(rows[row])
    return tokens
