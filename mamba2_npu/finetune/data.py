"""Finds, tokenizes and splits a recipe's data."""

import dataclasses
import hashlib
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from . import readers
from .files import PYTHON_DOCS, ROW_FORMATS, Choice, data_or_code, file_format, find_files
from .held_out import hold_out, repeats
from .packing import BatchRows
from .recipe import Recipe
from .rows import Row, RowParser
from .sequences import Counts, Encoder, counted, write_sequences
from .tokenizer import end_of_turn

SPLIT = "split.npz"
# A passage this long is seldom written twice by chance. It is about the same length of text in both units.
PASSAGE_TOKENS, PASSAGE_BYTES = 13, 50


def digest_of_files(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        if str(path) == PYTHON_DOCS:
            digest.update(repr(list(readers.python_docs())).encode())
            continue
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
        digest.update(b"\0%d\0" % path.stat().st_size)
    return digest.hexdigest()[:16]


def _digest_of_dataset(dataset: datasets.Dataset) -> str:
    digest = hashlib.sha256()
    for table in dataset.with_format("arrow").iter(256):
        digest.update(ascii(table.to_pydict()).encode())
    return digest.hexdigest()[:16]


class Sources:
    """The files or hub splits of the "train" part, and of the "eval" part if the recipe gives one."""

    def __init__(self, recipe: Recipe, choose: Choice = data_or_code) -> None:
        self.recipe = recipe
        self.skipped: dict[str, list[Path]] = {}
        self.parts: dict[str, list[Path] | datasets.Dataset] = {}
        given = {"train": (recipe.data, recipe.dataset_split), "eval": (recipe.eval_data, recipe.eval_split)}
        for part, (patterns, split) in given.items():
            if patterns:
                self.parts[part], self.skipped[part] = find_files(patterns, choose)
            elif split:
                self.parts[part] = datasets.load_dataset(recipe.dataset, recipe.dataset_config, split=split)
        if recipe.data and recipe.eval_data:  # the held-out file may be in the training folder
            held_out = {path.resolve() for path in self.parts["eval"]}
            self.parts["train"] = [path for path in self.parts["train"] if path.resolve() not in held_out]
            if not self.parts["train"]:
                raise ValueError("every file of data is also in eval_data, so nothing is left to train on")
        has_rows = recipe.dataset or any(file_format(f) in ROW_FORMATS for part in self.parts.values() for f in part)
        if recipe.columns and not has_rows:
            raise ValueError(f"--columns is for files of rows ({', '.join(ROW_FORMATS)}), and the data is all text")

    def digests(self) -> dict[str, str]:
        return {
            part: digest_of_files(source) if isinstance(source, list) else _digest_of_dataset(source)
            for part, source in self.parts.items()
        }

    def _rows(self, part: str, parser: RowParser) -> Iterator[Row]:
        source = self.parts[part]
        if isinstance(source, list):
            return readers.read_files(source, parser, self.recipe.encoding)
        return readers.read_dataset(source, f"{self.recipe.dataset} ({source.split})", parser)

    def tokenize(self, tokenizer: PreTrainedTokenizerBase, folder: Path, lenient: bool = False) -> None:
        """Check every row, and write its tokens and the held-out split into `folder`. `lenient` is `RowParser`'s."""
        recipe = self.recipe
        parser = RowParser(recipe.columns, recipe.chat, recipe.max_length, lenient)
        if any(counts.chats for counts in self.encode(tokenizer, parser, folder)):
            end_of_turn(tokenizer)  # refuses a template under which the model could not stop
        parser.check_named_columns()
        _write_split(folder, recipe, PASSAGE_BYTES if len(tokenizer) < 512 else PASSAGE_TOKENS)

    def encode(self, tokenizer: PreTrainedTokenizerBase, parser: RowParser, folder: Path) -> list[Counts]:
        """Write each part's tokens and counts into `folder`."""
        written = []
        for part in self.parts:
            encoder, parser.unused = Encoder(tokenizer, self.recipe.max_length, parser.lenient), set()
            with tqdm(self._rows(part, parser), f"Reading {part} data", unit=" rows", delay=2, leave=False) as progress:
                write_sequences(encoder(progress), folder / f"{part}.arrow")
            counts = encoder.counts
            counts.unused = sorted(parser.unused.union(counts.unused))
            counts.skipped_files = list(map(str, self.skipped.get(part, ())))
            if counts.tokens == counts.dropped_tokens:
                raise ValueError(f"nothing to learn in the {part} data: {counts.describe()}")
            (folder / f"{part}.json").write_text(json.dumps(dataclasses.asdict(counts)))
            written.append(counts)
        return written


def open_sequences(folder: Path) -> tuple[datasets.Dataset, datasets.Dataset]:
    """The sequences that the training data and the held-out data are taken from, which may be the same object."""
    train, given = datasets.Dataset.from_file(str(folder / "train.arrow")), folder / "eval.arrow"
    return train, datasets.Dataset.from_file(str(given)) if given.exists() else train


def split_sequences(
    train: datasets.Dataset, held_out: datasets.Dataset, recipe: Recipe, choose: Any
) -> tuple[Any, Any]:
    if held_out is not train:
        return np.ones(len(train), dtype=bool), np.ones(len(held_out), dtype=bool)
    held = choose(train, recipe.held_out, recipe.seed)
    return ~held, held


def _labels(sequences: datasets.Dataset) -> list[str]:
    """The classes, with numbers in their natural order."""
    labels = sequences.data["label"].unique().drop_null().to_pylist() if "label" in sequences.column_names else []
    return sorted(labels, key=lambda label: (int(label) if label.removeprefix("-").isdecimal() else math.inf, label))


def _meaning(label: str) -> str | Decimal:
    plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
    return Decimal(plain) if re.fullmatch(r"[-+]?\d+(\.\d+)?", plain) else plain


def _write_split(folder: Path, recipe: Recipe, passage_length: int) -> None:
    train, held_out = open_sequences(folder)
    if len(labels := _labels(train)) == 1:
        raise ValueError(f"every row has the label {labels[0]!r}; a classifier needs at least two")
    spellings: dict[str | Decimal, str] = {}
    for label in labels:
        if (other := spellings.setdefault(_meaning(label), label)) != label:
            raise ValueError(f"the labels {other!r} and {label!r} differ only in spelling; use one, or rename one")
    if unknown := set(_labels(held_out)) - set(labels):
        raise ValueError(f"the held-out data has the label {min(unknown)!r}, which the training data lacks")
    trained, held = split_sequences(train, held_out, recipe, hold_out)
    np.savez(folder / SPLIT, trained, held, repeats(held_out, held, train, trained, passage_length))


class Data(NamedTuple):
    train: BatchRows
    held_out: BatchRows | None
    counts: dict[str, Counts]
    labels: list[str]  # a classifier's classes
    repeated: dict[str, int]  # the held-out sequences and tokens that are not scored

    @property
    def thinking(self) -> bool:
        """Whether the result's chat template may open reasoning by default."""
        counts = self.counts["train"]
        return bool(counts.answers_with_reasoning) or not counts.answers_with_thinking_off

    def describe(self) -> list[str]:
        lines = [f"{'Data' if part == 'train' else 'Held-out data'}: {c.describe()}" for part, c in self.counts.items()]
        if not self.thinking:
            lines.append("No answer has reasoning, so the result's chat template has thinking off by default")
        if self.labels:
            lines.append(f"Classes: {', '.join(self.labels)}")
        if left_out := self.repeated["tokens"]:
            share = left_out / (left_out + (self.held_out.tokens if self.held_out else 0))
            lines.append(
                f"Left out of the held-out loss, as mostly also in the training data:"
                f" {counted(self.repeated['sequences'], 'sequence')}, {counted(left_out, 'token')} ({share:.0%})"
            )
        return lines

    def describe_targets(self) -> str:
        held_out = self.held_out.targets if self.held_out else 0
        return (
            f"{self.train.targets:,} {'labels' if self.labels else 'tokens'} to predict; {held_out:,} more are held out"
        )


def open_data(folder: Path, recipe: Recipe, processes: int) -> Data:
    """Pack what `Sources.tokenize` wrote. Every process gets the same answer."""
    counts = {p.stem: Counts(**json.loads(p.read_bytes())) for p in sorted(folder.glob("*.json"), reverse=True)}
    train, held_out = open_sequences(folder)
    labels = _labels(train)
    with np.load(folder / SPLIT) as split:
        trained, held, repeated = split.values()

    def batch_rows(sequences: datasets.Dataset, chosen: np.ndarray, accumulation_steps: int) -> BatchRows:
        pack_to = recipe.max_length if recipe.packing and not labels else None
        rows_per_step, indices = recipe.batch_size * processes * accumulation_steps, np.flatnonzero(chosen)
        return BatchRows(sequences, indices, pack_to=pack_to, rows_per_step=rows_per_step, seed=recipe.seed)

    return Data(
        batch_rows(train, trained, recipe.gradient_accumulation_steps),
        batch_rows(held_out, held & ~repeated, 1) if (held & ~repeated).any() else None,
        counts,
        labels,
        {"sequences": int(repeated.sum()), "tokens": int(held_out.data["length"].to_numpy()[repeated].sum())},
    )
