"""The choice of each request's next token, from the caller's settings and the model's `generation_config`."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends.precision import cast, state_dtype
from .arguments import TokenIds, checked_integer, checked_number
from .grammar import Grammar
from .processors import (
    AFTER_TOP_P,
    BEFORE_TEMPERATURE,
    LogitBias,
    LogitsProcessor,
    call_processor,
    penalized,
    stock_processors,
)

# Settings of a generation_config that would change the answer and are not implemented, with their neutral values.
_UNSUPPORTED = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "penalty_alpha": 0,
    "remove_invalid_values": False,
    "token_healing": False,
    **dict.fromkeys(("constraints", "dola_layers", "exponential_decay_length_penalty", "force_words_ids")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "max_time", "top_h")),
    "watermarking_config": None,
}
_MOST_PENALTY = 100.0
_FLOAT = torch.finfo(torch.float32)


def _first(*values: Any) -> Any:
    return next(value for value in values if value is not None)


class Sampler:
    """One request's settings and its own random stream, which is the same on every device.

    A setting that is None comes from `config`, a transformers `GenerationConfig`, as do the logits processors.
    """

    def __init__(
        self,
        config: Any,
        prompt: TokenIds,
        stop_tokens: Collection[int] = (),
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        *,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        logit_bias: LogitBias | None = None,
        logits_processor: LogitsProcessor | None = None,
        grammar: Grammar | None = None,
    ) -> None:
        for key, neutral in _UNSUPPORTED.items():
            if (value := getattr(config, key, None)) not in (None, neutral):
                raise ValueError(
                    f"the model's generation_config has {key}={value!r}, which only transformers' generate supports; "
                    "give another generation_config, or --no-generation-config in a command"
                )
        self.top_k = checked_integer("top_k", _first(top_k, config.top_k, 0), 0)
        self.top_p = checked_number("top_p", _first(top_p, config.top_p, 1.0))
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p is {self.top_p}; expected more than 0 and at most 1")
        samples = config.do_sample or top_k or top_p not in (None, 1) or min_p
        default_temperature = _first(config.temperature, 1.0) if samples else 0.0
        self.temperature = checked_number("temperature", _first(temperature, default_temperature))
        if seed is not None:
            seed = checked_integer("seed", seed, 0)
        self.greedy = self.temperature == 0 or self.top_k == 1

        settings = {key: getattr(config, key, None) for key in BEFORE_TEMPERATURE | AFTER_TOP_P}
        settings["min_p"] = checked_number("min_p", _first(min_p, config.min_p, 0), 0, 1)
        repetition_penalty = _first(repetition_penalty, config.repetition_penalty, 1)
        settings["repetition_penalty"] = checked_number("repetition_penalty", repetition_penalty)
        if not repetition_penalty:
            raise ValueError("repetition_penalty is 0; expected more than 0, where 1 means none")
        self._presence, self._frequency = (
            checked_number(name, _first(value, getattr(config, name, None), 0), -_MOST_PENALTY, _MOST_PENALTY)
            for name, value in (("presence_penalty", presence_penalty), ("frequency_penalty", frequency_penalty))
        )
        if logits_processor is not None and not callable(logits_processor):
            raise TypeError(f"logits_processor is {logits_processor!r}; expected a function of input_ids and scores")

        self._prompt, self._stop_tokens = prompt, list(stop_tokens)
        self._processors = stock_processors(BEFORE_TEMPERATURE, settings, self._stop_tokens or None)
        self._filters = stock_processors(AFTER_TOP_P, settings)
        self._bias, self._own_processor, self.grammar = logit_bias, logits_processor, grammar
        self._fewest_new_tokens = _first(config.min_new_tokens, (config.min_length or 0) - len(prompt))
        self._suppressed, self._suppressed_first = config.suppress_tokens or [], config.begin_suppress_tokens or []
        if not self.greedy:
            self._random = np.random.default_rng(int(torch.randint(2**62, (), device="cpu")) if seed is None else seed)

    def process(self, logits: Tensor, generated: Sequence[int]) -> Tensor:
        """logits [V] -> at least fp32, after the penalties, biases and bans. `logits` is left unchanged."""
        logits = cast(logits, state_dtype(logits))
        if self._processors or self._own_processor is not None:
            text = torch.from_numpy(np.append(self._prompt, generated).astype(np.int64))[None].to(logits.device)
        for processor in self._processors:
            logits = processor(text, logits[None])[0]
        if generated and (self._presence or self._frequency):
            logits = penalized(logits, generated, self._presence, self._frequency)
        if self._bias is not None:
            logits = self._bias(logits)
        banned = [*self._suppressed, *(() if generated else self._suppressed_first)]
        banned += self._stop_tokens if len(generated) < self._fewest_new_tokens else []
        if banned := [token for token in banned if token < len(logits)]:
            logits = logits.index_fill(0, torch.tensor(banned, device=logits.device), -math.inf)
        if self._own_processor is not None:
            logits = call_processor(self._own_processor, text, logits)
        return logits if self.grammar is None else self.grammar.mask(logits)  # last, so that nothing can undo it

    def draw(self, logits: Tensor) -> Tensor:
        """logits [V] -> a token, on their device. Tokens that tie with the last one kept are kept too."""
        logits = logits.float()
        # Rounded to 0 or to infinity, the temperature would give NaN for the likeliest token or for a banned one.
        scores = (logits - logits.max()) / min(max(self.temperature, _FLOAT.tiny), _FLOAT.max)
        if 0 < self.top_k < len(scores):
            scores = scores.masked_fill(scores < scores.topk(self.top_k).values[-1], -math.inf)
        if self.top_p < 1:
            weights = scores.exp()
            total = weights.sum()
            # The lighter tokens, which are most of them, cannot add up to the share that is cut: no need to sort them.
            descending = weights[weights >= (1 - self.top_p) * total / len(weights)].sort(descending=True).values
            last = (descending[:-1].cumsum(0) < self.top_p * total).sum()
            scores = scores.masked_fill(weights < descending[last], -math.inf)
        for keep_likely in self._filters:
            scores = keep_likely(None, scores[None])[0]
        # Gumbel-max. One draw against the cumulative sum would be cheaper, but then the rounding of every other
        # token's logit, which varies with the batch, could move the choice.
        noise = torch.from_numpy(self._random.standard_exponential(len(scores))).float().log()
        return (scores - noise.to(scores.device)).argmax()


def next_tokens(logits: Tensor, samplers: Sequence[Sampler], generated: Sequence[Sequence[int]]) -> list[int | None]:
    """logits [B, V] -> a token for each row, or None where the row's logits are not finite."""
    rows = [sampler.process(row, tokens) for sampler, row, tokens in zip(samplers, logits, generated, strict=True)]
    return choose_tokens(rows, samplers)


