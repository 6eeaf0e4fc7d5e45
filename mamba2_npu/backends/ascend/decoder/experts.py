"""The experts' MLPs on torch_npu's ops: sort the tokens by expert, two grouped GEMMs, and sum each token's results.

No size depends on the routing, so the host does not wait, and a graph can hold all of it.
"""

from functools import partial

import torch
from torch import Tensor

from ... import packing, portable, select
from ...portable.activation import ACTIVATIONS
from ...portable.experts import inner_width
from ...portable.linear import own_ranks
from .. import weight_quant
from ..offers import FLOATS, Offer
from ..samples import REAL, Samples

_MOST_EXPERTS = 1024
_MOST_CHOSEN = 512
_COUNTS, _UNQUANTIZED = 1, -1


def _grouped(x: Tensor, counts: Tensor, weight: Tensor, **quantized: list[Tensor]) -> Tensor:
    """x: [R, I], with counts [E] rows for each expert in turn. weight: [E, I, O]."""
    options = {"group_list": counts, "group_list_type": _COUNTS, "group_type": 0, "split_item": 2}
    return torch.ops.npu.npu_grouped_matmul([x], [weight], **options, **quantized)[0]


def _quantized_product(x: Tensor, counts: Tensor, packed: Tensor, scales: Tensor, outputs: int) -> Tensor:
    parts = weight_quant.operands(packed, scales, x.dtype)
    weight, scales, offsets = parts.for_grouped()
    y = _grouped(x, counts, weight, antiquant_scale=[scales], antiquant_offset=[offsets])
    return parts.finished(y, outputs)


def _expert_by_expert(x: Tensor, counts: Tensor, packed: Tensor, scales: Tensor, outputs: int) -> Tensor:
    weights = packing.dequantize(packed, scales, outputs, x.dtype)
    return torch.cat([rows @ weight.T for rows, weight in zip(x.split(counts.tolist()), weights, strict=True)])


def _product_sample(bits: int, group: int | None, zeros: bool, samples: Samples) -> tuple[object, ...]:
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
        [partial(_product_sample, bits, group, form == "int4_zeros") for group in groups],
        dtypes=weight_quant.DTYPES,
    )
    for form, bits, groups in (
        ("int8_channels", 8, [None]),
        ("int8_columns", 8, [32]),
        ("int4_columns", 4, [32, 128]),
        ("int4_zeros", 4, [32, 128]),
    )
}


def _project(
    x: Tensor,
    counts: Tensor,
    outputs: int,
    weight: Tensor,
    scales: Tensor | None,
    lora_down: Tensor | None,
    lora_up: Tensor | None,
    lora_owners: Tensor | None,
    adapter_ids: Tensor | None,
) -> Tensor:
    y = _grouped(x, counts, weight.mT) if scales is None else _quantized_product(x, counts, weight, scales, outputs)
    if lora_down is not None and lora_up is not None:
        thin = _grouped(x.to(lora_down.dtype), counts, lora_down.mT)
        y += _grouped(own_ranks(thin, adapter_ids, lora_owners), counts, lora_up)
    return y


def _takes_projection(x: Tensor, weight: Tensor, scales: Tensor | None, lora_down: Tensor | None) -> bool:
    if lora_down is not None and not _EXPERTS.passed(lora_down.dtype):
        return False
    if scales is None:
        return True
    product = _PRODUCTS.get(weight_quant.form(weight, scales))
    return product is not None and weight_quant.fits(x, weight, scales) and product.passed(x.dtype)


def _experts(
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
    rows, places, counts, _ = torch.ops.npu.npu_moe_init_routing_v2(
        x.contiguous(),
        ids.contiguous(),
        active_num=ids.numel(),
        expert_num=len(up),
        expert_tokens_num_type=_COUNTS,
        expert_tokens_num_flag=True,
        quant_mode=_UNQUANTIZED,
        active_expert_range=[0, len(up)],
    )
    counts = counts.long()  # older releases give int32 for 128 experts of width 2,048
    inner = inner_width(down, down_scales, down_encoding)
    if adapter_ids is not None:  # in the order of the rows
        by_pair = adapter_ids[:, None].expand(ids.shape).flatten()
        adapter_ids = by_pair.scatter(0, places.long(), by_pair)
    hidden = _project(
        rows,
        counts,
        2 * inner if gated else inner,
        up,
        up_scales,
        up_lora_down,
        up_lora_up,
        up_lora_owners,
        adapter_ids,
    )
    args = hidden[:, :inner], hidden[:, inner:] if gated else None, kind, 1.0
    hidden = select("activation", args, "npu", "auto")(*args)
    y = _project(
        hidden, counts, x.shape[1], down, down_scales, down_lora_down, down_lora_up, down_lora_owners, adapter_ids
    )
    return torch.ops.npu.npu_moe_token_unpermute(y.contiguous(), places, weights.contiguous())


def _takes(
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
    *_: object,
) -> bool:
    return (
        len(up) <= _MOST_EXPERTS
        and ids.shape[1] <= _MOST_CHOSEN
        and max(x.shape[1], 2 * inner_width(down, down_scales, down_encoding)) <= weight_quant.MOST_CHANNELS
        and _takes_projection(x, up, up_scales, up_lora_down)
        and _takes_projection(x, down, down_scales, down_lora_down)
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


_EXPERTS = Offer(
    "grouped_experts", _experts, portable.experts, [partial(_sample, True), partial(_sample, False)], _takes, FLOATS
)
OFFERS = {"experts": [_EXPERTS], "grouped_product": list(_PRODUCTS.values())}
