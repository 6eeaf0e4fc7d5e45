"""The decoder under a `generate` loop on a CPU: the rows of one batch, which all advance together."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..backends import graph_capture
from ..backends.graphs import CannotCapture, Graph, HoldsAddresses
from ..ops.linear import may_skip_ops
from ..upstream import has_own_experts_function
from .adapters import is_pefts
from .batch import Batch, Chunk
from .bypass import CannotBypass
from .cache import PAGE_SIZE, Cache
from .decoder import Decoder
from .kept import Reading, Shelf
from .models import known_type
from .reader import Checked

Integers = NDArray[np.signedinteger]

_PASS_TOKENS = 1024  # of prompts in one pass, which bounds the activations' memory
_SPARE_PAGES = 4  # for each row. More pages take a new graph
_MOST_KEPT_BYTES = 2**27  # of slots and pages, which stay with a graph between two calls


def _differs_from_decoder(module: nn.Module) -> bool:
    """The decoder has no dropout, and one way to run experts."""
    attributes = vars(module)
    rate = module.p if isinstance(module, nn.Dropout) else attributes.get("attention_dropout")
    is_experts = type(module).__name__.endswith("Experts")
    return bool(module.training and rate) or (is_experts and has_own_experts_function(module))


def stand_in(model: nn.Module) -> Decoder | None:
    """The decoder of a model on a CPU, if it does all that the modules would."""
    if known_type(model) is None or not may_skip_ops() or any(map(_differs_from_decoder, model.modules())):
        return None
    try:
        decoder = Decoder(model)
    except CannotBypass:
        return None
    if not decoder.on_cpu_kernels or decoder.calls_modules:
        return None
    head: Checked = model.lm_head  # transformers' Mamba2 takes an fp32 head on 16-bit layers
    return decoder if head.weight.dtype == decoder.dtype else None


def _adapter_choice(layer: Checked) -> object:
    """PEFT switches all its layers together, so one tells of all."""
    return layer and (tuple(layer.active_adapters), layer.disable_adapters, layer.merged)


def _passes(lengths: Sequence[int]) -> Iterator[list[tuple[int, int, int]]]:
    """Rows of these lengths, cut into passes of (row, start, stop)."""
    pieces, room = [], _PASS_TOKENS
    for row, length in enumerate(lengths):
        start = 0
        while start < length:
            stop = min(length, start + room)
            pieces.append((row, start, stop))
            start, room = stop, room - (stop - start)
            if not room:
                yield pieces
                pieces, room = [], _PASS_TOKENS
    if pieces:
        yield pieces


class _Step(NamedTuple):
    """The decode step over a cache. inputs: arrays of its batch's tensors, as `decode` fills them."""

    run: Callable[[], Tensor]
    inputs: list[Integers]
    cache: Cache


_shelf = Shelf[_Step]()


