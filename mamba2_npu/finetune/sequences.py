"""Tokenizes rows into sequences of at most `max_length` tokens, and writes them to an Arrow file."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from transformers import PreTrainedTokenizerBase

from ..chat.answer_spans import AnswerFinder
from ..chat.messages import Chat
from .digests import Digests, digest, row_digests, whole_text
from .rows import Completion, Empty, Labelled, Row, Text
from .served import TrainingEncoder

CHARACTERS_PER_BATCH = 2**20
ROWS_PER_BATCH = 1024
TOKENS_PER_WRITE = 2**18
NAMES_SHOWN = 8
SCHEMA = pa.schema(
    {
        "input_ids": pa.list_(pa.int32()),
        "learned": pa.list_(pa.bool_()),  # which tokens the loss predicts
        "length": pa.int32(),
        "targets": pa.int32(),
        "digest": pa.uint64(),
        "groups": pa.list_(pa.uint64()),
        "question": pa.uint64(),
        "exchange": pa.uint64(),
        "label": pa.string(),
    }
)


class Tokens(NamedTuple):
    ids: list[int]
    learned: list[bool]
    digests: Digests
    label: str | None = None


@dataclass
class Counts:
    """How much of the data was kept and dropped. `tokens` includes the dropped ones."""

    documents: int = 0
    chats: int = 0
    tokens: int = 0
    empty_documents: int = 0
    truncated_documents: int = 0
    dropped_documents: int = 0
    dropped_tokens: int = 0
    lost_reasoning: int = 0
    answers_with_reasoning: int = 0
    answers_with_thinking_off: int = 0
    unprompted_answers: int = 0
    escaped_chats: int = 0
    first_empty_rows: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # columns, sheets, and keys of messages
    skipped_files: list[str] = field(default_factory=list)

    def describe(self) -> str:
        text = (
            f"{counted(self.documents, 'document')}, {counted(self.tokens, 'token')}, {self.dropped_tokens:,} dropped"
        )
        if self.dropped_tokens:
            text += (
                f" (past max_length: {counted(self.truncated_documents, 'document')} cut short,"
                f" {self.dropped_documents:,} left with no answer)"
            )
        if self.empty_documents:
            text += f"; {counted(self.empty_documents, 'empty document')} skipped"
        if self.first_empty_rows:
            text += f" (nothing to learn in {_some(self.first_empty_rows, self.empty_documents, '; ')})"
        if self.answers_with_thinking_off:
            text += f"; thinking is off for {counted(self.answers_with_thinking_off, 'answer')} without reasoning"
        if self.unprompted_answers:
            text += (
                f"; the chat template opens {counted(self.unprompted_answers, 'answer')} differently from its"
                " generation prompt"
            )
        if self.escaped_chats:
            text += f"; {counted(self.escaped_chats, 'chat')} escaped or rewritten as for serving"
        if self.lost_reasoning:
            text += f"; the chat template leaves out the reasoning of {counted(self.lost_reasoning, 'earlier turn')}"
        if self.unused:
            text += f"; not used: {_some(self.unused)}"
        if self.skipped_files:
            text += f"; {counted(len(self.skipped_files), 'file')} of other kinds skipped: {_some(self.skipped_files)}"
        return text


def _some(names: list[str], total: int = 0, separator: str = ", ") -> str:
    more = (total or len(names)) - len(names[:NAMES_SHOWN])
    return separator.join(names[:NAMES_SHOWN]) + (f" and {more:,} more" if more else "")


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _texts(row: Row) -> tuple[str, ...]:
    """The row's texts that need no template."""
    if isinstance(row, Text):
        return (row.before + row.text, row.before) if row.before else (row.text,)
    return (row.text,) if isinstance(row, Labelled) else ("".join(row),) if isinstance(row, Completion) else ()


def _overlapping(offsets: list[tuple[int, int]], spans: list[tuple[int, int]]) -> np.ndarray:
    """Which tokens hold a character of one of the spans, which are in order."""
    starts, stops = np.array(offsets, dtype=int).reshape(-1, 2).T
    starts = np.minimum(starts, stops - 1)  # some tokenizers give a space the empty range after it
    first, last = np.array([span for span in spans if span[0] < span[1]], dtype=int).reshape(-1, 2).T
    return np.asarray(np.searchsorted(first, stops) > np.searchsorted(last, starts, side="right"))


