"""How likely the model found a token, and the likeliest ones in its place."""

import math
from dataclasses import dataclass

from torch import Tensor

from ..backends.precision import state_dtype
from ..backends.transfer import download


@dataclass(frozen=True, slots=True)
class Logprobs:
    """Natural logarithms from the model's own distribution, before penalties, biases and the temperature."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, in that order


class Scores:
    """The logprobs of tokens [T] under logits [T, V]. They reach the host by its next wait for the device."""

    def __init__(self, logits: Tensor, tokens: Tensor, top: int) -> None:
        scores = logits.log_softmax(-1, dtype=state_dtype(logits))
        chosen = scores.gather(1, tokens.clamp(min=0)[:, None])[:, 0]  # a row may have no token
        self._chosen = download(chosen)
        self._top = [download(each) for each in scores.topk(top)] if top else []

    def logprobs(self, row: int, token: int) -> Logprobs:
        if math.isnan(logprob := self._chosen[row].item()):
            raise FloatingPointError("the logits are not finite, so they give no logprobs")
        values, ids = [each[row].tolist() for each in self._top] or ([], [])
        return Logprobs(token, logprob, dict(zip(ids, values, strict=True)))
