"""transformers' `generate`, made right for a recurrent state: any padding, reused caches, finished rows."""

from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import StoppingCriteria, StoppingCriteriaList, StopStringCriteria

from ...nn.layout import SeqLayout, positions_in_documents
from ..cache import Mamba2Cache, cache_layer, pop_cache, restored_on_failure
from ..generate_options import generate_option
from ..seen_tokens import after_generate, check_continuation, generate_prompt
from ..top_p import SamplesQuickly

if TYPE_CHECKING:  # its methods declare a `self` that no mixin can satisfy
    GenerationMixin: Any
else:
    from transformers import GenerationMixin

_DOCUMENTS = ("seq_idx", "cu_seqlens", "cu_seq_lens_q", "position_ids")  # in the order in which they count


class _FinishedRows(StoppingCriteria):
    """Notes which rows have ended. `generate` goes on feeding them padding, which must stay out of the cache."""

    def __init__(self, criteria: StoppingCriteriaList, eos_token_id: Any) -> None:
        self.criteria, self.end_tokens = criteria, torch.as_tensor(eos_token_id)
        self.ended: Tensor | None = None
        self.idle: Tensor | None = None

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        done = self.criteria(input_ids, scores, **kwargs)
        done = done | (input_ids[:, -1:] == self.end_tokens.to(input_ids.device).view(1, -1)).any(1)
        self.idle, self.ended = self.ended, done if self.ended is None else self.ended | done
        return done


@dataclass
class _Call:
    """What `generate` tells `prepare_inputs_for_generation`. transformers would refuse it as an unknown argument."""

    documents: tuple[str, Tensor] | None
    prompt_length: int
    chunk_size: int | None
    finished_rows: _FinishedRows | None = None


_call: ContextVar[_Call | None] = ContextVar("generate", default=None)


def _padding_first(values: Tensor, mask: Tensor) -> Tensor:
    """values [B, T, ...], with each row's masked positions moved to its front. The model skips them anywhere."""
    order = (mask != 0).float().argsort(dim=1, stable=True).to(values.device)
    return values.take_along_dim(order.view(*order.shape, *[1] * (values.dim() - 2)), dim=1)


def _take_documents(prompt: Any, kwargs: dict[str, Any]) -> tuple[str, Tensor] | None:
    """Removes the description of the prompt's documents from `kwargs`. Returns its kind, and a value for each token."""
    given = {name: value for name in _DOCUMENTS if (value := kwargs.pop(name, None)) is not None}
    kind, values = next(iter(given.items()), (None, None))
    if kind in ("cu_seqlens", "cu_seq_lens_q"):
        starts = SeqLayout.of(prompt, cu_seqlens=values).starts
        return None if starts is None else ("cu_seqlens", starts.cumsum(1, dtype=torch.int32))
    return None if kind is None else (kind, values)  # type: ignore[return-value]


