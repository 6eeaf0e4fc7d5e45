"""The norms, activations, sums and projections around the mixers and the experts.

`concat`, `replace_columns` and a float `embedding` need no offer, since torch's ops for them are the vendor's.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import packing, portable
from ...portable.activation import ACTIVATIONS
from .. import gated_norm, pointwise, routing, weight_quant
from ..offers import FLOATS, Offer
from ..samples import RAGGED, REAL, TYPICAL, WIDE_ROWS, Samples, Sizes
from ..tiling import dtype_refusal

_SILU = list(ACTIVATIONS).index("silu")
_WIDEST_ROW = WIDE_ROWS._replace(heads=gated_norm.WIDEST_FORWARD // WIDE_ROWS.headdim)
_DECODED = TYPICAL._replace(length=1)
_MOST_GROUPED_ROWS = 128  # beyond a decode step's rows, launches hardly count beside the products
_MOST_GROUPED_CHANNELS = 65535
# For a list of quantised weights, CANN widens them to 16 bits first, which its plain GEMM's fast kernel does not.
# So they share a launch only while they are so few that launching is much of the work.
_MOST_WIDENED_VALUES = 2**22


def _has_our_dtypes(*args: object) -> bool:
    return dtype_refusal(args) is None


def _norm_of_two(
    x: Tensor,
    x_scale: float,
    other: Tensor | None,
    other_scale: float,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    residual_in_fp32: bool,
    round_input: bool,
) -> tuple[Tensor, Tensor]:
    total = x.float() * x_scale
    for addend, scale in ((other, other_scale), (residual, 1.0)):
        total = total if addend is None else total + addend.float() * scale
    total = total if residual_in_fp32 else total.to(x.dtype)
    y = portable.gated_norm_fwd(total.to(x.dtype) if round_input else total, None, weight, eps, x.shape[1], False)
    return y.to(x.dtype), total


def _as_two(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, scale: float, *options: bool) -> tuple:
    """The arguments of `add_rms_norm`, as those of `add_two_rms_norm`."""
    return x, scale, None, 1.0, residual, weight, eps, *options


def _our_norm_takes(x: Tensor, *args: object) -> bool:
    return x.shape[1] <= gated_norm.WIDEST_FORWARD and _has_our_dtypes(x, *args)


def _vendors_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, *_: object) -> tuple[Tensor, Tensor]:
    y, _rstd, total = torch.ops.npu.npu_add_rms_norm(x, residual, weight, eps)
    return y, total


def _vendors_norm_takes(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, scale: float, *_: bool) -> bool:
    return residual is not None and x.dtype == residual.dtype == weight.dtype and scale == 1 and eps >= 0


def _norm_sample(samples: Samples, scale: float = 1.0, in_fp32: bool = False) -> tuple:
    x, residual = (samples.activation(samples.rows, samples.inner) for _ in range(2))
    weight = samples.random(2, samples.inner, dtype=samples.dtype)[1]
    return x, residual.float() if in_fp32 else residual, weight, 1e-2, scale, in_fp32, samples.sizes.extras


def _two_sample(samples: Samples) -> tuple:
    x, residual, weight, eps, _, *options = _norm_sample(samples)
    return x, 0.3, samples.activation(*x.shape), 1.5, samples.optional(residual), weight, eps, *options


def _are_halves(x: Tensor, other: Tensor | None, kind: int, scale: float) -> bool:
    """Of one contiguous tensor, with the gate first."""
    if other is None or kind != _SILU or scale != 1 or x.untyped_storage() is not other.untyped_storage():
        return False
    width = x.shape[1]
    in_rows = all(each.stride(1) == 1 and (len(x) == 1 or each.stride(0) == 2 * width) for each in (x, other))
    return in_rows and other.storage_offset() == x.storage_offset() + width


def _swiglu(x: Tensor, *_: object) -> Tensor:
    rows, width = x.shape
    return torch.ops.npu.npu_swiglu(x.as_strided((rows, 2 * width), (2 * width, 1)), -1)


def _halves_sample(samples: Samples) -> tuple:
    both = samples.random(samples.rows + 1, 2 * samples.inner, dtype=samples.dtype)[1:]
    return *both.chunk(2, dim=1), _SILU, 1.0


def _activation_sample(samples: Samples, kind: int) -> tuple:
    x, other = (samples.activation(samples.rows, samples.inner) for _ in range(2))
    return x, samples.optional(other), kind, 0.7


def _activation_bwd_sample(samples: Samples, kind: int) -> tuple:
    return samples.activation(samples.rows, samples.inner), *_activation_sample(samples, kind)


def _sum_sample(samples: Samples) -> tuple:
    x, bias = samples.activation(samples.rows, samples.inner), samples.random(samples.inner, dtype=samples.dtype)
    if samples.sizes.extras:
        return x, 0.7, samples.random(samples.inner), bias.expand(x.shape), samples.dtype
    return x, 1.0, bias, None, torch.float32


def _grouped(x: Tensor, weights: Sequence[Tensor], scales: Sequence[Tensor]) -> tuple[Tensor, ...]:
    inputs, transposed = [x.contiguous()] * len(weights), [weight.T for weight in weights]
    return tuple(torch.ops.npu.npu_grouped_matmul.default(inputs, transposed, split_item=0, group_type=-1))


def _grouped_takes(x: Tensor, weights: Sequence[Tensor], scales: Sequence[Tensor]) -> bool:
    """The vendor tells that a weight is transposed by its strides, which say nothing along an axis of 1."""
    fit = (
        each.is_contiguous() and min(each.shape) > 1 and max(each.shape) <= _MOST_GROUPED_CHANNELS for each in weights
    )
    return not scales and len(x) <= _MOST_GROUPED_ROWS and all(fit) and routing.all_strided(weights)


def _projections_sample(samples: Samples) -> tuple:
    inner = samples.inner
    weights = samples.random(inner + 2 * samples.sizes.d_state, inner, dtype=samples.dtype)
    return samples.activation(samples.sizes.batch, inner), weights.split([inner, *[samples.sizes.d_state] * 2]), []


def _grouped_quantized(x: Tensor, packed: Sequence[Tensor], scales: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """torch_npu makes separate results too narrow for int4, so there each weight gets some rows of a single one."""
    parts = (weight_quant.operands(*each, x.dtype).for_grouped() for each in zip(packed, scales, strict=True))
    weights, scales, offsets = zip(*parts, strict=True)
    inputs, options = [x.contiguous()] * len(weights), {"antiquant_scale": scales, "antiquant_offset": offsets}
    product = partial(torch.ops.npu.npu_grouped_matmul.default, inputs, weights, **options)
    if weights[0].dtype == torch.int8:
        return tuple(product(split_item=0, group_type=-1))
    return tuple(product(split_item=2, group_type=0)[0].split(len(x)))


def _grouped_quantized_takes(form: str, x: Tensor, packed: Sequence[Tensor], scales: Sequence[Tensor]) -> bool:
    pairs = zip(packed, scales, strict=True)
    return (
        bool(scales)
        and all(weight_quant.form(*each) == form and weight_quant.fits(x, *each) for each in pairs)
        and (form == "int8_channels" or len({each.shape for each in scales}) == 1)
        and len(x) <= _MOST_GROUPED_ROWS
        and x.shape[1] * sum(packing.filled_outputs(each.shape) for each in scales) <= _MOST_WIDENED_VALUES
        and routing.all_strided([*packed, *scales])
    )


def _each_dequantized(x: Tensor, packed: Sequence[Tensor], scales: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(
        portable.quantized_linear_fwd(x, words, each, None, packing.filled_outputs(each.shape))
        for words, each in zip(packed, scales, strict=True)
    )


def _quantized_projections_sample(bits: int, samples: Samples) -> tuple:
    """With extras, the weights start inside their storage."""
    skipped = int(samples.sizes.extras)
    inputs, widths = 192 if skipped else 256, (160, 64, 64) if bits == 8 else (128, 128)
    stacks = [samples.quantized((skipped + 1, each, inputs), bits, packing.npu_group(inputs, bits)) for each in widths]
    packed, scales = ([part[skipped] for part in parts] for parts in zip(*stacks, strict=True))
    return samples.activation(samples.sizes.batch, inputs), packed, scales


def _int8_rows(
    ids: Tensor,
    packed: Tensor,
    scales: Tensor,
    encoding: int,
    outputs: int,
    new_ids: None,
    new_rows: None,
    dtype: torch.dtype,
) -> Tensor:
    """In rows, the words' bytes are the signed integers."""
    integers = packed[..., 0].index_select(0, ids).view(torch.int8).unflatten(1, (scales.shape[1], -1))
    return (integers.float() * scales.index_select(0, ids)).flatten(1).to(dtype)


