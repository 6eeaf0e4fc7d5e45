"""A request's settings: the caller's, else the generation config's, else ours. They are checked here and only here."""

from collections.abc import Callable, Collection, Mapping, Set
from typing import NamedTuple, TypeVar

from transformers import GenerationConfig

from .arguments import ANY_VOCABULARY, checked_integer, checked_number, checked_strings, checked_tokens
from .processors import AFTER_MIN_P, BEFORE_TEMPERATURE, LogitBias, LogitsProcessor, stock_processors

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

T = TypeVar("T")


def _first(*values: T | None) -> T:
    return next(value for value in values if value is not None)


class SamplingParams:
    """The settings of `Engine.submit` that do not depend on the prompt.

    eos_token_id: the model's own, for a `config` that has none.
    """

    def __init__(
        self,
        config: GenerationConfig,
        vocab_size: int = ANY_VOCABULARY,
        eos_token_id: int | Collection[int] | None = None,
        *,
        stop_tokens: Collection[int] | None = None,
        stop_strings: str | Collection[str] | None = None,
        stop_when: Callable[[int], bool] | None = None,
        min_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        logits_processor: LogitsProcessor | None = None,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
    ) -> None:
        for key, neutral in _UNSUPPORTED.items():
            if (value := getattr(config, key, None)) not in (None, neutral):
                raise ValueError(
                    f"the model's generation_config has {key}={value!r}, which only transformers' generate supports; "
                    "give another generation_config, or --no-generation-config in a command"
                )

        if stop_tokens is None:
            eos = _first(config.eos_token_id, eos_token_id, ())
            self.stop_tokens = frozenset(each for each in ([eos] if isinstance(eos, int) else eos) if each < vocab_size)
        else:
            listed = list(stop_tokens) if isinstance(stop_tokens, Set) else stop_tokens
            self.stop_tokens = frozenset(checked_tokens("stop_tokens", listed, vocab_size).tolist())
        self.stop_strings = checked_strings("stop_strings", _first(stop_strings, config.stop_strings, ()))
        if stop_when is not None and not callable(stop_when):
            raise TypeError(f"stop_when is {stop_when!r}; expected a function that takes a token id")
        self.stop_when = stop_when
        self.min_new_tokens: int | None = (
            config.min_new_tokens if min_new_tokens is None else checked_integer("min_new_tokens", min_new_tokens, 0)
        )
        self.min_length: int = config.min_length or 0

        self.top_k = checked_integer("top_k", _first(top_k, config.top_k, 0), 0)
        self.top_p = checked_number("top_p", _first(top_p, config.top_p, 1.0))
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p is {self.top_p}; expected more than 0 and at most 1")
        samples = config.do_sample or top_k or top_p not in (None, 1) or min_p
        default_temperature = _first(config.temperature, 1.0) if samples else 0.0
        self.temperature = checked_number("temperature", _first(temperature, default_temperature))
        self.greedy = self.temperature == 0 or self.top_k == 1
        self.seed = None if seed is None else checked_integer("seed", seed, 0)

        settings = {key: getattr(config, key, None) for key in BEFORE_TEMPERATURE | AFTER_MIN_P}
        self.min_p = checked_number("min_p", _first(min_p, config.min_p, 0), 0, 1)
        repetition_penalty = _first(repetition_penalty, config.repetition_penalty, 1)
        self.repetition_penalty = checked_number("repetition_penalty", repetition_penalty)
        if not repetition_penalty:
            raise ValueError("repetition_penalty is 0; expected more than 0, where 1 means none")
        self.processors = stock_processors(BEFORE_TEMPERATURE, settings, list(self.stop_tokens) or None)
        self.filters = stock_processors(AFTER_MIN_P, settings)
        self.presence_penalty, self.frequency_penalty = (
            checked_number(name, _first(value, getattr(config, name, None), 0), -_MOST_PENALTY, _MOST_PENALTY)
            for name, value in (("presence_penalty", presence_penalty), ("frequency_penalty", frequency_penalty))
        )
        self.logit_bias = None if logit_bias is None else LogitBias(logit_bias, vocab_size)
        self.suppress_tokens: list[int] = config.suppress_tokens or []
        self.begin_suppress_tokens: list[int] = config.begin_suppress_tokens or []
        if logits_processor is not None and not callable(logits_processor):
            raise TypeError(f"logits_processor is {logits_processor!r}; expected a function of input_ids and scores")
        self.logits_processor = logits_processor

        self.logprobs, self.prompt_logprobs = (
            None if count is None else checked_integer(name, count, 0, vocab_size)
            for name, count in (("logprobs", logprobs), ("prompt_logprobs", prompt_logprobs))
        )


class MaxLength(NamedTuple):
    """The most tokens that a prompt and its answer can have together, and the name of what sets that."""

    tokens: int
    cause: str


class ContextLengthError(ValueError):
    """A prompt and its answer do not fit in the `MaxLength`."""


def token_limit(
    config: GenerationConfig, prompt_length: int, given: int | None, default: int, max_length: MaxLength | None
) -> int:
    """The most new tokens: `given`, else what the generation_config allows, else `default`.

    A default is cut to what fits; a limit that the caller gave is obeyed or refused.
    """
    has_room = max_length is None or prompt_length < max_length.tokens
    if given is None and config.max_new_tokens is None and config.max_length is not None and has_room:
        if config.max_length <= prompt_length:
            raise ValueError(
                f"the prompt has {prompt_length} tokens, and the model's generation_config has "
                f"max_length={config.max_length}; give max_new_tokens"
            )
        default = config.max_length - prompt_length
    limit = checked_integer("max_new_tokens", _first(given, config.max_new_tokens, default), 0)
    if max_length is None or prompt_length + limit <= max_length.tokens:
        return limit
    if given is None and has_room:
        return max_length.tokens - prompt_length
    raise ContextLengthError(
        f"the prompt has {prompt_length} tokens and max_new_tokens is {limit}; expected at most {max_length.tokens} "
        f"together, the limit of {max_length.cause}"
    )
