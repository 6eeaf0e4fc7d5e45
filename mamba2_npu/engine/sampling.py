"""The choice of each request's next token."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from ..backends.precision import cast, state_dtype
from .arguments import TokenIds
from .grammar import Grammar
from .params import SamplingParams
from .processors import call_processor, penalized

_FLOAT = torch.finfo(torch.float32)


class Sampler:
    """Chooses one answer's tokens, with a random stream of its own that is the same on every device."""

    def __init__(self, params: SamplingParams, prompt: TokenIds, grammar: Grammar | None = None) -> None:
        self.params, self.grammar, self._prompt = params, grammar, prompt
        fewest = params.min_new_tokens
        self._fewest_new_tokens = params.min_length - len(prompt) if fewest is None else fewest
        if not params.greedy:
            seed = int(torch.randint(2**62, (), device="cpu")) if params.seed is None else params.seed
            self._random = np.random.default_rng(seed)

    def process(self, logits: Tensor, generated: Sequence[int]) -> Tensor:
        """logits [V] -> at least fp32, after the penalties, biases and bans. `logits` is left unchanged."""
        params, logits = self.params, cast(logits, state_dtype(logits))
        if params.processors or params.logits_processor is not None:
            text = torch.from_numpy(np.append(self._prompt, generated).astype(np.int64))[None].to(logits.device)
        for processor in params.processors:
            logits = processor(text, logits[None])[0]
        if generated and (params.presence_penalty or params.frequency_penalty):
            logits = penalized(logits, generated, params.presence_penalty, params.frequency_penalty)
        if params.logit_bias is not None:
            logits = params.logit_bias(logits)
        banned = [*params.suppress_tokens, *(() if generated else params.begin_suppress_tokens)]
        if len(generated) < self._fewest_new_tokens:
            banned += params.stop_tokens
        if banned and (banned := [token for token in banned if token < len(logits)]):
            logits = logits.index_fill(0, torch.tensor(banned, device=logits.device), -math.inf)
        if params.logits_processor is not None:
            logits = call_processor(params.logits_processor, text, logits)
        return logits if self.grammar is None else self.grammar.mask(logits)  # last, so that nothing can undo it

    def draw(self, logits: Tensor) -> Tensor:
        """logits [V] -> a token, on their device. Tokens that tie with the last one kept are kept too."""
        params, logits = self.params, logits.float()
        # Rounded to 0 or to infinity, the temperature would give NaN for the likeliest token or for a banned one.
        scores = (logits - logits.max()) / min(max(params.temperature, _FLOAT.tiny), _FLOAT.max)
        if 0 < params.top_k < len(scores):
            scores = scores.masked_fill(scores < scores.topk(params.top_k).values[-1], -math.inf)
        if params.top_p < 1:
            weights = scores.exp()
            total = weights.sum()
            # The lighter tokens, which are most of them, cannot add up to the share that is cut: no need to sort them.
            descending = weights[weights >= (1 - params.top_p) * total / len(weights)].sort(descending=True).values
            last = (descending[:-1].cumsum(0) < params.top_p * total).sum()
            scores = scores.masked_fill(weights < descending[last], -math.inf)
        for keep_likely in params.filters:
            scores = keep_likely(None, scores[None])[0]
        # Gumbel-max. One draw against the cumulative sum would be cheaper, but then the rounding of every other
        # token's logit, which varies with the batch, could move the choice.
        noise = torch.from_numpy(self._random.standard_exponential(len(scores))).float().log()
        return (scores - noise.to(scores.device)).argmax()


def next_tokens(logits: Tensor, samplers: Sequence[Sampler], generated: Sequence[Sequence[int]]) -> list[int | None]:
    """logits [B, V] -> a token for each row, or None where the row's logits are not finite."""
    rows = [sampler.process(row, tokens) for sampler, row, tokens in zip(samplers, logits, generated, strict=True)]
    return choose_tokens(rows, samplers)


def choose_tokens(
    rows: Sequence[Tensor],
    samplers: Sequence[Sampler],
    drawing: Callable[[int], AbstractContextManager[object]] = nullcontext,
) -> list[int | None]:
    """`next_tokens`, from the logits [V] that each sampler has processed. Each draw runs inside `drawing(row)`."""
    tokens, drawn = _likeliest(rows), {}
    for row, sampler in enumerate(samplers):
        if tokens[row] is not None and not sampler.params.greedy:
            with drawing(row):
                drawn[row] = sampler.draw(rows[row])
    if drawn:  # read together, since each read waits for the device
        for row, token in zip(drawn, torch.stack(list(drawn.values())).tolist(), strict=True):
            tokens[row] = token
    return tokens


def _likeliest(rows: Sequence[Tensor]) -> list[int | None]:
    if rows[0].is_cpu:  # NumPy's argmax is vectorised, and torch's is not. Both stop at a NaN.
        arrays = [row.detach().numpy() for row in rows]
        tokens = [int(array.argmax()) for array in arrays]
        highest = [array[token] for array, token in zip(arrays, tokens, strict=True)]
    else:
        highest, tokens = (each.tolist() for each in torch.stack(list(rows)).max(dim=-1))
    return [token if math.isfinite(value) else None for token, value in zip(tokens, highest, strict=True)]
