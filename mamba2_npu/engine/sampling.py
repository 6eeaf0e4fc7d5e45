"""The choice of each request's next token."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ..backends.portable.race import noise_size
from ..backends.precision import cast, state_dtype
from ..backends.transfer import upload
from .arguments import TokenIds
from .draws import COLUMNS, NO_TOKEN, Edit, Method, Settings, choose, edited, race_on_host
from .grammar import Grammar
from .params import SamplingParams
from .processors import call_processor

MOST_DRAFTS = 15  # after one token of an answer. With that, they fit in the tile of an NPU's scan
_FLOAT = torch.finfo(torch.float32)
_HIGHEST_TEMPERATURE = 1e20  # all weights are equal there, and top_k can still tell the scores apart
_LEAST_NOISE = 1e-30  # a weight of 0 over noise of 0 would be NaN
_LOWEST_SCORE = -80.0  # no token below it can win, and a CPU's exp is ten times as slow where it underflows


class Sampler:
    """Chooses one answer's tokens, with a random stream of its own that is the same on every device."""

    def __init__(self, params: SamplingParams, prompt: TokenIds, grammar: Grammar | None = None) -> None:
        self.params, self.grammar, self._prompt = params, grammar, prompt
        self._prompt_tokens = np.unique(prompt if params.repetition_penalty != 1 else [])
        fewest = params.min_new_tokens
        self._fewest_new_tokens = params.min_length - len(prompt) if fewest is None else fewest
        # Rounded to 0, the temperature would give NaN for the likeliest token.
        self._temperature = min(max(params.temperature, _FLOAT.tiny), _HIGHEST_TEMPERATURE)
        self.method = Method.GREEDY
        self._drawn: deque[NDArray[np.float32]] = deque(maxlen=1 + MOST_DRAFTS)
        self._unused: list[NDArray[np.float32]] = []  # the next token's is last
        if not params.greedy:
            self.method = Method.SORT if params.top_k or params.top_p < 1 else Method.RACE
            seed = int(torch.randint(2**62, (), device="cpu")) if params.seed is None else params.seed
            self._random = np.random.default_rng(seed)

    def _banned(self, generated: Sequence[int]) -> list[int]:
        params = self.params
        banned = [*params.suppress_tokens, *(() if generated else params.begin_suppress_tokens)]
        if len(generated) < self._fewest_new_tokens:
            banned += params.stop_tokens
        return banned

    def _text(self, generated: Sequence[int]) -> NDArray[np.int64]:
        return np.append(self._prompt, generated).astype(np.int64)[None]

    def edits(self, generated: Sequence[int], vocab_size: int) -> Tensor | None:
        """The next token's penalties, biases and bans, for `draws.edited`: fp64 [fields, K], on the host.

        They follow from the text alone, so a device need not be waited for.
        """
        params = self.params
        parts: list[tuple[str, ArrayLike, ArrayLike]] = []  # a field of `Edit`, some tokens, and their values
        if params.processors:
            text, bias = torch.from_numpy(self._text(generated)), torch.zeros(1, vocab_size, device="cpu")
            for processor in params.processors:
                bias = processor(text, bias)
            biases = bias[0].double().numpy()
            parts.append(("bias", np.flatnonzero(biases), biases[biases != 0]))
        if params.repetition_penalty != 1:
            parts.append(("repetition_penalty", np.union1d(self._prompt_tokens, generated), params.repetition_penalty))
        if generated and (params.presence_penalty or params.frequency_penalty):
            said, counts = np.unique(generated, return_counts=True)
            parts.append(("addend", said, -(params.presence_penalty + params.frequency_penalty * counts)))
        if params.logit_bias is not None:
            parts.append(("addend", params.logit_bias.tokens, params.logit_bias.amounts))
        if banned := self._banned(generated):
            parts.append(("addend", banned, -math.inf))
        return _joined(parts, vocab_size) if parts else None

    def process(self, logits: Tensor, generated: Sequence[int]) -> Tensor:
        """logits [V], in at least fp32 -> those after the penalties, biases and bans. `logits` is left unchanged."""
        if (edits := self.edits(generated, len(logits))) is not None:
            logits = edited(logits[None], upload(edits.to(logits.dtype).numpy(), logits.device)[None])[0]
        if (processor := self.params.logits_processor) is not None:
            logits = call_processor(processor, upload(self._text(generated), logits.device), logits)
        if self.grammar is not None:  # last, so that nothing can undo it
            logits = logits.masked_fill(upload(self.grammar.banned(len(logits)), logits.device), -math.inf)
        return logits

    def _noise(self, vocab_size: int) -> NDArray[np.float32]:
        """The next token's share of the stream."""
        if self._unused:
            self._drawn.append(self._unused.pop())
        else:
            # Drawn in fp32, one number in 2^23 would be 0, and its token would win however unlikely it is.
            noise = self._random.standard_exponential(noise_size(vocab_size))
            self._drawn.append(np.maximum(noise, _LEAST_NOISE).astype(np.float32))
        return self._drawn[-1]

    def reuse_noise(self) -> None:
        """The last draw that still counts gave no token, so the next one takes its noise."""
        if not self.params.greedy:
            self._unused.append(self._drawn.pop())

    def next_settings(self, vocab_size: int) -> NDArray[np.float32]:
        """A sampled row of `draws.choose`'s settings, for one token."""
        top_k, min_p = self.params.top_k or vocab_size, self.params.min_p
        floor = math.log(min_p) if min_p else _FLOAT.min
        settings = Settings(1, self._temperature, max(vocab_size - top_k, 0), 1 - self.params.top_p, floor)
        return np.concatenate([settings, self._noise(vocab_size)], dtype=np.float32)

    def filter(self, scores: Tensor) -> Tensor:
        """scores [V], with -inf for the tokens that the generation config's further filters drop."""
        for keep_likely in self.params.filters:
            scores = keep_likely(None, scores[None])[0]
        return scores

    def draw(self, logits: Tensor) -> int:
        """`draws.choose` for finite logits [V] on a CPU, where sorting all of them would take too long."""
        params, logits = self.params, logits.float()
        weights = (logits - logits.max()).div_(self._temperature).clamp_(min=_LOWEST_SCORE - 1).exp_()
        torch.threshold_(weights, math.exp(_LOWEST_SCORE), 0)
        if 0 < params.top_k < len(logits):
            weights.masked_fill_(logits < logits.topk(params.top_k).values[-1], 0)
        if params.top_p < 1:
            total = weights.sum()
            # The lighter tokens, which are most of them, cannot add up to the share that is cut: no need to sort them.
            descending = weights[weights >= (1 - params.top_p) * total / len(weights)].sort(descending=True).values
            last = (descending[:-1].cumsum(0) < params.top_p * total).sum()
            weights.masked_fill_(weights < descending[last], 0)
        if params.min_p:
            weights.masked_fill_(weights < params.min_p, 0)
        if params.filters:
            weights = self.filter(weights.log()).exp()
        return race_on_host(weights.detach().numpy(), self._noise(len(weights)))


