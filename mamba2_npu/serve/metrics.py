"""What /metrics reports. No label holds anything that a client sent."""

import time
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..engine import Engine

RESPONSE = "mamba2_npu.response"  # in a scope: one that learns its `status_code` only as it ends
_MONITORING = ("/health", "/metrics")
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)
_GAUGES = {
    "queued": ("requests_queued", "Choices that wait for a slot."),
    "active": ("requests_running", "Choices that have started, and hold a slot or wait for their next turn."),
    "cache_bytes": ("prefix_cache_bytes", "Memory in the prefix cache."),
    "kv_cache_bytes": ("kv_cache_bytes", "Memory in the keys and values of running requests."),
}
_COUNTERS = {
    "completed": ("requests_completed", "Choices that reached a stop or their limit."),
    "cancelled": ("requests_cancelled", "Choices that were cancelled, mostly because the client left."),
    "failed": ("requests_failed", "Choices that ended with an error."),
    "preemptions": ("preemptions", "Times that a choice gave its slot to another request."),
    "read_tokens": ("prefilled_tokens", "Prompt tokens that went through the model."),
    "cached_tokens": ("cached_tokens", "Prompt tokens that came from the prefix cache."),
    "generated_tokens": ("generated_tokens", "New tokens."),
    "draft_tokens": ("draft_tokens", "Guesses at new tokens that went through the model."),
    "accepted_tokens": ("accepted_tokens", "Those guesses that were right, and so spared a step."),
    "busy_seconds": ("busy_seconds", "Time that the engine spent in steps."),
}


class _EngineStatus(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        status = self._engine.status()
        for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for field, (name, meaning) in table.items():
                yield family(f"mamba2_npu_{name}", meaning, value=getattr(status, field))


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_EngineStatus(engine))
        ProcessCollector(registry=self.registry)
        common: dict[str, Any] = {"namespace": "mamba2_npu", "registry": self.registry}
        self._responses = Counter("responses", "Responses to clients, by HTTP status.", ["status"], **common)
        self._monitoring = Counter("monitoring_responses", "Those of /health and /metrics.", ["status"], **common)
        common["buckets"] = _SECONDS
        self._first_token = Histogram("first_token_seconds", "From queueing a choice to its first token.", **common)
        self._duration = Histogram("request_seconds", "From queueing a choice to its end.", **common)

    def count_response(self, status: int, path: str = "") -> None:
        (self._monitoring if path in _MONITORING else self._responses).labels(status).inc()

    def callbacks(self) -> dict[str, Any]:
        """The arguments of `Engine.submit` that time one request."""
        started, waiting = time.perf_counter(), True

        def on_token(_: int) -> None:
            nonlocal waiting
            if waiting:
                waiting = False
                self._first_token.observe(time.perf_counter() - started)

        return {"on_token": on_token, "on_done": lambda _: self._duration.observe(time.perf_counter() - started)}


class CountResponses:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        is_counted = False

        async def counting(message: Message) -> None:
            nonlocal is_counted
            if message["type"] == "http.response.start" and RESPONSE not in scope:
                is_counted = True
                self._metrics.count_response(message["status"], scope["path"])
            await send(message)

        try:
            await self._app(scope, receive, counting)
        finally:
            if not is_counted:  # with no response at all, an exception is on its way to becoming a 500
                self._metrics.count_response(scope[RESPONSE].status_code if RESPONSE in scope else 500, scope["path"])
