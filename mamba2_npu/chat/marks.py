"""Marks at the end of each field of a chat. Once it is rendered, they show where a field went, or that it was lost."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from .messages import Message

MARK_START = "\U000ffff0"
_MARK = re.compile(MARK_START + "(\\d+) ([a-z ]+\\d*)\U000ffff1")  # between two private-use characters

Field = tuple[int, str]  # a message's index, and what of it


def _trimmed(text: str) -> str:
    """The text without what templates trim from its end: white space, and Nemotron Nano 2's switch for reasoning."""
    return text.rstrip().removesuffix("/think").removesuffix("/no_think").rstrip()


def _mark(text: str, index: int, what: str) -> str:
    kept = _trimmed(text)
    return f"{kept}{MARK_START}{index} {what}\U000ffff1{text[len(kept) :]}"


def unmarked(marked: str, copies: Sequence[list[int]] = ()) -> tuple[str, dict[Field, int]]:
    """The text without its marks, and the offset of each. `copies` comes from `share_marks`."""
    places: dict[Field, int] = {}
    owners: dict[Field, Iterator[int]] = {}
    sharing, removed = {indices[0]: indices for indices in copies}, 0
    for match in _MARK.finditer(marked):
        index, what = int(match[1]), match[2]
        owner = next(owners.setdefault((index, what), iter(sharing.get(index, ()))), index)
        places.setdefault((owner, what), match.start() - removed)
        removed += len(match[0])
    return _MARK.sub("", marked), places


def _mark_functions(items: list[dict[str, Any]], index: int, what: str) -> list[dict[str, Any]]:
    return [
        item | {"function": item["function"] | {"name": _mark(item["function"]["name"], index, f"{what} {number}")}}
        for number, item in enumerate(items, 1)
    ]


def _mark_message(message: Message, index: int) -> Message:
    marked, content = dict(message), message["content"]
    thought, closed, rest = content.partition("</think>")
    if message["role"] == "assistant" and closed and thought.replace("<think>", "").strip():
        content = _mark(thought, index, "reasoning") + closed + rest
    if _trimmed(content) or not (message["role"] == "system" or "tool_calls" in message):
        marked["content"] = _mark(content, index, "content")
    if "reasoning_content" in message:
        marked["reasoning_content"] = _mark(message["reasoning_content"], index, "reasoning")
    if "tool_calls" in message:
        marked["tool_calls"] = _mark_functions(message["tool_calls"], index, "tool call")
    if isinstance(message.get("name"), str) and message["role"] != "tool":
        marked["name"] = _mark(message["name"], index, "name")
    return marked


def marked_fields(value: Any) -> Iterator[Field]:
    """The marks that a marked message or tool holds."""
    if isinstance(value, str):
        yield from ((int(index), what) for index, what in _MARK.findall(value))
    elif isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from marked_fields(item)


def mark_chat(messages: list[Message], tools: Any) -> tuple[list[Message], Any]:
    """The tools count as the message after the last."""
    marked = [_mark_message(message, index) for index, message in enumerate(messages)]
    return marked, _mark_functions(tools, len(marked), "tool") if tools else None


def share_marks(messages: list[Message], marked: list[Message]) -> tuple[list[Message], list[list[int]]]:
    """Give equal questions the same marks, since Mistral's templates compare them. Also returns their indices."""
    shared = list(marked)
    copies: dict[str, list[int]] = {}
    for index, message in enumerate(messages):
        if message["role"] == "user":
            indices = copies.setdefault(repr(sorted(message.items())), [])
            indices.append(index)
            shared[index] = marked[indices[0]]
    return shared, list(copies.values())


def describe(field: Field, messages: list[Message]) -> str:
    index, what = field
    owner = f" of message {index + 1} ({messages[index]['role']})" if index < len(messages) else ""
    return (what if what[-1].isdigit() else f"the {what}") + owner
