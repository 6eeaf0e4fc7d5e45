"""A chat's answer in the form of /v1/responses: a list of items, and the events that build it."""

import time
from itertools import count
from uuid import uuid4

from ..chat.answers import CALLS, CONTENT, REASONING
from .completion import Completion, Event, Json
from .errors import ApiError

# For each kind of text: its item's type, the start of its id, and its part's type.
_TEXT_ITEMS = {REASONING: ("reasoning", "rs", "reasoning_text"), CONTENT: ("message", "msg", "output_text")}


def _part(kind: str, text: str) -> Json:
    return {"type": _TEXT_ITEMS[kind][2], "text": text} | (
        {"annotations": [], "logprobs": []} if kind == CONTENT else {}
    )


class ResponseReply:
    """settings: the request's fields that a response repeats."""

    def __init__(self, completion: Completion, settings: Json) -> None:
        self.choices, self.stream, self._completion = completion.choices, completion.stream, completion
        self._head = {"id": f"resp_{uuid4().hex}", "object": "response", "created_at": int(time.time())}
        self._head |= settings | {"store": False, "error": None, "incomplete_details": None, "usage": None}
        self._numbers = count()
        self._output: list[Json] = []  # the items that are done
        self._item: Json = {}  # and the one after them, with the kind and the pieces of its text
        self._kind: str | None = None
        self._texts: list[str] = []
        self._status = "in_progress"

    def whole(self) -> Json:
        choice = self.choices[0].whole()
        self.events(0, choice | {"delta": choice["message"]})
        return self._ended()

    def opening(self) -> list[Event]:
        return [self._event(name, response=self._response()) for name in ("created", "in_progress")]

    def events(self, index: int, chunk: Json) -> list[Event]:
        delta, events = chunk["delta"], []
        for kind in _TEXT_ITEMS:
            if delta.get(kind):
                events += self._text(kind, delta[kind])
        for call in delta.get(CALLS, ()):
            events += self._end_text() + self._call(call)
        if reason := chunk.get("finish_reason"):
            self._status = "incomplete" if reason == "length" else "completed"
            if self._kind != CONTENT and reason == "stop" and all(item["type"] == "reasoning" for item in self._output):
                events += self._text(CONTENT, "")  # clients look for a message or a call
            events += self._end_text(self._status)
        return events

    def closing(self) -> list[Event]:
        return [self._event(self._status, response=self._ended())]

    def failure(self, error: ApiError) -> list[Event]:
        self._status = "failed"
        problem = {"code": "invalid_prompt" if error.status < 500 else "server_error", "message": str(error)}
        return [self._event("failed", response=self._response() | {"error": problem})]

    def _event(self, name: str, /, **fields: object) -> Event:
        kind = f"response.{name}"
        return Event({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)

    def _response(self) -> Json:
        return self._head | {"status": self._status, "output": list(self._output)}

    def _ended(self) -> Json:
        counts = self._completion.usage()
        usage = {
            "input_tokens": counts["prompt_tokens"],
            "input_tokens_details": counts["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": counts["completion_tokens"],
            "output_tokens_details": counts["completion_tokens_details"],
            "total_tokens": counts["total_tokens"],
        }
        details = {"reason": "max_output_tokens"} if self._status == "incomplete" else None
        return self._response() | {"usage": usage, "incomplete_details": details}

    def _in_item(self, name: str, /, **fields: object) -> Event:
        return self._event(name, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _start_item(self, kind: str, prefix: str, **fields: object) -> Event:
        self._item = {"type": kind, "id": f"{prefix}_{uuid4().hex}", "status": "in_progress", **fields}
        return self._event("output_item.added", output_index=len(self._output), item=self._item)

    def _end_item(self, **fields: object) -> Event:
        self._output.append(self._item | fields)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _text(self, kind: str, text: str) -> list[Event]:
        item, prefix, part = _TEXT_ITEMS[kind]
        events: list[Event] = []
        if kind != self._kind:
            own: Json = {"role": "assistant"} if kind == CONTENT else {"summary": []}
            events += *self._end_text(), self._start_item(item, prefix, content=[], **own)
            events.append(self._in_item("content_part.added", content_index=0, part=_part(kind, "")))
            self._kind, self._texts = kind, []
        self._texts.append(text)
        return [*events, self._in_item(f"{part}.delta", delta=text, **self._in_part())]

    def _in_part(self) -> Json:
        return {"content_index": 0} | ({"logprobs": []} if self._kind == CONTENT else {})

    def _end_text(self, status: str = "completed") -> list[Event]:
        if self._kind is None:
            return []
        part = _part(self._kind, "".join(self._texts))
        events = [
            self._in_item(f"{part['type']}.done", text=part["text"], **self._in_part()),
            self._in_item("content_part.done", content_index=0, part=part),
            self._end_item(content=[part], status=status),
        ]
        self._kind = None
        return events

    def _call(self, call: Json) -> list[Event]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        return [
            self._start_item("function_call", "fc", call_id=call["id"], name=name, arguments=""),
            self._in_item("function_call_arguments.delta", delta=arguments),
            self._in_item("function_call_arguments.done", name=name, arguments=arguments),
            self._end_item(arguments=arguments, status="completed"),
        ]
