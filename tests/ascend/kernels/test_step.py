import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mamba2_npu.backends import portable
from mamba2_npu.backends.ascend.step import MAX_D_STATE, refusal, step

from .compare import DTYPES, assert_near, column_slice, in_fp64

pytestmark = pytest.mark.usefixtures("chip")


def arguments(batch=2, heads=4, headdim=9, groups=2, d_state=17, taps=4, slots=None, dtypes=DTYPES[:1] * 2):
    width, slot_count = heads * headdim + 2 * groups * d_state, batch if slots is None else 5
    parameters = [torch.randn(width, taps) / 2, torch.randn(width), *torch.randn(3, heads)]
    return [
        column_slice(batch, width, dtype=dtypes[0]),
        column_slice(batch, heads, dtype=dtypes[0]),
        torch.randn(slot_count, taps - 1, width),
        torch.randn(slot_count, heads, headdim, d_state),
        *(parameter.to(dtypes[1]) for parameter in parameters),
        None if slots is None else torch.tensor(slots, dtype=torch.int32),
        0.05,
        2.0,
    ]


def check_step(args):
    exact = in_fp64(args)
    y = step(*args)
    assert y.dtype == args[0].dtype
    assert_near(y, portable.step(*exact))
    assert torch.equal(args[2].nan_to_num(), exact[2].float().nan_to_num())
    assert_near(args[3], exact[3])
    return y


@pytest.mark.parametrize("cores", [1, 40, 48])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1, 1, 1, 1),
        (3, 6, 80, 3, 17, 4),
        (1, 2, 128, 1, 256, 4),
        (2, 4, 64, 2, 128, 4),
        (2, 70, 32, 7, 16, 2),
        (1, 1, 300, 1, 8, 64),
        (1, 1, 3, 1, MAX_D_STATE, 4),
    ],
)
def test_shapes(chip, cores, sizes):
    chip.cores = cores
    check_step(arguments(*sizes))


@pytest.mark.parametrize("dtypes", list(itertools.product(DTYPES, DTYPES)))
def test_dtypes(dtypes):
    check_step(arguments(dtypes=dtypes))


@pytest.mark.parametrize("skip", [None, torch.linspace(-1, 1, 36).view(4, 9), torch.linspace(-1, 1, 36).view(9, 4).T])
def test_without_bias_and_with_other_skips(skip):
    args = arguments()
    args[5], args[8] = None, skip
    check_step(args)


@pytest.mark.parametrize("cores", [1, 3])
@pytest.mark.parametrize("slots", [[4, -1, 0, 2], [-1, -1, -1, -1], [5, 3, -7, 2**31 - 1]])
def test_idle_rows_and_unused_slots_are_left_alone(chip, cores, slots):
    chip.cores = cores
    args = arguments(batch=4, slots=slots)
    idle = [row for row, slot in enumerate(slots) if slot not in range(5)]
    unused = [slot for slot in range(5) if slot not in slots]
    args[0][idle] = args[1][idle] = torch.nan
    before = [state[unused] for state in args[2:4]]
    assert not check_step(args)[idle].any()
    assert all(torch.equal(state[unused], old) for state, old in zip(args[2:4], before, strict=True))


def test_a_nan_stays_in_its_row(chip):
    chip.cores = 1
    args = arguments(batch=3)
    args[0][1] = torch.nan
    assert check_step(args).isnan().any(1).tolist() == [False, True, False]


def test_sizes_past_the_limits_are_refused():
    assert "d_state is 4097" in refusal("step", arguments(d_state=MAX_D_STATE + 1))
    assert "65 taps" in refusal("step", arguments(taps=65))


@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 130), st.integers(1, 260), st.sampled_from([1, 7]))
def test_any_shape(chip, batch, groups, headdim, d_state, cores):
    torch.manual_seed(0)
    chip.cores = cores
    check_step(arguments(batch, 2 * groups, headdim, groups, d_state))
