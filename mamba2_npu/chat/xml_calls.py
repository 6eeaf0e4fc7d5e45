"""Nemotron 3's calls, in which each value stands unescaped between `<parameter=KEY>` and `</parameter>`.

A value may hold these very tags. So a closing tag counts only on a line of its own and before the next tag of the call,
and a call that could also mean something else is not read at all.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from .arguments import Parameters

FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"
_HEAD = re.compile(r"\s*<function=([^>\n]+)>")
_TAIL = re.compile(r"\s*</function>")
_OPENING = re.compile(r"\s*<parameter=([^<\n]*)>\n")
_ANY_OPENING = re.compile(r"<parameter=([^>\n]*)>")
_ANY_TAG = re.compile(f"{PARAMETER}|{END_PARAMETER}")
_LOOSE = re.compile(r"\s*<parameter=([^>\n]*)>((?:(?!<parameter=|</parameter>).)*+)</parameter>", re.DOTALL)


class _Reading(NamedTuple):
    """A function's keys with the texts of their values, and where it ends."""

    pairs: list[tuple[str, str]]
    end: int


def is_laid_out(text: str, at: int) -> bool:
    """Whether the call at `at` starts as the template writes one, so that its values may hold any tag."""
    head = _HEAD.match(text, at)
    return head is not None and _OPENING.match(text, head.end()) is not None


def _loose(text: str, at: int) -> _Reading | None:
    """In any layout, with no parameter's tag inside a value."""
    pairs = []
    while found := _LOOSE.match(text, at):
        pairs.append((found[1], found[2].removeprefix("\n").removesuffix("\n")))
        at = found.end()
    tail = _TAIL.match(text, at)
    return _Reading(pairs, tail.end()) if tail else None


def _typed(pairs: list[tuple[str, str]], parameters: Parameters) -> dict[str, object] | None:
    """None if a key is repeated, if an unknown one could be part of a string before it, or if tags spoil a value."""
    arguments: dict[str, object] = {}
    after_string = False
    for key, text in pairs:
        if key in arguments or (after_string and not parameters.takes(key)):
            return None
        if ">" in key and not parameters.declares(key):
            return None
        arguments[key] = parameters.value(key, text)
        if arguments[key] == text and _ANY_TAG.search(text) and not parameters.allows(key, text):
            return None
        after_string = after_string or isinstance(arguments[key], str)
    return arguments


def _may_have_swallowed(reading: _Reading, parameters: Parameters, nested: bool) -> bool:
    """Whether a value could have run on, over a closing tag, into another argument or another call."""
    given = {key for key, _ in reading.pairs}
    for _, text in reading.pairs:
        keys = set(_ANY_OPENING.findall(text))
        if any(map(parameters.takes, keys if nested else keys - given)) or (keys and FUNCTION in text and not nested):
            return True
    return False


class XmlCalls:
    """close: the tag that ends a call. tools: each one's parameters, by its name."""

    def __init__(self, close: str, tools: Mapping[str, Parameters]) -> None:
        self._tools = tools
        self._end = re.compile(rf"\s*(?:{re.escape(close)}|\Z)")
        self.ending = re.compile(END_FUNCTION + self._end.pattern)
        following = rf"{PARAMETER}[^<\n]*>\n|\s*{END_FUNCTION}(?:{self._end.pattern}|\s*{FUNCTION})"
        self._closing = re.compile(rf"\n{END_PARAMETER}\n(?={following})")

    def read(self, text: str, at: int) -> tuple[list[tuple[str, dict[str, object]]], int] | None:
        """The names and arguments from `at`, after an opening tag, up to its closing tag, and where that ends."""
        calls = []
        while (head := _HEAD.match(text, at)) and head[1] in self._tools:
            if (found := self._arguments(text, head.end(), self._tools[head[1]])) is None:
                break
            arguments, at = found
            calls.append((head[1], arguments))
            if end := self._end.match(text, at):
                return calls, end.end()
        return None

    def _arguments(self, text: str, at: int, parameters: Parameters) -> tuple[dict[str, object], int] | None:
        for nested in (False, True):
            reading = self._laid_out(text, at, nested)
            if reading is None and not nested:
                reading = _loose(text, at)
            if reading is None or _may_have_swallowed(reading, parameters, nested):
                continue
            if (arguments := _typed(reading.pairs, parameters)) is not None:
                return arguments, reading.end
        return None

    def _laid_out(self, text: str, at: int, nested: bool) -> _Reading | None:
        """nested: the tags inside a value come in pairs, as in a text that shows a call."""
        pairs = []
        while opening := _OPENING.match(text, at):
            closing = self._paired(text, opening.end()) if nested else self._closing.search(text, opening.end())
            if closing is None:
                return None
            pairs.append((opening[1], text[opening.end() : closing.start()]))
            at = closing.end()
        tail = _TAIL.match(text, at)
        return _Reading(pairs, tail.end()) if tail else None

    def _paired(self, text: str, at: int) -> re.Match[str] | None:
        """The first closing tag from `at` that has no opening tag of its own."""
        depth = 0
        for tag in _ANY_TAG.finditer(text, at):
            if tag[0] == PARAMETER:
                depth += 1
            elif depth:
                depth -= 1
            elif tag.start() > at and (closing := self._closing.match(text, tag.start() - 1)):
                return closing
        return None
