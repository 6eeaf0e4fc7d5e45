"""A hybrid's work on the slots, through transformers' own model code."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.precision import state_dtype
from ..hf.hybrids import mamba2_mixers
from ..hf.hybrids.twin import converted_twin
from ..nn.layers import Projection
from ..nn.layout import SeqLayout
from ..nn.mixer import state_shapes
from ..nn.pool import StatePool
from ..state import Mamba2State
from .kv_cache import KvShape
from .runner import Runner
from .slot_batch import ATTENTION, SlotBatch

_FORWARD_OPTIONS = {
    "attention_mask": {"full_attention": None, "linear_attention": None},  # as if prepared, so that none is built
    "return_dict": True,
    **dict.fromkeys(("use_cache", "output_hidden_states", "output_attentions", "output_router_logits"), False),
}


class HybridRunner(Runner):
    """It captures no graphs on an NPU or GPU, where attention's shapes change with every token."""

    def __init__(self, model: Any, max_batch: int, kv_cache_bytes: int, graphs: bool) -> None:
        config = model.config
        if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
            raise ValueError("the model's rope_type is 'longrope', which would let one request's length change another")
        self.model = model
        self._make_twin()
        super().__init__(model, max_batch, kv_cache_bytes, graphs and model.device.type == "cpu")
        self.max_length = min(config.max_position_embeddings, self.kv.max_tokens) if self.kv.max_tokens else None

    def _make_twin(self) -> None:
        self._backbone = converted_twin(self.model.base_model, ATTENTION)
        self._mixers: list[Any] = list(mamba2_mixers(self._backbone).values())

    def prepare(self) -> None:
        self._make_twin()
        super().prepare()

    def decode(self, token_ids: Sequence[int], slots: Sequence[int]) -> tuple[Tensor, Tensor]:
        outputs = super().decode(token_ids, slots)
        self.kv.advance(slots, [1] * len(slots))
        return outputs

    def _modules(self) -> Iterable[nn.Module]:
        return chain(self._backbone.modules(), self.model.get_output_embeddings().modules())

    def _new_states(self) -> list[Mamba2State]:
        dtype = state_dtype(torch.empty(0, dtype=self.model.dtype))
        shapes = (state_shapes(mixer.parts(), self.max_batch) for mixer in self._mixers)
        return [Mamba2State(*(torch.zeros(size, dtype=dtype, device=self.device) for size in each)) for each in shapes]

    def _kv_shape(self) -> KvShape:
        config = self.model.config
        layers = sum(kind in ("full_attention", "hybrid") for kind in config.layer_types)
        head_dim = next((module.head_dim for module in self._backbone.modules() if hasattr(module, "k_proj")), 0)
        return KvShape(layers, config.num_key_value_heads, head_dim, self.model.dtype)

    def _forward(self, token_ids: Tensor, batch: SlotBatch) -> Tensor:
        """[B, T] -> [B, T, d]"""
        positions = batch.positions().to(self.device)
        output = self._backbone(input_ids=token_ids, position_ids=positions, slot_batch=batch, **_FORWARD_OPTIONS)
        batch.check_complete()
        return output.last_hidden_state

    def _prefill(
        self, token_ids: Tensor, mask: Tensor | None, slots: Sequence[int], lengths: Sequence[int]
    ) -> tuple[Tensor, Sequence[Mamba2State]]:
        batch = SlotBatch(self.kv, slots, lengths, self.pool.select(slots), SeqLayout.of(token_ids, mask))
        hidden = self._forward(token_ids, batch)
        self.kv.advance(slots, lengths)
        return hidden, batch.next_states

    def _step(
        self, token_ids: Tensor, pool: StatePool, rows: Tensor | None, slots: Sequence[int], lengths: Tensor | None
    ) -> Tensor:
        if lengths is None and self._is_native:
            lengths = torch.tensor(self.kv.lengths(slots), dtype=torch.int32, device="cpu")
        batch = SlotBatch(self.kv, slots, [1] * len(slots), pool, rows=rows, pasts=lengths)
        return self._forward(token_ids[:, None], batch)[:, 0]

    def logits(self, hidden: Tensor) -> Tensor:
        logits = Projection(self.model.get_output_embeddings(), self._mixers[0].backend)(hidden)
        if self.model.config.model_type == "falcon_h1":
            return logits * self._backbone.lm_head_multiplier
        if self.model.config.model_type == "granitemoehybrid":
            return logits / self.model.config.logits_scaling
        return logits
