"""Reads the file of `generate --prompts`. A row makes the prompt that fine-tuning makes of it, without its answer."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..chat.messages import Chat, Message, Tool, from_json, read_messages
from ..finetune.rows import ANSWERS, Completion, Record, RowParser, json_value
from ..finetune.tables import refuse_table
from ..utils.errors import DataError
from .inputs import open_text

_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv", ".parquet", ".xlsx")
_OTHER_FORMATS = (".docx", ".xls", ".ods", ".gz")
_EXPECTED_ROW = 'expected one JSON object a line, such as {"prompt": "Hello"}'
_EXPECTED_KEYS = "expected prompt, instruction or messages (other names can be given with --columns)"
_CHATS = ("messages", "conversations")
_QUESTIONS = ("prompt", "instruction", "input")
_CONTEXT = ("context", "history", "system", "tools")
_STAND_IN = {"role": "assistant", "content": "?"}  # `RowParser` takes only rows that have an answer
_REFERENCE_KEYS = {
    "content": "reference",
    "reasoning_content": "reference_reasoning",
    "tool_calls": "reference_tool_calls",
}


class Prompt(NamedTuple):
    """A text, or else messages with their tools.

    reference: the output's keys for the row's own answer. given: the messages as the file spells them.
    """

    line: int
    text: str | None
    id: object = None
    messages: list[Message] | None = None
    tools: list[Tool] | None = None
    reference: dict[str, object] | None = None
    given: list[object] | None = None


def _without_answer(value: object, where: str) -> tuple[list[Message], dict[str, object] | None]:
    messages = read_messages(value, where)
    if not messages or messages[-1]["role"] != "assistant":
        return messages, None
    return messages[:-1], {name: messages[-1][key] for key, name in _REFERENCE_KEYS.items() if key in messages[-1]}


def _prompt(number: int, record: Record, parser: RowParser) -> Prompt:
    where, pairs = record[0], list(record[1])
    columns = parser.known_columns(where, pairs)
    parser.unused.update(name for name, value in pairs if value not in (None, "", []) and not parser.knows(name))
    filled = {name: value for name, value in columns.items() if value not in (None, "", [])}
    values = {name: filled[name] for name in (*_QUESTIONS, *_CONTEXT) if name in filled}
    answers = [filled[name] for name in ANSWERS if name in filled]
    reference: dict[str, object] | None = {"reference": answers[0]} if answers else None
    given = None
    if any(answer != answers[0] for answer in answers):
        raise DataError(where, f"the row has two answers; keep one of {', '.join(ANSWERS)}")
    if chat := next((name for name in _CHATS if name in filled), None):
        messages, last = _without_answer(filled[chat], where)
        if not messages:
            raise DataError(where, "the chat has no message to answer")
        given = None if "system" in values else from_json(filled[chat], "messages", where)[: len(messages)]
        values["messages"], reference = [*messages, _STAND_IN], last or reference
    elif not values.keys().isdisjoint(_QUESTIONS):
        answer: object = _STAND_IN["content"]
        if answers and isinstance(answers[0], list) and all(isinstance(each, dict) for each in answers[0]):
            turns, reference = _without_answer(answers[0], where)
            answer = [*turns, _STAND_IN]
        values["completion" if "prompt" in values else "output"] = answer
    elif columns.get("prompt") == "" and not values and not answers:
        return Prompt(number, "", filled.get("id"))
    elif "prompt" in columns:
        raise DataError(where, f"the prompt is {json.dumps(columns['prompt'])}; expected text")
    else:
        raise DataError(where, f"the keys are {[name for name, _ in pairs]}; {_EXPECTED_KEYS}")
    (row,) = RowParser(max_length=sys.maxsize)((where, values.items()))  # the engine limits a prompt's length
    if isinstance(row, Completion):
        return Prompt(number, row.prompt, filled.get("id"), reference=reference)
    assert isinstance(row, Chat)
    return Prompt(number, None, filled.get("id"), row.messages[:-1], row.tools, reference, given)


def _json_line(line: str, where: str) -> Record:
    try:
        row = json_value(line.removeprefix("\ufeff"), where)
    except json.JSONDecodeError as error:
        raise DataError(where, f"{_EXPECTED_ROW}; column {error.colno}: {error.msg}") from None
    if not isinstance(row, str | dict):
        raise DataError(where, f"{_EXPECTED_ROW}, found a {type(row).__name__}")
    return where, row.items() if isinstance(row, dict) else [("prompt", row)]


def _text_line(line: str, where: str) -> Record:
    if re.match(r'\s*\{.*"(prompt|messages|instruction|conversations)"\s*:', line):
        raise DataError(where, "this looks like JSON Lines, but would be taken as plain text; name the file .jsonl")
    return where, [("prompt", line)]


def _records(path: Path, encoding: str, parser: RowParser) -> Iterable[Record]:
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise ValueError(
            f"{path} is a {suffix} file; expected text with one prompt a line, or {', '.join(_JSON + _TABLES)}"
        )
    text = ""
    if suffix not in _TABLES:
        with open_text(str(path), encoding) as blocks:
            text = "".join(blocks)
    if suffix in _TABLES or (suffix in _JSON and text.lstrip().startswith("[")):
        from ..finetune.readers import read_records  # it needs the packages for fine-tuning

        return read_records(path, encoding, parser)
    if suffix not in _JSON:
        refuse_table(text, str(path), parser)
    parse = _json_line if suffix in _JSON else _text_line
    return (parse(line, f"{path}, line {number}") for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _prompts(path: Path, encoding: str, parser: RowParser) -> Iterator[Prompt]:
    for where, pairs in _records(path, encoding, parser):
        prompt = _prompt(int(where.rpartition(" ")[2]), (where, pairs), parser)  # a place ends in its line or row
        try:
            json.dumps(prompt, ensure_ascii=False, allow_nan=False).encode()  # it will be written back
        except (ValueError, TypeError) as error:
            raise DataError(where, str(error)) from None
        yield prompt


def read_prompts(path: Path, columns: Mapping[Any, str] | None = None, encoding: str = "utf-8") -> list[Prompt]:
    """One prompt for each row of a table or of JSON, or else for each line that is not blank."""
    if columns and path.suffix.lower() not in _JSON + _TABLES:
        raise ValueError(f"--columns is for a file of rows ({', '.join(_JSON + _TABLES)}), and {path} is text")
    parser = RowParser(columns)
    parser.names.setdefault("id", "id")
    if not (prompts := list(_prompts(path, encoding, parser))):
        raise ValueError(f"{path} holds no prompts")
    parser.check_named_columns()
    if parser.unused:
        print(f"not used: {', '.join(sorted(parser.unused))}", file=sys.stderr)
    return prompts
