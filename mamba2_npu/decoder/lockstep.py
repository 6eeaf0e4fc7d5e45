"""The decoder under a `generate` loop on a CPU: the rows of one batch, which all advance together."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..backends import graph_capture
from ..backends.graphs import CannotCapture, Graph
from ..ops.linear import may_skip_ops
from ..upstream import has_own_experts_function
from .adapters import is_pefts
from .batch import Batch, Chunk
from .bypass import CannotBypass
from .cache import PAGE_SIZE, Cache
from .decoder import Decoder
from .models import known_type
from .reader import Checked

_PASS_TOKENS = 1024  # of prompts in one pass, which bounds the activations' memory
_SPARE_PAGES = 4  # for each row. More pages take a new graph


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
    return decoder if decoder.on_cpu_kernels and not decoder.calls_modules else None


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


class Lockstep:
    """Row b has the slot b of `cache`, and the pages `tables[b]`.

    decoder: the model's `stand_in`. lengths: [B], the tokens that each row has had, without padding.
    """

    def __init__(self, model: nn.Module, decoder: Decoder, rows: int) -> None:
        self._model, self._decoder, self._hooks = model, decoder, RemovableHandle.next_id
        self._adapted = next((each for each in model.modules() if is_pefts(each) and hasattr(each, "merged")), None)
        self._adapters = _adapter_choice(self._adapted)
        self._capture = graph_capture(decoder.device)
        self.cache = Cache(decoder.specs, rows, decoder.device)
        self.lengths = np.zeros(rows, np.int32)
        self.tables = torch.empty(rows, 0, dtype=torch.int32, device="cpu")
        self._step: tuple[Batch, Callable[[], Tensor]] | None = None

    def is_current(self) -> bool:
        """Whether the decoder still stands in for the model. A callback may add a hook or switch adapters."""
        if self._hooks != RemovableHandle.next_id:
            if stand_in(self._model) is None:
                return False
            self._hooks = RemovableHandle.next_id
        return may_skip_ops() and self._adapters == _adapter_choice(self._adapted)

    def reserve(self, tokens: int) -> None:
        """Make room for so many in each row. The rows' pages alternate, so that those in use keep their numbers."""
        rows, needed = len(self.lengths), -(-tokens // PAGE_SIZE)
        if self.cache.page_bytes and needed > self.tables.shape[1]:
            pages = rows * (needed + max(_SPARE_PAGES, needed // 4))
            self.cache.reserve(pages, pages)
            self.tables = torch.arange(pages, dtype=torch.int32, device="cpu").view(-1, rows).T.contiguous()
            self._step = None

    def places(self, rows: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The page of each of these rows' tokens, and its place there."""
        return self.tables[rows, tokens // PAGE_SIZE].long(), tokens % PAGE_SIZE

    def _prepared(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """As a graph, unless it takes one of torch's own GEMMs."""
        if self._capture is not None:
            with suppress(CannotCapture):
                graph: Graph[Tensor] = self._capture(work)
                return graph.replay
        return work

    def _batch(self, ids: Sequence[Sequence[int]], rows: Sequence[int]) -> Batch:
        chunks = (
            Chunk(tokens, row, int(self.lengths[row]), self.tables[row].tolist())
            for tokens, row in zip(ids, rows, strict=True)
        )
        return Batch.of(list(chunks), self._decoder.device)

    def prefill(self, ids: Tensor, positions: Tensor, real: Tensor) -> Tensor:
        """All are [B, T], and each row has a `real` token. Returns the logits [B, V] after each row's last."""
        texts, places = ([row[kept] for row, kept in zip(each, real, strict=True)] for each in (ids, positions))
        counts, last = list(map(len, texts)), []
        self.reserve(int((self.lengths + counts).max()))
        for pieces in _passes(counts):
            batch = self._batch([texts[row][a:b].tolist() for row, a, b in pieces], [row for row, _, _ in pieces])
            batch.positions.copy_(torch.cat([places[row][a:b] for row, a, b in pieces]))
            hidden = self._prepared(partial(self._decoder, batch, self.cache.layers))()
            for (row, start, stop), end in zip(pieces, accumulate(b - a for _, a, b in pieces), strict=True):
                self.lengths[row] += stop - start
                if stop == counts[row]:
                    last.append(hidden[end - 1].clone())
        return self._decoder.logits(torch.stack(last))

    def decode(self, ids: Tensor, positions: Tensor) -> Tensor:
        """A token for each row, and its position: [B] each. Returns the logits [B, V]."""
        self.reserve(int(self.lengths.max()) + 1)
        if self._step is None:
            decoder, layers, rows = self._decoder, self.cache.layers, range(len(ids))
            batch = self._batch([[0] for _ in rows], rows)
            self._step = batch, self._prepared(lambda: decoder.logits(decoder(batch, layers)))
        batch, run = self._step
        batch.token_ids.copy_(ids)
        batch.positions.copy_(positions)
        batch.context_lens.numpy()[:] = self.lengths
        logits = run().clone()
        self.lengths += 1
        return logits

    def reorder(self, sources: Tensor) -> None:
        """Row b goes on from what row sources[b] has had, as beams do."""
        moved = (sources != torch.arange(len(sources), device="cpu")).nonzero()[:, 0]
        taken, tables = sources[moved], self.tables[:, : -(-int(self.lengths.max()) // PAGE_SIZE)].long()
        pages, taken_pages = tables[moved].flatten(), tables[taken].flatten()
        for layer, spec in zip(self.cache.layers, self.cache.specs, strict=True):
            for name in spec.per_slot:
                layer[name].index_copy_(0, moved, layer[name].index_select(0, taken))
            for name, each in spec.per_page.items():
                dense = layer[name].mT if each.transposed else layer[name]
                dense.index_copy_(0, pages, dense.index_select(0, taken_pages))
        self.lengths = self.lengths[sources.numpy()]
