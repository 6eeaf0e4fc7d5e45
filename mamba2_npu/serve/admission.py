"""Which requests get into the queue, and in which order their bodies are read. A key is an API key's number."""

import asyncio
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..engine import Request
from .errors import ApiError

OVERFLOW = 2  # times the capacity: the most choices, with those that get into a full queue
_SMALL_BODY = 4096
_SMALL_AT_ONCE = 16


@dataclass(eq=False)
class _Ticket:
    """An HTTP request's places."""

    key: int
    count: int
    requests: list[Request] = field(default_factory=list)

    @property
    def unfinished(self) -> int:
        return self.count - sum(request.finish_reason is not None for request in self.requests)


class Places:
    """Limits the choices that run or wait to `capacity`, but lets no key or large request shut the others out."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._lock = capacity, threading.Lock()
        self._tickets: set[_Ticket] = set()

    def _has_room(self, key: int, count: int) -> bool:
        tickets = [(ticket.key, unfinished) for ticket in self._tickets if (unfinished := ticket.unfinished)]
        held = Counter({key: count})
        for other, unfinished in tickets:
            held[other] += unfinished
        is_modest = held[key] <= self._capacity // len(held) or (count == 1 and len(tickets) < self._capacity)
        return held.total() <= self._capacity * (OVERFLOW if is_modest else 1)

    @contextmanager
    def taken(self, key: int, count: int) -> Iterator[list[Request]]:
        """A list for `count` requests, which keep their places until they end. An error inside cancels them."""
        ticket = _Ticket(key, count)
        with self._lock:
            if not self._has_room(key, count):
                raise ApiError(429, "the server's queue is full; try again later", code="queue_full")
            self._tickets.add(ticket)
        try:
            yield ticket.requests
        except BaseException:
            for request in ticket.requests:
                request.cancel()
            raise
        finally:
            ticket.count = len(ticket.requests)
            self._drop_if_ended(ticket)
            for request in ticket.requests:
                request.add_done_callback(lambda _: self._drop_if_ended(ticket))

    def _drop_if_ended(self, ticket: _Ticket) -> None:
        if not ticket.unfinished:
            with self._lock:
                self._tickets.discard(ticket)


class Lanes:
    """Parsing, templates and tokenizers can take seconds, so a body waits only for its key's bodies of about its size.

    Large ones go one at a time: Python would not do two sooner, and each takes the interpreter from the engine.
    """

    def __init__(self) -> None:
        self._small: dict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_SMALL_AT_ONCE))
        self._large: dict[tuple[int, int], asyncio.Semaphore] = defaultdict(asyncio.Semaphore)

    def lane(self, key: int, size: int) -> asyncio.Semaphore:
        """Each lane's bodies are eight times as large as the last one's."""
        return self._small[key] if size < _SMALL_BODY else self._large[key, (size.bit_length() - 1) // 3]
