"""Rows -> token sequences no longer than a batch row, in an Arrow file that is read back by memory mapping."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa
from transformers import PreTrainedTokenizerBase

from .rows import Chat, Completion, DataError, Row, Text

# For tokenizers that have no chat template. It is saved with the model, so that generation uses it too.
DEFAULT_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
TOKENS_PER_WRITE = 2**18
SCHEMA = pa.schema(
    {
        "input_ids": pa.list_(pa.int32()),
        "learned": pa.list_(pa.bool_()),  # which tokens the loss predicts
        "length": pa.int32(),
        "targets": pa.int32(),
        "digest": pa.uint64(),
    }
)

Tokens = tuple[list[int], list[bool]]


@dataclass
class Counts:
    """What became of the data. `tokens` includes the dropped ones."""

    documents: int = 0
    chats: int = 0
    tokens: int = 0
    empty_documents: int = 0
    truncated_documents: int = 0
    dropped_documents: int = 0
    dropped_tokens: int = 0

    def describe(self) -> str:
        text = f"{self.documents:,} documents, {self.tokens:,} tokens, {self.dropped_tokens:,} dropped"
        if self.dropped_tokens:
            text += (
                f" (past max_length: {self.truncated_documents:,} documents lost their end,"
                f" {self.dropped_documents:,} their whole answer)"
            )
        return text + (f"; {self.empty_documents:,} empty documents skipped" if self.empty_documents else "")


class Encoder:
    """Long text is split, and loses nothing. An answer means little without its prompt, so it is cut short instead."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_length: int) -> None:
        if tokenizer.eos_token_id is None:
            raise ValueError("the tokenizer has no eos_token, which is needed to end documents")
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.counts = Counts()
        self._template = tokenizer.get_chat_template() if tokenizer.chat_template else DEFAULT_CHAT_TEMPLATE
        self._start = [tokenizer.bos_token_id] if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else []
        self._unfinished: list[int] | None = None  # the tail of a text whose next block is to come

    def __call__(self, row: Row) -> Iterator[Tokens]:
        if isinstance(row, Text):
            yield from self._split(row)
        else:
            yield from self._truncate(*(self._chat(row) if isinstance(row, Chat) else self._completion(row)))

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _ended(self, ids: list[int]) -> list[int]:
        eos: Any = self.tokenizer.eos_token_id
        return ids if ids[-1:] == [eos] and len(ids) > 1 else [*ids, eos]

    def _split(self, row: Text) -> Iterator[Tokens]:
        carried = self._unfinished
        if carried is None and not row.text.strip():
            self.counts.empty_documents += row.ends
            return
        ids = (self._start if carried is None else carried) + self._encode(row.text)
        if row.ends:
            ids = self._ended(ids)
        self.counts.documents += row.ends
        self.counts.tokens += len(ids) - len(carried or ())
        # A piece starts with the last token of the one before, so that every token is predicted once.
        start = 0
        while len(ids) - start > (1 if row.ends else self.max_length):
            piece = ids[start : start + self.max_length]
            yield piece, [True] * len(piece)
            start += len(piece) - 1
        self._unfinished = None if row.ends else ids[start:]

    def _completion(self, row: Completion) -> Tokens:
        # Apart, because generation will see the prompt's own tokens.
        prompt = self._start + self._encode(row.prompt)
        completion = self._ended(self._encode(row.completion))
        return prompt + completion, [False] * len(prompt) + [True] * len(completion)

    def _chat(self, row: Chat) -> Tokens:
        self.counts.chats += 1

        def render(end: int, **options: Any) -> Any:
            try:
                return self.tokenizer.apply_chat_template(row.messages[:end], chat_template=self._template, **options)
            except (jinja2.TemplateError, TypeError) as error:
                raise DataError(row.where, f"the chat template refuses these messages: {error}") from error

        if re.search(r"\{%-?\s*generation\s*-?%\}", self._template):  # the template marks the answers itself
            marked = {"return_dict": True, "return_assistant_tokens_mask": True}
            encoded = render(len(row.messages), **marked)
            context = len(render(row.answers[0], **marked)["input_ids"])
            return encoded["input_ids"], [bool(on) and i >= context for i, on in enumerate(encoded["assistant_masks"])]

        text = render(len(row.messages), tokenize=False)
        in_answer = np.zeros(len(text) + 1, dtype=bool)
        for index in row.answers:
            before = render(index, tokenize=False, add_generation_prompt=True)
            through = render(index + 1, tokenize=False)
            if not (text.startswith(through) and through.startswith(before)):
                raise DataError(
                    row.where,
                    f"the chat template rewrites earlier turns, so message {index + 1} cannot be found in its output;"
                    " mark the answers in the template with {% generation %}",
                )
            in_answer[len(before) : len(through)] = True
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoded["input_ids"], [bool(in_answer[max(start, end - 1)]) for start, end in encoded["offset_mapping"]]

    def _truncate(self, ids: list[int], learned: list[bool]) -> Iterator[Tokens]:
        counts, limit = self.counts, self.max_length
        counts.documents += 1
        counts.tokens += len(ids)
        if any(learned[1:limit]):
            counts.truncated_documents += len(ids) > limit
            counts.dropped_tokens += len(ids[limit:])
            yield ids[:limit], learned[:limit]
        else:
            counts.dropped_documents += 1
            counts.dropped_tokens += len(ids)


def write_sequences(rows: Iterable[Row], encoder: Encoder, path: Path) -> None:
    pending: list[dict[str, Any]] = []
    pending_tokens = 0
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, SCHEMA) as writer:
        for row in rows:
            for ids, learned in encoder(row):
                tokens = np.array(ids, dtype="<i4")
                pending.append(
                    {
                        "input_ids": tokens,
                        "learned": [False, *learned[1:]],
                        "length": len(ids),
                        "targets": sum(learned[1:]),
                        "digest": int.from_bytes(hashlib.blake2b(tokens.tobytes(), digest_size=8).digest(), "little"),
                    }
                )
                pending_tokens += len(ids)
                if pending_tokens >= TOKENS_PER_WRITE:
                    writer.write_table(pa.Table.from_pylist(pending, SCHEMA))
                    pending, pending_tokens = [], 0
        writer.write_table(pa.Table.from_pylist(pending, SCHEMA))