def _documents(call: _Call, text: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
    """The documents of the whole text [B, T, ...] so far, in a form that means the same however it is split."""
    if call.documents is None:
        return {}
    kind, values = call.documents
    values = values.to(text.device).repeat_interleave(len(text) // len(values), dim=0)
    mask = None if mask is None else mask[:, -text.shape[1] :].to(text.device)
    if (new := text.shape[1] - call.prompt_length) > 0:  # new tokens continue the last document
        last = (values if mask is None else _padding_first(values, mask[:, :-new]))[:, -1:]
        values = torch.cat([values, last + torch.arange(1, new + 1, device=text.device) * (kind == "position_ids")], 1)
    if kind == "seq_idx":
        return {kind: values}
    starts = SeqLayout.of(text, mask, **{kind if kind == "position_ids" else "seq_idx": values}).starts
    if starts is None:
        return {}
    # Each document counts from 0, except one that continues the cache's, which counts from 1.
    continues = starts.cumsum(1, dtype=torch.int32) == 0
    return {"position_ids": positions_in_documents(starts, None if mask is None else mask != 0) + continues}


class Mamba2GenerationMixin(SamplesQuickly, GenerationMixin):
    @wraps(GenerationMixin.generate)
    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: Any = None,
        logits_processor: Any = None,
        stopping_criteria: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        option = partial(generate_option, kwargs, (generation_config, self.generation_config))
        if self.base_model.context_group is not None:
            raise ValueError("generate cannot be used under context_parallel; load the weights into another model")
        if (kind := option("cache_implementation")) not in (None, "dynamic", "dynamic_full"):
            raise ValueError(f"cache_implementation is {kind!r}; expected None, as a Mamba2 cache has one fixed size")
        given, embeds = pop_cache(None, kwargs), kwargs.get("inputs_embeds")
        prompt = next((each for each in (embeds, inputs, kwargs.get("input_ids")) if each is not None), None)
        batch, length = (1, 1) if prompt is None else prompt.shape[:2]
        call = _Call(_take_documents(prompt, kwargs), length, option("prefill_chunk_size"))
        kwargs |= {name: None for name in ("cache_implementation", "prefill_chunk_size") if option(name) is not None}

        cache = given
        if cache is None and (option("use_cache") is not False or embeds is not None):
            cache = Mamba2Cache()
            if option("is_assistant"):
                cache.activate_past_recording(recurrent_states_to_keep=option("num_assistant_tokens"))
        if cache is None and call.chunk_size:
            raise ValueError("prefill_chunk_size was given with use_cache=False; expected a cache to carry the state")
        if cache is not None and option("use_cache") is False:
            kwargs["use_cache"] = True  # or every step would feed the whole text to the cache again
        beams, rows = option("num_beams") or 1, option("num_return_sequences") or 1
        is_kept = given is not None or option("return_dict_in_generate")
        if is_kept and beams == 1 and batch * rows > 1 and option("eos_token_id") is not None:
            criteria = StoppingCriteriaList(stopping_criteria or ())
            if option("stop_strings") is not None and kwargs.get("tokenizer") is not None:
                criteria.append(StopStringCriteria(kwargs["tokenizer"], option("stop_strings")))
            call.finished_rows = _FinishedRows(criteria, option("eos_token_id"))
            stopping_criteria = StoppingCriteriaList([call.finished_rows])

        held = cache_layer(Mamba2Cache() if cache is None else cache, self.config.conv_kernel)
        (ids, skipped), past = generate_prompt(inputs, kwargs), held.length
        if not option("is_assistant"):  # transformers itself keeps an assistant's cache in step
            check_continuation(held.seen, past, ids)
        was_recording, outer_call = held.record_past, _call.set(call)
        kwargs |= {} if cache is None else {"cache": cache}
        try:
            with restored_on_failure(cache, always=beams > 1):
                held.has_backup = True
                if held.pool and len(held.pool[0].ssm) == batch and max(beams, rows) > 1:
                    held.batch_repeat_interleave(max(beams, rows))
                output = super().generate(
                    inputs, generation_config, logits_processor, stopping_criteria, *args, **kwargs
                )
                if is_kept and beams == 1 and not option("is_assistant"):
                    held.seen = after_generate(held.seen, output, skipped, past, held.length, was_recording)
                return output
        finally:
            held.has_backup, held.decode_step = False, None
            _call.reset(outer_call)
            if not was_recording:  # speculative decoding leaves it on, and later turns would pile up states
                held.stop_recording()

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        next_sequence_length: int | None = None,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        is_first_iteration: bool = False,
        **kwargs: Any,
    ) -> dict[str, Any]:
        cache, call = pop_cache(cache, kwargs), _call.get() or _Call(None, 0, None)
        # The positions that transformers makes up would start a document after any right padding.
        options = {key: value for key, value in kwargs.items() if key not in ("position_ids", "labels")}
        options["cache"] = cache
        if next_sequence_length == 1 and not is_first_iteration:
            idle = None if call.finished_rows is None else call.finished_rows.idle
            mask = {} if idle is None else {"attention_mask": ~idle[:, None].to(self.device)}
            return {"input_ids": input_ids[:, -1:].to(self.device), **mask, **options}

        from_embeds = inputs_embeds is not None and is_first_iteration
        text: Any = inputs_embeds if from_embeds else input_ids
        past = 0 if cache is None else cache.get_seq_length()
        if next_sequence_length is None:  # speculative decoding passes the whole text, whatever the cache has seen
            next_sequence_length = text.shape[1] - (past if past and cache.is_recording_past(0) else 0)
        if next_sequence_length < 1:
            raise ValueError(
                f"generate was given {past + next_sequence_length} positions and a cache that has seen {past}; "
                "expected the whole text so far, followed by at least one new token"
            )
        inputs = {"inputs_embeds" if from_embeds else "input_ids": text, "attention_mask": attention_mask}
        inputs |= _documents(call, text, attention_mask)
        inputs = {
            key: values[:, -next_sequence_length:].to(self.device)
            for key, values in inputs.items()
            if values is not None
        }
        if attention_mask is not None:  # the next token comes from the last position, which must be a real one
            inputs = {key: _padding_first(values, inputs["attention_mask"]) for key, values in inputs.items()}
        if call.chunk_size and is_first_iteration:
            inputs = self._prefill_leading_chunks(inputs, cache, call.chunk_size, options.get("logits_to_keep"))
        return inputs | options

    def _prefill_leading_chunks(self, inputs: dict[str, Any], cache: Any, size: int, kept: Any) -> dict[str, Any]:
        """Feeds the cache all but the last chunk, which is returned. transformers would not split `seq_idx`."""
        length = next(iter(inputs.values())).shape[1]
        last = max(0, length - max(size, kept or 1, cache.get_recurrent_states_to_keep() + 1))
        for start in range(0, last, size):
            chunk = {key: values[:, start : min(start + size, last)] for key, values in inputs.items()}
            self(**chunk, cache=cache, skip_logits=True)
        return {key: values[:, last:] for key, values in inputs.items()}
