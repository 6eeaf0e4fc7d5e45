"""A device's decode graphs, which end with the choice of the tokens."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..backends.graphs import CannotCapture
from ..backends.transfer import staged, upload
from ..decoder.batch import Batch, Chunk
from .draws import Method, choose
from .graphs import DecodeGraphs, Outputs
from .sampling import Sampler, batch_method, batch_settings

logger = logging.getLogger(__name__)
Step = Callable[[Batch], Outputs]


class SamplingGraphs:
    """`make(step)` for each `Method`, so that a greedy batch pays for no sort. Those that sample are made when needed.

    step: gives the hidden states [B, d] and the logits [B, vocab_size].
    """

    def __init__(
        self, step: Step, make: Callable[[Step], DecodeGraphs], max_batch: int, vocab_size: int, device: torch.device
    ) -> None:
        self._step, self._make, self._vocab_size = step, make, vocab_size
        self._greedy = make(partial(_with_tokens, step, vocab_size, None, Method.GREEDY))
        self._graphs = {Method.GREEDY: self._greedy}
        self._refused: set[Method] = set()
        self._settings = upload(batch_settings((), max_batch, vocab_size), device)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(sorted({size for graphs in self._graphs.values() for size in graphs.sizes}))

    def replay(self, chunks: Sequence[Chunk], samplers: Sequence[Sampler]) -> Outputs | None:
        """As `DecodeGraphs.replay`, with the tokens [B] last if there are `samplers` and the graph could choose."""
        method, refusal = batch_method(samplers), None
        if samplers and method == Method.GREEDY:
            return self._greedy.replay(chunks)
        if samplers and method not in self._refused:
            settings = staged(batch_settings(samplers, len(samplers), self._vocab_size), self._settings.device)
            self._settings[: len(samplers)].copy_(settings, non_blocking=True)
            try:
                if method not in self._graphs:
                    step = partial(_with_tokens, self._step, self._vocab_size, self._settings, method)
                    self._graphs[method] = self._make(step)
                return self._graphs[method].replay(chunks)
            except CannotCapture as error:
                self._refused.add(method)
                refusal = str(error)
                for sampler in samplers:
                    sampler.reuse_noise()
        outputs = self._greedy.replay(chunks)  # which raises if the step itself was the cause
        if refusal is not None:
            logger.warning("Sampling cannot be captured, so it runs after the decode step's graph: %s", refusal)
        return None if outputs is None else outputs[:2]


def _with_tokens(step: Step, vocab_size: int, settings: Tensor | None, method: Method, batch: Batch) -> Outputs:
    hidden, logits = step(batch)
    if settings is not None and logits.shape[1] != vocab_size:
        raise CannotCapture(f"the head has {logits.shape[1]} outputs, and the config's vocab_size is {vocab_size}")
    return hidden, logits, choose(logits, None if settings is None else settings[: len(logits)], method)
