"""Attention under context parallelism: the ranks trade their slice of all heads for the whole rows of some heads."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .parallel import all_gather


class _AllToAll(torch.autograd.Function):
    """sent: flat, with `sizes[r]` values for rank r. Returns, likewise flat, `counts[r]` values from rank r."""

    @staticmethod
    def forward(sent: Tensor, sizes: list[int], counts: list[int], group: dist.ProcessGroup) -> Tensor:
        received = sent.new_empty(sum(counts))
        dist.all_to_all_single(received, sent.contiguous(), counts, sizes, group)
        return received

    @staticmethod
    def setup_context(ctx: torch.autograd.function.FunctionCtx, inputs: tuple[object, ...], output: Tensor) -> None:
        vars(ctx)["route"] = inputs[1:]

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        sizes, counts, group = vars(ctx)["route"]
        return _AllToAll.apply(gradient, counts, sizes, group), None, None, None


def _exchange(sent: Sequence[Tensor], shapes: Sequence[tuple[int, ...]], group: dist.ProcessGroup) -> list[Tensor]:
    """Gives `sent[r]` to rank r, and returns what each rank gave to this one, which has these shapes."""
    counts = [torch.Size(shape).numel() for shape in shapes]
    flat = _AllToAll.apply(torch.cat([each.flatten() for each in sent]), [each.numel() for each in sent], counts, group)
    return [part.view(shape) for part, shape in zip(flat.split(counts), shapes, strict=True)]


def _shares(heads: int, key_heads: int, ranks: int) -> list[tuple[range, range]]:
    """Each rank's query heads, as evenly as they go, and the key heads that those read."""
    per_key = heads // key_heads
    bounds = accumulate((heads // ranks + (rank < heads % ranks) for rank in range(ranks)), initial=0)
    return [(range(start, end), range(start // per_key, -(-end // per_key))) for start, end in pairwise(bounds)]


def _heads(values: Tensor, heads: range) -> Tensor:
    return values.narrow(2, heads.start, len(heads))


class Slices(NamedTuple):
    """How the rows are split over a group: the length of each rank's slice."""

    lengths: list[int]
    group: dist.ProcessGroup

    @classmethod
    def of(cls, x: Tensor, group: dist.ProcessGroup) -> "Slices":
        """x: this rank's slice, [B, T, ...]."""
        rows, lengths = all_gather(torch.tensor(x.shape[:2], device=x.device), group).T.tolist()
        if len(set(rows)) > 1 or 0 in lengths:
            raise ValueError(
                f"the ranks were given {rows} rows of {lengths} tokens; expected a slice of the same rows on each,"
                " with at least one token, which may be masked"
            )
        return cls(lengths, group)

    def whole(self, values: Tensor) -> Tensor:
        """This rank's slice [..., T] -> the whole rows."""
        gathered = all_gather(F.pad(values, (0, max(self.lengths) - values.shape[-1])), self.group)
        return torch.cat([each[..., :length] for each, length in zip(gathered, self.lengths, strict=True)], -1)

    def own(self, values: Tensor) -> Tensor:
        """The inverse of `whole`."""
        return values.split(self.lengths, -1)[dist.get_rank(self.group)]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        """This rank's query [B, H, T, D], key and value [B, G, T, D] -> its output [B, T, H, D].

        attend: attention over whole rows, for these three with the heads first, and `enable_gqa`.
        """
        batch, heads, length, size = query.shape
        shares = _shares(heads, key.shape[1], len(self.lengths))
        own, own_keys = shares[dist.get_rank(self.group)]
        per_key, counts = heads // key.shape[1], [len(own), len(own_keys), len(own_keys)]

        # Under autocast RoPE leaves the query and the key in fp32, which attention would round as the value is.
        query, key, value = (each.to(value.dtype).transpose(1, 2) for each in (query, key, value))
        sent = [torch.cat([_heads(query, q), _heads(key, k), _heads(value, k)], 2) for q, k in shares]
        rows = torch.cat(_exchange(sent, [(batch, each, sum(counts), size) for each in self.lengths], self.group), 1)
        query, key, value = rows.transpose(1, 2).split(counts, 1)

        reads = [head // per_key - own_keys.start for head in own]
        if len(set(map(reads.count, reads))) > 1:  # grouped attention needs equally many queries for each key
            key, value = (torch.stack([each[:, index] for index in reads], 1) for each in (key, value))
        # With more ranks than heads, the empty query keeps this rank in the exchanges' backward.
        output = attend(query, key, value, enable_gqa=key.shape[1] < len(own)) if own else query
        shapes = [(batch, length, len(q), size) for q, _ in shares]
        return torch.cat(_exchange(output.transpose(1, 2).split(self.lengths, 1), shapes, self.group), 2)
