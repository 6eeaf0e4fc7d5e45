"""The class that a converted language model takes on: a loss that knows padding and documents, and a safe cache."""

import inspect
from contextlib import nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import TypeAlias

import torch
from torch import Tensor
from transformers import Cache
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.utils import ModelOutput

from ...decoder.reader import Checked
from ...nn.layers import Projection
from ...nn.layout import SeqLayout
from ..cache import pop_cache, restored_on_failure
from ..model.loss import IGNORED, causal_lm_loss, next_token_targets
from ..seen_tokens import after_generate, can_note, check_continuation, extended, generate_prompt
from ..stock_cache import is_recording, seen_by, set_seen
from .documents import layout_of
from .modules import Converted, stock_class

Arguments: TypeAlias = dict[str, Checked]

# Within a `generate`, which backs up the cache once: whether it makes up the positions.
_makes_positions: ContextVar[bool | None] = ContextVar("generate", default=None)
_READS_EVERY_POSITION = ("assistant_model", "prompt_lookup_num_tokens", "prefill_chunk_size")


def _logits_scale(model: Checked) -> float:
    return getattr(model.base_model, "lm_head_multiplier", 1) / getattr(model.config, "logits_scaling", 1)


def _last_real(mask: Tensor) -> Tensor:
    """The position of each row's last real token, [B, 1]."""
    positions = torch.arange(mask.shape[1], device=mask.device)
    return positions.masked_fill(mask == 0, 0).amax(1, keepdim=True)


def _after_any_padding(inputs: Arguments, mask: Tensor | None, is_first: bool) -> Arguments:
    """transformers takes the next token from the last column, and counts positions on from there."""
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return inputs
    if _makes_positions.get() and (positions := inputs.get("position_ids")) is not None:
        inputs["position_ids"] = (mask.long().cumsum(1)[:, -positions.shape[1] :] - 1).clamp(min=0).to(positions.device)
    if is_first and not mask[:, -1].all():
        x = inputs["inputs_embeds"] if inputs.get("input_ids") is None else inputs["input_ids"]
        inputs["last_real"] = _last_real(mask[:, -x.shape[1] :]).to(x.device)
    return inputs


def _cache_in(outputs: object) -> Cache | None:
    values = outputs.values() if isinstance(outputs, ModelOutput) else outputs if isinstance(outputs, tuple) else ()
    return next((value for value in values if isinstance(value, Cache)), None)


def _note_tokens(ids: object, outputs: object) -> None:
    """Have the cache remember the ids [B, T] of a call. `generate` does that once, for all its calls."""
    if isinstance(ids, Tensor) and (cache := _cache_in(outputs)) is not None and can_note(ids):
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
            is_guarded = torch.compiler.is_compiling() or _makes_positions.get() is not None
            with nullcontext() if is_guarded else restored_on_failure(pop_cache(None, dict(inputs))):
                outputs = self._forward(inputs)
                if not is_guarded:
                    _note_tokens(inputs.get("input_ids"), outputs)
                return outputs

        @wraps(stock.prepare_inputs_for_generation)
        def prepare(self: ConvertedLanguageModel, *args: object, **kwargs: Checked) -> Arguments:
            inputs = stock.prepare_inputs_for_generation(self, *args, **kwargs)
            return _after_any_padding(inputs, kwargs.get("attention_mask"), kwargs.get("is_first_iteration", False))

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
        def option(name: str) -> Checked:
            config = kwargs.get("generation_config") or (args[1] if len(args) > 1 else None) or self.generation_config
            return kwargs.get(name) or getattr(config, name, None)

        if kwargs.get("seq_idx") is not None:
            raise ValueError(
                "transformers' generate cannot extend seq_idx; give a converted model one document per row"
            )
        mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
        if isinstance(mask, Tensor) and mask.dim() == 2 and not mask[:, -1].all():
            if refused := [name for name in _READS_EVERY_POSITION if option(name)]:
                raise ValueError(f"{refused[0]} was given with a prompt that ends in padding; pad on the left")
            if positions is not None:  # new tokens count on from the last column
                positions, mask = positions.expand(len(mask), -1), mask[:, -positions.shape[1] :]
                kwargs["position_ids"] = torch.cat([positions[:, :-1], positions.gather(1, _last_real(mask))], dim=1)
        given, has_beams = pop_cache(None, dict(kwargs)), (option("num_beams") or 1) > 1
        ids, skipped = generate_prompt(args[0] if args else kwargs.get("inputs"), kwargs)
        past = 0 if given is None else int(given.get_seq_length())
        is_assistant = option("is_assistant")  # transformers itself keeps an assistant's cache in step
        if past and not is_assistant:
            check_continuation(seen_by(given), past, ids)
        outer = _makes_positions.set(positions is None)
        try:
            with restored_on_failure(given, always=has_beams):
                output = super().generate(*args, **kwargs)  # type: ignore[misc]
                cache = _cache_in(output) if given is None else given
                if cache is not None and not (has_beams or is_assistant):
                    length = int(cache.get_seq_length())
                    set_seen(cache, after_generate(seen_by(cache), output, skipped, past, length, is_recording(cache)))
                return output
        finally:
            _makes_positions.reset(outer)