def choose_tokens(
    rows: Sequence[Tensor],
    samplers: Sequence[Sampler],
    drawing: Callable[[int], AbstractContextManager[Any]] = nullcontext,
) -> list[int | None]:
    """`next_tokens`, from the logits [V] that each sampler has processed. Each draw runs inside `drawing(row)`."""
    tokens, drawn = _likeliest(rows), {}
    for row, sampler in enumerate(samplers):
        if tokens[row] is not None and not sampler.greedy:
            with drawing(row):
                drawn[row] = sampler.draw(rows[row])
    if drawn:  # read together, since each read waits for the device
        for row, token in zip(drawn, torch.stack(list(drawn.values())).tolist(), strict=True):
            tokens[row] = token
    return tokens


def _likeliest(rows: Sequence[Tensor]) -> list[int | None]:
    if rows[0].is_cpu:  # NumPy's argmax is vectorised, and torch's is not. Both stop at a NaN.
        arrays = [row.detach().numpy() for row in rows]
        tokens = [int(array.argmax()) for array in arrays]
        highest = [array[token] for array, token in zip(arrays, tokens, strict=True)]
    else:
        highest, tokens = (each.tolist() for each in torch.stack(list(rows)).max(dim=-1))
    return [token if math.isfinite(value) else None for token, value in zip(tokens, highest, strict=True)]


def token_limit(config: Any, prompt_length: int, given: int | None, default: int) -> int:
    """The most new tokens: `given`, else what the generation_config allows, else `default`."""
    if given is None and config.max_new_tokens is None and config.max_length is not None:
        if config.max_length <= prompt_length:
            raise ValueError(
                f"the prompt has {prompt_length} tokens, and the model's generation_config has "
                f"max_length={config.max_length}; give max_new_tokens"
            )
        return config.max_length - prompt_length
    return checked_integer("max_new_tokens", _first(given, config.max_new_tokens, default), 0)
