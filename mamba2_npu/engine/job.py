"""A request, as the worker sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from .arguments import TokenIds
from .request import Request
from .sampling import Sampler


@dataclass(eq=False)
class Job:
    request: Request
    prompt: TokenIds
    max_new_tokens: int
    stop_tokens: frozenset[int]
    sampler: Sampler
    on_token: Callable[[int], object] | None

    slot: int = -1
    started: bool = False  # its slot holds the state after prompt[:position]
    position: int = 0
    generated: list[int] = field(default_factory=list)
    cache_epoch: int = -1
    # Prompt positions where a piece ends and the state is cached: another prompt parts from this one there, or may.
    forks: set[int] = field(default_factory=set)
    guesses: set[int] = field(default_factory=set)

    @property
    def reading(self) -> bool:
        return self.started and self.position < len(self.prompt)

    def next_piece(self, limit: int) -> TokenIds:
        stops = [stop for stop in self.forks | self.guesses if stop > self.position]
        return self.prompt[self.position : min([self.position + limit, *stops])]
