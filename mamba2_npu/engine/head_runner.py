"""The passes of Nemotron's head for multi-token prediction."""

import logging
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..backends.graphs import CannotCapture, Capture
from ..decoder.batch import Batch, Chunk
from ..decoder.cache import Cache
from ..decoder.decoder import Decoder
from .graphs import DecodeGraphs, Outputs
from .verifier import can_verify

logger = logging.getLogger(__name__)


def _pass(decoder: Decoder, cache: Cache, drafts: bool, hidden: Tensor, batch: Batch) -> Outputs:
    assert decoder.mtp is not None
    states = decoder.mtp(hidden[: len(batch.token_ids)], batch, cache.layers, only_pages=not drafts)
    return (states, decoder.logits(states, batch.adapter_ids)) if drafts else ()


class HeadRunner:
    """A chunk's tokens are those that follow its positions, and `hidden` has the states [T, d] at those positions.

    Chunks of one token each run in graphs. pages: how many the cache had, which those point to.
    """

    def __init__(self, decoder: Decoder, cache: Cache, capture: Capture | None, max_batch: int) -> None:
        self.pages, self._device = cache.pages, cache.device
        self._has_drafts = can_verify(decoder)
        self._hidden = torch.zeros(max_batch, decoder.hidden_size, dtype=decoder.dtype, device=cache.device)
        self._passes = {drafts: partial(_pass, decoder, cache, drafts) for drafts in (False, True)}
        self._graphs = {
            drafts: DecodeGraphs(partial(run, self._hidden), capture, max_batch, cache.device, paged=True)
            for drafts, run in self._passes.items()
            if capture is not None
        }

    def write_pages(self, chunks: Sequence[Chunk], hidden: Tensor) -> None:
        """Only as much of the head as later drafts need. Where there can be none, a hook must not see it."""
        if self._has_drafts:
            self._run(False, chunks, hidden)

    def draft(self, chunks: Sequence[Chunk], hidden: Tensor) -> tuple[list[int], Tensor]:
        """For chunks of one token: the likeliest token after each, and the states [S, d] that a further draft takes."""
        states, logits = self._run(True, chunks, hidden)
        return logits.argmax(-1).tolist(), states

    def _run(self, drafts: bool, chunks: Sequence[Chunk], hidden: Tensor) -> Outputs:
        if self._graphs and len(hidden) == len(chunks):
            self._hidden[: len(hidden)] = hidden
            try:
                if (outputs := self._graphs[drafts].replay(chunks)) is not None:
                    return outputs
            except CannotCapture as error:
                self._graphs = {}
                logger.warning("The mtp.* head cannot be captured, so it runs without graphs: %s", error)
        return self._passes[drafts](hidden, Batch.of(chunks, self._device))
