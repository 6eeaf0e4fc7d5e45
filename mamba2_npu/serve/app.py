"""The routes."""

import asyncio
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from . import chat, text
from .body import parse_body, read_body
from .completion import Completion
from .delivery import Delivery
from .errors import ApiError, as_api_error
from .fields import ChatFields, CommonFields, CompletionFields
from .guard import Guard
from .service import Service, busy

Start = Callable[[Service, Any], Completion]


def _start(service: Service, body: bytes, kind: type[CommonFields], start: Start) -> Completion:
    fields = parse_body(body, kind)
    service.check_model(fields.model)
    if fields.stream_options and not fields.stream:
        raise ApiError(400, "stream_options needs stream to be true", "stream_options")
    try:
        return start(service, fields)
    except (ValueError, TypeError) as error:  # how messages, templates and the engine refuse their input
        raise ApiError(400, str(error)) from None


def create_app(service: Service, api_key: str | None, local_only: bool) -> FastAPI:
    """api_key, local_only: see `Guard`."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Guard, api_key=api_key, local_only=local_only)
    preparing = asyncio.Semaphore(service.capacity)
    model = {"id": service.name, "object": "model", "created": service.created, "owned_by": "mamba2-npu"}
    model["max_model_len"] = service.max_length

    async def complete(request: Request, kind: type[CommonFields], start: Start) -> Response:
        try:
            body = await read_body(request, service.limits.max_body_bytes)
            if preparing.locked():
                raise busy()
            async with preparing:  # templates, tokenizers and schemas would stall the other clients' streams
                return Delivery(await asyncio.to_thread(_start, service, body, kind, start), service)
        except Exception as error:
            response = as_api_error(error).response()
            service.metrics.count_response(response.status_code)
            return response

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await complete(request, ChatFields, chat.start)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await complete(request, CompletionFields, text.start)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        service.check_model(name)
        return JSONResponse(model)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if service.engine.status().state != "running":
            raise ApiError(503, "the engine has stopped")
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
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
