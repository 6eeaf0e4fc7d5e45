"""The model's work on the slots."""

import logging
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..backends import runs_on_cpu_kernels
from ..nn.pool import StatePool
from ..state import Mamba2State
from .arguments import TokenIds
from .graphs import GRAPH_CLASSES, CapturedSteps, CpuSteps, only_computes
from .kv_cache import KvCache, KvShape

logger = logging.getLogger(__name__)


class Runner:
    """Runs a `Mamba2ForCausalLM`. It is made and used on the worker's thread, where gradients are off."""

    def __init__(self, model: Any, max_batch: int, kv_cache_bytes: int, graphs: bool) -> None:
        self.model = model
        self.max_batch = max_batch
        self.max_length: int | None = None  # of a prompt and its answer together
        self.device = model.device
        if self.device.type in GRAPH_CLASSES:  # the current device is per thread
            torch.get_device_module(self.device).set_device(self.device)
        self.pool = StatePool(self._new_states())
        self.kv = KvCache(self._kv_shape(), kv_cache_bytes, self.device)
        self._batch = (list(range(max_batch)), self.pool)  # the last adjacent slots that were decoded, and their views
        self.graphs: CapturedSteps | CpuSteps | None = None
        self._use_graphs = graphs
        self._is_native = False  # whether `prepare` found that the whole model runs on the CPU's kernels

    def prepare(self) -> None:
        """Get ready for the model as it now is: capture its decode step, if the device can."""
        self.graphs, modules = None, list(self._modules())
        backends = {"auto"} | {vars(module).get("backend", "auto") for module in modules}
        self._is_native = all(runs_on_cpu_kernels(self.device, self.model.dtype, backend) for backend in backends)
        if self._use_graphs and self._is_native and all(map(only_computes, modules)):
            runner = weakref.proxy(self)  # or the graphs and states would wait for the garbage collector
            self.graphs = CpuSteps(
                lambda token_ids, rows, lengths, slots: runner._decode(token_ids, runner.pool, rows, slots, lengths),
                self.kv,
            )
        if not self._use_graphs or self.device.type not in GRAPH_CLASSES:
            return
        try:
            self.graphs = CapturedSteps(
                lambda token_ids, rows: self._decode(token_ids, self.pool, rows, ()), self.max_batch, self.device
            )
        except RuntimeError as error:
            self._use_graphs = False  # or it would fail and warn again after every idle period
            logger.warning("The decode step cannot be captured, so it runs without graphs: %s", error)

    def prefill(self, chunks: Sequence[TokenIds], slots: Sequence[int]) -> list[Tensor]:
        """Advance each slot by its chunk. Returns each chunk's hidden states [T, d]."""
        lengths = [len(chunk) for chunk in chunks]
        real = np.arange(max(lengths)) < np.array(lengths)[:, None]
        token_ids = np.zeros(real.shape, np.int64)
        token_ids[real] = np.concatenate(chunks)
        mask = None if real.all() else torch.from_numpy(real).to(self.device)
        hidden, states = self._prefill(torch.from_numpy(token_ids).to(self.device), mask, slots, lengths)
        self.pool.assign(slots, states)
        return [hidden[row, :length] for row, length in enumerate(lengths)]

    def decode(self, token_ids: Sequence[int], slots: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Advance each slot by one token. Returns hidden states [B, d] and logits [B, V], valid until the next step."""
        if self.graphs is not None and (outputs := self.graphs.replay(token_ids, slots)) is not None:
            return outputs
        tokens = torch.tensor(token_ids, device=self.device)
        if list(slots) == list(range(slots[0], slots[-1] + 1)):  # no layer has to check or gather these slots
            if list(slots) != self._batch[0]:
                self._batch = list(slots), self.pool.select(slots)
            return self._decode(tokens, self._batch[1], None, slots)
        return self._decode(tokens, self.pool, torch.tensor(slots, dtype=torch.int32, device=self.device), slots)

    def _decode(
        self,
        token_ids: Tensor,
        pool: StatePool,
        rows: Tensor | None,
        slots: Sequence[int],
        lengths: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        hidden = self._step(token_ids, pool, rows, slots, lengths)
        return hidden, self.logits(hidden)

    # The rest is what another kind of model overrides.

    def logits(self, hidden: Tensor) -> Tensor:
        """[B, d] -> [B, V]"""
        return self.model.logits(hidden)

    def _modules(self) -> Iterable[nn.Module]:
        return self.model.modules()

    def _new_states(self) -> list[Mamba2State]:
        return self.model.backbone.init_states(self.max_batch)

    def _kv_shape(self) -> KvShape:
        return KvShape()

    def _prefill(
        self, token_ids: Tensor, mask: Tensor | None, slots: Sequence[int], lengths: Sequence[int]
    ) -> tuple[Tensor, Sequence[Mamba2State]]:
        """token_ids [B, T], padded on the right -> hidden states [B, T, d], and each layer's next state."""
        return self.model.backbone.read(token_ids, self.pool.select(slots), mask)

    def _step(
        self, token_ids: Tensor, pool: StatePool, rows: Tensor | None, slots: Sequence[int], lengths: Tensor | None
    ) -> Tensor:
        """token_ids [B] -> hidden states [B, d]. `rows` [B] says where in `pool` the slots are, if it has others.

        lengths: int32 [B], where a graph's replays put the slots' numbers of keys.
        """
        return self.model.backbone.step(token_ids, pool, rows)
