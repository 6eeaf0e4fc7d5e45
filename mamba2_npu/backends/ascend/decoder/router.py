"""The choice of experts on torch_npu's gating ops."""

from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import portable
from ..offers import Offer
from ..samples import Samples

_MOST_EXPERTS = 2048
_MOST_CHOSEN = 1024
_SORTED_TOGETHER = 32  # it fills each group up to a multiple of this
_SOFTMAX, _SIGMOID = 0, 1
_BEST_TWO = 1


@cache
def _has_wide_product() -> bool:
    """torch_npu has it from its releases for CANN 9.1, with torch 2.9 or later."""
    op = getattr(torch.ops.aten.mm, "dtype", None)
    return op is not None and op.has_kernel_for_dispatch_key(torch.DispatchKey.PrivateUse1)


@cache
def _has_chosen_softmax() -> bool:
    """torch_npu has it from its releases for CANN 9.0."""
    return hasattr(torch.ops.npu, "npu_moe_gating_top_k_softmax_v2")


def _cast_product(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x.float(), weight.float())


def _wide_product(x: Tensor, weight: Tensor) -> Tensor:
    return torch.mm(x, weight.T, torch.float32) if _has_wide_product() else _cast_product(x, weight)


def _logits_sample(dtype: torch.dtype, samples: Samples) -> tuple[Tensor, Tensor]:
    return samples.random(samples.rows, samples.inner, dtype=dtype), samples.random(72, samples.inner, dtype=dtype)


# It is checked as fp32, since a CANN that rounded the result to 16 bits would choose other experts.
_LOGITS = Offer(
    "router_logits",
    _wide_product,
    _cast_product,
    [partial(_logits_sample, dtype) for dtype in (torch.float16, torch.bfloat16)],
    lambda x, weight: x.dtype == weight.dtype and x.element_size() == 2,
    dtypes=[torch.float32],
    dtype_of=lambda *_: torch.float32,
)


def _route(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    top_k: int,
    sigmoid: bool,
    normalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
) -> tuple[Tensor, Tensor]:
    logits = (_wide_product if _LOGITS.serves(x, weight) else _cast_product)(x, weight)
    must_divide = normalize and not sigmoid  # the gating op divides only sigmoids by their sum
    if must_divide and _has_chosen_softmax():
        weights, ids, _ = torch.ops.npu.npu_moe_gating_top_k_softmax_v2(logits, k=top_k, renorm=1)
        return weights if scale == 1 else weights * scale, ids
    grouping = {"group_count": groups, "k_group": top_groups, "group_select_mode": _BEST_TWO}
    weights, ids, _ = torch.ops.npu.npu_moe_gating_top_k(
        logits,
        top_k,
        bias=None if bias is None else bias.float().contiguous(),
        norm_type=_SIGMOID if sigmoid else _SOFTMAX,
        routed_scaling_factor=1.0 if must_divide else scale,
        **(grouping if top_groups < groups else {}),
    )
    if must_divide:
        weights = weights / weights.sum(1, keepdim=True)
    return weights * scale if must_divide and scale != 1 else weights, ids


def _takes(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    top_k: int,
    sigmoid: bool,
    normalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
) -> bool:
    """It always divides sigmoids by their sum, and it ranks a softmax's shares, where we rank the logits."""
    groups = groups if top_groups < groups else 1
    size = len(weight) // groups
    fits = size > 2 and groups * (size + -size % _SORTED_TOGETHER) <= _MOST_EXPERTS and top_k <= _MOST_CHOSEN
    return fits and (normalize if sigmoid else bias is None and groups == 1)


def _sample(count: int, settings: tuple[int, bool, bool, float, int, int], samples: Samples) -> tuple[object, ...]:
    x = samples.activation(samples.sizes.batch * 7, samples.inner)
    weight = (samples.random(count, samples.inner) / samples.inner**0.5).to(samples.dtype)
    return x, weight, samples.random(count + 3)[3:] / 4 if settings[1] else None, *settings


_SAMPLES = [
    partial(_sample, 64, (6, False, True, 1.0, 1, 1)),  # Granite 4.0-H-Tiny
    partial(_sample, 72, (10, False, False, 0.5, 1, 1)),
    partial(_sample, 128, (6, True, True, 2.5, 1, 1)),  # Nemotron 3 Nano
    partial(_sample, 40, (4, True, True, 2.5, 4, 2)),
]
OFFERS = {"route": [Offer("moe_gating", _route, portable.route, _SAMPLES, _takes)], "router_logits": [_LOGITS]}
