import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from mamba2_npu.backends.ascend.chunk_cumsum import chunk_cumsum_bwd, chunk_cumsum_fwd

from .compare import DTYPES, check, column_slice

pytestmark = pytest.mark.usefixtures("chip")


def check_both(dt, mask=None, limits=(0.0, 1e7), parameter_dtype=torch.float32, present=(True, True, True)):
    heads = dt.shape[-1]
    A, bias = (-torch.rand(heads) - 0.1).to(parameter_dtype), torch.randn(heads).to(parameter_dtype)
    args = (A, dt, bias, None if mask is None else mask.expand(dt.shape), *limits)
    outputs = check(chunk_cumsum_fwd, *args)
    assert torch.equal(outputs[2].nan_to_num(), outputs[1][:, :, -1:].nan_to_num())
    gradients = [torch.rand_like(output) if keep else None for output, keep in zip(outputs, present, strict=True)]
    return outputs, check(chunk_cumsum_bwd, *gradients, *args)


@pytest.mark.parametrize("cores", [1, 40, 48])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 3, 7, 5), (1, 2, 64, 24), (1, 2, 401, 17), (2, 2, 70, 130)])
def test_shapes(chip, cores, shape):
    chip.cores = cores
    check_both(column_slice(*shape), torch.rand(shape))


@pytest.mark.parametrize(("dtype", "parameter_dtype"), list(itertools.product(DTYPES, DTYPES)))
def test_dtypes(dtype, parameter_dtype):
    check_both(column_slice(2, 2, 9, 19, dtype=dtype), parameter_dtype=parameter_dtype)


@pytest.mark.parametrize("mask_shape", [(2, 3, 200, 1), (2, 3, 200, 5), (1, 1, 200, 1), (2, 1, 1, 1), (5,), (1,)])
def test_masked_positions_are_zero_even_for_nan(mask_shape):
    mask = (torch.rand(mask_shape) * (torch.rand(mask_shape) > 0.4)).expand(2, 3, 200, 5)
    dt = torch.randn(mask.shape).masked_fill(mask == 0, torch.nan)
    outputs, gradients = check_both(dt, mask)
    assert all(tensor.isfinite().all() for tensor in (*outputs, *gradients))
    assert not outputs[0][mask == 0].any() and not gradients[1][mask == 0].any()


def test_an_unmasked_nan_stays_visible():
    dt = torch.randn(2, 1, 8, 3)
    dt[0, 0, 4, 1] = torch.nan
    outputs, gradients = check_both(dt)
    assert outputs[0].isnan().sum() == 1 and gradients[1].isnan().sum() == 1


def test_limits_clamp_and_stop_the_gradient():
    (dt_out, _, _), (_, d_dt, _) = check_both(torch.randn(1, 2, 33, 6), limits=(0.25, 1.0))
    assert torch.equal(d_dt == 0, (dt_out == 0.25) | (dt_out == 1.0))


@pytest.mark.parametrize("present", list(itertools.product([False, True], repeat=3)))
def test_absent_gradients(present):
    check_both(torch.randn(1, 2, 5, 3), present=present)


@pytest.mark.parametrize(
    "view", [lambda t: t.transpose(2, 3), lambda t: t.transpose(0, 2), lambda t: t[:, :, :1].expand(-1, -1, 6, -1)]
)
def test_views(view):
    check_both(view(torch.randn(2, 3, 4, 5)), view(torch.rand(2, 3, 4, 5)))


def test_softplus_keeps_its_relative_precision():
    dt = torch.cat([torch.linspace(-80, 80, 3997), torch.tensor([-torch.inf, 2e7, torch.inf])]).view(1, 10, 25, 16)
    dt_out, _, _ = chunk_cumsum_fwd(-torch.ones(16), dt, torch.zeros(16), None, 0.0, 1e7)
    torch.testing.assert_close(dt_out.double(), F.softplus(dt.double()).clamp(max=1e7), rtol=4e-7, atol=0)


@given(st.integers(1, 3), st.integers(1, 260), st.integers(1, 60), st.sampled_from([1, 5, 48]), st.sampled_from(DTYPES))
def test_any_shape(chip, chunks, chunk_length, heads, cores, dtype):
    torch.manual_seed(0)
    chip.cores = cores
    check_both(column_slice(1, chunks, chunk_length, heads, dtype=dtype), torch.rand(chunk_length, 1))
