"""The attention mask of packed documents, without its T x T values."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import upstream


class DocumentMask(Tensor):
    """bool [B, 1, T, T], true where a token may see another: an earlier real one of its own document, or itself.

    `scaled_dot_product_attention` takes one document at a time. Any other use gets the values.
    """

    starts: Tensor
    is_real: Tensor | None

    def __new__(cls, starts: Tensor, real: Tensor | None) -> "DocumentMask":
        batch, length = starts.shape
        return starts.new_zeros(()).expand(batch, 1, length, length).as_subclass(cls)

    def __init__(self, starts: Tensor, real: Tensor | None) -> None:
        """starts: bool [B, T], the tokens that begin a document. real: those that are not padding."""
        self.starts, self.is_real = starts.cpu(), None if real is None else real.cpu()

    def dense(self) -> Tensor:
        documents = self.starts.cumsum(1)
        return (_visible(documents.shape[1], self.is_real) & (documents[:, None] == documents[..., None]))[:, None].to(
            self.device
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: object) -> Tensor:
        """All are [B, heads, T, D]."""
        rows = []
        for row, operands in enumerate(zip(query.split(1), key.split(1), value.split(1), strict=True)):
            bounds = [0, *(self.starts[row, 1:].nonzero()[:, 0] + 1).tolist(), query.shape[2]]
            sizes, documents = [end - start for start, end in pairwise(bounds)], []
            for start, size, *parts in zip(bounds, sizes, *(each.split(sizes, 2) for each in operands), strict=False):
                real = None if self.is_real is None else self.is_real[row, start : start + size]
                documents.append(_attend_document(parts, real, options))
            rows.append(torch.cat([document.transpose(1, 2) for document in documents], 1))
        return (rows[0] if len(rows) == 1 else torch.cat(rows)).transpose(1, 2)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        options = dict(kwargs or {})
        if func is F.scaled_dot_product_attention and type(mask := options.get("attn_mask")) is cls and len(args) == 3:
            del options["attn_mask"]
            options.pop("is_causal", None)  # the mask is causal already
            return mask.attend(*args, **options)  # type: ignore[arg-type]
        if func not in _DESCRIPTIONS:
            args, options = upstream.tree_map_only(cls, cls.dense, (args, options))
        with upstream.without_subclass_functions():
            return func(*args, **options)


_DESCRIPTIONS = (
    Tensor.dim,
    Tensor.size,
    *(getattr(Tensor, name).__get__ for name in ("dtype", "device", "shape", "ndim", "requires_grad")),
)


def _attend_document(parts: Sequence[Tensor], real: Tensor | None, options: Mapping[str, object]) -> Tensor:
    """parts: the query, key and value, [1, heads, T, D]. real: bool [T]. The outputs at the padding mean nothing."""
    if real is None or not (real[1:] > real[:-1]).any():  # padding after the last token is never seen by a real one
        return F.scaled_dot_product_attention(*parts, is_causal=True, **options)  # type: ignore[arg-type,misc]
    kept = real.nonzero()[:, 0].to(parts[0].device)
    output = _attend_document([each.index_select(2, kept) for each in parts], None, options)
    return output.new_zeros(*output.shape[:2], len(real), output.shape[3]).index_copy(2, kept, output)


def _visible(length: int, real: Tensor | None) -> Tensor:
    """[B or 1, T, T] within one document. Padding sees itself, so that no softmax is empty."""
    positions = torch.arange(length, device="cpu")
    earlier, same = positions[None, None] < positions[:, None], positions == positions[:, None]
    return (earlier if real is None else earlier & real[:, None]) | same
