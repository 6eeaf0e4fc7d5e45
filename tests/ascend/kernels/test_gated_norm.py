import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mamba2_npu.backends.ascend.gated_norm import MAX_GROUP_SIZE, gated_norm_bwd, gated_norm_fwd, refusal

from .compare import DTYPES, check, column_slice

pytestmark = pytest.mark.usefixtures("chip")

MODES = ["gate first", "gate last", "no gate", "no norm"]


def check_both(x, group_size, mode, parameter_dtype=torch.float32, z=None):
    if z is None and mode != "no gate":
        z = column_slice(*x.shape, dtype=x.dtype)
    weight = None if mode == "no norm" else torch.randn(x.shape[1]).to(parameter_dtype)
    args = (x, z, weight, 1e-5, group_size, mode == "gate last")
    return check(gated_norm_fwd, *args), check(gated_norm_bwd, column_slice(*x.shape, dtype=x.dtype), *args)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("rows", "groups", "group_size", "cores"),
    [
        (1, 1, 7, 40),
        (300, 3, 5, 1),
        (75, 2, 43, 1),
        (37, 4, 256, 3),
        (50, 2, 100, 48),
        (3, 2, 2100, 1),
        (2, 2, 8203, 3),
    ],
)
def test_shapes(chip, mode, rows, groups, group_size, cores):
    chip.cores = cores
    check_both(column_slice(rows, groups * group_size), group_size, mode)


@pytest.mark.parametrize("group_size", [16, 32, 1024, 2048, 4096, 5120, 5121, 8192, 8193, MAX_GROUP_SIZE])
def test_full_tiles_fit(chip, group_size):
    chip.cores = 1
    check_both(column_slice(4096 // group_size + 2, group_size, dtype=torch.bfloat16), group_size, "gate first")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("dtype", "parameter_dtype"), list(itertools.product(DTYPES, DTYPES)))
def test_dtypes(mode, dtype, parameter_dtype):
    check_both(column_slice(5, 38, dtype=dtype), 19, mode, parameter_dtype)


@pytest.mark.parametrize("mode", MODES)
def test_views(mode):
    check_both(torch.randn(12, 90).T, 6, mode)
    check_both(torch.randn(1, 12).expand(90, -1), 6, mode)


@pytest.mark.parametrize("mode", ["gate first", "gate last", "no norm"])
def test_extreme_gates_and_zero_rows_stay_finite(mode):
    x = torch.randn(4, 8)
    x[1] = 0
    y, gradients = check_both(x, 8, mode, z=torch.tensor([-200.0, -88, -20, 0, 1, 20, 88, 200]).repeat(4, 1))
    assert all(tensor.isfinite().all() for tensor in (y, *gradients))


def test_a_nan_stays_in_its_row_and_group(chip):
    chip.cores = 1
    x = torch.randn(3, 10)
    x[1, 2] = torch.nan
    y, (dx, _, _) = check_both(x, 5, "gate first")
    assert y.isnan().sum() == dx.isnan().sum() == 5


def test_a_wider_group_is_refused_but_a_wider_gate_is_not():
    x = torch.zeros(1, MAX_GROUP_SIZE + 1)
    assert "16385 elements" in refusal("gated_norm_fwd", (x, x, x[0], 1e-5, x.shape[1], False))
    assert refusal("gated_norm_fwd", (x, x, None, 1e-5, x.shape[1], False)) is None


# In the smallest groups dx can cancel to far below its terms, which no fp32 result survives.
@given(st.integers(1, 140), st.integers(1, 3), st.integers(7, 200), st.sampled_from(MODES), st.sampled_from(DTYPES))
def test_any_shape(chip, rows, groups, group_size, mode, dtype):
    torch.manual_seed(0)
    chip.cores = 2
    check_both(column_slice(rows, groups * group_size, dtype=dtype), group_size, mode)
