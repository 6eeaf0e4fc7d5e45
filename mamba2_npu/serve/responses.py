"""/v1/responses: each request is translated into a chat request. No conversation is stored."""

# ruff: noqa: RUF012  (it cannot see that these are pydantic models, which copy their defaults)

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, ValidationError

from ..chat.messages import Message, checked_text
from . import chat
from .completion import Json
from .errors import ApiError, invalid_field
from .fields import MAX_MESSAGES, MAX_TOOLS, ChatFields, Count, Effort, SamplingFields, Strict, TemplateFields
from .response_events import ResponseReply
from .service import Service

_NOT_STORED = "the server stores no conversations; send the whole one as input, with store set to false"
_BOOKKEEPING = {"type", "id", "status", "phase"}  # what an item keeps from the response that it came in
_ITEM_KEYS = {
    "message": {"role", "content"},
    "reasoning": {"content", "summary", "encrypted_content"},
    "function_call": {"call_id", "name", "arguments", "parsed_arguments"},
    "function_call_output": {"call_id", "name", "output"},
}
_TOOL_KEYS_WITHOUT_EFFECT = {"type": "function", "defer_loading": False, "allowed_callers": ["direct"], "async": False}


def _items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ReasoningOptions(Strict):
    harmless = {"summary", "generate_summary"}  # the whole reasoning is given
    neutral = {"context": "auto", "mode": "standard"}
    effort: Effort | None = None


class TextOptions(Strict):
    neutral = {"verbosity": "medium"}
    format: Json = {"type": "text"}


class ResponsesFields(SamplingFields, TemplateFields):
    harmless = SamplingFields.harmless - {"metadata"} | {"max_tool_calls"}  # which counts only built-in tools
    neutral = SamplingFields.neutral | {"background": False, "include_reasoning": True, "top_logprobs": 0}
    input: Annotated[list[Json], Field(max_length=MAX_MESSAGES, fail_fast=True), BeforeValidator(_items)] = []
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[Json], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: str | Json = "auto"
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    include: list[str] = []
    metadata: Json = {}
    truncation: Literal["auto", "disabled"] = "disabled"  # either way, a prompt that does not fit is refused
    previous_response_id: str | None = None
    conversation: str | Json | None = None


def _kind(item: Json, param: str) -> str:
    kind = item.get("type") or ("message" if "role" in item else "item_reference")
    if not isinstance(kind, str) or kind not in _ITEM_KEYS:
        problem = _NOT_STORED if kind == "item_reference" else f"the type {str(kind)[:60]!r} is not supported"
        raise ApiError(400, f"{param}: {problem}", param)
    if unknown := {key for key, value in item.items() if value is not None} - _ITEM_KEYS[kind] - _BOOKKEEPING:
        raise ApiError(400, f"{param}.{min(unknown)[:60]}: this field is not supported", param)
    return kind


def _text(content: object, param: str, separator: str = "\n") -> str:
    if not isinstance(content, list):
        return checked_text(content, "the text", param)
    texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise ApiError(400, f"{param}: only text is supported", param)
    return separator.join(map(str, texts))


def _add_text(message: Message, key: str, text: str) -> None:
    message[key] = "\n\n".join(filter(None, (message.get(key), text)))


def _messages(fields: ResponsesFields) -> list[Message]:
    """The items of one answer become one message."""
    messages: list[Message] = [{"role": "system", "content": fields.instructions}] if fields.instructions else []
    for index, item in enumerate(fields.input):
        param = f"input.{index}"
        kind, last = _kind(item, param), messages[-1]["role"] if messages else None
        if kind == "function_call_output":
            output = _text(item.get("output"), param)
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
            continue
        role = item.get("role") if kind == "message" else "assistant"
        if not role == last == "assistant":
            messages.append({"role": role, "content": ""})
        if kind == "message":
            _add_text(messages[-1], "content", _text(item.get("content"), param))
        elif kind == "reasoning":
            _add_text(messages[-1], "reasoning_content", _text(item.get("content") or item.get("summary") or [], param))
        else:
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
    return messages


def _function(flat: object, param: str) -> Json:
    """A chat request nests what stands beside the type here."""
    if not isinstance(flat, dict) or flat.get("type") != "function":
        raise ApiError(400, f"{param}: only tools of the type function are supported", param)
    kept = {key: value for key, value in flat.items() if value != _TOOL_KEYS_WITHOUT_EFFECT.get(key)}
    return {"type": "function", "function": {key: value for key, value in kept.items() if key != "output_schema"}}


def _tool_choice(choice: str | Json) -> object:
    if isinstance(choice, str):
        return choice
    if choice.get("type") != "allowed_tools" or not isinstance(choice.get("tools"), list):
        return _function(choice, "tool_choice")
    allowed = choice | {"tools": [_function(tool, "tool_choice.tools") for tool in choice["tools"]]}
    return {"type": allowed.pop("type"), "allowed_tools": allowed}


def _response_format(given: Json) -> Json:
    schema = {key: value for key, value in given.items() if key != "type"}
    return {"type": "json_schema", "json_schema": schema} if given.get("type") == "json_schema" else given


def _chat_fields(fields: ResponsesFields) -> ChatFields:
    shared = {name: getattr(fields, name) for name in (*SamplingFields.model_fields, *TemplateFields.model_fields)}
    translated = {
        "messages": _messages(fields),
        "max_tokens": fields.max_output_tokens,
        "tools": [_function(tool, f"tools.{index}") for index, tool in enumerate(fields.tools)],
        "tool_choice": _tool_choice(fields.tool_choice),
        "response_format": _response_format(fields.text.format),
        "reasoning_effort": fields.reasoning.effort,
    }
    try:
        return ChatFields.model_validate(shared | translated)
    except ValidationError as errors:
        first = errors.errors(include_url=False, include_input=False)[0]
        names = {"messages": "input", "response_format": "text.format"}
        steps = [names.get(str(step), str(step)) for step in first["loc"] if step not in ("function", "json_schema")]
        raise invalid_field(".".join(steps), first) from None


def start(service: Service, fields: ResponsesFields) -> ResponseReply:
    for name in ("previous_response_id", "conversation"):
        if getattr(fields, name) is not None:
            raise ApiError(400, f"{name}: {_NOT_STORED}", name)
    if "message.output_text.logprobs" in fields.include:
        raise ApiError(400, "include: logprobs are given only by /v1/chat/completions", "include")
    echoed = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "temperature"}
    echoed |= {"text", "tool_choice", "tools", "top_p", "truncation"}
    settings = fields.model_dump(include=echoed) | {"model": fields.model or service.name}
    return ResponseReply(chat.start(service, _chat_fields(fields)), settings)
