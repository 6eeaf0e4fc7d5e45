"""A request, as the worker sees it."""

import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

from torch import Tensor

from ..hf.tokenizers.streaming import Detokenizer
from .arguments import TokenIds
from .lookup import Lookup
from .params import SamplingParams
from .prefix_cache import SHARED
from .request import Request
from .sampling import Sampler

Owner = tuple[Hashable, ...]  # a path, such as a customer and then one of its users
tickets = count()


def owner_path(owner: Hashable) -> Owner:
    try:
        hash(owner)
    except TypeError:
        raise TypeError(f"owner is {owner!r}; expected a hashable value, such as a string or a tuple of them") from None
    return owner if isinstance(owner, tuple) and owner else (owner,)


@dataclass(eq=False)
class Job:
    request: Request
    prompt: TokenIds
    max_new_tokens: int
    params: SamplingParams
    sampler: Sampler
    on_token: Callable[[int], object] | None
    text: Detokenizer | None  # watches for the stop strings
    owner: Owner = (None,)
    adapter: int = 0
    partition: bytes = SHARED  # of the prefix cache

    number: int = field(default_factory=tickets.__next__)
    slot: int = -1
    turn: int = 0  # the tokens that it has run since it got the slot, or the steps that it has waited there to start
    state: Tensor | None = None  # while it is swapped out
    started: bool = False
    position: int = 0  # how many tokens of the prompt and the answer its slot has seen
    generated: list[int] = field(default_factory=list)
    lookup: Lookup | None = None
    head_states: Tensor | None = None  # [T, d], of its last tokens, which the mtp.* head has yet to see
    cache_epoch: int = -1
    # Prompt positions where a chunk ends and the state is cached, because another prompt diverges there or may do so.
    forks: set[int] = field(default_factory=set)
    likely_forks: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.branches = [self.owner[: depth + 1] for depth in range(len(self.owner))]
        self.waiting_since = self.number

    @property
    def prefilling(self) -> bool:
        return self.started and self.position < len(self.prompt)

    def advance(self, token: int) -> str | None:
        """Take the next token. Returns the finish reason if the answer ends with it."""
        self.generated.append(token)
        grammar = self.sampler.grammar
        stopped = token in self.params.stop_tokens or (grammar is not None and grammar.advance(token))
        stopped = stopped or (self.params.stop_when is not None and self.params.stop_when(token))
        is_last = stopped or len(self.generated) == self.max_new_tokens
        if self.text is not None:
            self.text.add(token)
            if is_last:
                self.text.flush()
        return "stop" if stopped or self.stop_string is not None else "length" if is_last else None

    @property
    def stop_string(self) -> str | None:
        return None if self.text is None else self.text.stop_string

    def tokens(self, start: int, end: int) -> list[int]:
        """Of the prompt and the answer together."""
        first, last = (max(each - len(self.prompt), 0) for each in (start, end))
        return [*self.prompt[start:end].tolist(), *self.generated[first:last]]

    def next_chunk(self, limit: int) -> TokenIds:
        stops = [stop for stop in self.forks | self.likely_forks if stop > self.position]
        return self.prompt[self.position : min([self.position + limit, *stops])]


def fail(jobs: Sequence[Job], error: BaseException) -> None:
    """End the jobs' requests with `error`."""
    traceback.clear_frames(error.__traceback__)  # or a request that is kept would keep the step's tensors
    # Raised again in the caller, these would end its thread or its loop without a word.
    if isinstance(error, (StopIteration, StopAsyncIteration)) or not isinstance(error, Exception):
        cause, error = error, RuntimeError(f"the request was ended by {error!r}")
        error.__cause__ = cause
    for job in jobs:
        job.request._end("error", error)


@contextmanager
def failing_only(jobs: Sequence[Job]) -> Iterator[None]:
    """A failure inside ends these jobs and no others."""
    try:
        yield
    except BaseException as error:
        fail(jobs, error)
