"""mamba_ssm's `generate`, on our sampler. Importing this needs no transformers; generating does."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..ops.checks import INTEGERS, check_positive, check_tensor
from .cache import InferenceParams, token_positions

NextLogits = Callable[[Tensor], Tensor]  # the text's next ids [B, T] -> the logits [B, V] after them


class _Samplers:
    """Our sampler for each row of prompts [B, T], from upstream's settings, in which 0 switches a filter off."""

    def __init__(
        self, prompts: Tensor, top_k: int, top_p: float, min_p: float, temperature: float, penalty: float = 1.0
    ) -> None:
        from transformers import GenerationConfig

        from ..engine.params import SamplingParams
        from ..engine.sampling import Sampler

        config = GenerationConfig(do_sample=True, min_p=min_p, repetition_penalty=penalty)
        params = SamplingParams(config, temperature=temperature, top_k=max(top_k, 0), top_p=top_p or 1.0)
        self.samplers = [Sampler(params, prompt) for prompt in prompts.cpu().numpy()]
        self.generated: list[list[int]] = [[] for _ in self.samplers]

    def choose(self, logits: Tensor, forced: Tensor | None = None) -> Tensor:
        """logits [B, V] -> the next tokens [B], which are `forced` [B] if that is given."""
        from ..engine.sampling import next_tokens

        tokens = next_tokens(logits, self.samplers, self.generated) if forced is None else forced.tolist()
        for row, token in enumerate(tokens):
            if token is None:
                raise RuntimeError(f"the logits of row {row} are not finite, so no token can be chosen")
            self.generated[row].append(token)
        return torch.tensor(tokens, dtype=torch.long, device=logits.device)


def sample(logits: Tensor, top_k: int = 1, top_p: float = 0.0, min_p: float = 0.0, temperature: float = 1.0) -> Tensor:
    """logits [B, V] -> a token for each row, [B]. It is greedy for top_k = 1."""
    check_tensor("logits", logits, ("batch", "vocabulary"))
    return _Samplers(torch.empty(len(logits), 0, dtype=torch.long), top_k, top_p, min_p, temperature).choose(logits)


def _on_modules(model: nn.Module, batch: int, max_length: int) -> NextLogits:
    params = InferenceParams(max_length, batch)

    def next_logits(ids: Tensor) -> Tensor:
        position_ids = token_positions(params, ids).expand(batch, -1) if params.seqlen_offset else None
        output = model(ids, position_ids=position_ids, inference_params=params, num_last_tokens=1)
        params.seqlen_offset += ids.shape[1]
        return output.logits[:, -1]

    return next_logits


def _on_decoder(model: nn.Module, prompts: Tensor, forced: Tensor | None) -> NextLogits | None:
    """None if the modules must run, be it only to name an id that is not in the vocabulary."""
    from ..decoder.lockstep import Lockstep, stand_in
    from ..decoder.models import vocab_size

    if not prompts.is_cpu or (decoder := stand_in(model)) is None:
        return None
    if any(((ids < 0) | (ids >= vocab_size(model))).any() for ids in (prompts, forced) if ids is not None):
        return None
    rows = Lockstep(model, decoder, len(prompts))

    def next_logits(ids: Tensor) -> Tensor:
        positions = np.add.outer(rows.lengths, np.arange(ids.shape[1]))
        return rows.advance(ids.cpu().numpy(), positions, np.ones(ids.shape, np.bool_))

    return next_logits


@torch.no_grad()
def decode(
    input_ids: Tensor,
    model: Any,
    max_length: int,
    top_k: int = 1,
    top_p: float = 0.0,
    min_p: float = 0.0,
    temperature: float = 1.0,
    repetition_penalty: float = 1.0,
    eos_token_id: int | None = None,
    teacher_outputs: Tensor | None = None,
    vocab_size: int | None = None,
    cg: bool = False,
    enable_timing: bool = False,
    output_scores: bool = False,
    streamer: Any = None,
) -> Any:
    """Continue input_ids [B, T] to `max_length` tokens, or until all rows give `eos_token_id` in the same step.

    teacher_outputs: [B, any length], tokens to take at their positions in place of sampled ones.
    vocab_size: only this many of the logits are used.
    cg: upstream's switch for CUDA graphs, which changes no result. Both values run the same code.

    Returns transformers' `GenerateDecoderOnlyOutput`. Its scores are each step's raw logits [B, V].
    """
    from transformers.generation import GenerateDecoderOnlyOutput

    check_tensor("input_ids", input_ids, ("batch", "length"), INTEGERS)
    batch, length = input_ids.shape
    check_positive(batch_size=batch, prompt_length=length, vocab_size=1 if vocab_size is None else vocab_size)
    if max_length <= length:
        raise ValueError(
            f"max_length is {max_length}; expected more than the prompt's {length} tokens, which it counts"
        )
    if teacher_outputs is not None:
        check_tensor("teacher_outputs", teacher_outputs, (batch, "length"), INTEGERS)
    end_tokens = [] if eos_token_id is None else torch.as_tensor(eos_token_id).flatten().tolist()
    samplers = _Samplers(input_ids, top_k, top_p, min_p, temperature, repetition_penalty)
    next_logits = _on_decoder(model, input_ids, teacher_outputs) or _on_modules(model, batch, max_length)
    tokens, scores, started = [input_ids], [], time.perf_counter()
    if streamer is not None:
        streamer.put(input_ids.cpu())
    for position in range(length, max_length):
        logits = next_logits(tokens[-1])[:, :vocab_size]
        if output_scores:
            scores.append(logits.clone())
        if teacher_outputs is not None and position < teacher_outputs.shape[1]:
            tokens.append(samplers.choose(logits, teacher_outputs[:, position])[:, None])
        else:
            tokens.append(samplers.choose(logits)[:, None])
        if streamer is not None:
            streamer.put(tokens[-1].cpu())
        if all(row[-1] in end_tokens for row in samplers.generated):
            break
    if streamer is not None:
        streamer.end()
    if enable_timing:
        print(f"Prefill and decoding took {1000 * (time.perf_counter() - started):.0f} ms")
    fields: dict[str, Any] = {"sequences": torch.cat(tokens, dim=1), "scores": tuple(scores)}
    return GenerateDecoderOnlyOutput(**fields)


class GenerationMixin:
    """Gives `generate` to a model whose forward takes position_ids, inference_params and num_last_tokens."""

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define allocate_inference_cache")

    def generate(
        self,
        input_ids: Tensor,
        max_length: int,
        top_k: int = 1,
        top_p: float = 0.0,
        min_p: float = 0.0,
        temperature: float = 1.0,
        return_dict_in_generate: bool = False,
        output_scores: bool = False,
        **kwargs: Any,
    ) -> Any:
        """input_ids [B, T] -> the prompts and their continuations, [B, at most max_length]. See `decode`."""
        settings = (top_k, top_p, min_p, temperature)
        output = decode(input_ids, self, max_length, *settings, output_scores=output_scores, **kwargs)
        if not return_dict_in_generate:
            return output.sequences
        return output if output_scores else type(output)(sequences=output.sequences)
