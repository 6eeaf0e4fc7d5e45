"""Errors in OpenAI's format."""

import logging
import traceback
from typing import Any

from fastapi.responses import JSONResponse
from pydantic_core import ErrorDetails

from ..engine.grammar import SchemaError

logger = logging.getLogger("mamba2_npu.serve")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """`param` names the field at fault, and `code` the kind of fault where clients act on it."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}
        return JSONResponse(self.body(), self.status, headers.get(self.status))


def invalid_field(param: str, error: ErrorDetails) -> ApiError:
    problem = "this field is not supported" if error["type"] == "extra_forbidden" else error["msg"]
    return ApiError(400, f"{param[:200]}: {problem.removeprefix('Value error, ')}", param[:200])


def as_api_error(error: BaseException) -> ApiError:
    """Logs a fault of the server. Its message could quote a prompt, so only the client gets that."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ApiError):
        return error
    if isinstance(error, SchemaError):
        return ApiError(400, str(error))
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s at\n%s", type(error).__name__, frames)
    return ApiError(500, f"{type(error).__name__}: {error}")
