"""The forms in which models write tool calls. A call is read exactly, or it stays text."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ..utils.errors import DataError
from .arguments import UNREADABLE, Parameters, literal
from .messages import Tool
from .template import CALLING_CHAT, OTHER_TOOLS, ChatTemplate
from .xml_calls import FUNCTION, XmlCalls, is_laid_out

_TAGS = {"<tool_call>": "</tool_call>", "<TOOLCALL>": "</TOOLCALL>"}
_STRING = r""""[^"\\]*+(?:\\.[^"\\]*+)*+"|'[^'\\]*+(?:\\.[^'\\]*+)*+'"""
_NEXT_WORD = re.compile(rf"\s*(.{{0,{len(FUNCTION)}}})", re.DOTALL)


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class CallFormat(NamedTuple):
    """The tags around a template's calls, what it writes between the first tag and the call, and the call's syntax."""

    open: str
    close: str
    lead: str
    is_xml: bool = False


def call_format(template: ChatTemplate) -> CallFormat | None:
    """Found from how the template itself writes a call. None if it writes none, or in a form that we cannot read."""
    try:
        text = template.render(CALLING_CHAT, "a call", OTHER_TOOLS)
    except DataError:
        return None
    before, found, _ = text.partition("Question")[2].partition("probe")
    for tag, close in _TAGS.items():
        if found and tag in before:
            lead = before.rpartition(tag)[2]
            if "{" in lead or FUNCTION in lead:
                return CallFormat(tag, close, re.split("[{<]", lead)[0], FUNCTION in lead)
    return None


def _call(name: str, arguments: object) -> ToolCall:
    if not isinstance(arguments, dict):
        raise TypeError("expected an object")
    call = ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    call.arguments.encode()  # an escape can spell half of a surrogate pair
    return call


def _next_word(text: str, at: int) -> str:
    found = _NEXT_WORD.match(text, at)
    return found[1] if found else ""


class CallReader:
    """Reads the calls to `tools`. Each method takes text that starts with the opening tag."""

    def __init__(self, form: CallFormat, tools: Sequence[Tool]) -> None:
        self.form = form
        self._tools = {tool["function"]["name"]: Parameters(tool["function"].get("parameters")) for tool in tools}
        self._xml = XmlCalls(form.close, self._tools)
        close = re.escape(form.close)
        self._json = re.compile(rf"""((?:[^"'<]++|{_STRING}|(?!{close})<)*+)({close}|\Z)""", re.DOTALL)
        self._next_call = re.compile(rf"{close}(?=\s*{re.escape(form.open)})")

    def is_stray(self, text: str) -> bool:
        """Whether no call can follow the tag, as when the model only mentions it."""
        word = _next_word(text, len(self.form.open))
        return not (word.startswith(("{", "[")) or FUNCTION.startswith(word))

    def ends_inside(self, text: str) -> bool:
        """Whether its last call seems to go on."""
        if FUNCTION.startswith(_next_word(text, len(self.form.open))):
            if text.rfind(self.form.open) > text.rfind(self.form.close):
                return True
            return any(isinstance(item, str) and FUNCTION in item for item in self.read(text))
        at = 0
        while (start := text.find(self.form.open, at)) >= 0:
            at = start + len(self.form.open)
            if _next_word(text, at)[:1] in ("", "{", "["):
                if (found := self._json.match(text, at)) is None or not found[2]:
                    return True
                at = found.end()
        return False

    def settled(self, text: str, parallel: bool) -> int:
        """How much of it can be read before the answer has ended.

        In XML, only what follows a closing tag shows that it was not part of a value. If one call is all that is
        wanted, the start of another has to do.
        """
        if _next_word(text, len(self.form.open)) != FUNCTION:
            found = self._json.match(text, len(self.form.open))
            return found.end() if found and found[2] else 0
        if not parallel and text.endswith(self.form.open):
            end = max((found.end() for found in self._next_call.finditer(text)), default=0)
            return end if end and isinstance(self.read(text[:end])[0], ToolCall) else 0
        return 0

    def read(self, text: str, cut: bool = False) -> list[ToolCall | str]:
        """Its calls and the text around them. cut: the answer reached its token limit where the text ends."""
        items: list[ToolCall | str] = []
        at, after_xml = 0, False
        while at < len(text):
            calls, end = self._calls(text, at, cut)
            # The true end of a call would be left over if a value had been cut at tags that it holds.
            if after_xml and not calls and self._is_leftover(text[at:end], cut and end == len(text)):
                return [text]
            after_xml = after_xml or (bool(calls) and _next_word(text, at + len(self.form.open)) == FUNCTION)
            items += calls or [text[at:end]]
            at = end
        return items

    def _is_leftover(self, text: str, cut: bool) -> bool:
        starts_call = self.form.open.startswith(text.lstrip()[: len(self.form.open)])
        return self._xml.ending.search(text) is not None or (cut and not starts_call)

    def _calls(self, text: str, at: int, cut: bool) -> tuple[list[ToolCall], int]:
        """The calls that start at `at`, and their end. If there are none, the end of the text that stays text."""
        body = at + len(self.form.open)
        word = _next_word(text, body) if text.startswith(self.form.open, at) else ""
        if word == FUNCTION:
            with suppress(*UNREADABLE):
                if (read := self._xml.read(text, body)) and (not cut or text.endswith(self.form.close, 0, read[1])):
                    return [_call(*each) for each in read[0]], read[1]
            close = -1 if is_laid_out(text, body) else text.find(self.form.close, body)
            return [], len(text) if close < 0 else close + len(self.form.close)
        if word.startswith(("{", "[")):
            found = self._json.match(text, body)
            return (self._json_calls(found[1].strip()), found.end()) if found else ([], len(text))
        following = text.find(self.form.open, at + 1)
        return [], len(text) if following < 0 else following

    def _json_calls(self, text: str) -> list[ToolCall]:
        with suppress(*UNREADABLE):
            value = literal(text + "]" if text.startswith("[") and text.endswith("}") else text)  # a list left open
            return [self._json_call(each) for each in (value if isinstance(value, list) else [value])]
        return []

    def _json_call(self, value: object) -> ToolCall:
        if not isinstance(value, dict) or value.get("name") not in self._tools:
            raise ValueError("expected the name of a tool")
        keys = value.keys() - {"name", "id", "type"}
        if keys not in (set(), {"arguments"}, {"parameters"}):
            raise ValueError("the other keys would be lost")
        arguments = value[keys.pop()] if keys else {}
        return _call(value["name"], literal(arguments) if isinstance(arguments, str) else arguments)
