"""Packs sequences into batches. It works on indices, so the tokens stay on disk until a batch needs them."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from ..hf.model.loss import IGNORED

PACKING_WINDOW = 1000


def _best_fit(lengths: np.ndarray, capacity: int) -> list[list[int]]:
    """Best-fit decreasing: each sequence, longest first, goes into the fullest row that has room for it."""
    rows: list[list[int]] = []
    room: list[tuple[int, int]] = []  # (free tokens, row), sorted
    for index in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[index])
        place = bisect.bisect_left(room, (length, 0))
        free, row = room.pop(place) if place < len(room) else (capacity, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(index)
        bisect.insort(room, (free - length, row))
    return rows


class BatchRows(torch.utils.data.Dataset):
    """Each item is the list of sequences in one batch row.

    Empty rows bring the length to a multiple of `rows_per_step`. Otherwise accelerate would even out the processes by
    repeating rows, and the result would depend on how many there are.
    """

    def __init__(
        self, sequences: Dataset, indices: np.ndarray, *, pack_to: int | None, rows_per_step: int, seed: int
    ) -> None:
        columns = [name for name in ("input_ids", "learned", "label") if name in sequences.column_names]
        self.sequences = sequences.select_columns(columns).with_format("numpy", ["input_ids", "learned"], True)
        self.seed = seed
        self.lengths = lengths = sequences.data["length"].to_numpy()
        self.tokens = int(lengths[indices].sum())
        self.targets = int(sequences.data["targets"].to_numpy()[indices].sum())
        self.indices = np.random.default_rng(seed).permutation(indices)
        sizes = [np.ones(len(indices), dtype=int)] if pack_to is None else list(self._pack(lengths, pack_to))
        self.bounds = np.concatenate([[0], *sizes]).cumsum()
        self.order = np.arange(len(self.bounds) - 1)
        self.steps = -(-len(self.order) // rows_per_step)
        self.rows_per_step = rows_per_step

    def _pack(self, lengths: np.ndarray, capacity: int) -> Iterator[np.ndarray]:
        """Reorder `indices` so that each row's are adjacent, and yield the number of sequences in each row."""
        for start in range(0, len(self.indices), PACKING_WINDOW):
            window = self.indices[start : start + PACKING_WINDOW]
            rows = _best_fit(lengths[window], capacity)
            window[:] = window[list(itertools.chain(*rows))]
            yield np.array([len(row) for row in rows])

    def longest(self, count: int) -> list[list[dict[str, np.ndarray]]]:
        """The rows with the most tokens."""
        sizes = np.add.reduceat(self.lengths[self.indices], self.bounds[:-1])[self.order]
        return [self[int(index)] for index in np.argsort(-sizes, kind="stable")[:count]]

    def shuffle(self, epoch: int) -> None:
        self.order = np.random.default_rng([self.seed, epoch]).permutation(len(self.order))

    def __len__(self) -> int:
        return self.steps * self.rows_per_step

    def __getitem__(self, index: int) -> list[dict[str, np.ndarray]]:
        if range(len(self))[index] >= len(self.order):
            return []
        row = self.order[index]
        return [self.sequences[int(i)] for i in self.indices[self.bounds[row] : self.bounds[row + 1]]]


class SharedRows(torch.utils.data.Dataset):
    """Each batch `copies` times in a row. Processes take batches in turn, so that many neighbours get the same one."""

    def __init__(self, rows: BatchRows, batch_size: int, copies: int) -> None:
        self.rows, self.batch_size, self.copies = rows, batch_size, copies

    def __len__(self) -> int:
        return len(self.rows) * self.copies

    def __getitem__(self, index: int) -> list[dict[str, np.ndarray]]:
        batch, place = divmod(index, self.batch_size)
        return self.rows[batch // self.copies * self.batch_size + place]


def collate(rows: Sequence[Sequence[dict[str, Any]]], min_length: int = 2, masked: bool = False) -> dict[str, Tensor]:
    """input_ids, labels, position_ids and seq_idx, each [B, T]. Padding is one more document, with no labels.

    masked: add an attention_mask, for the losses that are over all tokens and not only the labelled ones.
    """
    rows = [row for row in rows if row] or [[]]
    length = max(min_length, *(sum(len(sequence["input_ids"]) for sequence in row) for row in rows))
    input_ids, position_ids, seq_idx = np.zeros((3, len(rows), length), dtype=np.int64)
    learned, real = np.zeros((2, *input_ids.shape), dtype=bool)
    for b, row in enumerate(rows):
        start = 0
        for number, sequence in enumerate(row):
            span = slice(start, start + len(sequence["input_ids"]))
            input_ids[b, span], learned[b, span] = sequence["input_ids"], sequence["learned"]
            position_ids[b, span], seq_idx[b, span] = np.arange(span.stop - start), number
            start = span.stop
        position_ids[b, start:], seq_idx[b, start:] = np.arange(length - start), len(row)
        real[b, : max(start, 1)] = True  # a mean over no tokens would be a NaN
    return {
        **({"attention_mask": torch.from_numpy(real).long()} if masked else {}),
        "input_ids": torch.from_numpy(input_ids),
        "labels": torch.from_numpy(np.where(learned, input_ids, IGNORED)),
        "position_ids": torch.from_numpy(position_ids),
        "seq_idx": torch.from_numpy(seq_idx).int(),
    }


def collate_slice(
    rows: Sequence[Sequence[dict[str, Any]]], index: int, slices: int, masked: bool = False
) -> dict[str, Tensor]:
    """One process's slice of the batch. With `shift_labels`, Trainer also counts the target at a slice's edge."""
    batch = collate(rows, min_length=slices, masked=masked)
    batch["shift_labels"] = torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
    return {name: value.tensor_split(slices, dim=1)[index].contiguous() for name, value in batch.items()}


def collate_labelled(rows: Sequence[Sequence[dict[str, Any]]], labels: Sequence[str]) -> dict[str, Tensor]:
    """input_ids and attention_mask [B, T], and labels [B], for rows of one sequence each."""
    sequences = [row[0] for row in rows if row]
    input_ids = collate(rows)["input_ids"]
    lengths = torch.tensor([len(sequence["input_ids"]) for sequence in sequences] or [1])
    return {
        "input_ids": input_ids,
        "attention_mask": (torch.arange(input_ids.shape[1]) < lengths[:, None]).long(),
        "labels": torch.tensor([labels.index(sequence["label"]) for sequence in sequences] or [IGNORED]),
    }


def collator(labels: Sequence[str], index: int, slices: int, masked: bool = False) -> Callable[..., dict[str, Tensor]]:
    """For the process with this index among the `slices` that share a row. labels: a classifier's classes."""
    if labels:
        return partial(collate_labelled, labels=labels)
    return (
        partial(collate_slice, index=index, slices=slices, masked=masked)
        if slices > 1
        else partial(collate, masked=masked)
    )
