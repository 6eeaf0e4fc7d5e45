"""The class that a converted language model takes on: a loss that knows padding and documents, and a safe cache."""

import inspect
from functools import wraps

import torch
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.utils import ModelOutput

from ...decoder.reader import Checked
from ...nn.layers import Projection
from ...nn.layout import SeqLayout
from ..cache import pop_cache, restored_on_failure
from ..model.loss import IGNORED, causal_lm_loss, next_token_targets
from ..seen_tokens import can_note, extended
from ..stock_cache import is_recording, seen_by, set_seen
from .documents import layout_of
from .generation import Arguments, cache_in, call_of, generate, prepare_inputs
from .modules import Converted, stock_class


def _logits_scale(model: Checked) -> float:
    return getattr(model.base_model, "lm_head_multiplier", 1) / getattr(model.config, "logits_scaling", 1)


def _note_tokens(ids: object, outputs: object) -> None:
    """Have the cache remember the ids [B, T] of a call. `generate` does that once, for all its calls."""
    if isinstance(ids, Tensor) and (cache := cache_in(outputs)) is not None and can_note(ids):
        position = int(cache.get_seq_length()) - ids.shape[1]
        set_seen(cache, extended(seen_by(cache), ids, position, is_recording(cache)))


class ConvertedLanguageModel(Converted):
    def __new__(cls, *args: object, **kwargs: object) -> "ConvertedLanguageModel":
        """`type(model)(config)` and its `from_pretrained` give transformers' own model, which nothing has converted."""
        stock = stock_class(cls)
        return stock(*args, **kwargs) if args or kwargs else super().__new__(cls)

    def __init_subclass__(cls) -> None:
        """`generate`, `Trainer` and PEFT read the arguments from these two methods' signatures."""
        super().__init_subclass__()
        if ConvertedLanguageModel not in cls.__bases__:
            return
        stock: Checked = stock_class(cls)
        names = list(inspect.signature(stock.forward).parameters)[1:]

        @wraps(stock.forward)
        def forward(self: ConvertedLanguageModel, *args: object, **kwargs: object) -> object:
            inputs = dict(zip(names, args, strict=False)) | kwargs
            if torch.compiler.is_compiling():
                return self._forward(inputs)
            if (call := call_of(self)) is not None:
                return call.forward(inputs, self._forward)
            with restored_on_failure(pop_cache(None, dict(inputs))):
                outputs = self._forward(inputs)
                _note_tokens(inputs.get("input_ids"), outputs)
                return outputs

        @wraps(stock.prepare_inputs_for_generation)
        def prepare(self: ConvertedLanguageModel, *args: object, **kwargs: Checked) -> Arguments:
            return prepare_inputs(self, stock.prepare_inputs_for_generation, *args, **kwargs)

        cls.forward, cls.prepare_inputs_for_generation = forward, prepare  # type: ignore[attr-defined]

    def _forward(self: Checked, inputs: Arguments) -> object:
        stock, last = super().forward, inputs.pop("last_real", None)
        if last is not None:
            positions, choice = last.unique(return_inverse=True)
            outputs = stock(**inputs | {"logits_to_keep": positions})
            outputs["logits"] = outputs.logits.take_along_dim(choice[..., None].to(outputs.logits.device), dim=1)
            return outputs
        skips_logits = inputs.pop("skip_logits", False)
        has_labels = inputs.get("labels") is not None or inputs.get("shift_labels") is not None
        has_our_loss = has_labels and self.loss_function is ForCausalLMLoss
        if not (has_our_loss or skips_logits):
            return stock(**inputs)
        is_dict = self.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"]
        inputs["return_dict"] = True
        if has_our_loss:
            outputs = self._with_loss(inputs, skips_logits)
        else:  # a loss_function of the user's gets all the logits
            outputs = stock(**inputs | ({} if has_labels else {"logits_to_keep": 1}))
        outputs = type(outputs)(**dict(outputs) | ({"logits": None} if skips_logits else {}))
        return outputs if is_dict else outputs.to_tuple()

    def _with_loss(self: Checked, inputs: Arguments, skips_logits: bool) -> ModelOutput:
        x = inputs["inputs_embeds"] if inputs.get("input_ids") is None else inputs["input_ids"]
        layout: SeqLayout = layout_of(x, inputs)[0]
        labels, shifted = inputs.pop("labels", None), inputs.pop("shift_labels", None)
        targets = next_token_targets(x, layout, labels, shifted, inputs.pop("ignore_index", IGNORED))
        count, kept = inputs.pop("num_items_in_batch", None), inputs.get("logits_to_keep", 0)
        z_weight = getattr(self, "z_loss_coefficient", 0)  # Bamba's, which is over all the logits
        if z_weight > 0 or (not skips_logits and isinstance(kept, int) and kept == 0):
            outputs = super().forward(**inputs | {"logits_to_keep": 0})
            hidden = logits = outputs.logits
        else:
            options = {"output_hidden_states": True} | ({"logits_to_keep": 1} if skips_logits else {})
            outputs = super().forward(**inputs | options)
            hidden, logits = outputs.hidden_states[-1].to(self.get_output_embeddings().weight.dtype), None
            wanted = inputs.get("output_hidden_states")
            if not (self.config.output_hidden_states if wanted is None else wanted):
                outputs = type(outputs)(**dict(outputs) | {"hidden_states": None})
        head = Projection(self.get_output_embeddings(), self.backend)
        scale = 1 if logits is not None else _logits_scale(self)
        loss = causal_lm_loss(hidden if scale == 1 else hidden * scale, head, targets.to(hidden.device), logits, count)
        if z_weight > 0:
            loss = loss + z_weight * outputs.logits.logsumexp(-1).to(loss.dtype).square().mean()
        if (balance := outputs.get("aux_loss")) is not None:
            loss = loss + self.router_aux_loss_coef * balance.to(loss.device)
        return type(outputs)(loss=loss, **outputs)

    def generate(self: Checked, *args: Checked, **kwargs: Checked) -> object:
        return generate(self, super().generate, *args, **kwargs)  # type: ignore[misc]