def _batches(items: Iterable[Any], size_of: Callable[[Any], int], limit: int) -> Iterator[list[Any]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= limit or len(batch) >= ROWS_PER_BATCH:
            yield batch
            batch, size = [], 0
    yield batch


class Encoder:
    """Splits long texts into several sequences. Chats and completions need their prompts, so they are truncated.

    lenient: let messages spell special tokens, as release 0.2 did, for a run that it started.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_length: int, lenient: bool = False) -> None:
        if tokenizer.eos_token_id is None:
            raise ValueError("the tokenizer has no eos_token, which is needed to end documents")
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.lenient = lenient
        self.counts = Counts()
        self._template: AnswerFinder | None = None
        self._server: TrainingEncoder | None = None
        self._document = Digests([0])
        self._start = [tokenizer.bos_token_id] if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else []
        self._unfinished: list[int] | None = None  # the last tokens of a text that continues in the next block

    def __call__(self, rows: Iterable[Row]) -> Iterator[Tokens]:
        # A tokenizer encodes a batch in parallel.
        for batch in _batches(rows, lambda row: sum(map(len, _texts(row))), CHARACTERS_PER_BATCH):
            texts = [text for row in batch for text in _texts(row)]
            offsets = any(isinstance(row, Completion) for row in batch)
            encoded = self._encode(texts, offsets) if texts else {"input_ids": []}
            index = 0
            for row in batch:
                if isinstance(row, Empty):
                    self.counts.empty_documents += 1
                    self.counts.first_empty_rows = [*self.counts.first_empty_rows, row.where][:NAMES_SHOWN]
                    continue
                if isinstance(row, Chat):
                    yield from self._truncate(self._chat(row))
                    continue
                ids = encoded["input_ids"][index]
                if isinstance(row, Text):
                    before = encoded["input_ids"][index + 1] if row.before else []
                    is_clean_cut = ids[: len(before)] == before
                    yield from self._split(
                        row, ids[len(before) :] if is_clean_cut else self._encode(row.text).input_ids
                    )
                elif isinstance(row, Completion):
                    yield from self._truncate(self._completion(row, ids, encoded["offset_mapping"][index]))
                else:
                    ids = self._start + ids
                    yield from self._truncate(Tokens(ids, [True] * len(ids), row_digests(row), row.label))
                index += len(_texts(row))

    def _encode(self, texts: Any, offsets: bool = False) -> Any:
        return self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=offsets, verbose=False)

    def _with_eos(self, ids: list[int]) -> list[int]:
        eos: Any = self.tokenizer.eos_token_id
        return ids if ids[-1:] == [eos] and len(ids) > 1 else [*ids, eos]

    def _split(self, row: Text, ids: list[int]) -> Iterator[Tokens]:
        carried = self._unfinished
        if carried is None and not row.text.strip():
            self.counts.empty_documents += row.ends
            return
        if carried is None:
            whole = whole_text(row.text)
            self._document = whole if row.ends and len(ids) < self.max_length - 1 else Digests(whole.groups)
        ids = (self._start if carried is None else carried) + ids
        if row.ends:
            ids = self._with_eos(ids)
        self.counts.documents += row.ends
        self.counts.tokens += len(ids) - len(carried or ())
        # A sequence starts with the last token of the previous one, so that every token is predicted once.
        start = 0
        while len(ids) - start > (1 if row.ends else self.max_length):
            sequence = ids[start : start + self.max_length]
            yield Tokens(sequence, [True] * len(sequence), self._document)
            start += len(sequence) - 1
        self._unfinished = None if row.ends else ids[start:]

    def _completion(self, row: Completion, ids: list[int], offsets: list[tuple[int, int]]) -> Tokens:
        """A token that holds the prompt's end and the completion's start is learned."""
        learned = [False] * len(self._start) + [stop > len(row.prompt) for _, stop in offsets]
        ids = self._with_eos(self._start + ids)
        return Tokens(ids, [*learned, True][: len(ids)], row_digests(row))

    def _chat(self, row: Chat) -> Tokens:
        template = self._template = self._template or AnswerFinder(self.tokenizer, row.where)
        server = self._server = None if self.lenient else self._server or TrainingEncoder(self.tokenizer)
        chat = server.rewritten(row) if server else row
        rendered, counts, has_escapes = template(chat), self.counts, chat != row
        counts.chats += 1
        counts.lost_reasoning += rendered.lost_reasoning
        for answer in rendered.answers:
            counts.answers_with_reasoning += answer.has_reasoning
            counts.answers_with_thinking_off += answer.thinking_off
            counts.unprompted_answers += not answer.is_prompted
        counts.unused = sorted({*counts.unused, *rendered.unused})
        encoded = self._encode(rendered.text, offsets=True)
        learned = _overlapping(encoded.offset_mapping, [(answer.start, answer.stop) for answer in rendered.answers])
        tokens = Tokens(encoded.input_ids, learned.tolist(), row_digests(row))
        if server and (served := server.served_tokens(rendered)) and served != tokens.ids:
            carried = server.carry_over(tokens.learned, tokens.ids, served, row.where)
            tokens, has_escapes = tokens._replace(ids=served, learned=carried), True
        counts.escaped_chats += has_escapes
        return tokens

    def _truncate(self, tokens: Tokens) -> Iterator[Tokens]:
        counts, limit, ids = self.counts, self.max_length, tokens.ids
        counts.documents += 1
        counts.tokens += len(ids)
        if any(tokens.learned[1:limit]) or (tokens.label is not None and ids):
            counts.truncated_documents += len(ids) > limit
            counts.dropped_tokens += len(ids[limit:])
            yield Tokens(ids[:limit], tokens.learned[:limit], tokens.digests, tokens.label)
        else:
            counts.dropped_documents += 1
            counts.dropped_tokens += len(ids)


def _record(tokens: Tokens) -> dict[str, Any]:
    ids = np.array(tokens.ids, dtype="<i4")
    return {
        "input_ids": ids,
        "learned": [False, *tokens.learned[1:]],
        "length": len(ids),
        "targets": sum(tokens.learned[1:]) if tokens.label is None else 1,
        "digest": digest(ids.tobytes()),
        **tokens.digests._asdict(),
        "label": tokens.label,
    }


def write_sequences(sequences: Iterable[Tokens], path: Path) -> None:
    records = map(_record, sequences)
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, SCHEMA) as writer:
        for batch in _batches(records, lambda record: record["length"], TOKENS_PER_WRITE):
            writer.write_table(pa.Table.from_pylist(batch, SCHEMA))
