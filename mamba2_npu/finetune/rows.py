"""Tells what kind of row a record is by its columns, and checks it."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..chat.messages import Chat, Message, checked_text, from_json, normalize, read_messages, read_tools
from ..utils.errors import DataError

TEXT_BLOCK = 2**16
MAX_ROW_CHARACTERS = 2**20  # a tokenizer needs some 200 bytes for each
CHARACTERS_PER_TOKEN = 16  # a larger max_length raises that limit
EXPECTED_COLUMNS = (
    "expected text, prompt and completion, instruction and output, messages, conversations, or text and label"
    " (other names can be given with --columns)"
)

_PREFERENCES = "this is preference data, which needs a preference trainer: see examples/trl_dpo.py"
ANSWERS = ("completion", "response", "output")
_UP_TO_LAST_GAP = re.compile(r".*\S(?=\s)", re.DOTALL)
_CHAT_COLUMNS = {"system": "system", "tools": "tools", "functions": "tools"}
_PAIR_COLUMNS = {name: name for name in ("prompt", "completion", "input", "history")} | {"context": "context"}
_COLUMNS = (
    {name: name for name in ("text", "label", "messages", "instruction", "output", "response", "chosen", "rejected")}
    | {"conversations": "conversations", "conversation": "conversations"}
    | {"preferred_output": "chosen", "non_preferred_output": "rejected"}
    | _PAIR_COLUMNS
    | _CHAT_COLUMNS
)


class Text(NamedTuple):
    """A document, or one block of a long one."""

    text: str
    ends: bool = True
    before: str = ""  # the last word of the previous block, without which a tokenizer may add a space


class Completion(NamedTuple):
    prompt: str
    completion: str


class Labelled(NamedTuple):
    text: str
    label: str


class Empty(NamedTuple):
    """A row with nothing to learn."""

    where: str


Row = Text | Completion | Chat | Labelled | Empty
Record = tuple[str, Iterable[tuple[str, Any]]]  # the file and line, and the (column, value) pairs


def text_blocks(chunks: Iterable[str]) -> Iterator[Text]:
    """One document, in blocks that end before white space, where a tokenizer would split too."""
    pending = before = ""
    for chunk in chunks:
        pending += chunk
        if len(pending) >= TEXT_BLOCK:
            gap = _UP_TO_LAST_GAP.match(pending)
            cut = gap.end() if gap else len(pending)
            yield Text(pending[:cut], False, before)
            pending, before = pending[cut:], "".join(pending[:cut][-64:].split()[-1:])
    yield Text(pending, True, before)


def json_value(text: str, where: str) -> object:
    """As `json.loads`, which would keep only the last value of a key that is given twice."""

    def checked(pairs: list[tuple[str, object]]) -> dict[str, object]:
        values = dict(pairs)
        if len(values) < len(pairs):
            for key, value in pairs:
                if value is not values[key] and value != values[key]:
                    raise DataError(where, f"the key {key!r} is given twice, first as {repr(value)[:60]}")
        return values

    return json.loads(text, object_pairs_hook=checked)


def _label(value: Any, where: str) -> str:
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return str(value if isinstance(value, bool) else int(value))
    return checked_text(value, "the label", where).strip() or checked_text(None, "the label", where)


def _refuse_preferences(values: Mapping[str, Any], names: list[str], where: str) -> None:
    """`names` are all the record's own columns."""
    is_pair = values.keys() & {"prompt", "instruction", "input"} and values.keys() & set(ANSWERS)
    is_answered = is_pair or values.keys() & {"messages", "conversations", "completion"}
    if is_answered and str(values.get("label")).strip().lower().removesuffix(".0") in ("true", "false", "0", "1"):
        raise DataError(where, f"{_PREFERENCES}. To train on the good answers, keep only those rows, without a label")
    if not {"chosen", "rejected"} <= values.keys():
        return
    if "chosen" not in names:  # OpenAI's format, whose prompt is not a column
        raise DataError(where, _PREFERENCES)
    if prompt := next((name for name in ("prompt", "instruction", "question", "input") if name in names), None):
        columns = "completion: chosen" if prompt == "prompt" else f"prompt: {prompt}, completion: chosen"
    else:
        columns = "messages: chosen" if isinstance(values["chosen"], list) else "text: chosen"
    raise DataError(where, f"{_PREFERENCES}. To train on the chosen answers alone, give --columns '{{{columns}}}'")


