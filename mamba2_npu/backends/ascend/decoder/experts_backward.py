"""The experts' gradients on the vendor's grouped GEMM, which has none of its own. As in the forward, nothing waits."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import packing, select
from .. import weight_quant
from ..offers import Offer
from ..samples import REAL, Samples
from .experts import BY_COUNTS, EXPERTS, FORMS, Kept, Stack, activated, grouped, halves, product_sample

_INNER_AXIS = 2


def _dense(matrix: Tensor) -> Tensor:
    """The vendor tells a transposed matrix by its strides, also along an axis of 1, where torch leaves any."""
    return matrix.contiguous().view(-1).view(matrix.shape)


def _weight_gradient(dy: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    """dy [R, O] and x [R, I] -> each expert's dy.T @ x, [E, O, I]. That of an idle expert is 0."""
    operands = [_dense(dy).T], [_dense(x)]
    return torch.ops.npu.npu_grouped_matmul(*operands, group_list=counts, group_type=_INNER_AXIS, **BY_COUNTS)[0]


def _input_gradient(dy: Tensor, counts: Tensor, weight: Tensor, scales: Tensor | None) -> Tensor:
    """dy [R, O] -> [R, I]. The vendor takes no scales along the inner axis, so a quantised stack is widened first."""
    matrices = weight.to(dy.dtype) if scales is None else weight_quant.widened(weight, scales, dy.dtype)
    spare = matrices.shape[1] - dy.shape[1]
    return grouped(F.pad(dy, (0, spare)) if spare else dy, counts, matrices)


def _project_bwd(
    dy: Tensor, x: Tensor | None, counts: Tensor, stack: Stack, needs_dx: bool, needs: Sequence[bool]
) -> tuple[Tensor | None, list[Tensor | None]]:
    """The gradient of x, and of the stack's weight, scales and two factors. Only those of the stack read x."""
    dx = _input_gradient(dy, counts, stack.weight, stack.scales) if needs_dx else None
    d_weight = _weight_gradient(dy, x, counts) if x is not None and needs[0] else None
    d_down = d_up = None
    if stack.lora_down is not None and stack.lora_up is not None:
        dy = dy.to(stack.lora_down.dtype)
        d_thin = grouped(dy, counts, stack.lora_up.mT)
        if dx is not None:
            dx += grouped(d_thin, counts, stack.lora_down)
        if x is not None and any(needs[2:]):
            x = x.to(dy.dtype)
            d_down = _weight_gradient(d_thin, x, counts)
            d_up = _weight_gradient(grouped(x, counts, stack.lora_down.mT), dy, counts)
    return dx, [d_weight, None, d_down, d_up]


