"""The socket, and the HTTP server on it."""

import asyncio
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from ..upstream import h11_protocol
from .errors import ApiError

STALLED_SECONDS = 60
HEADER_SECONDS = 10.0
_SPARE_CONNECTIONS = 256  # for idle clients, uploads, health checks and metrics


def bind(host: str, port: int) -> socket.socket:
    """A socket that holds the address, and refuses connections until the server starts on it."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
    except OSError as error:
        raise OSError(f"cannot listen on {host}: {error.strerror}") from error
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux: drop a client that has vanished or takes no more data
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * STALLED_SECONDS)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    return listener


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


class _Connection(asyncio.Protocol):
    """uvicorn's protocol, closed if a request's headers are late. Any byte would end uvicorn's own keep-alive timer.

    by_ends: the open connections, by the client's and the server's host and port, as an ASGI scope names them.
    count: takes the status of a response that uvicorn makes itself.
    """

    def __init__(self, by_ends: dict[Any, "_Connection"], count: Callable[[int], None], **options: Any) -> None:
        self._count = count
        self._by_ends, self._http, self._requests = by_ends, h11_protocol(**options), 0

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._ends = tuple((transport.get_extra_info(end) or ())[:2] for end in ("peername", "sockname"))
        self._by_ends[self._ends] = self
        self._wait_for_headers()
        self._http.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        self._by_ends.pop(self._ends, None)
        self._http.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        was_open = not self._transport.is_closing()
        self._http.data_received(data)
        if was_open and self._transport.is_closing():  # it was not HTTP
            self._count(400)

    def eof_received(self) -> None:
        self._http.eof_received()

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()

    def _wait_for_headers(self) -> None:
        self._deadline = asyncio.get_running_loop().call_later(HEADER_SECONDS, self._transport.close)

    @contextmanager
    def answering(self) -> Iterator[None]:
        self._deadline.cancel()
        self._requests += 1  # the next may start before the last one's handler has returned
        try:
            yield
        finally:
            self._requests -= 1
            if not self._requests and not self._transport.is_closing():
                self._wait_for_headers()


def http_server(app: ASGIApp, max_requests: int, count: Callable[[int], None] = lambda _: None) -> uvicorn.Server:
    """It keeps no access log, since a mistaken client can put a prompt or a key in a URL.

    count: takes the status of each response that does not come from `app`.
    """
    max_connections = max_requests + _SPARE_CONNECTIONS
    by_ends: dict[Any, _Connection] = {}

    class Connection(_Connection):
        def __init__(self, **options: Any) -> None:
            super().__init__(by_ends, count, **options)

    class Server(uvicorn.Server):
        async def serve(self, sockets: list[socket.socket] | None = None) -> None:
            # With asyncio's few threads, a few large requests or responses would keep all others waiting.
            asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(max_connections))
            await super().serve(sockets)

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        if len(by_ends) > max_connections:
            count(503)
            refusal = ApiError(503, "the server has too many open connections; try again later").response()
            refusal.headers["connection"] = "close"
            return await refusal(scope, receive, send)
        connection = by_ends.get(tuple(tuple(scope[end] or ()) for end in ("client", "server")))
        with nullcontext() if connection is None else connection.answering():  # the client may have left already
            await app(scope, receive, send)

    config = uvicorn.Config(
        answer,
        http=Connection,
        lifespan="off",
        ws="none",
        access_log=False,
        log_level="warning",
        server_header=False,
        proxy_headers=False,
    )
    return Server(config)
