"""/v1/chat/completions."""

import json
import math
from collections.abc import Iterator
from functools import partial
from typing import Any
from uuid import uuid4

from torch import Tensor

from ..chat.answers import AnswerParser, Part
from ..chat.messages import Message, checked_text, read_messages
from ..engine import Request
from ..engine.processors import LogitsProcessor
from .body import check_depth
from .completion import Choice, Completion, Json
from .errors import ApiError
from .fields import ChatFields
from .service import Service, Stops
from .tools import forced_call_schema, offered_tools, strict_calls

_MESSAGE_KEYS = {"role", "content", "name", "reasoning_content", "tool_calls", "tool_call_id"}
_COPIED_KEYS = {"parsed"}  # the openai client's second copy of the content, in a message that is sent back


class ChatChoice(Choice):
    def __init__(
        self, request: Request, service: Service, fields: ChatFields, parser: AnswerParser, stops: Stops
    ) -> None:
        super().__init__(request)
        self._parser, self._stop_tokens, self._parallel = parser, stops.tokens, fields.parallel_tool_calls
        self._logprobs = service.logprobs if fields.logprobs else None
        self._count = self._calls = 0

    def _delta(self, parts: list[Part]) -> Json:
        texts: dict[str, list[str]] = {}
        calls = []
        for kind, value in parts:
            if kind != "tool_calls":
                texts.setdefault(kind, []).append(value)
            elif self._parallel or not self._calls:
                call = {"id": f"call_{uuid4().hex[:24]}", "type": "function", "function": value._asdict()}
                calls.append({"index": self._calls} | call)
                self._calls += 1
        return {kind: "".join(text) for kind, text in texts.items()} | ({"tool_calls": calls} if calls else {})

    def _scores(self, start: int, stop: int | None = None) -> Json:
        if self._logprobs is None:
            return {}
        scores = [each for each in self.request.logprobs[start:stop] if each.token not in self._stop_tokens]
        return {"logprobs": self._logprobs.for_chat(scores)}

    def _finish_reason(self) -> str | None:
        return "tool_calls" if self._calls and self.request.finish_reason == "stop" else self.request.finish_reason

    def start(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def add(self, token: int) -> Json | None:
        self._count += 1
        delta, scores = self._delta(self._parser.add(token)), self._scores(self._count - 1, self._count)
        return {"delta": delta} | scores if delta or scores else None

    def finish(self) -> list[Json]:
        delta = self._delta(self._parser.finish())
        last: Json = {"delta": {}, "finish_reason": self._finish_reason()}
        return [{"delta": delta}, last] if delta else [last]

    def whole(self) -> Json:
        parts = [part for token in self.request.tokens for part in self._parser.add(token)]
        message = self._delta(parts + self._parser.finish())
        for call in message.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", "content": None if self._calls else "", "refusal": None} | message
        return {"message": message, "finish_reason": self._finish_reason()} | self._scores(0)


def _unsupported(given: Json, message: Message) -> Iterator[str]:
    """The fields of a message that would have no effect. `message` is `given`, as it was read."""
    yield from message.keys() - _MESSAGE_KEYS - _COPIED_KEYS
    if "reasoning_content" in message and message["role"] != "assistant":
        yield "reasoning_content"
    if isinstance(parts := given.get("content"), list):
        for index, part in enumerate(parts):
            if isinstance(part, dict) and part.get("type") == "text":
                yield from (f"content.{index}.{key}" for key in part.keys() - {"type", "text"} if part[key] is not None)


def _messages(fields: ChatFields) -> list[Message]:
    messages = read_messages(fields.messages, "messages")
    check_depth(messages)  # the arguments of calls were text until now
    for index, message in enumerate(messages):
        for key in _unsupported(fields.messages[index], message):
            param = f"messages.{index}.{key[:60]}"
            raise ApiError(400, f"{param}: this field is not supported", param)
        for key in message.keys() & {"name", "tool_call_id"}:
            checked_text(message[key], f"the {key} of message {index + 1}", "messages")
        if calls := message.get("tool_calls"):
            checked_text(json.dumps(calls, ensure_ascii=False), f"a tool call of message {index + 1}", "messages")
    return messages


def _max_tokens(fields: ChatFields) -> int | None:
    given = {fields.max_tokens, fields.max_completion_tokens} - {None}
    if len(given) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens differ; give one of them", "max_tokens")
    return given.pop() if given else None


def _one_call_only(parser: AnswerParser, prompt_length: int, end_token: int) -> LogitsProcessor:
    """Ends the answer after its first call. A stop string would also end it at a closing tag inside an argument."""

    def process(input_ids: Tensor, scores: Tensor) -> Tensor:
        parts = parser.add(int(input_ids[0, -1])) if input_ids.shape[1] > prompt_length else []
        if any(part.kind == "tool_calls" for part in parts):
            scores.fill_(-math.inf)[0, end_token] = 0
        return scores

    return process


def start(service: Service, fields: ChatFields) -> Completion:
    if (template := service.template) is None:
        message = "the model has no chat template; use /v1/completions, or start the server with --chat-template"
        raise ApiError(400, message, "messages")
    if fields.top_logprobs and not fields.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    service.check_choices(fields.n)
    messages, tools, forced = _messages(fields), offered_tools(fields), forced_call_schema(fields)
    if tools and template.calls is None:
        message = "the model's chat template has no tool calls in a form that the server reads; see --chat-template"
        raise ApiError(400, message, "tools")
    schema = forced or fields.response_format.enforced()
    service.check_length(template.render(messages, "messages", tools), "messages")
    prompt = template.encode(messages, "messages", tools, fields.chat_template_kwargs, reasoning=schema is None)
    opening = template.calls.open + template.calls.lead if forced and template.calls else ""
    prompt += service.tokenizer.encode(opening, add_special_tokens=False)
    limit = service.new_token_limit(len(prompt), _max_tokens(fields), service.limits.max_new_tokens, "messages")
    enforced = strict_calls(fields, template.calls) or schema
    stops = service.stops(fields, template.end_tokens)
    new_parser = partial(AnswerParser, template, prompt, stops.tokens, stops.strings, tools, opening)
    options: dict[str, Any] = {"json_schema": enforced, "logprobs": fields.top_logprobs if fields.logprobs else None}
    if tools and stops.tokens and not (fields.parallel_tool_calls or enforced):  # a grammar ends the answer by itself
        options["per_choice"] = lambda: {"logits_processor": _one_call_only(new_parser(), len(prompt), stops.tokens[0])}
    requests = service.submit(fields, [(prompt, limit)], stops, **options)
    choices = [ChatChoice(request, service, fields, new_parser(), stops) for request in requests]
    return Completion(fields, service.name, ("chat.completion", "chat.completion.chunk"), choices, len(prompt))