def experts_bwd(
    dy: Tensor,
    x: Tensor,
    weights: Tensor,
    up: Stack,
    down: Stack,
    kind: int,
    gated: bool,
    kept: Kept,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """needs, and the result: for x, the weights, and each stack's weight, scales, lora_down and lora_up."""
    hidden, places, counts = kept
    rows = places.long()
    numbers = torch.arange(len(x), dtype=torch.int32, device=x.device)[:, None].expand(weights.shape).flatten()
    tokens, shares = (each.scatter(0, rows, each) for each in (numbers, weights.flatten().to(x.dtype)))
    shares, inner = shares[:, None], activated(hidden, kind, gated)

    # With the shares before the second projection, their gradient does not need its result.
    scaled = inner * shares if any(needs[6:]) else None
    d_inner, d_down = _project_bwd(dy.index_select(0, tokens), scaled, counts, down, True, needs[6:])
    assert d_inner is not None
    d_weights = (d_inner.float() * inner).sum(1).index_select(0, places).view(weights.shape) if needs[1] else None
    args = d_inner.mul_(shares), *halves(hidden, gated), kind, 1.0
    d_hidden = select("activation_bwd", args, "npu", "auto")(*args)
    d_hidden = torch.cat(d_hidden, 1) if gated else d_hidden[0]
    del args, scaled, inner, d_inner

    inputs = x.index_select(0, tokens) if any(needs[2:6]) else None
    dx, d_up = _project_bwd(d_hidden, inputs, counts, up, needs[0], needs[2:6])
    dx = None if dx is None else torch.ops.npu.npu_moe_token_unpermute(dx, places, torch.ones_like(weights))
    return [dx, d_weights, *d_up, *d_down]


def _takes_stack(x: Tensor, stack: Stack) -> bool:
    factor = stack.lora_down
    if factor is not None and not (
        _WEIGHT_GRADIENT.passed(factor.dtype) and _INPUT_GRADIENTS[None].passed(factor.dtype)
    ):
        return False
    form = None if stack.scales is None else weight_quant.form(stack.weight, stack.scales)
    has_weight_gradient = not stack.weight.requires_grad or _WEIGHT_GRADIENT.passed(x.dtype)
    return stack.lora_owners is None and has_weight_gradient and _INPUT_GRADIENTS[form].passed(x.dtype)


def trains_experts(x: Tensor, weights: Tensor, ids: Tensor, up: Stack, down: Stack) -> bool:
    """Whether `experts_fwd` and `experts_bwd` take this call."""
    return EXPERTS.serves(x, weights, ids, *up, *down) and _takes_stack(x, up) and _takes_stack(x, down)


def _each_weight_gradient(dy: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    sizes = counts.tolist()
    pairs = zip(dy.split(sizes), x.split(sizes), strict=True)
    return torch.stack([left.T @ right if len(left) else x.new_zeros(dy.shape[1], x.shape[1]) for left, right in pairs])


def _each_input_gradient(dy: Tensor, counts: Tensor, weight: Tensor, scales: Tensor | None) -> Tensor:
    matrices = weight if scales is None else packing.dequantize(weight, scales, dy.shape[1], dy.dtype)
    return torch.cat([rows @ matrix for rows, matrix in zip(dy.split(counts.tolist()), matrices, strict=True)])


def _float_sample(samples: Samples) -> tuple[Tensor, Tensor, Tensor]:
    """dy, x and the counts, with an idle expert. With extras, dy is as narrow as an adapter."""
    counts, outputs = [2, 0, samples.rows // 2, 1], 3 if samples.sizes.extras else 1856 if samples.sizes == REAL else 96
    dy, x = (samples.activation(sum(counts), width) for width in (outputs, samples.inner))
    return dy, x, torch.tensor(counts).to(samples.device)


def _float_input_sample(samples: Samples) -> tuple[object, ...]:
    dy, x, counts = _float_sample(samples)
    return dy, counts, samples.random(len(counts), dy.shape[1], x.shape[1], dtype=samples.dtype), None


def _quantized_input_sample(bits: int, group: int | None, zeros: bool, samples: Samples) -> tuple[object, ...]:
    x, counts, packed, scales, outputs = product_sample(bits, group, zeros, samples)
    return samples.activation(len(x), outputs), counts, packed, scales


_WEIGHT_GRADIENT = Offer("grouped_weight_gradient", _weight_gradient, _each_weight_gradient, [_float_sample])
_INPUT_GRADIENTS: dict[str | None, Offer] = {
    None: Offer("grouped_input_gradient", _input_gradient, _each_input_gradient, [_float_input_sample]),
    **{
        form: Offer(
            f"grouped_input_gradient_{form}",
            _input_gradient,
            _each_input_gradient,
            [partial(_quantized_input_sample, bits, groups[-1], form == "int4_zeros")],
            dtypes=weight_quant.DTYPES,
        )
        for form, bits, groups in FORMS
    },
}
OFFERS = {"grouped_weight_gradient": [_WEIGHT_GRADIENT], "grouped_input_gradient": list(_INPUT_GRADIENTS.values())}
