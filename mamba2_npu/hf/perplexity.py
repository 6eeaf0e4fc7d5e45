"""How well a model predicts a stream of tokens, in memory that does not depend on its length."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F

_LOGITS_PER_PIECE = 2**25


@torch.inference_mode()
def piece_losses(
    model: Any, tokens: Iterable[int], start_token: int, context: int | None = None
) -> Iterator[tuple[int, float]]:
    """For each piece of `tokens`, its length and its summed loss in nats. `start_token` comes before the first.

    The state is carried from piece to piece; with `context`, it is dropped after every so many tokens.
    """
    size = min(max(_LOGITS_PER_PIECE // model.config.vocab_size, 128), 2048)
    stream, previous, cache, held = iter(tokens), start_token, None, 0
    while piece := list(islice(stream, size if context is None else min(size, context - held))):
        if max(piece) >= model.config.vocab_size:
            raise ValueError(f"the tokenizer gave the id {max(piece)}; expected one below {model.config.vocab_size}")
        ids = torch.tensor([previous, *piece], device=model.device)
        # Bamba would number every piece from 0.
        positions = torch.arange(held, held + len(piece), device=model.device)[None]
        output = model(input_ids=ids[None, :-1], position_ids=positions, cache=cache, use_cache=True)
        yield len(piece), F.cross_entropy(output.logits[0].float(), ids[1:], reduction="sum").item()
        previous, cache, held = piece[-1], output.cache, held + len(piece)
        del output
        if held == context:
            cache, held = None, 0