class RowParser:
    """`chat` makes a chat of each prompt and completion. `unused` gathers the columns that no row has read.

    lenient: read tables and chats as release 0.2 did, for a run that it started.
    """

    def __init__(
        self, columns: Mapping[Any, str] | None = None, chat: bool = False, max_length: int = 0, lenient: bool = False
    ) -> None:
        self.chat, self.limit = chat, max(MAX_ROW_CHARACTERS, CHARACTERS_PER_TOKEN * max_length)
        self.lenient = lenient
        self.unused: set[str] = set()
        self._labelled: tuple[bool, str] | None = None
        # If the recipe names columns, those of other kinds of row are ignored.
        names = {} if columns else _COLUMNS
        for kind, others in (
            ({"prompt", "completion"}, _PAIR_COLUMNS | _CHAT_COLUMNS),
            ({"messages"}, _CHAT_COLUMNS),
            ({"label"}, {"text": "text"}),
        ):
            names = names | others if kind & set(columns or ()) else names
        given = {normalize(theirs): ours for ours, theirs in (columns or {}).items()}
        self._needs_label, self._unseen = "label" in given.values(), set(given)
        self.names = {theirs: ours for theirs, ours in names.items() if ours not in given.values()} | given

    def knows(self, column: str) -> bool:
        return normalize(column) in self.names

    def refuse(self, where: str, problem: str) -> None:
        """For a row that can be read, but probably not as it was meant."""
        if not self.lenient:
            raise DataError(where, problem)

    def check_named_columns(self) -> None:
        """Call this once every row has been read."""
        if self._unseen:
            raise ValueError(f"--columns names {min(self._unseen)!r}, but no row has that column")

    def check_task(self, labelled: bool, where: str) -> None:
        """A run trains a classifier or a language model, not both."""
        first, first_where = self._labelled = self._labelled or (labelled, where)
        if first != labelled:
            raise DataError(
                where,
                f"this has {'a' if labelled else 'no'} label, unlike {first_where}; a classifier needs one in every"
                " row, and --columns '{text: text}' trains a language model on the texts",
            )

    def known_columns(self, where: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """A record's values in the columns that are read, by our names for them."""
        known = [(self.names[normalize(name)], value) for name, value in pairs if self.knows(name)]
        if len(dict(known)) < len(known):
            raise DataError(where, f"two columns have the same name: {[name for name, _ in pairs]}")
        self._unseen -= {normalize(name) for name, _ in pairs}
        return dict(known)

    def __call__(self, record: Record) -> Iterator[Row]:
        where, pairs = record[0], list(record[1])
        names, columns = [name for name, _ in pairs], self.known_columns(where, pairs)
        values = {name: value for name, value in columns.items() if value not in (None, "", [])}
        size = sum(
            len(v if isinstance(v, str) else json.dumps(v, ensure_ascii=False, default=str)) for v in values.values()
        )
        if self._needs_label and "label" not in columns:
            label = next(theirs for theirs, ours in self.names.items() if ours == "label")
            raise DataError(where, f"--columns names {label!r}, but the columns are {names}")
        _refuse_preferences(values, list(map(normalize, names)), where)
        row = self._take_row(values, columns, where)
        if row is None and (values or not columns):
            raise DataError(where, f"the columns are {names}; {EXPECTED_COLUMNS}")
        if row is None or isinstance(row, Empty):
            yield Empty(where)
            return
        filled = (name for name, value in pairs if value not in (None, "", []))
        self.unused.update(name for name in filled if not self.knows(name) or self.names[normalize(name)] in values)
        self.check_task(isinstance(row, Labelled), where)
        if isinstance(row, Text):
            yield from text_blocks(row.text[at : at + TEXT_BLOCK] for at in range(0, len(row.text), TEXT_BLOCK))
        elif size > self.limit:
            raise DataError(where, f"the row has {size:,} characters, and the limit is {self.limit:,}; split it")
        else:
            yield row

    def _take_row(self, values: dict[str, Any], columns: dict[str, Any], where: str) -> Row | None:
        """Remove from `values`, the filled ones of `columns`, what the row is made of.

        A kind counts if the row has its columns and fills any of them. A table that mixes kinds leaves the rest empty.
        """
        for name in ("messages", "conversations"):
            if name in values or columns.get(name) == []:
                return self._chat([], read_messages(values.pop(name, []), where), values, where)
        answers = sorted((name for name in ANSWERS if name in columns), key=lambda name: name not in values)
        # Alpaca has no separator of its own, so it becomes a chat.
        for prompt, names, chat in (
            ("prompt", ("completion",), self.chat),
            ("instruction", ("output", "response"), True),
            ("prompt", ("response", "output"), self.chat),
            ("input", ("output",), True),
        ):
            answer = next((name for name in answers if name in names), None)
            if answer and prompt in values and (answer in values or answers[0] not in values):
                question = values.pop(prompt)
                return (
                    self._pair(question, values.pop(answer), values, where, chat) if answer in values else Empty(where)
                )
        has_prompt = not columns.keys().isdisjoint({"prompt", "instruction", "input"})
        if "completion" in values or (has_prompt and answers and answers[0] in values):
            raise DataError(where, "the prompt is missing; expected text")
        if "instruction" in values or ("prompt" in values and "text" not in values):
            raise DataError(where, "the completion is missing; expected text")
        if "text" not in columns:
            return None
        if not (text := checked_text(values.pop("text", ""), "the text", where)).strip():
            return Empty(where)
        return Labelled(text, _label(values.pop("label", None), where)) if "label" in columns else Text(text)

    def _pair(self, prompt: Any, completion: Any, values: dict[str, Any], where: str, chat: bool) -> Row:
        if isinstance(prompt, list):
            context = read_messages(prompt, where)
        else:
            prompt = checked_text(prompt, "the prompt", where)
            for name in ("input", "context"):
                if name in values:
                    prompt += "\n\n" + checked_text(values.pop(name), f"the {name}", where)
            if not (chat or isinstance(completion, list) or values.keys() & {"system", "tools", "history"}):
                return Completion(prompt, checked_text(completion, "the completion", where))
            context = [{"role": "user", "content": prompt}]
        if not isinstance(completion, list):
            completion = [{"role": "assistant", "content": checked_text(completion, "the completion", where)}]
        turns = read_messages(completion, where)
        if turns[: len(context)] == context:  # some data sets repeat the prompt in the completion
            turns = turns[len(context) :]
        history = from_json(values.pop("history", []), "history", where)
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise DataError(where, "history is not a list of [prompt, answer] pairs")
        earlier = [{"role": ("user", "assistant")[i], "content": pair[i]} for pair in history for i in (0, 1)]
        return self._chat(read_messages(earlier, where) + context, turns, values, where)

    def _chat(self, context: list[Message], turns: list[Message], values: dict[str, Any], where: str) -> Row:
        if "system" in values:
            system = {"role": "system", "content": checked_text(values.pop("system"), "the system prompt", where)}
            context = context if system in (context + turns)[:1] else [system, *context]
        messages = context + turns
        weights = [message.pop("weight", 1) for message in messages]
        answers = [i for i in range(max(len(context), 1), len(messages)) if messages[i]["role"] == "assistant"]
        if not (answers := [i for i in answers if weights[i]]):
            return Empty(where)
        return Chat(messages, answers, where, read_tools(values.pop("tools", []), where) or None)
