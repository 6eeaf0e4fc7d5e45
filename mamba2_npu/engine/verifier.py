"""The pass that verifies drafts, and the one that then advances the states by those that were right."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Generic, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..backends import graphs
from ..backends.graphs import CannotCapture, Capture, Graph
from ..backends.transfer import upload
from ..decoder.batch import IDLE, Batch, Chunk, Tentative
from ..decoder.cache import Cache
from ..decoder.decoder import Decoder
from .graphs import Outputs, copy_in, table_width
from .sampling import MOST_DRAFTS

logger = logging.getLogger(__name__)
# The rows of a pass. Beyond 24, a CPU's float GEMM adds up in another order than for one row.
CPU_SIZES = (2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24)
DEVICE_SIZES = (4, 8, 16, 32)


def can_verify(decoder: Decoder) -> bool:
    """Not where drafts would show: to a module's hooks, or in the rounding of torch's ops on a CPU."""
    return not decoder.calls_modules and (decoder.device.type != "cpu" or decoder.on_cpu_kernels)


@dataclass
class _Uncaptured(Generic[graphs.Outputs]):
    """In place of a graph, for an engine without any."""

    step: Callable[[], graphs.Outputs]

    def replay(self, then: Callable[[], object] | None = None) -> graphs.Outputs:
        outputs = self.step()
        if then is not None:
            then()
        return outputs


class _Passes(NamedTuple):
    """The two graphs for one number of rows, with their inputs. width: of the block tables."""

    width: int
    verify: Graph[Outputs]
    inputs: Tensor
    keep: Graph[None]
    kept: Tensor


class Verifier:
    """Runs chunks of an answer's last token and its drafts. Only that first token advances a slot, until `keep`.

    No state is held for a draft. Each mixer's inputs stay instead, and those of the accepted drafts are replayed.
    The keys and values of the others lie beyond the sequence's length, where the next step overwrites them.
    step: gives the hidden states [T, d] and the logits [T, V]. pages: how many the cache had, which graphs point to.
    """

    def __init__(
        self, step: Callable[[Batch], Outputs], cache: Cache, capture: Capture | None, max_batch: int, most_rows: int
    ) -> None:
        self._step, self._cache, self._capture, self._max_batch = step, cache, capture, max_batch
        self.pages, self._on_cpu = cache.pages, cache.device.type == "cpu"
        self.sizes = [size for size in (CPU_SIZES if self._on_cpu else DEVICE_SIZES) if size <= most_rows]
        self._passes: dict[int, _Passes] = {}
        self._is_exact: dict[tuple[int, int], bool] = {}  # by `_pair`
        self._most_alike = 0  # plain steps of up to so many sequences are known to round alike
        self._last: tuple[int, Sequence[Chunk]] = 0, ()

    def has(self, rows: int) -> bool:
        """Whether such a pass can run without being captured first."""
        return self._capture is None or rows in self._passes

    def sizes_for(self, sequences: int, drafts: int) -> list[int]:
        """The rows that a pass with up to so many drafts may have. Only a device fills one up with idle rows."""
        most = sequences + drafts
        if drafts and not self._on_cpu:
            most = next((size for size in self.sizes if size >= most), most)
        sizes = (size for size in self.sizes if sequences < size <= most)
        return [size for size in sizes if self._is_exact.get(self._pair(sequences, size), True)]

    def _pair(self, sequences: int, rows: int) -> tuple[int, int]:
        """The shapes of a plain step and of the pass in its place. Graphs serve the batches up to a power of two."""
        return sequences if self._capture is None else (sequences - 1).bit_length(), rows

    def verify(self, chunks: Sequence[Chunk], plain_step: Callable[[Sequence[Chunk]], Outputs]) -> Outputs | None:
        """`step`'s outputs, with any idle rows last. With None, the slots are as they were."""
        tokens = sum(len(chunk.token_ids) for chunk in chunks)
        rows, width = next(size for size in self.sizes if size >= tokens), table_width(chunks, self._cache.device)
        if rows not in self._passes or self._passes[rows].width < width:
            try:
                self._passes[rows] = self._new_passes(rows, width)
            except CannotCapture as error:
                logger.warning("The pass that verifies drafts cannot be captured, so there are none: %s", error)
                self.sizes = []
                return None
        self._last, pair = (rows, chunks), self._pair(len(chunks), rows)
        # A CPU's graph holds only our kernels, in which no row's result depends on the other rows.
        if (self._on_cpu and self._capture is not None) or self._is_exact.get(pair):
            return self._run()
        outputs = self._run_compared(plain_step)
        self._is_exact[pair] = outputs is not None
        return outputs

    def keep(self, accepted: Sequence[int]) -> None:
        """Advance each slot of the last pass by so many of its drafts."""
        if any(accepted):
            rows, chunks = self._last
            copy_in(self._passes[rows].kept, self._pack_kept(chunks, accepted, rows))
            self._passes[rows].keep.replay()

    def _run(self) -> Outputs:
        rows, chunks = self._last
        passes = self._passes[rows]
        copy_in(passes.inputs, self._pack(chunks, rows, passes.width))
        return passes.verify.replay()

    def _run_compared(self, plain_step: Callable[[Sequence[Chunk]], Outputs]) -> Outputs | None:
        """A vendor's GEMM may round differently for other numbers of rows. So the first such pass is run both ways.

        Smaller plain steps must round alike too, since drafts change how many tokens an answer has when others end.
        """
        (rows, chunks), cache = self._last, self._cache
        states = {chunk.slot: cache.save_slot(chunk.slot).cpu() for chunk in chunks}

        def restore(count: int) -> None:
            for chunk in chunks[:count]:
                cache.restore_slot(chunk.slot, states[chunk.slot])

        firsts = [chunk._replace(token_ids=chunk.token_ids[:1]) for chunk in chunks]
        counts = range(len(chunks) if len(chunks) <= self._most_alike else 1, len(chunks) + 1)
        expected = []
        for count in {self._pair(count, rows): count for count in counts}.values():
            expected.append([each.to("cpu", copy=True) for each in plain_step(firsts[:count])[:2]])
            restore(count)
        outputs = self._run()
        found = [each.cpu()[_starts(chunks)[:-1]] for each in outputs]
        pairs = (pair for step in expected for pair in zip(found, step, strict=True))
        if all(torch.equal(each[: len(plain)], plain) for each, plain in pairs):
            self._most_alike = max(self._most_alike, len(chunks))
            return outputs
        restore(len(chunks))
        logger.info("A pass of %d rows rounds unlike a step of up to %d, so it is not used for one", rows, len(chunks))
        return None

    def _sequences(self, rows: int) -> int:
        return min(rows - 1, self._max_batch)

    def _pack(self, chunks: Sequence[Chunk], rows: int, width: int) -> NDArray[np.int32]:
        """Idle sequences fill the batch up, and the last of them has the spare tokens."""
        spare = Chunk([0] * (rows - _starts(chunks)[-1]), IDLE)
        return Batch.pack([*chunks, *[Chunk([], IDLE)] * (self._sequences(rows) - len(chunks)), spare], width)

    def _pack_kept(self, chunks: Sequence[Chunk], accepted: Sequence[int], rows: int) -> NDArray[np.int32]:
        """`cu_seqlens` and `slots` in which the accepted drafts are sequences, and the tokens between are idle."""
        bounds, slots = [0], []
        for start, chunk, count in zip(_starts(chunks), chunks, accepted, strict=False):
            bounds += [start + 1, start + 1 + count]
            slots += [IDLE, chunk.slot]
        spare = 2 * self._sequences(rows) - len(slots)
        return np.array([*bounds, *bounds[-1:] * spare, *slots, *[IDLE] * spare], np.int32)

    def _new_passes(self, rows: int, width: int) -> _Passes:
        """With every sequence idle, capturing leaves those in progress as they are."""
        count, device, capture = self._sequences(rows), self._cache.device, self._capture or _Uncaptured
        inputs, kept = upload(self._pack((), rows, width), device), upload(self._pack_kept((), (), rows), device)
        tentative = Tentative(upload(np.ones(count + 1, np.int32), device), [])
        batch = Batch.unpack(inputs, [*[0] * count, rows], width)
        batch = batch._replace(max_seqlen=min(rows, 1 + MOST_DRAFTS), stepwise=True, tentative=tentative)
        cu_seqlens, slots = kept.split([2 * count + 1, 2 * count])
        accepted = batch._replace(cu_seqlens=cu_seqlens, slots=slots, tentative=None)
        step = self._step

        def verify() -> Outputs:
            tentative.replays.clear()
            return step(batch)

        def keep() -> None:
            for replay in tentative.replays:
                replay(accepted)

        return _Passes(width, capture(verify), inputs, capture(keep), kept)


def _starts(chunks: Sequence[Chunk]) -> list[int]:
    return list(accumulate((len(chunk.token_ids) for chunk in chunks), initial=0))
