"""The ops that work on each token by itself, against their formulas in fp64. The first token is never finite."""

import math

import torch

from mamba2_npu import ops
from mamba2_npu.ops.embedding import embedding
from mamba2_npu.ops.pointwise import concat, replace_columns, scaled_add
from tests.closeness import assert_identical
from tests.ops.decoder.tensors import assert_output, integers, placed, spoil
from tests.quantization.kernels import packed

ACTIVATIONS = {
    "silu": lambda x: x / (1 + (-x).exp()),
    "gelu": lambda x: x * (1 + (x / 2**0.5).erf()) / 2,
    "gelu_tanh": lambda x: x * (1 + ((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh()) / 2,
    "relu": lambda x: x.clamp(min=0),
    "relu2": lambda x: x.clamp(min=0) ** 2,
}
SIZES = {
    "odd": dict(tokens=4, width=19),
    "whole-vectors": dict(tokens=3, width=32),
    "threads": dict(tokens=17, width=531),
    "one-channel": dict(tokens=2, width=1),
    "no-tokens": dict(tokens=0, width=5),
}


def rows(tokens, width, dtype):
    values = torch.randn(tokens, width).to(dtype)
    spoil(values, slice(1))
    return values


def check_activation(target, dtype, layout, tokens, width):
    x, other = 3 * rows(tokens, width, dtype), rows(tokens, width, dtype)
    there = placed(target, layout, x, other)
    for kind, formula in ACTIVATIONS.items():
        y = ops.activation(there[0], kind, backend=target.backend)
        assert_output(y[1:], formula(x[1:].double()), dtype)
        assert y.cpu()[:1, 0].isnan().all()
        y = ops.activation(there[0], kind, there[1], scale=0.3, backend=target.backend)
        assert_output(y[1:], formula(0.3 * x[1:].double()) * other[1:], dtype)


def check_add_rms_norm(target, dtype, layout, tokens, width):
    for has_residual, in_fp32, round_input in [(0, 0, 0), (0, 1, 0), (1, 0, 0), (1, 1, 0), (1, 1, 1)]:
        total_dtype, scale = torch.float32 if in_fp32 else dtype, 0.22 if has_residual or in_fp32 else 1.0
        x, weight = rows(tokens, width, dtype), torch.randn(width).to(dtype)
        residual = rows(tokens, width, total_dtype) if has_residual else None
        there = placed(target, layout, x, residual, weight)
        options = dict(eps=0.1, scale=scale, residual_in_fp32=bool(in_fp32), round_input=bool(round_input))
        y, total = ops.add_rms_norm(*there, **options, backend=target.backend)
        assert_output(total[1:], (x.double() * scale + (residual if has_residual else 0))[1:], total_dtype)
        seen = (total.to(dtype) if round_input else total).cpu().double()[1:]
        expected = seen * (seen.square().mean(1, keepdim=True) + 0.1).rsqrt() * weight
        assert_output(y[1:], expected, dtype)
        if dtype != torch.float32 and y.is_cpu:  # only the last bits tell which total the norm saw
            assert (y[1:] != expected.to(dtype)).sum() <= 1 + y.numel() // 100


def check_lora(target, dtype, layout, tokens, width):
    for rank, adapter_dtype, count in [(1, dtype, tokens), (5, torch.float32, 13 * min(tokens, 4))]:
        x, base = rows(count, 23, dtype), rows(count, width, dtype)
        down, up = (torch.randn(rank, 23) / 5).to(adapter_dtype), torch.randn(rank, width).to(adapter_dtype)
        y = ops.lora(*placed(target, layout, x, down, up, base), backend=target.backend)
        assert_output(y[1:], (base.double() + x.double() @ down.double().T @ up.double())[1:], dtype)
    # Tokens with no adapter, with one that has no ranks here, and with one whose ranks lie apart.
    for owners, has_gains in [([1, 1, 2, 4, 4], False), ([2, 1, 1, 2, 4], True)]:
        ids, owners = torch.randint(5, (count,), dtype=torch.int32), torch.tensor(owners, dtype=torch.int32)
        gains = torch.randn(5, width) if has_gains else None
        *tensors, adapter_ids, placed_owners, placed_gains = placed(
            target, layout, x, down, up, base, ids, owners, gains
        )
        y = ops.lora(
            *tensors, adapter_ids=adapter_ids, owners=placed_owners, gains=placed_gains, backend=target.backend
        )
        thin = x.double() @ down.double().T * (ids[:, None] == owners)
        assert_output(y[1:], (base.double() * (gains[ids] if has_gains else 1) + thin @ up.double())[1:], dtype)


def check_scaled_add(target, dtype, layout, tokens, width):
    x, other, gains = rows(tokens, width, dtype), rows(tokens, width, dtype), torch.randn(width).to(dtype)
    for scale, factors, terms, output_dtype in [
        (0.3, None, None, dtype),
        (1.0, gains, None, dtype),
        (0.3, gains.float(), other, dtype),
        (1.0, None, other.float(), torch.bfloat16),
        (0.3, None, other, torch.float32),
        (1e5, None, None, torch.float32),  # beyond the range of fp16
    ]:
        there = placed(target, layout, x, factors, terms)
        y = scaled_add(there[0], scale, *there[1:], dtype=output_dtype, backend=target.backend)
        expected = x.double() * scale * (1 if factors is None else factors) + (0 if terms is None else terms)
        assert_output(y[1:], expected[1:], output_dtype)


def check_columns(target, dtype, layout, tokens, width):
    x = torch.randn(tokens, width).to(dtype)
    for count in (0, min(width, 3)):
        columns, values = torch.randperm(width)[:count], torch.randn(tokens, count).to(dtype)
        there = placed(target, layout, x, columns.int(), values)
        assert_identical(concat(there[0], there[2], backend=target.backend), torch.cat([x, values], 1))
        assert_identical(concat(there[2], there[0], backend=target.backend), torch.cat([values, x], 1))
        expected = x.clone()
        expected[:, columns] = values
        assert_identical([replace_columns(*there, backend=target.backend), there[0]], [expected, x])


def check_embedding(target, dtype, layout, tokens, width):
    ids = integers([20, 0, 7, 16, 7] * 4)[:tokens]
    for bits, new_ids in [(None, None), (None, [16, 3, 20]), (None, []), (8, [7]), (4, None)]:
        weight = torch.randn(21, 64 if bits else width).to(dtype)
        if bits:
            weight = packed(weight, bits)
            there = weight.to(target.device)
            stored, weight = [there.packed, there.scales], weight.dequantize()
        else:
            stored = placed(target, layout, weight, None)
        new = [None, None]
        if new_ids is not None:
            new = [integers(new_ids), torch.randn(len(new_ids), weight.shape[1])]
            weight[new_ids] = new[1].to(dtype)
        ids_there, *new = placed(target, layout, ids, *new)
        y = embedding(ids_there, *stored, 0, 21, *new, dtype, target.backend)
        assert y.dtype == dtype and y.is_contiguous()
        assert_identical(y, weight[ids.long()])
