"""Digests that tell which rows belong together, and which repeat one another."""

import hashlib
import itertools
import json
from collections.abc import Iterable
from typing import NamedTuple

from ..chat.messages import Chat, Message
from .rows import Completion, Labelled

GROUP_LEVELS = 8


class Digests(NamedTuple):
    """White space, reasoning and the ids of tool calls make no difference to any of these.

    groups: the document or conversation that the row belongs to, then ever narrower groups within that.
    question: what its answers respond to, without the system prompt and earlier turns; 0 for a part of a text.
    exchange: that question with the answers.
    """

    groups: list[int]
    question: int = 0
    exchange: int = 0


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def _of_texts(texts: Iterable[str]) -> int:
    return digest("\n".join(" ".join(text.split()) for text in texts).encode(errors="surrogatepass"))


def _said(message: Message) -> str:
    content = message["content"].rpartition("</think>")[2] if message["role"] == "assistant" else message["content"]
    calls = (json.dumps(call["function"], sort_keys=True, default=str) for call in message.get("tool_calls", ()))
    return " ".join([content, *calls])


def _of_chat(chat: Chat) -> Digests:
    roles, texts = [message["role"] for message in chat.messages], list(map(_said, chat.messages))
    turns = list(itertools.chain.from_iterable(zip(roles, texts, strict=True)))
    first = roles.index("assistant", 1)
    stops = [*range(first, len(roles))[: GROUP_LEVELS - 1], len(roles)]
    asked = max((i for i in range(chat.answers[0]) if roles[i] == "user"), default=0)
    span = range(asked, chat.answers[-1] + 1)
    return Digests(
        [_of_texts(turns[: 2 * stop]) for stop in stops],
        _of_texts(texts[i] for i in span if roles[i] != "assistant"),
        _of_texts(texts[i] for i in span),
    )


def whole_text(text: str) -> Digests:
    whole = _of_texts([text])
    return Digests([whole], whole, whole)


def row_digests(row: Chat | Completion | Labelled) -> Digests:
    if isinstance(row, Completion):
        question, exchange = _of_texts([row.prompt]), _of_texts(row)
        return Digests([question, exchange], question, exchange)
    return _of_chat(row) if isinstance(row, Chat) else whole_text(row.text)