class Lockstep:
    """Row b has the slot `slots[b]` of `cache`, at first b, and the pages `tables[b]`.

    decoder: the model's `stand_in`. lengths: [B], the tokens that each row has had, without padding.
    """

    _step: _Step | None
    _keeper: weakref.finalize | None = None

    def __init__(self, model: nn.Module, decoder: Decoder, rows: int) -> None:
        self._model, self._decoder, self._hooks = model, decoder, RemovableHandle.next_id
        self._adapted = next((each for each in model.modules() if is_pefts(each) and hasattr(each, "merged")), None)
        self._adapters = _adapter_choice(self._adapted)
        self._capture = graph_capture(decoder.device)
        self.lengths, self.slots = np.zeros(rows, np.int32), np.arange(rows, dtype=np.int32)
        self._reading, self._step = Reading(decoder, rows), None
        # The graph will not hold the weights, and a callback could replace them.
        self._storages = [each.untyped_storage() for each in self._reading.tensors.values()]
        if (kept := _shelf.take(model, self._reading)) is None:
            self.cache = Cache(decoder.specs, rows, decoder.device)
        else:
            self.cache, self._step = kept[1].cache, kept[1]
            self._keep(*kept)
            for row in range(rows):
                self.cache.reset_slot(row)
        self._deal_pages()

    def _keep(self, reading: Reading, step: _Step) -> None:
        """Put it on the shelf once nothing can read these rows any more."""
        self._keeper = weakref.finalize(self, _shelf.put, self._model, reading, step)

    def _deal_pages(self) -> None:
        """The slots' pages alternate, so that those in use keep their numbers when more come."""
        self.tables = np.arange(self.cache.pages, dtype=np.int32).reshape(-1, len(self.slots)).T[self.slots]

    def is_current(self) -> bool:
        """Whether the decoder still stands in for the model. A callback may add a hook or switch adapters."""
        if self._hooks != RemovableHandle.next_id:
            if stand_in(self._model) is None:
                return False
            self._hooks = RemovableHandle.next_id
        return may_skip_ops() and self._adapters == _adapter_choice(self._adapted)

    def reserve(self, tokens: int) -> None:
        """Make room for so many in each row."""
        rows, needed = len(self.lengths), -(-tokens // PAGE_SIZE)
        if self.cache.page_bytes and needed > self.tables.shape[1]:
            pages = rows * (needed + max(_SPARE_PAGES, needed // 4))
            if self._keeper is not None:
                self._keeper.detach()
            self._step = None
            self.cache.reserve(pages, pages)
            self._deal_pages()

    def places(self, rows: Integers, tokens: Integers) -> tuple[Tensor, Tensor]:
        """The page of each of these rows' tokens, and its place there."""
        return torch.from_numpy(self.tables[rows, tokens // PAGE_SIZE]), torch.from_numpy(tokens % PAGE_SIZE)

    def _captured(self, work: Callable[[], Tensor]) -> Graph[Tensor] | None:
        """None if it takes one of torch's own GEMMs."""
        if self._capture is not None:
            with suppress(CannotCapture):
                return self._capture(work)
        return None

    def _new_step(self) -> _Step:
        decoder, cache, rows = self._decoder, self.cache, range(len(self.slots))
        batch = self._batch([[0] for _ in rows], rows)

        def work() -> Tensor:
            return decoder.logits(decoder(batch, cache.layers))

        graph = self._captured(work)
        inputs = batch.token_ids, batch.positions, batch.context_lens, batch.slots, batch.block_tables
        step = _Step(work if graph is None else graph.replay, [each.numpy() for each in inputs], cache)
        size = len(rows) * cache.slot_bytes + cache.pages * cache.page_bytes
        if isinstance(graph, HoldsAddresses) and size <= _MOST_KEPT_BYTES:
            buffers = [*inputs, *(each for layer in cache.layers for each in layer.values())]
            if self._reading.disown(self._model, graph, buffers):
                self._keep(self._reading, step)
        return step

    def _batch(self, ids: Sequence[Sequence[int]], rows: Sequence[int]) -> Batch:
        chunks = (
            Chunk(tokens, int(self.slots[row]), int(self.lengths[row]), self.tables[row].tolist())
            for tokens, row in zip(ids, rows, strict=True)
        )
        return Batch.of(list(chunks), self._decoder.device)

    def advance(self, ids: Integers, positions: Integers, real: NDArray[np.bool_]) -> Tensor:
        """All are [B, T], and each row has a `real` token. Returns the logits [B, V] after each row's last.

        They are arrays, since each of torch's ops takes tens of microseconds after a token has flushed the caches.
        """
        return self.decode(ids[:, 0], positions[:, 0]) if ids.shape[1] == 1 else self.prefill(ids, positions, real)

    def prefill(self, ids: Integers, positions: Integers, real: NDArray[np.bool_]) -> Tensor:
        texts, places = ([row[kept] for row, kept in zip(each, real, strict=True)] for each in (ids, positions))
        counts, last = list(map(len, texts)), []
        self.reserve(int((self.lengths + counts).max()))
        for pieces in _passes(counts):
            batch = self._batch([texts[row][a:b].tolist() for row, a, b in pieces], [row for row, _, _ in pieces])
            batch.positions.numpy()[:] = np.concatenate([places[row][a:b] for row, a, b in pieces])
            work = partial(self._decoder, batch, self.cache.layers)
            hidden = work() if (graph := self._captured(work)) is None else graph.replay()
            for (row, start, stop), end in zip(pieces, accumulate(b - a for _, a, b in pieces), strict=True):
                self.lengths[row] += stop - start
                if stop == counts[row]:
                    last.append(hidden[end - 1].clone())
        return self._decoder.logits(torch.stack(last))

    def decode(self, ids: Integers, positions: Integers) -> Tensor:
        self.reserve(max(self.lengths.tolist()) + 1)
        run, arrays, _ = self._step = self._step or self._new_step()
        for array, values in zip(arrays, (ids, positions, self.lengths, self.slots, self.tables), strict=True):
            array[:] = values
        logits = run().clone()
        self.lengths += 1
        return logits

    def reorder(self, sources: Integers) -> None:
        """Row b goes on from what row sources[b] has had, as beams do. Only a row that splits is copied."""
        slots, tables, taken = self.slots[sources], self.tables[sources], set()
        spare = set(range(len(sources))).difference(sources.tolist())
        for row, source in enumerate(sources.tolist()):
            if source in taken:
                slots[row], tables[row] = self.slots[dropped := spare.pop()], self.tables[dropped]
                self._copy(source, dropped)
            taken.add(source)
        self.slots, self.tables, self.lengths = slots, tables, self.lengths[sources]

    def _copy(self, source: int, target: int) -> None:
        """One row's slot and pages into another's."""
        slots, rows, pages = self.slots.tolist(), len(self.slots), -(-int(self.lengths[source]) // PAGE_SIZE)
        for layer, spec in zip(self.cache.layers, self.cache.specs, strict=True):
            for name, tensor in layer.items():
                stop = rows * (pages if name in spec.per_page else 1)
                tensor[slots[target] : stop : rows].copy_(tensor[slots[source] : stop : rows])
