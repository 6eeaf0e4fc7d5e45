"""Logits processors, in transformers' form: (input_ids [1, T], scores [1, V]) -> scores."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from .arguments import checked_integer, checked_number

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]

# transformers' own that need only one setting, with its neutral value, in the order that it runs them.
# The first kind only add to the scores, by amounts that follow from the text.
BEFORE_TEMPERATURE = {
    "sequence_bias": ("SequenceBiasLogitsProcessor", None),
    "no_repeat_ngram_size": ("NoRepeatNGramLogitsProcessor", 0),
    "bad_words_ids": ("NoBadWordsLogitsProcessor", None),
}
AFTER_MIN_P = {
    "typical_p": ("TypicalLogitsWarper", 1),
    "epsilon_cutoff": ("EpsilonLogitsWarper", 0),
    "eta_cutoff": ("EtaLogitsWarper", 0),
}
_LARGEST = torch.finfo(torch.float32).max


def stock_processors(
    table: dict[str, tuple[str, Any]], settings: Mapping[str, Any], stop_tokens: list[int] | None = None
) -> list[Any]:
    arguments = {"bad_words_ids": [stop_tokens]}
    return [
        getattr(transformers, name)(settings[key], *arguments.get(key, []))
        for key, (name, neutral) in table.items()
        if settings.get(key) and settings[key] != neutral
    ]


class LogitBias:
    def __init__(self, biases: Mapping[int, float], vocab_size: int) -> None:
        if not isinstance(biases, Mapping):
            raise TypeError(f"logit_bias is of type {type(biases).__name__}; expected a dict from token ids to numbers")
        self.tokens = np.array([checked_integer("a key of logit_bias", key, 0, vocab_size - 1) for key in biases])
        self.amounts = np.array(
            [
                value if value == -np.inf else checked_number(f"logit_bias[{key}]", value, -_LARGEST, _LARGEST)
                for key, value in biases.items()
            ]
        )


def call_processor(processor: LogitsProcessor, input_ids: Tensor, logits: Tensor) -> Tensor:
    """logits [V] -> [V]. The processor gets a copy, since many write to their argument."""
    scores = processor(input_ids, logits[None].clone())
    if not isinstance(scores, Tensor):
        raise TypeError(f"logits_processor returned {type(scores).__name__}; expected the scores, as a tensor")
    if scores.shape != (1, len(logits)):
        raise ValueError(f"logits_processor returned the shape {list(scores.shape)}; expected [1, {len(logits)}]")
    return scores[0].detach().to(logits)
