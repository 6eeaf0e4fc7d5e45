"""Splits a model's answer into its reasoning, its content and its tool calls, as the tokens come."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..hf.tokenizers.streaming import Detokenizer, StopStrings
from .encoder import END_THINK, THINK, ChatEncoder
from .messages import Tool
from .tool_calls import CallReader, ToolCall

CONTENT, REASONING, CALLS = "content", "reasoning_content", "tool_calls"
# Each look at a call in progress reads all of it. After this many, it waits for the end of the answer.
_MOST_LOOKS = 32


class Part(NamedTuple):
    """`kind` is `CONTENT` or `REASONING` with text, or `CALLS` with a call."""

    kind: str
    value: str | ToolCall


def _before_tags(text: str, tags: Sequence[str]) -> int:
    """The length of the text up to its first tag, or to an end that may become one."""
    found = [at for tag in tags if (at := text.find(tag)) >= 0]
    last = text.rfind("<")
    return (
        min(found) if found else last if any(tag.startswith(text[last:]) for tag in tags) and last >= 0 else len(text)
    )


class AnswerParser:
    """Reads one answer. Calls are looked for only if there are `tools`; a malformed one is given back as text.

    The white space around reasoning and calls is the template's, and is dropped. Stop strings apply to the content.
    A call in the reasoning counts only if no answer follows it, since otherwise it was a draft.
    parallel: whether the answer goes on after its first call.
    mixed: whether a call can follow content. It cannot if the content has a schema, whose strings may hold any tag.
    begun: the text of the message that the prompt ends inside, if it does.
    """

    def __init__(
        self,
        template: ChatEncoder,
        prompt: Sequence[int],
        stop_ids: Iterable[int],
        stop_strings: Iterable[str],
        tools: list[Tool] | None = None,
        parallel: bool = True,
        mixed: bool = True,
        begun: str | None = None,
    ) -> None:
        self._text, self._stops = Detokenizer(template.tokenizer, prompt, stop_ids), StopStrings(stop_strings)
        self._reader = CallReader(template.calls, tools) if tools and template.calls else None
        self._parallel, self._mixed = parallel, mixed
        self._special = {token: text for text, token in template.special.items() if token not in self._text.stop_ids}
        self._tags = [THINK, END_THINK] if template.has_reasoning else []
        self._tags += self._reader.form[:2] if self._reader else []
        self._kind = REASONING if template.starts_in_reasoning(prompt, begun) else CONTENT
        self._may_start_reasoning = template.has_reasoning and self._kind == CONTENT and not begun
        self._after_tag = self._kind == REASONING and not begun
        self._pending = ""  # what cannot be told apart yet: the start of a tag, or calls
        self._looks, self._in_call = 0, False  # at the pending calls, and what the last of them found
        self._space = ""
        self._drafts = ""  # the end of the reasoning, from its first call
        self._has_call, self.reasoning_tokens = False, 0

    @property
    def is_done(self) -> bool:
        """Whether the answer has ended, at a stop string or with its only call."""
        return self._stops.found is not None or (self._has_call and not self._parallel)

    def can_end_reasoning(self) -> bool:
        """Whether the model is reasoning, and is neither inside a character nor inside a call."""
        if self._kind != REASONING or self._text.pending or END_THINK in self._pending:
            return False
        return not (self._holds_call() and self._in_call)

    def add(self, token: int) -> list[Part]:
        self.reasoning_tokens += self._kind == REASONING and token not in self._text.stop_ids
        if token not in self._special:
            return self._feed(self._text.add(token))
        parts, text = self._feed(self._text.flush()), self._special[token]
        if text in self._tags or self._holds_call():
            return parts + self._feed(text)
        if self._kind == CONTENT and (shown := self._stops.release(text, shown=False)):
            parts.append(Part(CONTENT, shown))
        return parts

    def finish(self, cut: bool = False) -> list[Part]:
        """cut: the answer reached its token limit."""
        parts = self._feed(self._text.flush())
        if self._kind == REASONING and self._reader and self._holds_call():
            self._drafts, self._pending = self._pending, ""
        if self._drafts and not self._pending.strip():
            parts += self._last_drafts(cut)
        if self._reader and self._holds_call():
            parts += self._items(self._reader.read(self._pending, cut))
        else:
            parts += self._trimmed(self._pending)
        if self._kind == CONTENT and not self.is_done and (rest := self._stops.release(self._space, hold=False)):
            parts.append(Part(CONTENT, rest))
        return parts

    def _holds_call(self) -> bool:
        return self._reader is not None and self._pending.startswith(self._reader.form.open)

    def _feed(self, text: str) -> list[Part]:
        parts: list[Part] = []
        *closed, rest = text.split(">")  # a token may end one tag and start the next
        for piece in filter(None, (*(each + ">" for each in closed), rest)):
            self._pending += piece
            while self._pending and not self.is_done and (step := self._step()) is not None:
                parts += step
        return parts

    def _take(self, length: int) -> str:
        taken, self._pending = self._pending[:length], self._pending[length:]
        self._looks = 0
        return taken

    def _step(self) -> Iterable[Part] | None:
        """Takes the next thing from the pending text. None if that needs more text."""
        if self._may_start_reasoning:
            start = self._pending.lstrip()
            if start.startswith(THINK):
                self._kind, self._pending, self._after_tag = REASONING, start.removeprefix(THINK), True
            elif THINK.startswith(start):
                return None
            self._may_start_reasoning = False
            return []
        if self._reader and self._holds_call():
            return self._step_in_call(self._reader)
        if self._kind == REASONING and self._pending.startswith(END_THINK):
            self._take(len(END_THINK))
            self._kind, self._after_tag = CONTENT, True
            self._space = self._space if self._drafts else ""
            return []
        tags = [END_THINK] if self._kind == REASONING else []
        length = _before_tags(self._pending, [*tags, self._reader.form.open] if self._reader else tags)
        return self._trimmed(self._take(length)) if length else None

    def _step_in_call(self, reader: CallReader) -> Iterable[Part] | None:
        text = self._pending
        if reader.is_stray(text):
            return self._trimmed(self._take(len(reader.form.open)))
        if self._looks == _MOST_LOOKS or not text.endswith((*reader.form[:2], END_THINK)):
            return None
        self._looks += 1
        if self._kind == CONTENT:
            length = reader.settled(text, self._parallel)
            return self._items(reader.read(self._take(length))) if length else None
        self._in_call = reader.ends_inside(text.removesuffix(END_THINK))
        if text.endswith(END_THINK) and not self._in_call:
            self._drafts = self._take(len(text) - len(END_THINK))
            return []
        return None

    def _last_drafts(self, cut: bool) -> list[Part]:
        """No answer has followed the calls in the reasoning, unless a broken one has hidden the reasoning's end."""
        assert self._reader is not None
        text, self._drafts, kind, self._kind = self._drafts, "", self._kind, REASONING
        items = self._reader.read(text, cut)
        thought, closed, answer = text.partition(END_THINK)
        self._after_tag = False
        if kind == REASONING and any(isinstance(item, str) and END_THINK in item for item in items):
            return [*self._trimmed(thought), *self._feed(closed + answer)]
        return list(self._items([text] if cut else items))

    def _items(self, items: Iterable[ToolCall | str]) -> Iterator[Part]:
        for item in items:
            if isinstance(item, str):
                yield from self._trimmed(item)
            elif not self.is_done:
                yield from self._drafts_as_text()
                if held := self._stops.release("", hold=False):
                    yield Part(CONTENT, held)
                self._space, self._after_tag, self._has_call = "", True, True
                yield Part(CALLS, item)

    def _drafts_as_text(self) -> Iterator[Part]:
        if self._drafts:
            yield Part(REASONING, self._space + self._drafts.rstrip())
            self._space = self._drafts = ""

    def _trimmed(self, text: str) -> Iterator[Part]:
        """Holds white space back while a tag may follow it."""
        text = text.lstrip() if self._after_tag else text
        if not text or self.is_done:
            return
        yield from self._drafts_as_text()
        text = self._space + text
        shown = text.rstrip() if self._reader or self._kind == REASONING else text
        self._space, self._after_tag = text[len(shown) :], False
        if shown and self._kind == CONTENT:
            self._reader = self._reader if self._mixed else None
            shown = self._stops.release(shown)
        if shown:
            yield Part(self._kind, shown)
