"""The kernels between the decoder's mixers: the sum and its norm, the pointwise ones, and the padding of sequences."""

import pytest
import torch

from mamba2_npu.backends.ascend import pointwise
from mamba2_npu.backends.ascend.gated_norm import WIDEST_FORWARD, add_two_rms_norm

from .compare import DTYPES, assert_near, check, column_slice

pytestmark = pytest.mark.usefixtures("chip")

SHAPES = [(1, 7, 40), (300, 5, 1), (37, 100, 3), (2, 2688, 40), (3, WIDEST_FORWARD, 2)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "width", "cores"), SHAPES)
def test_the_norm_sees_the_sum_as_it_is_stored_or_as_asked(chip, rows, width, cores, dtype):
    chip.cores = cores
    x, other = column_slice(rows, width, dtype=dtype), column_slice(rows, width, dtype=dtype)
    weight = torch.randn(width).to(dtype)
    x[1:2, 0] = torch.nan
    for in_fp32, round_input in ((False, False), (True, False), (True, True)):
        residual = column_slice(rows, width, dtype=torch.float32 if in_fp32 else dtype)
        y, total = add_two_rms_norm(x, 0.3, other, 1.5, residual, weight, 1e-2, in_fp32, round_input)
        assert (y.dtype, total.dtype) == (dtype, residual.dtype)
        assert_near(total, 0.3 * x.double() + 1.5 * other.double() + residual.double())
        seen = (total.to(dtype) if round_input else total).double()
        assert_near(y, torch.rms_norm(seen, [width], weight.double(), 1e-2))
    total = add_two_rms_norm(x, 2.0, None, 1.0, None, weight, 1e-2, False, False)[1]
    assert_near(total, 2 * x.double())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "width", "cores"), SHAPES)
def test_activations_and_sums(chip, rows, width, cores, dtype):
    chip.cores = cores
    x, other = column_slice(rows, width, dtype=dtype), column_slice(rows, width, dtype=dtype)
    x[1:2, 0] = torch.nan
    for kind, second in zip(pointwise.KINDS, (other, other, None), strict=True):
        check(pointwise.activation, x, second, kind, 0.7)
    gains = torch.randn(width)
    assert_near(pointwise.scaled_add(x, 0.7, gains, other, dtype), 0.7 * x.double() * gains + other)
    assert_near(pointwise.scaled_add(x, 1.0, None, gains.expand(x.shape), torch.float32), x.double() + gains)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "width", "cores"), SHAPES)
def test_the_activations_gradients(chip, rows, width, cores, dtype):
    chip.cores = cores
    dy, x, other = (column_slice(rows, width, dtype=dtype) for _ in range(3))
    x[0, :3], dy[1:2, 0] = torch.tensor([0, -200, 20]), torch.nan
    for kind in pointwise.KINDS:
        check(pointwise.activation_bwd, dy, x, other, kind, 0.7)
        check(pointwise.activation_bwd, dy[:1].expand(x.shape), x, None, kind, 1.0)
