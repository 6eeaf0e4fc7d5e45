"""The experts' MLPs for a few tokens, on copies of the weights that they chose. The host never learns which."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import packing
from .activation import activation
from .linear import own_ranks

_COPIED_ELEMENTS = 1 << 25


class Stack(NamedTuple):
    """One projection of all experts.

    weight: [E, O, I], or with `scales` the packed form of that, as a `QuantizedWeight` holds them.
    lora_down [E, rank, I] and lora_up [E, rank, O]: each expert's adapter, as in `lora`.
    encoding: the `number` of a `QuantizedWeight`'s encoding. lora_owners: int32 [rank], if adapters are mixed.
    """

    weight: Tensor
    scales: Tensor | None = None
    lora_down: Tensor | None = None
    lora_up: Tensor | None = None
    encoding: int = 0
    lora_owners: Tensor | None = None


def _project(
    x: Tensor,
    ids: Tensor,
    outputs: int,
    weight: Tensor,
    scales: Tensor | None,
    lora_down: Tensor | None,
    lora_up: Tensor | None,
    encoding: int,
    lora_owners: Tensor | None,
    adapter_ids: Tensor | None,
) -> Tensor:
    """x: [R, I]. ids, adapter_ids: each row's expert and adapter. Returns [R, O]."""
    step, parts = max(1, _COPIED_ELEMENTS // (outputs * x.shape[1])), []
    for start in range(0, max(len(x), 1), step):
        rows, chosen = x[start : start + step, None], ids[start : start + step]
        copies = weight.index_select(0, chosen)
        if scales is not None:
            copies = packing.dequantize(copies, scales.index_select(0, chosen), outputs, x.dtype, encoding)
        y = rows.bmm(copies.mT)
        if lora_down is not None and lora_up is not None:
            thin = rows.to(lora_down.dtype).bmm(lora_down.index_select(0, chosen).mT)
            adapters = None if adapter_ids is None else adapter_ids[start : start + step]
            y += own_ranks(thin[:, 0], adapters, lora_owners)[:, None].bmm(lora_up.index_select(0, chosen))
        parts.append(y[:, 0])
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def inner_width(down: Tensor, scales: Tensor | None, encoding: int) -> int:
    return down.shape[-1] if scales is None else packing.in_features(down.shape, scales.shape, encoding)


def experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    up: Tensor,
    up_scales: Tensor | None,
    up_lora_down: Tensor | None,
    up_lora_up: Tensor | None,
    up_encoding: int,
    up_lora_owners: Tensor | None,
    down: Tensor,
    down_scales: Tensor | None,
    down_lora_down: Tensor | None,
    down_lora_up: Tensor | None,
    down_encoding: int,
    down_lora_owners: Tensor | None,
    kind: int,
    gated: bool,
    adapter_ids: Tensor | None,
) -> Tensor:
    inner, chosen = inner_width(down, down_scales, down_encoding), ids.flatten()
    rows = x[:, None].expand(-1, ids.shape[1], -1).flatten(0, 1)
    adapters = None if adapter_ids is None else adapter_ids[:, None].expand(ids.shape).flatten()
    hidden = _project(
        rows,
        chosen,
        2 * inner if gated else inner,
        up,
        up_scales,
        up_lora_down,
        up_lora_up,
        up_encoding,
        up_lora_owners,
        adapters,
    )
    hidden = activation(hidden[:, :inner], hidden[:, inner:] if gated else None, kind, 1.0)
    y = _project(
        hidden,
        chosen,
        x.shape[1],
        down,
        down_scales,
        down_lora_down,
        down_lora_up,
        down_encoding,
        down_lora_owners,
        adapters,
    )
    return (y.unflatten(0, ids.shape) * weights[..., None]).sum(1).to(x.dtype)
