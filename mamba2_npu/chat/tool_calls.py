"""The forms in which models write tool calls."""

import ast
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from ..utils.errors import DataError
from .template import QUESTION, ChatTemplate

_TAGS = {"<tool_call>": "</tool_call>", "<TOOLCALL>": "</TOOLCALL>"}
_PROBE = {"type": "function", "function": {"name": "probe", "arguments": {}}}
_CLOSED_STRINGS = re.compile(r"""(?:[^"']|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')*+""", re.DOTALL)
# Nemotron 3's form, as a response template of transformers, which gives each value the type in its tool's schema.
_XML_CALLS = {
    "start_anchor_pattern": r"\A",
    "fields": {
        "calls": {
            "open_pattern": r"<function=(?P<name>[^>\n]+)>",
            "close_pattern": r"</function>\s*(?=<function=|\Z)",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        }
    },
}


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class CallFormat(NamedTuple):
    """The tags around a template's calls, and what it writes between the first tag and a call's JSON object."""

    open: str
    close: str
    lead: str


def call_format(template: ChatTemplate) -> CallFormat | None:
    """Found from how the template itself writes a call. None if it writes none, or in a form that we cannot read."""
    chat: list[Any] = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [_PROBE]}, QUESTION]
    try:
        text = template.render(chat, "a call", [{"type": "function", "function": {"name": "other"}}])
    except DataError:
        return None
    before, found, _ = text.partition("Question")[2].partition("probe")
    for tag, close in _TAGS.items():
        if found and tag in before:
            lead = before.rpartition(tag)[2]
            if "{" in lead or "<function=" in lead:
                return CallFormat(tag, close, re.split("[{<]", lead)[0])
    return None


def _literal(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError:
        return ast.literal_eval(text)  # Falcon-H1's template shows the model a Python dict


def _has_open_parameter(text: str) -> bool:
    return "<parameter=" in text.rpartition("</parameter>")[2]


def ends_in_argument(text: str) -> bool:
    """Whether it is the start of a call, in any of the forms, that is cut inside an argument's text."""
    text = text.strip()
    if text.startswith("<function="):
        return _has_open_parameter(text) and not text.endswith("</function>")
    return text.startswith(("{", "[")) and _CLOSED_STRINGS.fullmatch(text) is None


def _call(value: Any) -> ToolCall:
    name, arguments = value["name"], value.get("arguments", value.get("parameters", {}))
    arguments = _literal(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError("expected a name and an object")
    call = ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    "".join(call).encode()  # an escape can spell half of a surrogate pair
    return call


def parse_calls(tokenizer: Any, text: str, tools: list[dict[str, Any]]) -> list[ToolCall]:
    """The calls in the text between a pair of tags. There are none if it is cut short or malformed."""
    text = text.strip()
    with suppress(ValueError, TypeError, KeyError, SyntaxError, RecursionError, MemoryError):
        if not text.startswith("<function="):
            value = _literal(text.removeprefix("[") if text.endswith("}") else text)  # a list may be left open
            return [_call(each) for each in (value if isinstance(value, list) else [value])]
        if text.endswith("</function>") and not _has_open_parameter(text):
            found = tokenizer.parse_response(text, _XML_CALLS, prefix="", tools=tools)["calls"]
            return [_call(each["function"]) for each in found]
    return []
