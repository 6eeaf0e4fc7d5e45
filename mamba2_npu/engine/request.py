"""A request, as its caller sees it."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Protocol

from ..backends import release_threads
from .logprobs import Logprobs
from .status import Status

logger = logging.getLogger(__name__)


class Ledger(Protocol):
    """What a request needs of the engine's inbox."""

    lock: threading.RLock
    counts: Status
    active: set["Request"]

    def on_worker(self) -> bool: ...

    def retire(self, request: "Request") -> None: ...


class Request(Future[list[int]]):
    """A `concurrent.futures.Future` of the new token ids, which can be iterated, awaited and cancelled midway.

    finish_reason: "stop", "length", "error" or "cancelled"; None until it ends.
    stop_string: the stop string that ended it, if one did.
    logprobs: if they were asked for, one for each new token, added no later than the token.
    prompt_logprobs: if they were asked for, one for each token of the prompt, and None for its first.
    cached_tokens: how much of the prompt came from the prefix cache.
    callback_errors: what its completion callbacks raised.
    """

    def __init__(self, inbox: Ledger) -> None:
        super().__init__()
        self.finish_reason: str | None = None
        self.stop_string: str | None = None
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs | None] = []
        self.cached_tokens = 0
        self.callback_errors: list[BaseException] = []
        self._inbox = inbox
        self._tokens: list[int] = []
        self._changed = threading.Condition(inbox.lock)
        self._async_readers: dict[asyncio.Event, asyncio.AbstractEventLoop] = {}
        self._callbacks: list[Callable[[Request], object]] = []

    @property
    def tokens(self) -> list[int]:
        """The new tokens so far. They stay here after an error or a cancellation."""
        return self._tokens.copy()

    def result(self, timeout: float | None = None) -> list[int]:
        """Wait for the new tokens. Raises the request's error, CancelledError, or TimeoutError."""
        self._before_waiting(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._before_waiting(timeout)
        return super().exception(timeout)

    def running(self) -> bool:
        """Whether it has left the queue, and not ended."""
        return self in self._inbox.active

    def cancel(self) -> bool:
        """End it now, whether it is queued or running. False if it had already ended in another way."""
        self._end("cancelled")
        return self.cancelled()

    def add_done_callback(self, fn: Callable[["Request"], object]) -> None:
        """Call `fn(request)` once, however it ends, on the thread that ends it; at once if it has ended."""
        if not callable(fn):
            raise TypeError(f"the callback is {fn!r}; expected a function that takes the request")
        with self._inbox.lock:
            if not self.done():
                self._callbacks.append(fn)
                return
        self._call(fn)

    def __iter__(self) -> Iterator[int]:
        """Each new token from the first, as it comes. Then raises as `result` does."""
        position = 0
        while True:
            if position == len(self._tokens):
                self._before_waiting(None)
            with self._inbox.lock:
                while position == len(self._tokens) and not self.done():
                    self._changed.wait()
                fresh = self._tokens[position:]
            if not fresh:
                self.result()
                return
            position += len(fresh)
            yield from fresh

    def __await__(self) -> Generator[Any, None, list[int]]:
        """Cancelling the task that awaits it cancels the request."""
        return asyncio.wrap_future(self).__await__()

    async def __aiter__(self) -> AsyncIterator[int]:
        position = 0
        while position < len(self._tokens) or not self.done():
            await self._wait_for_token(position)
            for token in self._tokens[position:]:
                position += 1
                yield token
        for token in self._tokens[position:]:  # the last may have come between the loop's two tests
            yield token
        await self

    async def _wait_for_token(self, position: int) -> None:
        changed = asyncio.Event()
        with self._inbox.lock:
            if position < len(self._tokens) or self.done():
                return
            self._async_readers[changed] = asyncio.get_running_loop()
        try:
            await changed.wait()
        except asyncio.CancelledError:
            self.cancel()
            raise

    def _before_waiting(self, timeout: float | None) -> None:
        if timeout == 0 or self.done():
            return
        if self._inbox.on_worker():
            raise RuntimeError("a callback cannot wait for a request: it runs on the thread that would finish it")
        release_threads()  # the caller may have computed since it submitted

    def _wake_readers(self) -> None:
        self._changed.notify_all()
        while self._async_readers:
            changed, loop = self._async_readers.popitem()
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(changed.set)

    def _add_token(self, token: int, logprobs: Logprobs | None) -> bool:
        """False if the request has ended meanwhile."""
        with self._inbox.lock:
            if self.done():
                return False
            if logprobs is not None:
                self.logprobs.append(logprobs)
            self._tokens.append(token)
            self._inbox.counts.generated_tokens += 1
            self._wake_readers()
            return True

    def _end(self, reason: str, error: BaseException | None = None, stop_string: str | None = None) -> bool:
        """The only way to end a request. The first call wins, and returns True."""
        with self._inbox.lock:
            if self.done():
                return False
            self.finish_reason, self.stop_string = reason, stop_string
            self._inbox.retire(self)
            if reason == "cancelled":
                super().cancel()
                self.set_running_or_notify_cancel()  # `wait` and `as_completed` see a cancellation only after this
            elif error is not None:
                self.set_exception(error)
            else:
                self.set_result(self.tokens)
            self._wake_readers()
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            self._call(callback)
        return True

    def _call(self, callback: Callable[["Request"], object]) -> None:
        try:
            callback(self)
        except BaseException as error:
            self.callback_errors.append(error)
            if not isinstance(error, Exception) and not self._inbox.on_worker():
                raise
            logger.exception("A request's completion callback failed")
