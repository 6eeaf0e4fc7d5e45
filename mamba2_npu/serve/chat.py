"""/v1/chat/completions."""

from functools import partial
from uuid import uuid4

from ..chat.answers import AnswerParser, Part
from ..chat.encoder import END_THINK
from ..engine import Request
from .completion import Choice, Completion, Json
from .errors import ApiError
from .fields import ChatFields
from .forms import answer_form, compiled
from .limits import DEFAULT_CHAT_TOKENS
from .prompt import chat_prompt
from .reasoning import Budget
from .service import Service, Stops


class ChatChoice(Choice):
    def __init__(
        self, request: Request, service: Service, fields: ChatFields, parser: AnswerParser, stops: Stops
    ) -> None:
        super().__init__(request)
        self._parser, self._stop_tokens = parser, stops.tokens
        self._logprobs = service.logprobs if fields.logprobs else None
        self._count = self._calls = 0

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens

    def _delta(self, parts: list[Part]) -> Json:
        texts: dict[str, list[str]] = {}
        calls = []
        for kind, value in parts:
            if isinstance(value, str):
                texts.setdefault(kind, []).append(value)
            else:
                call = {"id": f"call_{uuid4().hex[:24]}", "type": "function", "function": value._asdict()}
                calls.append({"index": self._calls} | call)
                self._calls += 1
        return {kind: "".join(text) for kind, text in texts.items()} | ({"tool_calls": calls} if calls else {})

    def _scores(self, start: int, stop: int | None = None) -> Json:
        if self._logprobs is None:
            return {}
        scores = [each for each in self.request.logprobs[start:stop] if each.token not in self._stop_tokens]
        return {"logprobs": self._logprobs.for_chat(scores)}

    def _last_parts(self) -> list[Part]:
        return self._parser.finish(cut=self.request.finish_reason == "length")

    def _finish_reason(self) -> str:
        if self.request.finish_reason == "length" and not self._parser.is_done:
            return "length"
        return "tool_calls" if self._calls else "stop"

    def start(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def add(self, token: int) -> Json | None:
        self._count += 1
        delta, scores = self._delta(self._parser.add(token)), self._scores(self._count - 1, self._count)
        return {"delta": delta} | scores if delta or scores else None

    def finish(self) -> list[Json]:
        delta = self._delta(self._last_parts())
        last: Json = {"delta": {}, "finish_reason": self._finish_reason()}
        return [{"delta": delta}, last] if delta else [last]

    def whole(self) -> Json:
        parts = [part for token in self.request.tokens for part in self._parser.add(token)]
        message = self._delta(parts + self._last_parts())
        for call in message.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", "content": None if self._calls else "", "refusal": None} | message
        return {"message": message, "finish_reason": self._finish_reason()} | self._scores(0)


def _max_tokens(service: Service, fields: ChatFields, prompt_length: int) -> int | None:
    """The request's, or else as much of the operator's as fits."""
    given = {fields.max_tokens, fields.max_completion_tokens} - {None}
    if len(given) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens differ; give one of them", "max_tokens")
    if given or service.limits.max_new_tokens is None:
        return given.pop() if given else None
    return min(service.limits.max_new_tokens, max(service.max_length - prompt_length, 1))


def _watchers(parser: AnswerParser, budget: int | None, ending: list[int]) -> dict[str, object]:
    """The options with which the engine's worker follows an answer as its client will see it."""

    def is_done(token: int) -> bool:
        parser.add(token)
        return parser.is_done

    return {"stop_when": is_done, "logits_processor": None if budget is None else Budget(parser, budget, ending)}


def start(service: Service, fields: ChatFields) -> Completion:
    if fields.top_logprobs and not fields.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    service.check_choices(fields.n)
    prompt = chat_prompt(service, fields)
    template, ids, offer = prompt.template, prompt.ids, prompt.offer
    limit = service.new_token_limit(len(ids), _max_tokens(service, fields, len(ids)), DEFAULT_CHAT_TOKENS, "messages")
    stops, mixed = service.stops(fields, template.end_tokens), fields.content() is None
    new_parser = partial(
        AnswerParser, template, ids, stops.tokens, stops.strings, offer.shown(), offer.parallel, mixed, prompt.begun
    )
    form = answer_form(fields.content(), prompt)
    is_watched = stops.strings or prompt.budget is not None or (offer.tools and not offer.parallel)
    ending = template.tokenizer.encode(END_THINK, add_special_tokens=False)
    requests = service.submit(
        fields,
        [(ids, limit)],
        Stops(stops.tokens, ()),
        per_choice=lambda: _watchers(new_parser(), prompt.budget, ending) if is_watched else {},
        json_schema=compiled(service, form),
        logprobs=fields.top_logprobs if fields.logprobs else None,
    )
    choices = [ChatChoice(request, service, fields, new_parser(), stops) for request in requests]
    return Completion(fields, service.name, ("chat.completion", "chat.completion.chunk"), choices, len(ids))
