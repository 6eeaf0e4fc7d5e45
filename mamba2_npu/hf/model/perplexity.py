"""How well a model predicts a stream of tokens, in memory that does not depend on its length."""

from collections.abc import Iterable, Iterator
from itertools import islice

import torch
from transformers import PreTrainedModel

from .loss import summed_cross_entropy

_LOGITS_PER_CHUNK = 2**25


@torch.inference_mode()
def chunk_losses(
    model: PreTrainedModel, tokens: Iterable[int], start_token: int, context: int | None = None
) -> Iterator[tuple[int, float]]:
    """For each chunk of `tokens`, its length and its summed loss in nats. `start_token` comes before the first.

    The state is carried from chunk to chunk; with `context`, it is dropped after every so many tokens.
    """
    size = min(max(_LOGITS_PER_CHUNK // model.config.vocab_size, 128), 2048)
    stream, previous, cache, held = iter(tokens), start_token, None, 0
    while chunk := list(islice(stream, size if context is None else min(size, context - held))):
        if max(chunk) >= model.config.vocab_size:
            raise ValueError(f"the tokenizer gave the id {max(chunk)}; expected one below {model.config.vocab_size}")
        ids = torch.tensor([previous, *chunk], device=model.device)
        # Bamba would number every chunk from 0.
        positions = torch.arange(held, held + len(chunk), device=model.device)[None]
        output = model(input_ids=ids[None, :-1], position_ids=positions, cache=cache, use_cache=True)
        yield len(chunk), summed_cross_entropy(output.logits[0], ids[1:]).item()
        previous, cache, held = chunk[-1], output.cache, held + len(chunk)
        del output
        if held == context:
            cache, held = None, 0