def _joined(parts: Sequence[tuple[str, ArrayLike, ArrayLike]], vocab_size: int) -> Tensor | None:
    """One `Edit` for each of the parts' tokens that the head has, as columns."""
    tokens = np.unique(np.concatenate([some for _, some, _ in parts]))
    fields = {name: np.full(len(tokens), float(value)) for name, value in Edit()._asdict().items()} | {"token": tokens}
    for name, some, values in parts:
        places = tokens.searchsorted(some)
        fields[name][places] = fields[name][places] + values if name == "addend" else values
    edits = np.stack(list(fields.values()))[:, tokens < vocab_size]
    return torch.from_numpy(edits) if edits.size else None


def batch_method(samplers: Sequence[Sampler]) -> Method:
    return max((sampler.method for sampler in samplers), default=Method.GREEDY)


def batch_settings(samplers: Sequence[Sampler], rows: int, vocab_size: int) -> NDArray[np.float32]:
    """`draws.choose`'s settings for each sampler's next token, and for greedy rows after them, up to `rows`."""
    settings = np.ones((rows, COLUMNS + noise_size(vocab_size)), np.float32)
    settings[:, :COLUMNS] = Settings()
    for row, sampler in enumerate(samplers):
        if not sampler.params.greedy:
            settings[row] = sampler.next_settings(vocab_size)
    return settings


def read_tokens(tokens: Tensor) -> list[int | None]:
    """What `choose_tokens` or `draws.choose` gave. This waits for the device."""
    return [None if token == NO_TOKEN else token for token in tokens.tolist()]


def next_tokens(logits: Tensor, samplers: Sequence[Sampler], generated: Sequence[Sequence[int]]) -> list[int | None]:
    """logits [B, V] -> a token for each row, or None where the row's logits are not finite."""
    logits = cast(logits, state_dtype(logits))
    rows = [sampler.process(row, tokens) for sampler, row, tokens in zip(samplers, logits, generated, strict=True)]
    return read_tokens(choose_tokens(rows, samplers))


def choose_tokens(
    rows: Sequence[Tensor],
    samplers: Sequence[Sampler],
    drawing: Callable[[int], AbstractContextManager[object]] = nullcontext,
) -> Tensor:
    """As `draws.choose`, from the logits [V] that each sampler has processed. A row's work runs in `drawing(row)`."""
    if not rows[0].is_cpu:
        return _choose_on_device(torch.stack(list(rows)), samplers, drawing)
    tokens = np.full(len(samplers), NO_TOKEN)
    for row, sampler in enumerate(samplers):
        array = rows[row].detach().numpy()
        token = int(array.argmax())  # NumPy's is vectorised, and torch's is not. Both stop at a NaN.
        tokens[row] = token if math.isfinite(array[token]) else NO_TOKEN
        if tokens[row] != NO_TOKEN and not sampler.params.greedy:
            with drawing(row):
                tokens[row] = sampler.draw(rows[row])
    return torch.from_numpy(tokens)


def _choose_on_device(
    logits: Tensor, samplers: Sequence[Sampler], drawing: Callable[[int], AbstractContextManager[object]]
) -> Tensor:
    def refine(scores: Tensor) -> None:
        for row, sampler in enumerate(samplers):
            if sampler.params.filters and not sampler.params.greedy:
                with drawing(row):
                    scores[row] = sampler.filter(scores[row])

    method = batch_method(samplers)
    settings = None if method == Method.GREEDY else upload(batch_settings(samplers, *logits.shape), logits.device)
    return choose(logits, settings, method, refine if any(each.params.filters for each in samplers) else None)
