"""Sends a completion to its client, and cancels it if the client leaves.

The engine never waits for a client: tokens gather in their request until they can be sent.
"""

import asyncio
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from fastapi import Response
from starlette.types import Receive, Scope, Send

from .completion import Choice, Event, Json, Reply
from .errors import as_api_error
from .service import Service

CLIENT_LEFT = 499  # as nginx counts it; nobody receives it
_TICK_SECONDS = 0.1  # while several requests run, all streams are written together, this often
_MOST_TOKENS_PER_WRITE = 32
_MOST_ITEMS_PER_PIECE = 256
_WRITE_BYTES = 2**20
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]


# ASCII only, because some clients split a stream into lines at U+2028 and U+0085 too.
_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def _pieces(value: object, key: str = "") -> Iterator[str]:
    """Its JSON. One call for a million logprobs would hold the GIL, and so the engine, for seconds."""
    if isinstance(value, dict) and value:
        for at, (name, item) in enumerate(value.items()):
            yield f"{',' if at else '{'}{_encode(name)}:"
            yield from _pieces(item, name)
        yield "}"
    elif isinstance(value, list) and value:
        for at in range(0, len(value), 1 if key == "choices" else _MOST_ITEMS_PER_PIECE):
            yield "," if at else "["
            yield from (
                _pieces(value[at]) if key == "choices" else [_encode(value[at : at + _MOST_ITEMS_PER_PIECE])[1:-1]]
            )
        yield "]"
    else:
        yield _encode(value)


def _encode_in_pieces(value: object) -> str:
    return "".join(_pieces(value))


def _writes(value: object) -> list[bytes]:
    """Its JSON, which is never joined: each copy of a very large body would hold the GIL too."""
    writes = [bytearray()]
    for piece in _pieces(value):
        if len(writes[-1]) >= _WRITE_BYTES:
            writes.append(bytearray())
        writes[-1] += piece.encode()
    return [bytes(writes.pop(0)) for _ in range(len(writes))]


def _lines(events: Iterable[Event], encode: Callable[[Json], str] = _encode) -> bytes:
    lines = []
    for data, name in events:
        if name is not None:
            lines.append(f"event: {name}\n")
        lines.append(f"data: {data if isinstance(data, str) else encode(data)}\n\n")
    return "".join(lines).encode()


async def _next_tick(ended: asyncio.Event) -> None:
    """Waking and writing for every token of every stream would take the processor from the engine."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_TICK_SECONDS - asyncio.get_running_loop().time() % _TICK_SECONDS):
            await ended.wait()


class Delivery(Response):
    def __init__(self, completion: Reply, service: Service) -> None:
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
            for choice in self._completion.choices:
                choice.request.cancel()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            for choice in self._completion.choices:
                await choice.request
            writes = await asyncio.to_thread(lambda: _writes(self._completion.whole()))
        except Exception as error:
            response = as_api_error(error).response()
            self.status_code = response.status_code
            return await response(scope, receive, send)
        self.status_code = 200
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, writes)))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for body in writes[:-1]:
            await send({"type": "http.response.body", "body": body, "more_body": True})
            await asyncio.sleep(0)
        await send({"type": "http.response.body", "body": writes[-1]})

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if opening := _lines(self._completion.opening()):
            await send({"type": "http.response.body", "body": opening, "more_body": True})
        try:
            async with asyncio.TaskGroup() as tasks:
                for index, choice in enumerate(self._completion.choices):
                    tasks.create_task(self._stream_choice(index, choice, send))
            self.status_code, last = 200, _lines(self._completion.closing())
        except Exception as error:
            failure = as_api_error(error)
            self.status_code, last = failure.status, _lines(self._completion.failure(failure))
        await send({"type": "http.response.body", "body": last})

    async def _stream_choice(self, index: int, choice: Choice, send: Send) -> None:
        def events(*chunks: Json | None, encode: Callable[[Json], str] = _encode) -> bytes:
            return b"".join(_lines(self._completion.events(index, chunk), encode) for chunk in chunks if chunk)

        async def start() -> bytes:
            if choice.request.prompt_logprobs:  # there can be many
                return await asyncio.to_thread(lambda: events(choice.start(), encode=_encode_in_pieces))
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
