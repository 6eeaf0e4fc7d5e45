"""Brings OpenAI's and ShareGPT's messages and tools into the form that chat templates take."""

import json
import re
from typing import Any, NamedTuple

from ..utils.errors import DataError

Message = dict[str, Any]
Tool = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_OTHER_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "function": "tool", "observation": "tool"}
_OTHER_KEYS = {"from": "role", "value": "content", "function_call": "tool_calls"}
_OTHER_KEYS |= dict.fromkeys(REASONING_KEYS, "reasoning_content")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = {"function", "name", "id", "type", "index", "parsed_arguments"}  # OpenAI's client adds the last two
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


class Chat(NamedTuple):
    messages: list[Message]
    answers: list[int]  # the indices of the messages to learn
    where: str
    tools: list[dict[str, Any]] | None = None


def normalize(name: str) -> str:
    return name.strip().casefold()


def checked_text(value: Any, what: str, where: str) -> str:
    if not isinstance(value, str):
        raise DataError(where, f"{what} is {'missing' if value is None else repr(value)[:60]}; expected text")
    if re.search("[\ud800-\udfff]", value):
        raise DataError(where, f"{what} holds half of a surrogate pair, which is not a character")
    return value


def from_json(value: Any, what: str, where: str) -> Any:
    """A table's cell holds a list as JSON, and OpenAI's format holds a call's arguments that way."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise DataError(where, f"{what} is not JSON: {error}") from None
    except RecursionError:
        raise DataError(where, f"{what} is nested too deeply") from None


def _functions(value: Any, what: str, where: str) -> list[dict[str, Any]]:
    """Tools or tool calls, each as {"type": "function", "function": {"name": ...}}."""
    value = from_json(value, what, where)
    functions = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict) and "function" not in item:
            outer = {key: item[key] for key in ("id", "type") if key in item}
            item = outer | {"function": {key: item[key] for key in item if key not in outer}}
        if not isinstance(item, dict) or not isinstance(item["function"], dict):
            raise DataError(where, f"{what} holds {repr(item)[:60]}; expected a function with a name")
        checked_text(item["function"].get("name"), f"a function's name in {what}", where)
        functions.append(item if "type" in item else {"type": "function"} | item)
    return functions


def read_tools(value: Any, where: str) -> list[dict[str, Any]]:
    return _functions(value, "tools", where)


def _tool_calls(value: Any, what: str, where: str) -> list[dict[str, Any]]:
    calls = []
    for call in _functions(value, f"the tool call of {what}", where):
        filled = [pair for pair in (*call.items(), *call["function"].items()) if pair[1] not in (None, "", [], {})]
        if unknown := {key for key, _ in filled} - _CALL_KEYS - set(_ARGUMENT_KEYS):
            raise DataError(
                where, f"the tool call of {what} has the key {min(unknown)[:60]!r}; expected name and arguments"
            )
        given = [item for key, item in filled if key in _ARGUMENT_KEYS] or [{}]
        if len(given) > 1:
            raise DataError(where, f"the tool call of {what} gives its arguments twice")
        arguments = from_json(given[0], f"the arguments text of {what}", where)
        if not isinstance(arguments, dict):
            raise DataError(where, f"the arguments of {what} are {repr(arguments)[:60]}; expected a JSON object")
        # Templates print this object, so it must not depend on the order or the extra keys of the client that wrote it.
        calls.append(call | {"function": {"name": call["function"]["name"], "arguments": arguments}})
    return calls


def _join_parts(message: Message, what: str, where: str) -> Message:
    texts: list[str] = []
    thoughts = [message["reasoning_content"]] if message.get("reasoning_content") else []
    for part in message["content"]:
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        if kind not in _TEXT_PARTS + REASONING_KEYS:
            raise DataError(where, f"{what} has a part of type {kind!r}; only text is supported")
        text = part.get("text", part.get(kind)) if isinstance(part, dict) else part
        (texts if kind in _TEXT_PARTS else thoughts).append(checked_text(text, f"a part of {what}", where))
    return message | {"content": "\n".join(texts), "reasoning_content": "\n".join(thoughts)}


def _message(given: dict[str, Any], what: str, where: str) -> Message:
    message: Message = {}
    for name, value in given.items():
        key = _OTHER_KEYS.get(normalize(name), normalize(name))
        if value is None or (value in ("", []) and key != "content"):
            continue
        if key in message and message[key] != value:
            raise DataError(where, f"{what} gives its {key} twice")
        message[key] = value
    role = normalize(checked_text(message.get("role"), f"the role of {what}", where))
    if role == "function_call":  # ShareGPT gives a call a turn of its own
        role, message["tool_calls"] = "assistant", message.pop("content", None)
    message["role"] = _OTHER_ROLES.get(role, role)
    if message["role"] not in ROLES:
        raise DataError(where, f"{what} has role {role!r}; expected {', '.join(ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise DataError(where, f"{what} has weight {message['weight']!r}; expected 0 or 1")
    if "refusal" in message and not message.get("content"):
        message["content"] = message.pop("refusal")
    if "tool_calls" in message:
        message = {"content": ""} | message | {"tool_calls": _tool_calls(message["tool_calls"], what, where)}
    content = message.get("content")
    is_parts = isinstance(content, list) and all(
        isinstance(p, str) or (isinstance(p, dict) and "type" in p) for p in content
    )
    if role == "tool" and content is not None and not isinstance(content, str) and not is_parts:
        message["content"] = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        message = _join_parts(message, what, where)
    checked_text(message.get("content"), f"the content of {what}", where)
    if not checked_text(message.get("reasoning_content", ""), f"the reasoning of {what}", where).strip():
        message.pop("reasoning_content", None)
    return message


def read_messages(value: Any, where: str) -> list[Message]:
    value = from_json(value, "messages", where)
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise DataError(where, 'expected a list of messages such as {"role": "user", "content": "Hello"}')
    return [_message(given, f"message {number}", where) for number, given in enumerate(value, 1)]
