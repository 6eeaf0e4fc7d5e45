"""Who may call the server."""

import ipaddress
import secrets
from collections.abc import Collection, Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError

KEY = "mamba2_npu.key"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _host_name(header: str) -> str:
    return header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]


class Guard:
    """ASGI middleware that turns away web pages, and callers without a key. It puts the key's number in the scope.

    local_only: the Host header must name this machine. A page can point its own name at 127.0.0.1, and then counts
        as the server's origin, but cannot change that header.
    origins: the pages that may call.
    """

    def __init__(self, app: ASGIApp, api_keys: Sequence[str], local_only: bool, origins: Collection[str]) -> None:
        self._app, self._local_only, self._origins = app, local_only, origins
        self._api_keys = [key.encode() for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http":
                self._check_source(headers := Headers(scope=scope))
                scope[KEY] = 0 if scope["path"] == "/health" else self._key_number(headers)
        except ApiError as refusal:
            await refusal.response()(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check_source(self, headers: Headers) -> None:
        # Browsers set these two, and a page cannot. "none" is an address that the user typed.
        is_page = "origin" in headers or headers.get("sec-fetch-site", "none") != "none"
        if is_page and headers.get("origin") not in self._origins:
            raise ApiError(403, "requests from web pages are refused, unless the server's --allow-origin names them")
        if self._local_only and not is_loopback(_host_name(headers.get("host", "localhost"))):
            raise ApiError(403, "the Host header must be localhost or a loopback address, unless --api-key is set")

    def _key_number(self, headers: Headers) -> int:
        if not self._api_keys:
            return 0
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = [secrets.compare_digest(given.strip().encode(), key) for key in self._api_keys]
        if scheme.lower() != "bearer" or not any(matches):
            raise ApiError(401, "expected the server's key, as 'Authorization: Bearer KEY'", code="invalid_api_key")
        return matches.index(True)
