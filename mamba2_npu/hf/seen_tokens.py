"""Which tokens a cache has seen, in bounded memory, so that `generate` can refuse another text."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..upstream import is_transformed

RECENT = 1024  # more ids than this are folded into the digest, which makes a device wait for the host
_PRIME = 2**31 - 1

Stored: TypeAlias = tuple[int, int, list[int]]


def _digest(ids: Tensor, start: int) -> Tensor:
    """ids [B, T] at the positions from `start` -> [B], on the CPU. Those of adjacent stretches add up."""
    weights = torch.arange(start + 1, start + 1 + ids.shape[1], device="cpu")
    for _ in range(3):  # scramble them, so that no regular change to the ids cancels out
        weights = (weights ^ (weights >> 15)) * 1_597_334_677 % _PRIME
    return (ids.to("cpu", torch.int64) * weights % _PRIME).sum(1) % _PRIME


class SeenTokens(NamedTuple):
    """The ids at the positions [start, stop), padding included. What came as embeddings or as states is unknown.

    digest: [B], of all but the `recent` ones, which are [B, n].
    """

    start: int
    stop: int
    digest: Tensor
    recent: Tensor

    def map(self, change: Callable[[Tensor], Tensor]) -> "SeenTokens":
        return self._replace(digest=change(self.digest), recent=change(self.recent))

    def stored(self) -> Stored:
        """As plain numbers, with the recent ids folded into the digest."""
        digest = self.digest.cpu() + _digest(self.recent, self.stop - self.recent.shape[1])
        return self.start, self.stop, (digest % _PRIME).tolist()

    @classmethod
    def from_stored(cls, stored: Stored) -> "SeenTokens":
        digest = torch.tensor(stored[2], dtype=torch.int64, device="cpu")
        return cls(stored[0], stored[1], digest, digest.new_zeros(len(digest), 0, dtype=torch.int32))

    def first_other_row(self, ids: Tensor) -> int | None:
        """The first row of ids [B, T] that has other tokens. Each of ours may stand for several, as beams do."""
        middle, repeats = self.stop - self.recent.shape[1], len(ids) // len(self.recent)
        digest, recent = (each.cpu().repeat_interleave(repeats, dim=0) for each in (self.digest, self.recent))
        ids = ids[:, : self.stop].cpu()
        differs = (_digest(ids[:, self.start : middle], self.start) != digest) | (ids[:, middle:] != recent).any(1)
        return int(differs.nonzero()[0]) if differs.any() else None


def cropped(seen: SeenTokens | None, length: int) -> SeenTokens | None:
    """What is known of the first `length` positions."""
    if seen is None or seen.stop <= length:
        return seen
    kept = seen.recent.shape[1] - (seen.stop - length)
    return None if kept < 0 else seen._replace(stop=length, recent=seen.recent[:, :kept])


def extended(seen: SeenTokens | None, ids: Tensor, position: int, may_crop: bool) -> SeenTokens:
    """With ids [B, T] from `position` on."""
    ids, stop = ids.to(torch.int32), position + ids.shape[1]
    if seen is None or seen.stop != position or len(seen.recent) != len(ids):
        seen = SeenTokens.from_stored((position, position, [0] * len(ids)))
    seen = seen._replace(stop=stop, recent=torch.cat([seen.recent.to(ids.device), ids], dim=1))
    return seen if may_crop or seen.recent.shape[1] <= RECENT else SeenTokens.from_stored(seen.stored())


def can_note(ids: Tensor) -> bool:
    """A compiled or transformed call must leave no tensor of its own behind."""
    return not (torch.compiler.is_compiling() or is_transformed() or ids.is_meta)


def check_continuation(seen: SeenTokens | None, past: int, ids: Tensor | None) -> None:
    """Raise unless `generate`'s ids [B, T] start with the `past` positions that a cache has seen, and go on."""
    if ids is None or not past:
        return
    expected = "expected the whole text so far, followed by at least one new token"
    if ids.shape[1] <= past:
        raise ValueError(f"generate was given {ids.shape[1]} positions and a cache that has seen {past}; {expected}")
    if seen is None:
        return
    if len(seen.recent) % len(ids) == 0:  # a cache may have been repeated for beams already
        ids = ids.repeat_interleave(len(seen.recent) // len(ids), dim=0)
    if len(ids) % len(seen.recent):
        raise ValueError(f"generate was given {len(ids)} rows and a cache that has {len(seen.recent)}")
    if (row := seen.first_other_row(ids)) is not None:
        raise ValueError(
            f"row {row} of the text does not start with the {past} tokens that the cache has seen; {expected}"
        )


def after_generate(
    seen: SeenTokens | None, output: object, skipped: int, past: int, length: int, may_crop: bool
) -> SeenTokens | None:
    """For a cache that `generate` took from `past` to `length` positions. The output's text starts at `skipped`."""
    text, first = getattr(output, "sequences", output), max(past, skipped)
    if length <= first or not isinstance(text, Tensor):
        return seen
    return extended(seen, text[:, first - skipped : length - skipped], first, may_crop)


def generate_prompt(inputs: Tensor | None, kwargs: Mapping[str, object]) -> tuple[Tensor | None, int]:
    """The ids of `generate`'s prompt if they are the whole text, and how many positions its output leaves out."""
    ids, embeds, mask = (kwargs.get(name) for name in ("input_ids", "inputs_embeds", "attention_mask"))
    ids = ids if isinstance(ids, Tensor) else inputs
    given = 0 if ids is None else ids.shape[1]
    if isinstance(embeds, Tensor):
        return None, embeds.shape[1] - given
    if isinstance(mask, Tensor) and mask.shape[-1] > given:  # transformers then takes the ids for only the new ones
        return None, mask.shape[-1] - given
    return ids, 0
