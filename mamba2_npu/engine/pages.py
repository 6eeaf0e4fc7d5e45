"""Who holds which pages of keys and values, and how many the running requests may take."""

import heapq
import threading
import weakref
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from ..decoder.cache import PAGE_SIZE, Cache

_SPARE_SHARE = 16  # long prompts leave one page in this many to short ones


class PagePool:
    """Counts the references to each page of `cache`. Only the worker allocates; any thread may release."""

    def __init__(self, cache: Cache) -> None:
        self.page_bytes = cache.page_bytes
        self.most = 0  # how many pages may be in use at once; each kind of holder adds its share
        self._cache = weakref.proxy(cache)  # the tensors go with the runner, though a closed engine keeps the counts
        self._references: list[int] = []
        self._free: list[int] = []  # a heap: the lowest go first, so memory that was never needed is never touched
        self._lock = threading.Lock()

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // PAGE_SIZE) if self.page_bytes else 0

    def allocate(self) -> int:
        with self._lock:
            if not self._free:
                self._cache.reserve(len(self._references) + 1, self.most)
                self._free.append(len(self._references))
                self._references.append(0)
            page = heapq.heappop(self._free)
            self._references[page] = 1
            return page

    def copy(self, source: int, target: int) -> None:
        self._cache.copy_page(source, target)

    def retain(self, pages: Iterable[int]) -> None:
        with self._lock:
            for page in pages:
                self._references[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        with self._lock:
            for page in pages:
                self._references[page] -= 1
                if not self._references[page]:
                    heapq.heappush(self._free, page)


@dataclass
class Claim:
    """One sequence's part of the budget, in pages."""

    granted: int
    limit: int  # the most that it may come to need
    block_table: list[int] = field(default_factory=list)


class BlockTables:
    """Gives each sequence, by its number, pages as it grows, within `max_bytes`.

    Most answers end long before their token limit, so reserving that much would leave slots empty. Pages are instead
    granted only while there is still an order in which all sequences can reach their limits (the banker's algorithm).
    A sequence that is refused waits for others to end, and none is ever dropped. A page that several sequences share
    counts for each, so that what one gives back does not depend on the others.
    """

    def __init__(self, pool: PagePool, max_bytes: int, max_batch: int, max_positions: int | None) -> None:
        if max_bytes < pool.page_bytes:
            raise ValueError(
                f"kv_cache_bytes is {max_bytes}; expected at least {pool.page_bytes}, for a page of {PAGE_SIZE} tokens"
            )
        self._pool = pool
        self._max_pages = max_bytes // pool.page_bytes if pool.page_bytes else 0
        self.max_tokens = self._max_pages * PAGE_SIZE or None
        if max_positions is not None:
            self._max_pages = min(self._max_pages, max_batch * pool.pages_for(max_positions))
        pool.most += self._max_pages
        self.claims: dict[int, Claim] = {}
        self.bytes = 0

    def would_grant(self, sequence: int, tokens: int, most_tokens: int, without: Collection[int] = ()) -> bool:
        """Whether a sequence, new or not, may have room for `tokens`, if the sequences `without` were gone."""
        granted, claim = self._pool.pages_for(tokens), self.claims.get(sequence)
        if granted <= (0 if claim is None else claim.granted):
            return True
        if claim is None and granted > (spare := self._max_pages // _SPARE_SHARE):
            held = sum(each.granted for at, each in self.claims.items() if at not in without)
            if held and held + granted + spare > self._max_pages:
                return False
        return self._is_safe(sequence, granted, self._pool.pages_for(most_tokens), without)

    def _is_safe(self, sequence: int, granted: int, limit: int, without: Collection[int] = ()) -> bool:
        staying = (each for at, each in self.claims.items() if at != sequence and at not in without)
        others = [(each.limit - each.granted, each.granted) for each in staying]
        claims = sorted([*others, (limit - granted, granted)])
        free = self._max_pages - sum(held for _, held in claims)
        for needed, held in claims:
            if needed > free:
                return False
            free += held
        return True

    def admit(self, sequence: int, prompt_length: int, most_tokens: int) -> bool:
        """Set aside room for a prompt, if the budget has it."""
        if not self.would_grant(sequence, prompt_length, most_tokens):
            return False
        self.claims[sequence] = claim = Claim(self._pool.pages_for(prompt_length), self._pool.pages_for(most_tokens))
        self.bytes += claim.granted * self._pool.page_bytes
        return True

    def start(self, sequence: int, prefix: Sequence[int] = (), length: int = 0) -> None:
        """Give an admitted sequence its pages. Its first `length` tokens are those in the pages `prefix`."""
        claim, full = self.claims[sequence], length // PAGE_SIZE
        claim.block_table += prefix[:full]
        self._pool.retain(claim.block_table)
        while len(claim.block_table) < claim.granted:
            claim.block_table.append(self._pool.allocate())
        if len(prefix) > full:  # the rest of that page belongs to the sequence that began it
            self._pool.copy(prefix[full], claim.block_table[full])

    def make_room(self, sequence: int, length: int) -> bool:
        """Whether the sequence has room for a token after its `length`, with a new page if it must and may have one."""
        claim = self.claims[sequence]
        if length < claim.granted * PAGE_SIZE or not self._pool.page_bytes:
            return True
        if not self._is_safe(sequence, claim.granted + 1, claim.limit):
            return False
        claim.block_table.append(self._pool.allocate())
        claim.granted += 1
        self.bytes += self._pool.page_bytes
        return True

    def pages(self, sequence: int, length: int) -> list[int]:
        """The pages of the sequence's first `length` tokens."""
        return self.claims[sequence].block_table[: self._pool.pages_for(length)]

    def release(self, sequence: int) -> None:
        if (claim := self.claims.pop(sequence, None)) is not None:
            self._pool.release(claim.block_table)
            self.bytes -= claim.granted * self._pool.page_bytes
