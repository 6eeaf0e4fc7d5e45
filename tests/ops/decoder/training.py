"""The kernels that only a model's training uses, with their gradients, against torch in fp64."""

import torch
import torch.nn.functional as F

from mamba2_npu import ops
from mamba2_npu.ops.causal_attention import attention
from tests.closeness import assert_close, with_gradients
from tests.ops.decoder.rows import ACTIVATIONS
from tests.ops.decoder.tensors import placed

CAUSAL_ATTENTION = {
    "one-page": dict(batch=2, length=64, groups=2, sharing=1, head_dim=16),
    "odd": dict(batch=1, length=131, groups=2, sharing=5, head_dim=3, scale=2.0),
    "one-key-head": dict(batch=1, length=200, groups=1, sharing=2, head_dim=40),
}


def _compare(target, dtype, layout, ours, theirs, *values):
    inputs = [each.requires_grad_() for each in placed(target, layout, *(value.to(dtype) for value in values))]
    exact = [each.detach().cpu().double().requires_grad_() for each in inputs]
    assert_close(with_gradients(ours(*inputs), inputs), with_gradients(theirs(*exact), exact), dtype, times=2)


def check_causal_attention(target, dtype, layout, batch, length, groups, sharing, head_dim, scale=None):
    query, (key, value) = (
        torch.randn(batch, groups * sharing, length, head_dim),
        torch.randn(2, batch, groups, length, head_dim),
    )
    options = dict(is_causal=True, scale=scale, enable_gqa=True)
    _compare(
        *(target, dtype, layout),
        lambda *inputs: attention(target.backend, *inputs, **options),
        lambda *inputs: F.scaled_dot_product_attention(*inputs, **options),
        *(query, key, value),
    )


def check_activation_gradients(target, dtype, layout, tokens, width):
    x, other = 3 * torch.randn(tokens, width), torch.randn(tokens, width)
    for kind, formula in ACTIVATIONS.items():

        def ours(x, other=None, kind=kind):
            return ops.activation(x, kind, other, scale=0.3, backend=target.backend)

        def theirs(x, other=1, formula=formula):
            return formula(0.3 * x) * other

        for values in ([x], [x, other]):
            _compare(target, dtype, layout, ours, theirs, *values)
