"""Splits a model's answer into its reasoning, its content and its tool calls, as the tokens come."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..hf.tokenizers.streaming import Detokenizer
from .encoder import END_THINK, THINK, ChatEncoder
from .tool_calls import ends_in_argument, parse_calls


class Part(NamedTuple):
    """`kind` is "content" or "reasoning_content" with text, or "tool_calls" with a call."""

    kind: str
    value: Any


class AnswerParser:
    """Reads one answer. Calls are looked for only if there are `tools`; a malformed one is given back as content.

    The white space around reasoning and calls is the template's, and is dropped.
    opening: the start of a call, which was written for the model at the end of its prompt.
    """

    def __init__(
        self,
        template: ChatEncoder,
        prompt: Sequence[int],
        stop_ids: Iterable[int],
        stop_strings: Iterable[str],
        tools: list[dict[str, Any]] | None = None,
        opening: str = "",
    ) -> None:
        self._template, self._tools = template, tools or []
        self._text = Detokenizer(template.tokenizer, prompt, stop_ids, stop_strings)
        fields: dict[str, Any] = {"content": {}}
        tags: list[str] = []
        if template.has_reasoning:
            fields["reasoning_content"] = {"open_pattern": rf"\A\s*{THINK}", "close": END_THINK}
            tags += THINK, END_THINK
        if tools and template.calls:
            # A call that was begun for the model is JSON to its end, and its strings may hold the closing tag.
            closing = {"close_pattern": r"\Z"} if opening else {"close": template.calls.close}
            fields["tool_calls"] = {"open": template.calls.open} | closing
            tags += template.calls.open, template.calls.close
        # The detokenizer skips special tokens, so these tags are put back.
        self._hidden_tags = {template.special[tag]: tag for tag in tags if tag in template.special}
        self._after_tag = template.starts_in_reasoning(prompt)
        self._parser = template.tokenizer.get_response_parser(
            {"start_anchor_pattern": r"\A", "fields": fields}, prefix=THINK * self._after_tag + opening
        )
        self._call, self._space = "".join(event.get("text", "") for event in self._parser.initial_events), ""

    def add(self, token: int) -> list[Part]:
        text = self._text.add(token)
        if token in self._hidden_tags and self._text.stop_string is None:
            text += self._text.flush() + self._hidden_tags[token]
        return list(self._feed(text))

    def finish(self) -> list[Part]:
        parts = list(self._feed(self._text.flush()))
        parts += self._parts(self._parser.finalize()[1], closed=False)
        return [*parts, Part("content", self._space)] if self._space else parts

    def _feed(self, text: str) -> Iterator[Part]:
        for piece in filter(None, re.split("(?<=>)", text)):  # so that a call can be opened again right after a tag
            yield from self._parts(self._parser.feed(piece))

    def _parts(self, events: list[dict[str, Any]], closed: bool = True) -> Iterator[Part]:
        for event in events:
            kind, step = event["field"], event["type"]
            if step == "region_chunk" and kind == "tool_calls":
                self._call += event["text"]
            elif step == "region_chunk":
                yield from self._trimmed(kind, event["text"])
            elif step == "region_close" and kind == "tool_calls":
                yield from self._calls(closed)
            elif kind == "reasoning_content":
                self._space, self._after_tag = "", True

    def _trimmed(self, kind: str, text: str) -> Iterator[Part]:
        """Holds white space back while a tag may follow it."""
        text = text.lstrip() if self._after_tag else self._space + text
        shown = text.rstrip() if self._tools or kind != "content" else text
        self._space = text[len(shown) :]
        if shown:
            self._after_tag = False
            yield Part(kind, shown)

    def _calls(self, closed: bool) -> Iterator[Part]:
        if closed and (tags := self._template.calls) and ends_in_argument(self._call):
            self._call += tags.close
            self._parser.feed(tags.open)
            return
        text, self._call = self._call, ""
        calls = parse_calls(self._template.tokenizer, text, self._tools)
        if calls:
            self._space, self._after_tag = "", True
            yield from (Part("tool_calls", call) for call in calls)
        elif tags := self._template.calls:
            yield from self._trimmed("content", tags.open + text + tags.close * closed)
