"""What a chat request's `tools` and `tool_choice` ask of the model."""

import json
from functools import cache
from itertools import groupby
from typing import NamedTuple

from ..chat import messages as chat
from ..chat.encoder import ChatEncoder
from .errors import ApiError, logger
from .fields import ChatFields, Tool

_NO_CALLS = "the model's chat template has no tool calls in a form that the server reads"


class Offer(NamedTuple):
    """tools: those that the model is shown. demanded: those of which it must call one, if it must."""

    tools: list[Tool]
    demanded: list[Tool]
    parallel: bool

    def shown(self) -> list[chat.Tool] | None:
        return [tool.as_given() for tool in self.tools] or None


def _named(tools: list[Tool], names: set[str]) -> list[Tool]:
    if missing := names - {tool.function.name for tool in tools}:
        raise ApiError(400, f"tool_choice names {min(missing)[:60]!r}, which is not in tools", "tool_choice")
    return [tool for tool in tools if tool.function.name in names]


@cache
def _log_once_that_tools_are_left_out(template: ChatEncoder) -> None:
    logger.warning("The model answers without the tools that requests offer: %s; see --chat-template", _NO_CALLS)


def offer(fields: ChatFields, template: ChatEncoder) -> Offer:
    choice, parallel = fields.tool_choice, fields.parallel_tool_calls
    tools, is_demanded = [] if choice.type == "none" else fields.tools, choice.type in ("required", "function")
    if choice.allowed_tools:
        tools = _named(tools, {each.function.name for each in choice.allowed_tools.tools})
        is_demanded = choice.allowed_tools.mode == "required"
    if is_demanded and not tools:
        raise ApiError(400, "tool_choice demands a tool that is not in tools", "tool_choice")
    if tools and template.calls is None:
        if is_demanded:
            raise ApiError(400, f"tool_choice demands a call, but {_NO_CALLS}; see --chat-template", "tool_choice")
        _log_once_that_tools_are_left_out(template)
        tools = []
    if choice.function:
        return Offer(tools, _named(tools, {choice.function.name}), parallel=False)
    return Offer(tools, tools if is_demanded else [], parallel)


def calls_as_text(messages: list[chat.Message]) -> list[chat.Message]:
    """For a template that has no tools: earlier calls become part of their answers, and their results a user's turn."""
    plain = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            plain.append({"role": "user", "content": "\n".join(message["content"] for message in group)})
            continue
        for message in map(dict, group):
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls", ())]
            plain.append(message | {"content": "\n".join(filter(None, (message["content"], *calls)))})
    return plain
