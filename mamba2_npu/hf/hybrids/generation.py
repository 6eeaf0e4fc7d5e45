"""A converted model's `generate`: transformers' own loop, made right for any padding and for reused caches."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationConfig
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import ModelOutput

from ...decoder.reader import Checked
from ..cache import pop_cache, restored_on_failure
from ..generate_options import generate_option
from ..seen_tokens import after_generate, check_continuation, generate_prompt
from ..stock_cache import is_recording, repeat_rows, seen_by, set_seen, stop_recording
from .lent_cache import end_loan, take_back
from .on_decoder import OnDecoder

Arguments: TypeAlias = dict[str, Checked]

_READS_EVERY_POSITION = ("assistant_model", "prompt_lookup_num_tokens", "prefill_chunk_size")


@dataclass
class Call:
    """A `generate` in progress. It backs the cache up once, for all its forwards.

    cached: how many of its prompt's positions the cache has seen. cache: the one that its loop advances, unlike
    any with which a logits processor calls the model.
    """

    model: nn.Module
    makes_positions: bool
    cached: int
    on_decoder: OnDecoder
    cache: Cache | None = None

    def forward(self, inputs: Arguments, on_modules: Callable[[Arguments], object]) -> object:
        if (cache := inputs.get("cache")) is self.cache and cache is not None:
            if (logits := self.on_decoder.logits(inputs, cache)) is not None:
                return CausalLMOutputWithPast(logits=logits[:, None], cache=cache)
            take_back(cache)
        return on_modules(inputs)


_call: ContextVar[Call | None] = ContextVar("generate", default=None)


def call_of(model: nn.Module) -> Call | None:
    return call if (call := _call.get()) is not None and call.model is model else None


def cache_in(outputs: object) -> Cache | None:
    values = outputs.values() if isinstance(outputs, ModelOutput) else outputs if isinstance(outputs, tuple) else ()
    return next((value for value in values if isinstance(value, Cache)), None)


def _last_real(mask: Tensor) -> Tensor:
    """The position of each row's last real token, [B, 1]."""
    positions = torch.arange(mask.shape[1], device=mask.device)
    return positions.masked_fill(mask == 0, 0).amax(1, keepdim=True)


def prepare_inputs(model: nn.Module, stock: Callable[..., Arguments], *args: Checked, **kwargs: Checked) -> Arguments:
    """`stock` alone would take the next token from the last column, and count positions on from there."""
    call, mask, is_first = call_of(model), kwargs.get("attention_mask"), kwargs.get("is_first_iteration", False)
    if call is not None and call.cached and is_first and kwargs.get("next_sequence_length", 0) is None:
        embeds = kwargs.get("inputs_embeds")  # speculation passes the whole text, whatever the cache has seen
        kwargs["next_sequence_length"] = (args[0] if embeds is None else embeds).shape[1] - call.cached
    inputs = stock(model, *args, **kwargs)
    if call is not None and call.cache is None:
        call.cache = inputs.get("cache")
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return inputs
    if call is not None and call.makes_positions and (positions := inputs.get("position_ids")) is not None:
        inputs["position_ids"] = (mask.long().cumsum(1)[:, -positions.shape[1] :] - 1).clamp(min=0).to(positions.device)
    if is_first and not mask[:, -1].all():
        x = inputs["inputs_embeds"] if inputs.get("input_ids") is None else inputs["input_ids"]
        inputs["last_real"] = _last_real(mask[:, -x.shape[1] :]).to(x.device)
    return inputs


def generate(
    model: Checked,
    stock: Callable[..., object],
    inputs: Tensor | None = None,
    generation_config: GenerationConfig | None = None,
    *args: object,
    **kwargs: Checked,
) -> object:
    """`stock` is transformers' method, bound to the model."""
    option = partial(generate_option, kwargs, (generation_config, model.generation_config))
    if kwargs.get("seq_idx") is not None:
        raise ValueError("transformers' generate cannot extend seq_idx; give a converted model one document per row")
    mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
    if isinstance(mask, Tensor) and mask.dim() == 2 and not mask[:, -1].all():
        if refused := [name for name in _READS_EVERY_POSITION if option(name)]:
            raise ValueError(f"{refused[0]} was given with a prompt that ends in padding; pad on the left")
        if positions is not None:  # new tokens count on from the last column
            positions, mask = positions.expand(len(mask), -1), mask[:, -positions.shape[1] :]
            kwargs["position_ids"] = torch.cat([positions[:, :-1], positions.gather(1, _last_real(mask))], dim=1)
    given, beams = pop_cache(None, dict(kwargs)), option("num_beams") or 1
    ids, skipped = generate_prompt(inputs, kwargs)
    past = 0 if given is None else int(given.get_seq_length())
    is_assistant = option("is_assistant")  # transformers itself keeps an assistant's cache in step
    if past and not is_assistant:
        check_continuation(seen_by(given), past, ids)
    embeds = kwargs.get("inputs_embeds")
    prompt = next((each for each in (embeds, inputs, kwargs.get("input_ids")) if each is not None), None)
    stays_recording = is_assistant or (given is not None and is_recording(given))
    call = Call(model, positions is None, 0 if ids is None and embeds is None else past, OnDecoder(model))
    outer = _call.set(call)
    try:
        with restored_on_failure(given, always=beams > 1):
            if past and prompt is not None:
                repeat_rows(given, len(prompt), max(beams, option("num_return_sequences") or 1))
            output = stock(inputs, generation_config, *args, **kwargs)
            cache = cache_in(output) if given is None else given
            if cache is not None:  # nobody waits for the copy into a cache that is dropped
                take_back(cache)
            if cache is not None and not stays_recording:  # speculation leaves it on, and later turns would pile up
                stop_recording(cache)
            if cache is not None and beams == 1 and not is_assistant:
                length = int(cache.get_seq_length())
                set_seen(cache, after_generate(seen_by(cache), output, skipped, past, length, is_recording(cache)))
            return output
    finally:
        if given is not None:  # after a failure, its layers have been put back
            end_loan(given)
        _call.reset(outer)
