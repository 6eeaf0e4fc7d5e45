"""The language model and the classifier: the backbone with a head on it."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn
from transformers import Cache
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.modeling_utils import slice_logits_to_keep
from transformers.models.mamba2.modeling_mamba2 import Mamba2CausalLMOutput
from transformers.utils import can_return_tuple

from ...backends import checked_name
from ...backends.precision import cast, state_dtype
from ...nn.layers import Projection
from ...ops.checks import check_values
from ..cache import pop_cache
from ..inputs import current_mask
from .backbone import Mamba2Model
from .generation import Mamba2GenerationMixin
from .loss import IGNORED, causal_lm_loss, next_token_targets
from .pretrained import Mamba2PreTrainedModel


class Mamba2ForCausalLM(Mamba2PreTrainedModel, Mamba2GenerationMixin):
    """The language model. It opens every published layout and saves in transformers'."""

    _tied_weights_keys: ClassVar = {"lm_head.weight": "backbone.embeddings.weight"}  # type: ignore[misc]

    def __init__(self, config: transformers.Mamba2Config, backend: str | None = None) -> None:
        super().__init__(config)
        self.backbone = Mamba2Model(self.config)
        self.lm_head = nn.Linear(self.config.hidden_size, self.config.vocab_size, bias=False)
        self.backend = checked_name(backend)
        self.post_init()

    def logits(self, hidden: Tensor) -> Tensor:
        """The final hidden states [..., d] -> logits [..., V], in the model's dtype."""
        return Projection(self.lm_head, self.backend)(hidden)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | Sequence[int] | None = None,
        skip_logits: bool = False,
        **kwargs: Any,
    ) -> Mamba2CausalLMOutput:
        """`Mamba2Model.forward`, with fp32 logits [B, T, V] and, given `labels` [B, T], the next-token loss.

        No loss is taken at a masked position or across the end of a document. A `loss_function` that the user has set
        gets all the logits and the labels as they are.
        logits_to_keep: how many of the last positions get logits; 0 means all.
        skip_logits: return none, so that the loss never holds all the logits at once.
        """
        cache = pop_cache(cache, kwargs)
        given = dict(attention_mask=attention_mask, position_ids=position_ids, seq_idx=seq_idx, cu_seqlens=cu_seqlens)
        layout = self.backbone.layout_of(input_ids, inputs_embeds, cache, **given, **kwargs)
        outputs = self.backbone(
            input_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            layout=layout,
            return_dict=True,
            **kwargs,
        )
        hidden = outputs.last_hidden_state
        logits = loss = None
        if not skip_logits:
            logits = self.logits(slice_logits_to_keep(hidden, logits_to_keep))
            logits = cast(logits, state_dtype(logits))
        if labels is not None or kwargs.get("shift_labels") is not None:
            group = self.backbone.context_group
            all_logits = logits if isinstance(logits_to_keep, int) and logits_to_keep == 0 else None
            if self.loss_function is ForCausalLMLoss:
                shifted, ignored = kwargs.get("shift_labels"), kwargs.get("ignore_index", IGNORED)
                targets = next_token_targets(hidden, layout, labels, shifted, ignored, group)
                loss = causal_lm_loss(
                    hidden,
                    Projection(self.lm_head, self.backend),
                    targets,
                    all_logits,
                    kwargs.get("num_items_in_batch"),
                    group,
                )
            elif group is not None and kwargs.get("shift_labels") is None:
                raise ValueError("under context_parallel, a loss_function of your own needs shift_labels")
            else:
                all_logits = cast(self.logits(hidden), state_dtype(hidden)) if all_logits is None else all_logits
                loss = self.loss_function(logits=all_logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs)
        return Mamba2CausalLMOutput(loss=loss, logits=logits, cache=outputs.cache, hidden_states=outputs.hidden_states)


class Mamba2ForSequenceClassification(Mamba2PreTrainedModel):
    """Classification or regression from the hidden state of each row's last real token."""

    sees_whole_rows = True  # so `context_parallel` refuses it
    accepts_loss_kwargs = False  # the loss is a batch's mean, so Trainer must scale it when it accumulates

    def __init__(self, config: transformers.Mamba2Config, backend: str | None = None) -> None:
        super().__init__(config)
        self.num_labels = self.config.num_labels
        self.backbone = Mamba2Model(self.config)
        self.score = nn.Linear(self.config.hidden_size, self.num_labels, bias=False)
        self.backend = checked_name(backend)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutput:
        """Logits [B, num_labels]. Without a mask, the last real token is the last that is not `pad_token_id`."""
        kwargs.setdefault("use_cache", False)
        outputs = self.backbone(input_ids, attention_mask, inputs_embeds=inputs_embeds, return_dict=True, **kwargs)
        hidden = outputs.last_hidden_state
        real = current_mask(attention_mask, hidden, cached=True)
        if real is not None:
            check_values("attention_mask's row sums", real.sum(1), (real != 0).any(1), "a real token in every row")
        elif input_ids is not None and self.config.pad_token_id is not None:
            real = (input_ids != self.config.pad_token_id).to(hidden.device)
        if real is None:
            pooled = hidden[:, -1]
        else:
            last = (torch.arange(hidden.shape[1], dtype=torch.int32, device=hidden.device) * (real != 0)).amax(1)
            pooled = hidden[torch.arange(len(hidden), device=hidden.device), last]
        logits = self.score(pooled)
        loss = None
        if labels is not None:
            ignored = {key: kwargs[key] for key in ("ignore_index",) if key in kwargs}
            loss = self.loss_function(labels=labels, pooled_logits=logits, config=self.config, **ignored)
        return SequenceClassifierOutput(loss=loss, logits=logits, hidden_states=outputs.hidden_states)
