"""The router and the experts, against one token at a time in fp64."""

import torch

from mamba2_npu import ops
from tests.closeness import assert_close
from tests.ops.decoder.rows import ACTIVATIONS
from tests.ops.decoder.tensors import assert_output, placed, spoil
from tests.quantization.kernels import packed

ROUTERS = {
    "softmax": dict(),
    "softmax-as-it-is": dict(normalize=False, bias=True, scale=0.5, tokens=27),
    "sigmoid": dict(sigmoid=True, normalize=False, count=16),
    "groups": dict(sigmoid=True, bias=True, groups=7, top_groups=2, scale=2.5, tokens=27),
    "all-of-a-group": dict(bias=True, groups=7, top_groups=1, top_k=3),
    "one-expert": dict(count=1, top_k=1),
    "no-tokens": dict(tokens=0, groups=7, top_groups=2),
}


def check_route(target, dtype, layout, tokens=5, count=21, top_k=4, bias=False, groups=1, top_groups=1, **options):
    x, weight = torch.randn(tokens, 37).to(dtype), (torch.randn(count, 37) / 6).to(dtype)
    bias = torch.randn(count) - 2 if bias else None  # so that a group which is left out must not count as 0
    spoil(x, slice(1))
    x_there, weight_there, bias_there = placed(target, layout, x, weight, bias)
    options |= dict(bias=bias_there, groups=groups, top_groups=top_groups, backend=target.backend)
    weights, ids = (each.cpu() for each in ops.route(x_there, weight_there, top_k, **options))
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32) and weights.shape == ids.shape == (tokens, top_k)
    assert ((ids >= 0) & (ids < count)).all() and weights[:1].isnan().all()
    for t in range(1, tokens):
        logits, size = weight.double() @ x[t].double(), count // groups
        scores = logits.sigmoid() if options.get("sigmoid") else logits.softmax(0)
        merits = ((scores if options.get("sigmoid") else logits) + (0 if bias is None else bias)).tolist()
        ranked = sorted(range(groups), key=lambda g: -sum(sorted(merits[g * size : (g + 1) * size])[-2:]))
        chosen = sorted((e for e in range(count) if e // size in ranked[:top_groups]), key=lambda e: -merits[e])[:top_k]
        assert ids[t].tolist() == chosen
        total = scores[chosen].sum() if options.get("normalize", True) else 1
        assert_close(weights[t], scores[chosen] / total * options.get("scale", 1))


# The CPU cuts an expert among its threads where few are active, or where one has many of the tokens.
EXPERTS = {
    "odd": dict(),
    "one-token": dict(tokens=1, top_k=1, width=101, inner=70, rank=3),
    "ungated": dict(gated=False, activation="relu2", rank=1),
    "many-experts": dict(tokens=20, count=16, top_k=3, width=16, inner=16),
    "one-busy-expert": dict(tokens=53, count=14, busy=True, width=67, inner=35, rank=2),
    "one-channel": dict(tokens=27, count=2, width=1, inner=1, gated=False, activation="gelu"),
    "no-tokens": dict(tokens=0),
}
QUANTIZED_EXPERTS = {
    f"int{bits}-{name}": dict(bits=bits, **case)
    for bits in (8, 4)
    for name, case in {
        "one-token": dict(tokens=1, width=96, inner=64, rank=3),
        "ungated": dict(width=32, inner=96, gated=False, activation="relu2"),
        "long-groups": dict(tokens=3, width=256, inner=192, rank=2, for_npu=True),
        "one-busy-expert": dict(tokens=67, count=14, busy=True, width=96, inner=32, rank=2),
    }.items()
}


def expert_weights(target, dtype, layout, shape, bits, rank, for_npu=False):
    """As the op takes them, and in fp64 with the adapter merged."""
    count, outputs, inputs = shape
    weight = (torch.randn(shape) / inputs**0.5).to(dtype)
    if bits:
        weight = packed(weight.float(), bits, for_npu)
        there = weight.to(target.device)
        parts, weight = [there.packed, there.scales], weight.dequantize()
    else:
        parts = placed(target, layout, weight, None)
    if not rank:
        return ops.ExpertWeights(*parts), weight.double()
    down, up = torch.randn(count, rank, inputs) / inputs**0.5, torch.randn(count, rank, outputs) / 2
    return ops.ExpertWeights(
        *parts, *placed(target, layout, down, up)
    ), weight.double() + up.mT.double() @ down.double()


def check_experts(
    target,
    dtype,
    layout,
    tokens=6,
    count=5,
    top_k=2,
    width=21,
    inner=13,
    gated=True,
    activation="silu",
    bits=None,
    rank=0,
    busy=False,
    for_npu=False,
):
    """The second token is not finite, and shares its experts with others."""
    up, exact_up = expert_weights(target, dtype, layout, (count, inner * (1 + gated), width), bits, rank, for_npu)
    down, exact_down = expert_weights(target, dtype, layout, (count, width, inner), bits, rank, for_npu)
    x, weights, merits = torch.randn(tokens, width).to(dtype), torch.rand(tokens, top_k), torch.rand(tokens, count)
    merits[:, 1] += busy
    ids = merits.topk(top_k).indices.int()
    expected = torch.zeros(tokens, width, dtype=torch.float64)
    for t in range(tokens):
        for share, expert in zip(weights[t], ids[t].tolist(), strict=True):
            hidden = exact_up[expert] @ x[t].double()
            hidden = ACTIVATIONS[activation](hidden[:inner]) * (hidden[inner:] if gated else 1)
            expected[t] += share * (exact_down[expert] @ hidden)
    spoil(x, slice(1, 2))
    operands = placed(target, layout, x, weights, ids)
    y = ops.experts(*operands, up, down, activation=activation, gated=gated, backend=target.backend)
    is_clean = torch.arange(tokens) != 1
    assert y.is_contiguous() and not y.cpu()[1:2].isfinite().any()
    # A quantised projection has twice the tolerance, and here one follows another.
    assert_output(y.cpu()[is_clean], expected[is_clean], dtype, times=4 if bits else 1)
