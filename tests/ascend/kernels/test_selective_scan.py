import pytest
import torch

from mamba2_npu.backends.ascend import selective_scan
from mamba2_npu.backends.ascend.selective_scan import MAX_D_STATE, refusal, selective_scan_bwd, selective_scan_fwd

from .compare import DTYPES, check, column_slice

pytestmark = pytest.mark.usefixtures("chip")


def operands(batch, length, groups, group_size, d_state, dtype=torch.float32, extras=True):
    width = groups * group_size
    x, dt, z = (column_slice(batch, length, width, dtype=dtype) for _ in range(3))
    B, C = (column_slice(batch, length, groups, d_state, dtype=dtype) for _ in "BC")
    mask, starts = (torch.rand(batch, length) < share for share in (0.8, 0.15))
    optional = torch.randn(width).to(dtype), z, torch.randn(width) - 2, torch.randn(batch, width, d_state)
    optional += mask.int(), starts.cumsum(1).int()
    A = -2 * torch.rand(width, d_state)
    return [x, dt if extras else dt.abs(), A, B, C, *(each if extras else None for each in optional), extras]


def check_both(args):
    y, final = check(selective_scan_fwd, *args)
    d_final = None if args[8] is None else torch.randn_like(final)
    return y, check(selective_scan_bwd, column_slice(*y.shape, dtype=y.dtype), d_final, *args)


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize(
    ("sizes", "cores"),
    [
        ((1, 1, 1, 1, 1), 40),
        ((2, 19, 1, 128, 16), 3),
        ((2, 17, 2, 149, 5), 5),
        ((1, 9, 3, 37, 20), 2),
        ((1, 5, 1, 21, 40), 1),
        ((1, 5, 1, 35, MAX_D_STATE), 48),
    ],
    ids=str,
)
def test_shapes(chip, sizes, cores, extras):
    chip.cores = cores
    check_both(operands(*sizes, extras=extras))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(dtype):
    check_both(operands(2, 11, 1, 70, 16, dtype))


def test_several_spans(chip, monkeypatch):
    chip.cores = 1
    monkeypatch.setattr(selective_scan, "_SPAN_CHUNKS", 2)
    check_both(operands(1, 43, 1, 70, 16))


def test_channels_before_time_and_expanded_views():
    args = operands(2, 9, 1, 20, 16)
    args[0], args[3] = torch.randn(2, 20, 9).mT, torch.randn(1, 1, 1, 16).expand(2, 9, 1, 16)
    check_both(args)


def test_a_nan_stays_in_its_document():
    args = operands(1, 20, 1, 3, 16)
    args[9], args[10] = None, (torch.arange(20) // 7)[None].int()
    args[0][0, 9] = torch.nan
    y, (dx, d_dt, *_) = check_both(args)
    for values in (y, dx, d_dt):
        assert values[:, :7].isfinite().all() and values[:, 14:].isfinite().all()


def test_a_larger_state_is_refused():
    args = operands(1, 1, 1, 1, MAX_D_STATE + 1)
    assert "d_state is 65" in refusal("selective_scan_fwd", args)
    assert "d_state is 65" in refusal("selective_scan_bwd", (args[0], None, *args))
