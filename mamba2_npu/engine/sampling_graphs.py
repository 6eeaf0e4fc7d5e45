"""A device's decode graphs, which end with the choice of the tokens."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..backends.graphs import CannotCapture
from ..backends.transfer import staged, upload
from ..decoder.batch import Batch, Chunk
from .draws import Edit, Method, choose, edited
from .grammar import SchemaError
from .graphs import DecodeGraphs, Outputs
from .job import Job
from .sampling import batch_method, batch_settings

logger = logging.getLogger(__name__)
Step = Callable[[Batch], Outputs]
MOST_EDITS = 4096  # distinct tokens with a penalty, bias or ban, in one row of a graph


class _TooManyEdits(Exception):
    """This step's tokens must be chosen after its graph."""


def _copy_rows(to: Tensor, values: np.ndarray) -> None:
    to[: len(values)].copy_(staged(values, to.device), non_blocking=True)


class _Adjustments:
    """The requests' edits and their grammars' masks, where a graph reads them."""

    def __init__(self, max_batch: int, vocab_size: int, device: torch.device) -> None:
        self._unchanged = np.array(Edit(), np.float32)[:, None].repeat(min(vocab_size, MOST_EDITS), axis=1)
        self._edits = upload(np.stack([self._unchanged] * max_batch), device)
        self._banned = torch.zeros(max_batch, vocab_size, dtype=torch.bool, device=device)
        self._has_banned = False

    def load(self, jobs: Sequence[Job]) -> bool:
        """Copy in those of the jobs' next tokens. Returns whether there are any."""
        vocab_size, room = self._banned.shape[1], self._unchanged.shape[1]
        edits = [job.sampler.edits(job.generated, vocab_size) for job in jobs]
        grammars = [job.sampler.grammar for job in jobs]
        if not any(grammars) and all(each is None for each in edits):
            return False
        if any(each is not None and each.shape[1] > room for each in edits):
            raise _TooManyEdits
        if any(grammars):
            masks = [np.zeros(vocab_size, bool) if each is None else each.banned(vocab_size) for each in grammars]
            _copy_rows(self._banned, np.stack(masks))
        elif self._has_banned:
            self._banned.zero_()
        self._has_banned = any(grammars)
        rows = (self._unchanged if each is None else each.float().numpy() for each in edits)
        _copy_rows(self._edits, np.stack([np.pad(row, ((0, 0), (0, room - row.shape[1])), "edge") for row in rows]))
        return True

    def __call__(self, logits: Tensor) -> Tensor:
        rows = len(logits)
        return edited(logits.float(), self._edits[:rows]).masked_fill_(self._banned[:rows], -torch.inf)


class SamplingGraphs:
    """`make(step)` for each `Method`, with and without adjustments, so that a batch pays only for what it uses.

    All but the plain greedy one are made when needed. step: gives the hidden states [B, d] and the logits [B, V].
    """

    def __init__(
        self, step: Step, make: Callable[[Step], DecodeGraphs], max_batch: int, vocab_size: int, device: torch.device
    ) -> None:
        self._step, self._make, self._vocab_size = step, make, vocab_size
        self._greedy = make(partial(_with_tokens, step, vocab_size, None, Method.GREEDY, None))
        self._graphs = {(Method.GREEDY, False): self._greedy}
        self._refused: set[tuple[Method, bool]] = set()
        self._settings = upload(batch_settings((), max_batch, vocab_size), device)
        self._adjustments = _Adjustments(max_batch, vocab_size, device)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(sorted({size for graphs in self._graphs.values() for size in graphs.sizes}))

    def replay(self, chunks: Sequence[Chunk], jobs: Sequence[Job]) -> Outputs | None:
        """As `DecodeGraphs.replay`, with the tokens [B] last if there are `jobs` and the graph could choose."""
        kind, refusal = self._kind(jobs), None
        if kind == (Method.GREEDY, False):
            return self._greedy.replay(chunks)
        if kind is not None and kind not in self._refused:
            (method, is_adjusted), samplers = kind, [job.sampler for job in jobs]
            settings = None if method == Method.GREEDY else self._settings
            if settings is not None:
                _copy_rows(settings, batch_settings(samplers, len(samplers), self._vocab_size))
            try:
                if kind not in self._graphs:
                    adjust = self._adjustments if is_adjusted else None
                    step = partial(_with_tokens, self._step, self._vocab_size, settings, method, adjust)
                    self._graphs[kind] = self._make(step)
                return self._graphs[kind].replay(chunks)
            except CannotCapture as error:
                self._refused.add(kind)
                refusal = str(error)
                for sampler in samplers:
                    sampler.reuse_noise()
        outputs = self._greedy.replay(chunks)  # which raises if the step itself was the cause
        if refusal is not None:
            logger.warning("Sampling cannot be captured, so it runs after the decode step's graph: %s", refusal)
        return None if outputs is None else outputs[:2]

    def _kind(self, jobs: Sequence[Job]) -> tuple[Method, bool] | None:
        """Of the graph that can choose for these jobs, with their adjustments loaded. It cannot call their Python."""
        if not jobs or any(job.params.filters or job.params.logits_processor is not None for job in jobs):
            return None
        try:
            return batch_method([job.sampler for job in jobs]), self._adjustments.load(jobs)
        except (_TooManyEdits, SchemaError):  # a grammar raises again after the graph, where that ends only its request
            return None


def _with_tokens(
    step: Step, vocab_size: int, settings: Tensor | None, method: Method, adjust: _Adjustments | None, batch: Batch
) -> Outputs:
    hidden, logits = step(batch)
    if (settings is not None or adjust is not None) and logits.shape[1] != vocab_size:
        raise CannotCapture(f"the head has {logits.shape[1]} outputs, and the config's vocab_size is {vocab_size}")
    scores = logits if adjust is None else adjust(logits)
    return hidden, logits, choose(scores, None if settings is None else settings[: len(logits)], method)
