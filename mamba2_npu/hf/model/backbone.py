"""The Mamba2 backbone, with the parameter names of transformers' layout."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import Cache
from transformers.models.mamba2.modeling_mamba2 import Mamba2Output
from transformers.utils.output_capturing import capture_outputs

from ...backends import checked_name
from ...backends.graphs import CannotCapture
from ...backends.precision import cast
from ...nn.layers import RMSNorm
from ...nn.layout import SeqLayout
from ...nn.pool import StatePool, is_writable
from ...ops.checks import FLOATS, check_tensor, check_values
from ...ops.linear import may_skip_ops
from ...state import Mamba2State, as_state
from ...upstream import is_transformed
from ..cache import Mamba2Cache, Mamba2CacheLayer, cache_layer, pop_cache
from ..inputs import model_layout
from .decode_step import DecodeStep
from .layer import Mamba2Layer
from .pretrained import Mamba2PreTrainedModel


class Mamba2Model(Mamba2PreTrainedModel):
    """Embeddings, layers and the final norm."""

    context_group: Any = None  # set by `context_parallel`

    def __init__(self, config: transformers.Mamba2Config, backend: str | None = None) -> None:
        super().__init__(config)
        self.gradient_checkpointing = False
        self.embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers: Any = nn.ModuleList(Mamba2Layer(self.config, i) for i in range(config.num_hidden_layers))
        self.norm_f = RMSNorm(config.hidden_size, config.layer_norm_epsilon)
        self.backend = checked_name(backend)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings

    def set_input_embeddings(self, value: Any) -> None:
        self.embeddings = value

    def _pool(self, states: Sequence[Any]) -> StatePool:
        if len(states) != len(self.layers):
            raise ValueError(f"got the states of {len(states)} layers; expected {len(self.layers)}, like the model")
        return StatePool([as_state(state) for state in states])

    def _refuse_context_parallel(self, feature: str) -> None:
        if self.context_group is not None:
            raise ValueError(f"{feature} cannot be used under context_parallel; load the weights into another model")

    def _final_norm(self, hidden: Tensor) -> Tensor:
        return cast(self.norm_f(hidden), self.norm_f.weight.dtype)

    def _prefill_layers(
        self, hidden: Tensor, layout: SeqLayout, states: Sequence[Any] | None, rollback: int = 0
    ) -> tuple[Tensor, list[StatePool]]:
        """hidden [B, T, d] -> [B, T, d], and the pools that `mixer.prefill` gives. `states` is left unchanged."""
        states = [None] * len(self.layers) if states is None or len(states) == 0 else self._pool(states)
        results: list[list[Mamba2State]] = []
        for layer, state in zip(self.layers, states, strict=True):
            hidden = layer(hidden, layout=layout, state=state, rollback=rollback, on_states=results.append)
        return self._final_norm(hidden), [StatePool(pool) for pool in zip(*results, strict=True)]

    def _decode_step(self, x: Tensor, pool: StatePool, cache: Mamba2CacheLayer | None) -> DecodeStep | None:
        """Capturing takes longer than a small model's token, so `generate` repeats it only after a new hook."""
        if torch.compiler.is_compiling() or not x.is_cpu:
            return None
        kept = None if cache is None else cache.decode_step
        step, hooks = kept or (None, -1)
        if hooks == RemovableHandle.next_id and may_skip_ops() and (step is None or step.takes(x, pool)):
            return step
        try:
            step = DecodeStep(self, x, pool)
        except CannotCapture:
            step = None
        if cache is not None and cache.has_backup:
            cache.decode_step = step, RemovableHandle.next_id
        return step

    def _decode(
        self,
        hidden: Tensor,
        pool: StatePool,
        slots: Tensor | None,
        cache: Mamba2CacheLayer | None = None,
        collects: bool = False,
    ) -> Tensor:
        """hidden [B, 1, d] -> [B, 1, d], advancing `pool` in place.

        cache: the owner of `pool`, if it has one. It then advances either completely or not at all.
        collects: transformers' hooks, which stay on the layers and are otherwise idle, want their outputs.
        """
        fits = slots is not None or len(pool[0].ssm) == len(hidden)
        if fits and not collects and (step := self._decode_step(hidden[:, 0], pool, cache)) is not None:
            count = None if cache is None else partial(setattr, cache, "length", cache.length + 1)
            return step(hidden[:, 0], slots, count)[:, None]
        if cache is not None and not (cache.has_backup and all(map(is_writable, pool.tensors()))):
            pool = pool.clone()  # a layer may fail after the ones before it have advanced
        for layer, state in zip(self.layers, pool, strict=True):
            hidden = layer(hidden, state=state, slots=slots, in_place=True)
        hidden = self._final_norm(hidden)
        if cache is not None:
            cache.advance([pool], 1)
        return hidden

    def init_states(self, batch_size: int) -> list[Mamba2State]:
        """Each layer's state before any token."""
        return [layer.mixer.init_state(batch_size) for layer in self.layers]

    def read(
        self,
        token_ids: Tensor,
        states: Sequence[Mamba2State] | None = None,
        attention_mask: Tensor | None = None,
        seq_idx: Tensor | None = None,
    ) -> tuple[Tensor, list[Mamba2State]]:
        """token_ids [B, T] -> the final hidden states [B, T, d] and each layer's next state. `states` is unchanged."""
        self._refuse_context_parallel("read")
        pool = None if states is None else self._pool(states)
        layout = SeqLayout.of(token_ids, attention_mask, seq_idx, state_ids=None if pool is None else pool[0].seq_idx)
        hidden, (pool,) = self._prefill_layers(self.embeddings(token_ids), layout, pool)
        return hidden, list(pool)

    @torch.no_grad()
    def step(self, token_ids: Tensor, states: Sequence[Mamba2State], slots: Tensor | None = None) -> Tensor:
        """token_ids [B] -> the final hidden states [B, d], advancing `states` in place, as `Mamba2Block.step` does."""
        return self._decode(self.embeddings(token_ids[:, None]), self._pool(states), slots)[:, 0]

    def layout_of(self, input_ids: Tensor | None, inputs_embeds: Tensor | None, cache: Any, **inputs: Any) -> SeqLayout:
        """The layout that `forward` works out from these arguments."""
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("expected exactly one of input_ids and inputs_embeds")
        if input_ids is None:
            check_tensor("inputs_embeds", inputs_embeds, ("batch", "length", self.config.hidden_size), FLOATS)
        else:
            check_tensor("input_ids", input_ids, ("batch", "length"), (torch.int64, torch.int32))
        tokens: Any = inputs_embeds if input_ids is None else input_ids
        if cache is not None:
            self._refuse_context_parallel("a cache")
        first = None if cache is None else cache_layer(cache, self.config.conv_kernel).first_state()
        if first is not None:
            check_tensor("the cache's state", first.ssm, (len(tokens), "heads", "headdim", "d_state"))
        return model_layout(
            tokens, inputs, cache is not None, None if first is None else first.seq_idx, self.context_group
        )

    def _embed(self, input_ids: Tensor) -> Tensor:
        try:
            return self.embeddings(input_ids)
        except IndexError:
            size = self.config.vocab_size
            check_values("input_ids", input_ids, (input_ids >= 0) & (input_ids < size), f"token ids below {size}")
            raise

    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | Sequence[int] | None = None,
        layout: SeqLayout | None = None,
        **kwargs: Any,
    ) -> Mamba2Output:
        """input_ids [B, T] or inputs_embeds [B, T, d] -> last_hidden_state [B, T, d], and the cache.

        attention_mask: [B, T], or with the cached positions before it. A token with 0 is skipped, wherever it is.
        position_ids, seq_idx [B, T], cu_seqlens or cu_seq_lens_q: where packed documents start.
        cache: the history to continue, which is advanced. `past_key_values` and `cache_params` mean the same.
        layout: the result of `layout_of`, from a head that needs it too.
        """
        cache = pop_cache(cache, kwargs)
        if layout is None:
            given = dict(
                attention_mask=attention_mask, position_ids=position_ids, seq_idx=seq_idx, cu_seqlens=cu_seqlens
            )
            layout = self.layout_of(input_ids, inputs_embeds, cache, **given, **kwargs)
        hidden: Any = inputs_embeds if input_ids is None else self._embed(input_ids)
        if use_cache is None:
            is_recomputed = self.training and self.gradient_checkpointing
            use_cache = self.config.use_cache and not is_recomputed and self.context_group is None
        elif use_cache:
            self._refuse_context_parallel("a cache")
        if cache is None and not use_cache:
            for layer in self.layers:
                hidden = layer(hidden, layout=layout)
            return Mamba2Output(last_hidden_state=self._final_norm(hidden))

        cache = Mamba2Cache() if cache is None else cache
        held, length = cache_layer(cache, self.config.conv_kernel), hidden.shape[1]
        same_document = layout.starts is None and layout.seq_idx is None
        is_differentiated = torch.is_grad_enabled() or is_transformed()
        if len(held.pool) and length == 1 and same_document and not held.record_past and not is_differentiated:
            collects = bool(kwargs.get("output_hidden_states", self.config.output_hidden_states))
            hidden = self._decode(hidden, self._pool(held.pool), layout.slots(), held, collects)
        else:
            hidden, pools = self._prefill_layers(hidden, layout, held.pool, held.recurrent_states_to_keep)
            held.advance(pools, length)
        held.note(input_ids)
        return Mamba2Output(last_hidden_state=hidden, cache=cache)
