"""Chooses the held-out sequences, and finds those that largely repeat the training data."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from .digests import GROUP_LEVELS

MAX_HELD_OUT = 1000
MAX_REPEATED_SHARE = 0.5
_BASE = 0x9E3779B97F4A7C15  # odd, so that it has an inverse modulo 2**64


def _documents(sequences: Dataset, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Each sequence's document, and the documents' sizes.

    While most of the data is in groups past the limit, as when every chat starts with "Hi", those are narrowed.
    """
    groups = sequences.data["groups"]
    digests, depths = pc.list_flatten(groups).to_numpy(), pc.list_value_length(groups).to_numpy()
    stops = depths.cumsum()
    chosen = stops - depths
    for _ in range(GROUP_LEVELS):
        _, documents, sizes = np.unique(digests[chosen], return_inverse=True, return_counts=True)
        oversized = sizes[documents] > limit
        narrowed = oversized & (chosen + 1 < stops)
        if 2 * oversized.sum() <= len(documents) or not narrowed.any():
            break
        chosen += narrowed
    return documents, sizes


def hold_out(sequences: Dataset, share: float, seed: int) -> np.ndarray:
    """Which sequences to hold out: whole documents or, if every document is far too long, the end of one."""
    distinct = len(np.unique(sequences.data["digest"].to_numpy()))
    wanted = min(int(np.ceil(share * len(sequences))), MAX_HELD_OUT, distinct - 1)
    limit = min(2 * wanted, MAX_HELD_OUT)
    documents, sizes = _documents(sequences, limit)
    order = np.random.default_rng(seed).permutation(len(sizes))
    fitting = order[sizes[order] <= limit][: len(sizes) - 1]
    totals = sizes[fitting].cumsum()
    held = np.isin(documents, fitting[(totals - sizes[fitting] < wanted) & (totals <= MAX_HELD_OUT)])
    if wanted and 2 * held.sum() < wanted:  # the short documents are too few to stand for the data
        held[np.flatnonzero(documents == sizes.argmax())[1:][held.sum() - wanted :]] = True
    return held


class _Passages(NamedTuple):
    """Stretches [start, stop) of learned tokens with their hashes, in a batch of sequences that is laid end to end."""

    hashes: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    learned: np.ndarray
    bounds: np.ndarray


def _passages(batch: pa.RecordBatch, length: int) -> _Passages:
    """Every `length` learned tokens in a row, and every whole answer.

    An answer is hashed with all that comes before it, so a short one such as "yes" repeats only if its question does.
    """
    ids = batch["input_ids"].flatten().to_numpy().astype(np.uint64) + np.uint64(1)
    learned = batch["learned"].flatten().to_numpy(zero_copy_only=False)
    bounds = np.concatenate([[0], batch["length"].to_numpy().cumsum()])
    powers, inverses = (np.full(len(ids), base, dtype=np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 2**64)))
    sums = np.concatenate([np.zeros(1, np.uint64), (ids * powers).cumsum()])
    seen = np.concatenate([[0], learned.cumsum()])  # a sequence's first token is never learned, so none spans two
    grams = np.flatnonzero(seen[length:] - seen[: max(len(seen) - length, 0)] == length)
    edges = np.flatnonzero(np.diff(learned, prepend=False, append=False))
    starts, stops = np.concatenate([grams, edges[::2]]), np.concatenate([grams + length, edges[1::2]])
    hashed_from = np.concatenate([grams, bounds[np.searchsorted(bounds, edges[::2], side="right") - 1]])
    return _Passages((sums[stops] - sums[hashed_from]) * inverses[hashed_from], starts, stops, learned, bounds)


def _batches(sequences: Dataset, chosen: np.ndarray) -> Iterator[pa.RecordBatch]:
    start = 0
    for batch in sequences.data.to_batches():
        if (mask := chosen[start : start + len(batch)]).any():
            yield batch.filter(pa.array(mask))
        start += len(batch)


def _same_exchanges(held_out: Dataset, held: np.ndarray, train: Dataset, trained: np.ndarray) -> np.ndarray:
    """Which of the held sequences ask and answer as a trained one does, whatever came before.

    A question with several answers in the training data, such as "Is that so?", depends on what came before.
    """
    questions, exchanges = (held_out.data[name].to_numpy()[held] for name in ("question", "exchange"))
    known = np.stack([train.data[name].to_numpy()[trained] for name in ("question", "exchange")], axis=1)
    known = np.unique(known[np.isin(known[:, 0], questions[questions != 0])], axis=0)
    _, first, answers = np.unique(known[:, 0], return_index=True, return_counts=True)
    return np.isin(exchanges, known[first[answers == 1], 1])


def repeats(held_out: Dataset, held: np.ndarray, train: Dataset, trained: np.ndarray, length: int) -> np.ndarray:
    """Which of the `held` sequences repeat a `trained` exchange, or `trained` passages in most learned tokens."""
    repeated = np.zeros(len(held), dtype=bool)
    passages = [_passages(batch, length) for batch in _batches(held_out, held)]
    wanted = np.unique(np.concatenate([np.zeros(1, np.uint64), *(each.hashes for each in passages)]))
    found = np.zeros(len(wanted), dtype=bool)
    for batch in _batches(train, trained) if passages else ():
        hashes = np.sort(_passages(batch, length).hashes)  # sorted, they are looked up several times faster
        places = np.searchsorted(wanted, hashes) % len(wanted)
        found[places[wanted[places] == hashes]] = True
    verdicts: list[bool] = []
    for hashes, starts, stops, learned, bounds in passages:
        hit = found[np.searchsorted(wanted, hashes)]
        opened, closed = (np.bincount(edge[hit], minlength=len(learned) + 1) for edge in (starts, stops))
        covered, total = (np.add.reduceat(x, bounds[:-1], dtype=int) for x in ((opened - closed).cumsum() > 0, learned))
        verdicts.extend(covered > MAX_REPEATED_SHARE * total)
    repeated[held] = np.array(verdicts, dtype=bool) | _same_exchanges(held_out, held, train, trained)
    return repeated
