"""The routes."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from . import chat, responses, text, tokens
from .admission import Lanes
from .body import parse_body, read_body
from .completion import Json, Reply
from .delivery import CLIENT_LEFT, Delivery
from .errors import ApiError, as_api_error
from .fields import CallerFields, ChatFields, CompletionFields
from .guard import KEY, Guard
from .metrics import RESPONSE, CountResponses
from .service import Service

Start = Callable[[Service, Any], Reply | Json]


def _start(service: Service, key: int, body: bytes, kind: type[CallerFields], start: Start) -> Response:
    fields = parse_body(body, kind)
    service = service.for_request(fields.model, key)
    try:
        reply = start(service, fields)
    except (ValueError, TypeError) as error:  # how messages, templates and the engine refuse their input
        raise ApiError(400, str(error)) from None
    return JSONResponse(reply) if isinstance(reply, dict) else Delivery(reply, service)


def create_app(
    service: Service, api_keys: str | Sequence[str] | None, local_only: bool, origins: Collection[str] = ()
) -> FastAPI:
    """api_keys, local_only, origins: see `Guard`."""
    app, lanes = FastAPI(openapi_url=None, redirect_slashes=False), Lanes()
    keys = [api_keys] if isinstance(api_keys, str) else api_keys or ()
    app.add_middleware(Guard, api_keys=keys, local_only=local_only, origins=origins)
    if origins:  # outside the guard, since a browser first asks without the key, and hides a refusal that lacks this
        app.add_middleware(
            CORSMiddleware,
            allow_origins=list(origins),
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["retry-after"],
        )
    app.add_middleware(CountResponses, metrics=service.metrics)

    def model(name: str) -> dict[str, object]:
        card = {"id": name, "object": "model", "created": service.created, "owned_by": "mamba2-npu"}
        return card | {"max_model_len": service.max_length} | ({} if name == service.name else {"parent": service.name})

    async def complete(request: Request, kind: type[CallerFields], start: Start) -> Response:
        try:
            key, body = request.scope[KEY], await read_body(request, service.limits.max_body_bytes)
            async with lanes.lane(key, len(body)):
                if await request.is_disconnected():
                    return Response(status_code=CLIENT_LEFT)
                # Templates, tokenizers and schemas would stall the other clients' streams.
                response = await asyncio.to_thread(_start, service, key, body, kind, start)
        except Exception as error:
            return as_api_error(error).response()
        request.scope[RESPONSE] = response
        return response

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await complete(request, ChatFields, chat.start)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await complete(request, CompletionFields, text.start)

    @app.post("/v1/responses")
    async def create_response(request: Request) -> Response:
        return await complete(request, responses.ResponsesFields, responses.start)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await complete(request, tokens.TokenizeFields, tokens.tokenize)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await complete(request, tokens.DetokenizeFields, tokens.detokenize)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [model(name) for name in service.names]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        service.check_model(name)
        return JSONResponse(model(name))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        await service.health.check()
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        if request.scope[KEY]:  # the counts would tell one user the lengths of another's prompts
            raise ApiError(403, "only the server's first key may read the metrics")
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        return error.response()

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        response = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path[:200]}").response()
        response.headers.update(error.headers or {})
        return response

    return app
