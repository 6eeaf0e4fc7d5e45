"""Reads a request's body, within the limits."""

import asyncio
import codecs
import json
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from starlette.requests import ClientDisconnect

from .errors import ApiError, invalid_field

MAX_DEPTH = 64
MAX_KEYS = 2**16  # pydantic holds the GIL while it makes an error of each wrong key
MAX_SCHEMA_VALUES = 10_000
MAX_SCHEMA_WIDTH = 1000
MAX_SCHEMA_CHARACTERS = 200_000
UPLOAD_SECONDS = 30.0
_TOO_DEEP = f"the body is nested more than {MAX_DEPTH} levels deep"
# Unlike `json`, this parser has a depth limit and refuses half of a surrogate pair, which no tokenizer takes.
_JSON: TypeAdapter[Any] = TypeAdapter(Any, config=ConfigDict(cache_strings=False))

Fields = TypeVar("Fields", bound=BaseModel)


async def read_body(request: Request, max_bytes: int) -> bytes:
    # A page can send a form or plain text to any address without asking first, but not JSON.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "expected the header 'Content-Type: application/json'")
    too_large = ApiError(413, f"the body is larger than the server's --max-body-bytes, {max_bytes:,}")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the body did not arrive within {UPLOAD_SECONDS:g} seconds") from None
    return bytes(body)


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        if any(isinstance(each, dict) and len(each) > MAX_KEYS for each in level):
            raise ApiError(400, f"the body has an object with more than {MAX_KEYS:,} keys")
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for each in children for child in each if isinstance(child, (dict, list))]
    if level:
        raise ApiError(400, _TOO_DEEP)


def check_schema_size(schema: Any) -> None:
    """The time to compile a schema grows with the square of an object's keys, or of a list's items.

    llguidance's own limits do not cover the time to parse a long pattern.
    """
    if len(json.dumps(schema, ensure_ascii=False)) > MAX_SCHEMA_CHARACTERS:
        raise ApiError(400, f"the JSON schema is too large; the limit is {MAX_SCHEMA_CHARACTERS:,} characters")
    level, count = [schema], 0
    while level := [each for each in level if isinstance(each, (dict, list))]:
        count += sum(map(len, level))
        if count > MAX_SCHEMA_VALUES or max(map(len, level)) > MAX_SCHEMA_WIDTH:
            limits = f"{MAX_SCHEMA_VALUES:,} values, and {MAX_SCHEMA_WIDTH:,} in one object or list"
            raise ApiError(400, f"the JSON schema is too large; the limit is {limits}")
        level = [child for each in level for child in (each.values() if isinstance(each, dict) else each)]


def parse_body(body: bytes, kind: type[Fields]) -> Fields:
    try:
        value = _JSON.validate_json(body.removeprefix(codecs.BOM_UTF8))
    except ValidationError as errors:
        problem = errors.errors(include_input=False)[0]["msg"]
        raise ApiError(400, _TOO_DEEP if "recursion" in problem else problem) from None
    if not isinstance(value, dict):
        raise ApiError(400, "the body must be a JSON object")
    check_depth(value)
    try:
        return kind.model_validate(value)
    except ValidationError as errors:
        first = errors.errors(include_url=False, include_input=False)[0]
        raise invalid_field(".".join(map(str, first["loc"])), first) from None
