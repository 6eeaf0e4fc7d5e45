"""The choice of experts on torch_npu's gating ops, and on kernels/ascend/choice where a release lacks one."""

from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import portable
from .. import runtime
from ..offers import Offer
from ..samples import RAGGED, Samples
from ..tiling import ceil_div, dtype_code, empty_fp32, grid, pitch, with_dense_rows

_MOST_EXPERTS = 2048
_MOST_CHOSEN = 1024
_SORTED_TOGETHER = 32  # it fills each group up to a multiple of this
_SOFTMAX, _SIGMOID = 0, 1
_BEST_TWO = 1
_TILE_ELEMENTS = 8192
_MOST_DECODED = 64  # with more tokens, the cube cores make up for the launches that cast their operands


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


def vector_product(x: Tensor, weight: Tensor) -> Tensor:
    x, (count, width), cores = with_dense_rows(x), weight.shape, runtime.vector_cores(x.device)
    cells = grid(len(x), count, min(_TILE_ELEMENTS // pitch(width), ceil_div(count, cores)), cores, setup_rows=1)
    logits, tiling = empty_fp32(x, len(x), count), [*cells, width, dtype_code(x), x.stride(0)]
    runtime.launch("choice/router", "router_logits", cells.blocks(cores), [x, weight.contiguous(), logits], tiling)
    return logits


def chosen_softmax(logits: Tensor, top_k: int, scale: float) -> tuple[Tensor, Tensor]:
    weights, ids = empty_fp32(logits, len(logits), top_k), logits.new_empty(len(logits), top_k, dtype=torch.int32)
    blocks, tiling = min(runtime.vector_cores(logits.device), len(logits)), [*logits.shape, top_k, float(scale)]
    runtime.launch("choice/router", "chosen_softmax", blocks, [logits, weights, ids], tiling)
    return weights, ids


def _torchs_chosen_softmax(logits: Tensor, top_k: int, scale: float) -> tuple[Tensor, Tensor]:
    chosen, ids = logits.topk(top_k)
    return chosen.softmax(1) * scale, ids.int()


def _are_narrow(x: Tensor, weight: Tensor) -> bool:
    return x.dtype == weight.dtype and x.element_size() == 2


def _logits_sample(dtype: torch.dtype, tokens: int, count: int, width: int, samples: Samples) -> tuple[Tensor, Tensor]:
    return samples.random(tokens, width + 16, dtype=dtype)[:, 16:], samples.random(count, width, dtype=dtype)


# They are checked as fp32, since a CANN that rounded the result to 16 bits would choose other experts.
_logits_offer = partial(
    Offer,
    reference=_cast_product,
    samples=[
        partial(_logits_sample, dtype, *sizes)
        for dtype in (torch.float16, torch.bfloat16)
        for sizes in ((_MOST_DECODED, 72, 150), (2, 128, 2688))  # the second is Nemotron 3 Nano's
    ],
    dtypes=[torch.float32],
    dtype_of=lambda *_: torch.float32,
    sizes=(RAGGED,),
)
_LOGITS = [
    _logits_offer("router_logits", _wide_product, takes=lambda *args: _has_wide_product() and _are_narrow(*args)),
    _logits_offer(
        "router_vector_logits",
        vector_product,
        takes=lambda x, weight: _are_narrow(x, weight) and len(x) <= _MOST_DECODED and x.shape[1] <= _TILE_ELEMENTS,
    ),
]
_CHOSEN_SOFTMAX = Offer(
    "chosen_softmax",
    chosen_softmax,
    _torchs_chosen_softmax,
    [lambda samples: (samples.random(_MOST_DECODED, 72), 10, 0.5)],
    lambda logits, *_: len(logits) <= _MOST_DECODED,
    dtypes=[torch.float32],
    sizes=(RAGGED,),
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
    logits = next((offer.run for offer in _LOGITS if offer.serves(x, weight)), _cast_product)(x, weight)
    must_divide = normalize and not sigmoid  # the gating op divides only sigmoids by their sum
    if must_divide and _has_chosen_softmax():
        weights, ids, _ = torch.ops.npu.npu_moe_gating_top_k_softmax_v2(logits, k=top_k, renorm=1)
        return weights if scale == 1 else weights * scale, ids
    if must_divide and _CHOSEN_SOFTMAX.serves(logits, top_k, scale):
        return chosen_softmax(logits, top_k, scale)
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
OFFERS = {
    "route": [Offer("moe_gating", _route, portable.route, _SAMPLES, _takes)],
    "router_logits": _LOGITS,
    "chosen_softmax": [_CHOSEN_SOFTMAX],
}