def _are_int8_rows(
    ids: Tensor, packed: Tensor, scales: Tensor | None, encoding: int, outputs: int, new_ids: object, *_: object
) -> bool:
    return (
        new_ids is None and scales is not None and packing.is_in_rows(scales) and packing.bits_of(packed, scales) == 8
    )


def _embedding_sample(samples: Samples) -> tuple:
    packed, scales = samples.quantized((70, 96), 8, packing.GROUP if samples.sizes.extras else 96)
    ids = torch.tensor([5, 69, 0, 69, 33], dtype=torch.int32).to(samples.device)[1:]
    return ids, packed, scales, 0, 70, None, None, samples.dtype


def _norm_reference(*args: Any) -> tuple[Tensor, Tensor]:
    return _norm_of_two(*_as_two(*args))


_SIZES: Sequence[Sizes] = (RAGGED, TYPICAL, _DECODED, _WIDEST_ROW, REAL)
_GROUPED_SIZES = (RAGGED, TYPICAL, TYPICAL._replace(batch=_MOST_GROUPED_ROWS), REAL)

OFFERS = {
    "add_rms_norm": [
        Offer("npu_add_rms_norm", _vendors_norm, _norm_reference, [_norm_sample], _vendors_norm_takes, sizes=_SIZES),
        Offer(
            "add_rms_norm",
            lambda *args: gated_norm.add_two_rms_norm(*_as_two(*args)),
            _norm_reference,
            [partial(_norm_sample, scale=0.22, in_fp32=True)],
            _our_norm_takes,
            sizes=(RAGGED, _WIDEST_ROW, REAL),
        ),
    ],
    "add_two_rms_norm": [
        Offer(
            "add_two_rms_norm", gated_norm.add_two_rms_norm, _norm_of_two, [_two_sample], _our_norm_takes, sizes=_SIZES
        )
    ],
    "activation": [
        Offer("npu_swiglu", _swiglu, portable.activation, [_halves_sample], _are_halves, sizes=_SIZES),
        Offer(
            "activation",
            pointwise.activation,
            portable.activation,
            [partial(_activation_sample, kind=kind) for kind in pointwise.KINDS],
            lambda x, other, kind, scale: kind in pointwise.KINDS,
            sizes=(RAGGED, WIDE_ROWS, REAL),
        ),
    ],
    "activation_bwd": [
        Offer(
            "activation_bwd",
            pointwise.activation_bwd,
            portable.activation_bwd,
            [partial(_activation_bwd_sample, kind=kind) for kind in pointwise.KINDS],
            lambda dy, x, other, kind, scale: kind in pointwise.KINDS and _has_our_dtypes(x),
            sizes=(RAGGED, WIDE_ROWS, REAL),
        )
    ],
    "scaled_add": [
        Offer(
            "scaled_add",
            pointwise.scaled_add,
            portable.scaled_add,
            [_sum_sample],
            lambda *args: args[-1] in FLOATS and _has_our_dtypes(*args),
            sizes=(RAGGED, WIDE_ROWS, REAL),
        )
    ],
    "embedding": [
        Offer(
            "int8_embedding",
            _int8_rows,
            portable.embedding,
            [_embedding_sample],
            _are_int8_rows,
            dtype_of=lambda *args: args[-1],
        )
    ],
    "linears": [
        Offer(
            "npu_grouped_projections",
            _grouped,
            lambda x, weights, scales: tuple(portable.linear_fwd(x, weight, None) for weight in weights),
            [_projections_sample],
            _grouped_takes,
            dtypes=(torch.float16, torch.bfloat16),
            sizes=_GROUPED_SIZES,
        ),
        *(
            Offer(
                f"npu_grouped_projections_int{bits}",
                _grouped_quantized,
                _each_dequantized,
                [partial(_quantized_projections_sample, bits)],
                partial(_grouped_quantized_takes, form),
                dtypes=weight_quant.DTYPES,
                sizes=_GROUPED_SIZES,
            )
            for bits, form in ((8, "int8_channels"), (4, "int4_columns"))
        ),
    ],
}
