"""The decoder's work on the slots and pages."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..backends import graph_capture
from ..backends.graphs import CannotCapture, Capture
from ..backends.transfer import upload
from ..decoder.batch import Batch, Chunk
from ..decoder.cache import Cache
from ..decoder.decoder import Decoder
from ..decoder.mixed import MixedAdapters
from ..decoder.models import vocab_size
from .graphs import DecodeGraphs, Outputs
from .head_runner import HeadRunner
from .job import Job
from .sampling_graphs import SamplingGraphs
from .verifier import Verifier, can_verify

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


def _step(decoder: Decoder, cache: Cache, batch: Batch, decodes: int | None = None) -> tuple[Tensor, Tensor]:
    hidden = decoder(batch, cache.layers)
    return hidden, hidden[:0] if decodes == 0 else decoder.logits(hidden[:decodes], batch.adapter_ids[:decodes])


class Runner:
    """It is made and used on the worker's thread, where gradients are off.

    max_positions: of a prompt and its answer together. hidden_bytes: of one token's final hidden state.
    mtp: Nemotron's head for multi-token prediction, from `read_mtp_head`.
    """

    def __init__(
        self,
        model: nn.Module,
        max_batch: int,
        graphs: bool,
        adapters: MixedAdapters | None = None,
        mtp: nn.Module | None = None,
    ) -> None:
        self._adapters, self.mtp = adapters, mtp
        self.model, self.max_batch, self._use_graphs = model, max_batch, graphs
        self.device = next(model.parameters()).device
        if self.device.type in ("npu", "cuda"):  # the current device is per thread
            torch.get_device_module(self.device).set_device(self.device)
        self._decoder = decoder = Decoder(model, adapters, mtp)
        self.max_positions, self.hidden_bytes = decoder.max_positions, decoder.hidden_size * decoder.dtype.itemsize
        self.cache = Cache(decoder.specs, max_batch, self.device)
        self._graphs: DecodeGraphs | SamplingGraphs | None = None
        self._cpu_capture: Capture | None = None
        self._graph_pages = 0
        self._verifier: Verifier | None = None
        self._head: HeadRunner | None = None

    @property
    def graph_batch_sizes(self) -> tuple[int, ...]:
        return () if self._graphs is None else self._graphs.sizes

    @property
    def calls_modules(self) -> bool:
        return self._decoder.calls_modules

    def verifier(self, most_rows: int) -> Verifier | None:
        """For the pages as they now are. None where there can be no drafts."""
        if not can_verify(decoder := self._decoder):
            return None
        if self._verifier is None or self._verifier.pages != self.cache.pages:
            capture = None if self._graphs is None else graph_capture(self.device)
            self._verifier = Verifier(
                partial(_step, decoder, self.cache), self.cache, capture, self.max_batch, most_rows
            )
        return self._verifier

    def head(self) -> HeadRunner:
        """Of `mtp`, for the pages as they now are."""
        if self._head is None or self._head.pages != self.cache.pages:
            capture = None if self._graphs is None else graph_capture(self.device)
            self._head = HeadRunner(self._decoder, self.cache, capture, self.max_batch)
        return self._head

    def prepare(self) -> None:
        """Get ready for the model as it now is, and capture its decode step if that is possible."""
        self._graphs = self._cpu_capture = self._verifier = self._head = None
        self._decoder = decoder = Decoder(self.model, self._adapters, self.mtp)
        if decoder.specs != self.cache.specs:
            raise ValueError("the model's layers have other sizes or dtypes than at the engine's start; make a new one")
        if not self._use_graphs or decoder.calls_modules:
            return
        if self.device.type == "cpu":
            self._cpu_capture = graph_capture(self.device) if decoder.on_cpu_kernels else None
        try:
            self._make_graphs()
        except CannotCapture as error:
            self._give_up_graphs(error)

    def _make_graphs(self) -> None:
        # A device's capture is new too, since its pool of memory ends with its last graph.
        capture = self._cpu_capture if self.device.type == "cpu" else graph_capture(self.device)
        step, paged = partial(_step, self._decoder, self.cache), self.cache.page_bytes > 0
        self._graphs, self._graph_pages = None, self.cache.pages
        if capture is not None:
            make = partial(DecodeGraphs, capture=capture, max_batch=self.max_batch, device=self.device, paged=paged)
            if self.device.type == "cpu":
                self._graphs = make(step)
            else:
                self._graphs = SamplingGraphs(step, make, self.max_batch, vocab_size(self.model), self.device)

    def _give_up_graphs(self, error: CannotCapture) -> None:
        self._graphs, self._use_graphs = None, False  # or it would fail and warn again after every idle period
        logger.warning("The decode step cannot be captured, so it runs without graphs: %s", error)

    def step(self, chunks: Sequence[Chunk], decodes: int, jobs: Sequence[Job] = ()) -> Outputs:
        """Advance each chunk's sequence. The first `decodes` chunks are decoded tokens, and the rest are of prompts.

        Returns the hidden states [T, d] and the decoded tokens' logits [decodes, V], valid until the next step.
        Given each chunk's job, a device's graph may also choose the tokens [decodes], which then follow.
        """
        if self._graphs is not None and decodes == len(chunks):
            if self._graph_pages != self.cache.pages:  # they have moved
                self._make_graphs()
            try:
                if (outputs := self._replay(chunks, jobs)) is not None:
                    return outputs
            except CannotCapture as error:
                self._give_up_graphs(error)
        return self._run(partial(_step, self._decoder, self.cache, Batch.of(chunks, self.device), decodes))

    def _replay(self, chunks: Sequence[Chunk], jobs: Sequence[Job]) -> Outputs | None:
        if isinstance(self._graphs, SamplingGraphs):
            return self._graphs.replay(chunks, jobs)
        return None if self._graphs is None else self._graphs.replay(chunks)

    def logits(self, hidden: Tensor, adapters: Sequence[int] = ()) -> Tensor:
        """[R, d] -> [R, V]. adapters: each row's id, if the runner has any."""
        ids = None if self._adapters is None else upload(np.array(adapters, np.int32), self.device)
        return self._decoder.logits(hidden, ids)

    def _run(self, work: Callable[[], Result]) -> Result:
        """A CPU records even a step that runs once: its Python then has warm caches, and its threads never sleep."""
        if self._cpu_capture is not None:
            with suppress(CannotCapture):
                return self._cpu_capture(work).replay()
        return work()
