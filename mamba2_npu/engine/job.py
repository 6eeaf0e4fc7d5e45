"""A request, as the worker sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ..hf.tokenizers.streaming import Detokenizer
from .arguments import TokenIds
from .params import SamplingParams
from .request import Request
from .sampling import Sampler


@dataclass(eq=False)
class Job:
    request: Request
    prompt: TokenIds
    max_new_tokens: int
    params: SamplingParams
    sampler: Sampler
    on_token: Callable[[int], object] | None
    text: Detokenizer | None  # watches for the stop strings

    slot: int = -1
    started: bool = False
    position: int = 0  # how many tokens of the prompt and the answer its slot has seen
    generated: list[int] = field(default_factory=list)
    cache_epoch: int = -1
    # Prompt positions where a chunk ends and the state is cached, because another prompt diverges there or may do so.
    forks: set[int] = field(default_factory=set)
    likely_forks: set[int] = field(default_factory=set)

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

    def next_chunk(self, limit: int) -> TokenIds:
        stops = [stop for stop in self.forks | self.likely_forks if stop > self.position]
        return self.prompt[self.position : min([self.position + limit, *stops])]
