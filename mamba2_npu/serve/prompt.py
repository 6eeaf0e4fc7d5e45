"""Turns a chat request into the prompt for its answer."""

import json
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from ..chat.encoder import THINK, ChatEncoder, Ending
from ..chat.messages import Message, checked_text, read_messages
from .body import check_depth
from .completion import Json
from .errors import ApiError
from .fields import CACHE_HINTS, ChatFields
from .reasoning import reasoning
from .service import Service
from .tools import Offer, calls_as_text, offer

_MESSAGE_KEYS = {"role", "content", "name", "reasoning_content", "tool_calls", "tool_call_id"}
# What clients leave in a message or a part that they send back. `parsed` is a second copy of the content.
_HARMLESS_KEYS = CACHE_HINTS | {"annotations", "id", "index", "logprobs", "parsed", "provider_specific_fields"}


class ChatPrompt(NamedTuple):
    """begun: the text of the message that it ends inside, if it does.

    may_reason, budget: whether the model may still start to reason, and for how many tokens it may reason.
    """

    template: ChatEncoder
    ids: list[int]
    offer: Offer
    begun: str | None
    may_reason: bool
    budget: int | None


def _unsupported(given: Json, message: Message) -> Iterator[str]:
    """The fields of a message that we would lose. `message` is `given`, as it was read."""
    yield from message.keys() - _MESSAGE_KEYS - _HARMLESS_KEYS
    if "reasoning_content" in message and message["role"] != "assistant":
        yield "reasoning_content"
    if isinstance(parts := given.get("content"), list):
        for index, part in enumerate(parts):
            if isinstance(part, dict) and part.get("type") == "text":
                unknown = part.keys() - {"type", "text"} - _HARMLESS_KEYS
                yield from (f"content.{index}.{key}" for key in unknown if part[key] is not None)


def _with_content(given: Json) -> Json:
    """Clients send an answer that had no text, such as one cut short in its reasoning, back with null."""
    return given | {"content": ""} if given.get("role") == "assistant" and given.get("content") is None else given


def _messages(fields: ChatFields) -> list[Message]:
    messages = read_messages(list(map(_with_content, fields.messages)), "messages")
    check_depth(messages)  # the arguments of calls were text until now
    for index, message in enumerate(messages):
        for key in _unsupported(fields.messages[index], message):
            param = f"messages.{index}.{key[:60]}"
            raise ApiError(400, f"{param}: this field is not supported", param)
        for key in message.keys() & {"name", "tool_call_id"}:
            checked_text(message[key], f"the {key} of message {index + 1}", "messages")
        if calls := message.get("tool_calls"):
            checked_text(json.dumps(calls, ensure_ascii=False), f"a tool call of message {index + 1}", "messages")
    return [{key: value for key, value in message.items() if key in _MESSAGE_KEYS} for message in messages]


def _ending(fields: ChatFields) -> Ending:
    if fields.continue_final_message and fields.add_generation_prompt:
        message = "continue_final_message and add_generation_prompt cannot both be true"
        raise ApiError(400, message, "add_generation_prompt")
    return "inside" if fields.continue_final_message else "after" if fields.add_generation_prompt is False else "prompt"


def _variables(fields: ChatFields) -> dict[str, object]:
    variables = {name: value for name, value in fields.chat_template_kwargs.items() if name != "enable_thinking"}
    if fields.documents and variables.setdefault("documents", fields.documents) != fields.documents:
        raise ApiError(400, "documents and chat_template_kwargs.documents differ; give one of them", "documents")
    return variables


def chat_prompt(service: Service, fields: ChatFields) -> ChatPrompt:
    if (template := service.template) is None:
        message = "the model has no chat template; use /v1/completions, or start the server with --chat-template"
        raise ApiError(400, message, "messages")
    messages, offered, ending = _messages(fields), offer(fields, template), _ending(fields)
    if template.calls is None and "tool_calls" not in template.sources[0]:
        messages = calls_as_text(messages)
    begun = messages[-1]["content"] if ending == "inside" else None
    default = service.thinking
    if begun is not None:
        default = None if begun.lstrip().startswith(THINK) else False
    elif default is None and (offered.demanded or fields.content() is not None):
        default = False
    on, variables, budget = reasoning(service, fields, template, default)
    ids = template.encode(
        messages,
        "messages",
        offered.shown(),
        variables | _variables(fields),
        reasoning=on is not False,
        ending=ending,
        check_length=partial(service.check_length, param="messages"),
    )
    can_reason = template.has_reasoning and not template.has_closed_reasoning(ids)
    is_reasoning = template.starts_in_reasoning(ids, begun)
    may_reason = can_reason and not begun
    return ChatPrompt(
        template, ids, offered, begun, may_reason and on is not False, budget if may_reason or is_reasoning else None
    )
