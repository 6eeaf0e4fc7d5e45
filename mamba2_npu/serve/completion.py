"""The answer to a request in progress, as one JSON object or as a stream of chunks."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol
from uuid import uuid4

from ..engine import Request
from .errors import ApiError
from .fields import CommonFields

Json = dict[str, Any]


class Event(NamedTuple):
    data: Json | str
    name: str | None = None


class Choice(ABC):
    """One of a response's choices. Each method gives the fields that follow its `index`."""

    def __init__(self, request: Request) -> None:
        self.request = request

    @property
    def reasoning_tokens(self) -> int:
        return 0

    @abstractmethod
    def start(self) -> Json | None:
        """The chunk before the first token's, if any. The prompt has been prefilled."""

    @abstractmethod
    def add(self, token: int) -> Json | None:
        """The chunk for a new token, if it shows anything."""

    @abstractmethod
    def finish(self) -> list[Json]:
        """The remaining chunks, of which the last has the finish reason."""

    @abstractmethod
    def whole(self) -> Json:
        """All of a request that has ended, in place of the other three."""


class Reply(Protocol):
    """What is sent for a request. Each method but `whole` gives the events of a stream, of which it may have none."""

    choices: Sequence[Choice]
    stream: bool

    def whole(self) -> Json: ...

    def opening(self) -> list[Event]: ...

    def events(self, index: int, chunk: Json) -> list[Event]: ...

    def closing(self) -> list[Event]: ...

    def failure(self, error: ApiError) -> list[Event]: ...


class Completion:
    """kinds: the `object` of a whole response, and of a chunk."""

    def __init__(
        self, fields: CommonFields, model: str, kinds: tuple[str, str], choices: Sequence[Choice], prompt_tokens: int
    ) -> None:
        self.choices, self.stream = choices, fields.stream
        self._streams_usage = bool(fields.stream_options and fields.stream_options.include_usage)
        self._n, self._prompt_tokens = fields.n, prompt_tokens
        prefix = "chatcmpl" if kinds[0].startswith("chat") else "cmpl"
        self._head = {"id": f"{prefix}-{uuid4().hex}", "object": kinds[fields.stream], "created": int(time.time())}
        self._head["model"] = fields.model or model

    def opening(self) -> list[Event]:
        return []

    def events(self, index: int, chunk: Json) -> list[Event]:
        choice = {"index": index, "logprobs": None, "finish_reason": None} | chunk
        return [Event(self._head | {"choices": [choice]} | ({"usage": None} if self._streams_usage else {}))]

    def closing(self) -> list[Event]:
        usage = [Event(self._head | {"choices": [], "usage": self.usage()})] if self._streams_usage else []
        return [*usage, Event("[DONE]")]

    def failure(self, error: ApiError) -> list[Event]:
        return [Event(error.body())]

    def whole(self) -> Json:
        choices = [{"index": index, "logprobs": None} | choice.whole() for index, choice in enumerate(self.choices)]
        return self._head | {"choices": choices, "usage": self.usage()}

    def usage(self) -> Json:
        """A prompt counts once, however many choices it has. It was cached only as far as it was for all of them."""
        new = sum(len(choice.request.tokens) for choice in self.choices)
        cached = [choice.request.cached_tokens for choice in self.choices]
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": new,
            "total_tokens": self._prompt_tokens + new,
            "completion_tokens_details": {"reasoning_tokens": sum(choice.reasoning_tokens for choice in self.choices)},
            "prompt_tokens_details": {
                "cached_tokens": sum(min(cached[at : at + self._n]) for at in range(0, len(cached), self._n))
            },
        }
