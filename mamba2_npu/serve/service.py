"""The served model, and what both completion endpoints ask of its engine."""

import copy
import hashlib
import secrets
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..chat.encoder import ChatEncoder
from ..engine import Engine, Request
from ..engine.arguments import checked_tokens
from ..engine.params import ContextLengthError, MaxLength, SamplingParams, token_limit
from ..hf.tokenizers.streaming import token_stream
from ..hf.tokenizers.tokenizer import stop_strings, stop_token_ids, turn_off_word_cache
from .admission import OVERFLOW, Places
from .errors import ApiError
from .fields import MAX_CHOICES, CommonFields
from .health import Health
from .limits import Limits
from .logprobs import LogprobFormatter
from .metrics import Metrics

MAX_LOGPROBS = 2_000_000  # in one response
_CHARACTERS_PER_COUNT = 2**15


@dataclass(frozen=True)
class Stops:
    tokens: Sequence[int]
    strings: Sequence[str]


class Service:
    """Owns the engine. `engine_options` go to `Engine`.

    thinking, reasoning_budget: the operator's, for a chat request that says nothing of them.
    adapters: as `Engine` takes them. tokenizers: of the adapters that have a chat template of their own.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: Any,
        name: str,
        limits: Limits,
        max_batch: int,
        thinking: bool | None = None,
        reasoning_budget: int | None = None,
        adapters: Mapping[str, str] | None = None,
        tokenizers: Mapping[str, PreTrainedTokenizerBase] | None = None,
        **engine_options: Any,
    ) -> None:
        self.thinking, self.reasoning_budget, self.names, self._key = (
            thinking,
            reasoning_budget,
            [name, *(adapters or {})],
            0,
        )
        self._adapter: str | None = None
        self.name, self.tokenizer, self.limits, self.created = name, tokenizer, limits, int(time.time())
        turn_off_word_cache(tokenizer)  # or memory would grow with every new prompt
        self.template = ChatEncoder(tokenizer) if tokenizer.chat_template else None
        self._templates = {adapter: ChatEncoder(own) for adapter, own in (tokenizers or {}).items()}
        for template in self._templates.values():
            turn_off_word_cache(template.tokenizer)
        self.logprobs = LogprobFormatter(tokenizer)
        self._model, self._config = model, model.generation_config
        SamplingParams(self._config)  # refuses a config that would fail every request
        # A choice passes through the engine's queue even when a slot is free, so the limit is kept here, on the sum.
        self.capacity = max_batch + limits.max_queue
        self._places, queue = Places(self.capacity), OVERFLOW * self.capacity + 1  # one is for the health check
        self.engine = Engine(
            model,
            tokenizer=tokenizer,
            adapters=adapters,
            frozen=True,
            max_batch=max_batch,
            max_queue=queue,
            **engine_options,
        )
        self.metrics, self.health = Metrics(self.engine), Health(self.engine)
        try:
            self.max_length = limits.length_within(self.engine.max_length)
        except BaseException:
            self.engine.close(cancel=True)
            raise

    def check_model(self, name: str | None) -> None:
        if name not in (None, *self.names):
            names = ", ".join(map(repr, self.names))
            raise ApiError(
                404, f"this server has only the model{'s' * (len(self.names) > 1)} {names}", "model", "model_not_found"
            )

    def for_request(self, name: str | None, key: int) -> "Service":
        """The service as a request sees it, which names this model and has the API key of this number."""
        self.check_model(name)
        view = copy.copy(self)
        view._key, view._adapter = key, None if name == self.name else name
        if name in self._templates:
            view.template, view.tokenizer = self._templates[name], self._templates[name].tokenizer
        return view

    def stops(self, fields: CommonFields, tokens: Collection[int] = ()) -> Stops:
        own = [] if fields.ignore_eos else stop_token_ids(self._model, self.tokenizer, tokens)
        return Stops([*own, *fields.stop_token_ids], stop_strings(self._config, fields.stop))

    def checked_ids(self, ids: list[int]) -> list[int]:
        return checked_tokens("prompt", ids, self._model.config.vocab_size).tolist()

    def _too_long(self, length: str, param: str) -> ApiError:
        message = f"this model's maximum context length is {self.max_length} tokens, but the request needs {length}"
        return ApiError(400, message, param, "context_length_exceeded")

    def check_length(self, text: str, param: str) -> None:
        """Refuses a text that is far too long, without the time and memory that tokenizing all of it would take."""
        if len(text) > max(_CHARACTERS_PER_COUNT, 8 * self.max_length):
            chunks = (text[at : at + _CHARACTERS_PER_COUNT] for at in range(0, len(text), _CHARACTERS_PER_COUNT))
            if next(islice(token_stream(self.tokenizer, chunks), self.max_length, None), None) is not None:
                raise self._too_long("more for its prompt alone", param)

    def new_token_limit(self, prompt_length: int, given: int | None, default: int, param: str) -> int:
        try:
            return token_limit(self._config, prompt_length, given, default, MaxLength(self.max_length, "--max-length"))
        except ContextLengthError:  # clients look for OpenAI's wording
            answer = "at least 1" if given is None else given
            raise self._too_long(f"{prompt_length} for its prompt and {answer} for the answer", param) from None

    def check_choices(self, count: int) -> None:
        if count > (most := min(MAX_CHOICES, self.capacity)):
            raise ApiError(400, f"the request asks for {count} choices in all; the limit is {most}", "n")

    def _sampling(self, fields: CommonFields) -> dict[str, Any]:
        temperature = fields.temperature
        if temperature is None and not self._config.do_sample:
            temperature = 1.0  # OpenAI's default, where the engine's would be greedy
        return {
            "temperature": 0.0 if fields.top_p == 0 else temperature,  # only the likeliest token is left
            "min_new_tokens": fields.min_tokens,
            "top_p": fields.top_p or None,
            "top_k": 0 if fields.top_k == -1 else fields.top_k,
            "logit_bias": {int(token): bias for token, bias in fields.logit_bias.items()}
            if fields.logit_bias
            else None,
            **fields.model_dump(include={"min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}),
        }

    def submit(
        self,
        fields: CommonFields,
        prompts: list[tuple[list[int], int]],
        stops: Stops,
        per_choice: Callable[[], dict[str, Any]] = dict,
        **options: Any,
    ) -> list[Request]:
        """`fields.n` requests for each prompt and its token limit. Either all are queued, or none is.

        per_choice: makes the options that have a state, which each request needs for itself.
        """
        if (fields.min_tokens or 0) > (limit := min(limit for _, limit in prompts)):
            raise ApiError(400, f"min_tokens is {fields.min_tokens}, but the answer's limit is {limit}", "min_tokens")
        if (top := options["logprobs"]) is not None:
            scored = sum(limit + len(ids) * (options.get("prompt_logprobs") is not None) for ids, limit in prompts)
            if (count := fields.n * scored * (top + 1)) > MAX_LOGPROBS:
                raise ApiError(
                    400, f"the request asks for {count:,} logprobs; the limit is {MAX_LOGPROBS:,}", "logprobs"
                )
        options |= self._sampling(fields) | {"stop_tokens": stops.tokens, "stop_strings": stops.strings, "block": False}
        # Hashed once, since a label may be as long as the body and there may be many choices.
        options["cache_salt"] = hashlib.sha256(ascii([self._key, *fields.cache_labels()]).encode()).hexdigest()
        options["adapter"] = self._adapter
        options["owner"] = self._key, fields.safety_identifier or fields.user, object()
        with self._places.taken(self._key, fields.n * len(prompts)) as requests:
            for ids, limit in prompts:
                first_seed = secrets.randbits(62) if fields.seed is None else fields.seed % 2**64
                for seed in range(first_seed, first_seed + fields.n):
                    own: dict[str, Any] = self.metrics.callbacks() | per_choice() | {"seed": seed}
                    requests.append(self.engine.submit(ids, max_new_tokens=limit, **own, **options))
        return requests
