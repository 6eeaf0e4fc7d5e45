"""The experts' MLPs on torch_npu's ops: sort the tokens by expert, two grouped GEMMs, and sum each token's results.

No size depends on the routing, so the host does not wait, and a graph can hold all of it.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ... import packing, portable, select
from ...portable.activation import ACTIVATIONS
from ...portable.experts import Stack, inner_width
from ...portable.linear import own_ranks
from .. import weight_quant
from ..offers import FLOATS, Offer
from ..samples import REAL, Samples

_MOST_EXPERTS = 1024
_MOST_CHOSEN = 512
_COUNTS, _UNQUANTIZED = 1, -1
BY_COUNTS = {"group_list_type": _COUNTS, "split_item": 2}
# Each `weight_quant.form` that the grouped GEMM takes, with its bits and the groups that are checked.
FORMS: Sequence[tuple[str, int, Sequence[int | None]]] = (
    ("int8_channels", 8, [None]),
    ("int8_columns", 8, [32]),
    ("int4_columns", 4, [32, 128]),
    ("int4_zeros", 4, [32, 128]),
)


class Kept(NamedTuple):
    """What a backward needs. Its R = T * top_k rows are sorted by expert.

    hidden: [R, F], or [R, 2 * F] if gated, before the activation. places: int32 [R], each choice's row. counts: [E].
    """

    hidden: Tensor
    places: Tensor
    counts: Tensor


def grouped(x: Tensor, counts: Tensor, weight: Tensor, **quantized: list[Tensor]) -> Tensor:
    """x: [R, I], with counts [E] rows for each expert in turn. weight: [E, I, O]."""
    return torch.ops.npu.npu_grouped_matmul([x], [weight], group_list=counts, group_type=0, **BY_COUNTS, **quantized)[0]


def _quantized_product(x: Tensor, counts: Tensor, packed: Tensor, scales: Tensor, outputs: int) -> Tensor:
    parts = weight_quant.operands(packed, scales, x.dtype)
    weight, scales, offsets = parts.for_grouped()
    y = grouped(x, counts, weight, antiquant_scale=[scales], antiquant_offset=[offsets])
    return parts.finished(y, outputs)


def _expert_by_expert(x: Tensor, counts: Tensor, packed: Tensor, scales: Tensor, outputs: int) -> Tensor:
    weights = packing.dequantize(packed, scales, outputs, x.dtype)
    return torch.cat([rows @ weight.T for rows, weight in zip(x.split(counts.tolist()), weights, strict=True)])


def product_sample(
    bits: int, group: int | None, zeros: bool, samples: Samples
) -> tuple[Tensor, Tensor, Tensor, Tensor, int]:
    """A stack that starts inside its storage, with an idle expert and a busy one."""
    counts = [2, 0, samples.rows // 4, 1]
    inputs, outputs = (256, 96) if samples.sizes.extras else (384, 1024)  # CANN has a kernel of its own for wide int8
    if samples.sizes == REAL:
        counts, inputs, outputs = counts[1:3], samples.inner, 1856
    packed, scales = samples.quantized((len(counts) + 1, outputs, inputs), bits, group or inputs, zeros)
    x = samples.activation(sum(counts), inputs)
    return x, torch.tensor(counts).to(samples.device), packed[1:], scales[1:], outputs


_PRODUCTS = {
    form: Offer(
        f"grouped_{form}",
        _quantized_product,
        _expert_by_expert,
        [partial(product_sample, bits, group, form == "int4_zeros") for group in groups],
        dtypes=weight_quant.DTYPES,
    )
    for form, bits, groups in FORMS
}


def _project(x: Tensor, counts: Tensor, outputs: int, stack: Stack, adapter_ids: Tensor | None) -> Tensor:
    if stack.scales is None:
        y = grouped(x, counts, stack.weight.to(x.dtype).mT)
    else:
        y = _quantized_product(x, counts, stack.weight, stack.scales, outputs)
    if stack.lora_down is not None and stack.lora_up is not None:
        thin = grouped(x.to(stack.lora_down.dtype), counts, stack.lora_down.mT)
        y += grouped(own_ranks(thin, adapter_ids, stack.lora_owners), counts, stack.lora_up)
    return y


def _takes_stack(x: Tensor, stack: Stack) -> bool:
    if stack.lora_down is not None and not EXPERTS.passed(stack.lora_down.dtype):
        return False
    if stack.scales is None:
        return True
    product = _PRODUCTS.get(weight_quant.form(stack.weight, stack.scales))
    return product is not None and weight_quant.fits(x, stack.weight, stack.scales) and product.passed(x.dtype)


def halves(hidden: Tensor, gated: bool) -> tuple[Tensor, Tensor | None]:
    inner = hidden.shape[1] // 2
    return (hidden[:, :inner], hidden[:, inner:]) if gated else (hidden, None)


def activated(hidden: Tensor, kind: int, gated: bool) -> Tensor:
    args = *halves(hidden, gated), kind, 1.0
    return select("activation", args, "npu", "auto")(*args)


def experts_fwd(
    x: Tensor, weights: Tensor, ids: Tensor, up: Stack, down: Stack, kind: int, gated: bool, adapter_ids: Tensor | None
) -> tuple[Tensor, Kept]:
    """The op `experts`. Under autocast, a float stack may have another dtype than x."""
    rows, places, counts, _ = torch.ops.npu.npu_moe_init_routing_v2(
        x.contiguous(),
        ids.contiguous(),
        active_num=ids.numel(),
        expert_num=len(up.weight),
        expert_tokens_num_type=_COUNTS,
        expert_tokens_num_flag=True,
        quant_mode=_UNQUANTIZED,
        active_expert_range=[0, len(up.weight)],
    )
    counts = counts.long()  # older releases give int32 for 128 experts of width 2,048
    inner = inner_width(down.weight, down.scales, down.encoding)
    if adapter_ids is not None:  # in the order of the rows
        by_pair = adapter_ids[:, None].expand(ids.shape).flatten()
        adapter_ids = by_pair.scatter(0, places.long(), by_pair)
    hidden = _project(rows, counts, 2 * inner if gated else inner, up, adapter_ids)
    y = _project(activated(hidden, kind, gated), counts, x.shape[1], down, adapter_ids)
    y = torch.ops.npu.npu_moe_token_unpermute(y.contiguous(), places, weights.contiguous())
    return y, Kept(hidden, places, counts)


def _experts(x: Tensor, weights: Tensor, ids: Tensor, *rest: object) -> Tensor:
    return experts_fwd(x, weights, ids, Stack._make(rest[:6]), Stack._make(rest[6:12]), *rest[12:])[0]  # type: ignore[arg-type]


def _takes(x: Tensor, weights: Tensor, ids: Tensor, *rest: object) -> bool:
    up, down = Stack._make(rest[:6]), Stack._make(rest[6:12])
    return (
        len(up.weight) <= _MOST_EXPERTS
        and ids.shape[1] <= _MOST_CHOSEN
        and max(x.shape[1], 2 * inner_width(down.weight, down.scales, down.encoding)) <= weight_quant.MOST_CHANNELS
        and _takes_stack(x, up)
        and _takes_stack(x, down)
    )


def _sample(gated: bool, samples: Samples) -> tuple[object, ...]:
    """With extras, the stacks start inside their storage and mix two adapters. The last expert is idle."""
    extras, width = samples.sizes.extras, samples.inner // 2
    tokens, count, top_k, inner, rank = (37, 6, 3, 40, 3) if extras else (1, 9, 6, 64, 0)
    if samples.sizes == REAL:
        tokens, count, width, inner = samples.rows, 128, samples.inner, 32
    owners = torch.tensor([1, 2, 2], dtype=torch.int32).to(samples.device) if extras else None
    adapter_ids = (torch.arange(tokens, dtype=torch.int32) % 3).to(samples.device) if extras else None

    def stack(outputs: int, inputs: int, dtype: torch.dtype) -> Tensor:
        return (samples.random(count + extras, outputs, inputs) / inputs**0.5).to(dtype)[int(extras) :]

    def projection(outputs: int, inputs: int) -> tuple[object, ...]:
        adapter = (stack(rank, each, torch.float32) if rank else None for each in (inputs, outputs))
        return stack(outputs, inputs, samples.dtype), None, *adapter, 0, owners

    ids = torch.rand(tokens, count - 1, generator=samples.generator).topk(top_k).indices.int().to(samples.device)
    up, down = projection(2 * inner if gated else inner, width), projection(width, inner)
    kind = list(ACTIVATIONS).index("silu" if gated else "relu2")
    return (
        samples.activation(tokens, width),
        samples.random(tokens, top_k).sigmoid(),
        ids,
        *up,
        *down,
        kind,
        gated,
        adapter_ids,
    )


EXPERTS = Offer(
    "grouped_experts", _experts, portable.experts, [partial(_sample, True), partial(_sample, False)], _takes, FLOATS
)
OFFERS = {"experts": [EXPERTS], "grouped_product": list(_PRODUCTS.values())}
