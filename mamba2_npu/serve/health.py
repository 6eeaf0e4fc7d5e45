"""Whether the model can answer, which only asking it shows."""

import asyncio
import time
from collections.abc import Collection
from contextlib import suppress

from ..engine import Engine, Request
from .errors import ApiError

WAIT_SECONDS = 0.5  # for the token. A busy engine's step can take longer than a load balancer waits
STUCK_SECONDS = 120.0


class Health:
    """It asks for one token at a time, however many callers want to know."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._probe: Request | None = None
        self._has_failed = False
        self._busy_seconds, self._last_step = 0.0, 0.0

    def _ask(self, adapter: str | None = None) -> Request:
        return self._engine.submit(
            [0], max_new_tokens=1, stop_tokens=(), temperature=0, adapter=adapter, owner="health", block=False
        )

    def check_ready(self, adapters: Collection[str] = ()) -> None:
        """Wait for a token from the model, and from each adapter."""
        for adapter in (None, *adapters):
            if (error := self._ask(adapter).exception()) is not None:
                name = "the model" if adapter is None else f"the adapter {adapter}"
                raise ValueError(f"{name} cannot answer: {type(error).__name__}: {error}") from error

    async def check(self) -> None:
        """Raises a 503. It does not say the model's error, since anyone may ask."""
        if self._engine.status().state != "running":
            raise ApiError(503, "the engine has stopped")
        self._note_outcome()
        if self._probe is None:
            self._probe, self._last_step = self._ask(), time.monotonic()
        probe = self._probe
        with suppress(TimeoutError):
            async with asyncio.timeout(WAIT_SECONDS):
                while not probe.done():  # awaiting it would cancel it at the timeout
                    await asyncio.sleep(0.005)
        self._note_outcome()
        if (busy_seconds := self._engine.status().busy_seconds) != self._busy_seconds:
            self._busy_seconds, self._last_step = busy_seconds, time.monotonic()
        if self._has_failed:
            raise ApiError(503, "the model failed to give a token")
        if not probe.done() and time.monotonic() - self._last_step > STUCK_SECONDS:
            raise ApiError(503, f"the engine has not finished a step for {STUCK_SECONDS:g} seconds")

    def _note_outcome(self) -> None:
        if self._probe is not None and self._probe.done():
            self._has_failed, self._probe = self._probe.finish_reason == "error", None
