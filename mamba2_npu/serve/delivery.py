"""Sends a completion to its client, and cancels it if the client leaves.

The engine never waits for a client: tokens gather in their request until they can be sent.
"""

import asyncio
import json
from contextlib import suppress

from fastapi import Response
from starlette.types import Receive, Scope, Send

from .completion import Choice, Completion, Json
from .errors import as_api_error
from .service import Service

CLIENT_LEFT = 499  # as nginx counts it; nobody receives it
_TICK_SECONDS = 0.1  # while several requests run, all streams are written together, this often
_MOST_TOKENS_PER_WRITE = 32
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]


# ASCII only, because some clients split a stream into lines at U+2028 and U+0085 too.
_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def _event(data: Json) -> bytes:
    return f"data: {_encode(data)}\n\n".encode()


async def _next_tick(ended: asyncio.Event) -> None:
    """Waking and writing for every token of every stream would take the processor from the engine."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_TICK_SECONDS - asyncio.get_running_loop().time() % _TICK_SECONDS):
            await ended.wait()


class Delivery(Response):
    def __init__(self, completion: Completion, service: Service) -> None:
        super().__init__()
        self._completion, self._service = completion, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.status_code = CLIENT_LEFT
        try:
            async with asyncio.TaskGroup() as tasks:
                sending = tasks.create_task(
                    self._stream(send) if self._completion.stream else self._whole(scope, receive, send)
                )
                while (await receive())["type"] != "http.disconnect":  # which also comes once the response is complete
                    pass
                sending.cancel()
        finally:
            self._completion.cancel()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            for choice in self._completion.choices:
                await choice.request
            body = await asyncio.to_thread(lambda: _encode(self._completion.whole()))
            response = Response(body, media_type="application/json")
        except Exception as error:
            response = as_api_error(error).response()
        self.status_code = response.status_code
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async with asyncio.TaskGroup() as tasks:
                for index, choice in enumerate(self._completion.choices):
                    tasks.create_task(self._stream_choice(index, choice, send))
            usage = _event(self._completion.usage_chunk()) if self._completion.streams_usage else b""
            self.status_code, last = 200, usage + b"data: [DONE]\n\n"
        except Exception as error:
            failure = as_api_error(error)
            self.status_code, last = failure.status, _event(failure.body())
        await send({"type": "http.response.body", "body": last})

    async def _stream_choice(self, index: int, choice: Choice, send: Send) -> None:
        def events(*chunks: Json | None) -> bytes:
            return b"".join(_event(self._completion.chunk(index, chunk)) for chunk in chunks if chunk)

        async def start() -> bytes:
            if choice.request.prompt_logprobs:  # there can be many
                return await asyncio.to_thread(lambda: events(choice.start()))
            return events(choice.start())

        async def emit(body: list[bytes]) -> None:
            if any(body):
                await send({"type": "http.response.body", "body": b"".join(body), "more_body": True})

        request, ended, loop = choice.request, asyncio.Event(), asyncio.get_running_loop()
        request.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
        body, taken, ready = [], 0, 0
        async for token in request:
            body += [b"" if taken else await start(), events(choice.add(token))]
            taken += 1
            if taken >= ready or not taken % _MOST_TOKENS_PER_WRITE:
                await emit(body)
                if taken < ready:
                    await asyncio.sleep(0)  # a backlog must not keep other clients waiting
                elif self._service.engine.status().active > 1:
                    await _next_tick(ended)
                body, ready = [], len(request.tokens)
        await emit([b"" if taken else await start(), events(*choice.finish())])
