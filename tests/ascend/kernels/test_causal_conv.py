import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mamba2_npu.backends.ascend.causal_conv import MAX_TAPS, causal_conv_bwd, causal_conv_fwd, refusal

from .compare import DTYPES, check, column_slice

pytestmark = pytest.mark.usefixtures("chip")


def check_both(x, taps=4, seq_idx=None, lengths=None, parameter_dtype=torch.float32, extras=(True,) * 4):
    """`extras` says whether there is a bias, a state, a gradient of the final state, and SiLU."""
    batch, _, width = x.shape
    weight = torch.randn(width, taps).to(parameter_dtype)
    optional = [weight[:, 0].flip(0), torch.randn(batch, taps - 1, width), torch.randn(batch, taps - 1, width)]
    bias, state, d_final = (value if keep else None for value, keep in zip(optional, extras, strict=False))
    lengths = None if lengths is None else torch.tensor(lengths, dtype=torch.int32)
    args = (x, weight, bias, state, seq_idx, lengths, extras[3])
    dy = column_slice(*x.shape, dtype=x.dtype)
    return check(causal_conv_fwd, *args), check(causal_conv_bwd, dy, d_final, *args)


@pytest.mark.parametrize("cores", [1, 40, 48])
@pytest.mark.parametrize(
    ("shape", "taps"),
    [((1, 1, 1), 4), ((3, 2, 17), 4), ((2, 53, 256), 4), ((1, 35, 531), 2), ((2, 9, 5), 1), ((2, 300, 40), MAX_TAPS)],
)
def test_shapes(chip, cores, shape, taps):
    chip.cores = cores
    check_both(column_slice(*shape), taps)


def test_full_tiles_fit_for_every_number_of_taps(chip):
    chip.cores = 1
    for taps in (1, 3, 4, 5, 8, 16, 21, 32, 33, MAX_TAPS):
        width = min(256, 1024 // taps // 16 * 16)
        check_both(torch.randn(1, 4096 // width + 1, width), taps)


@pytest.mark.parametrize(("dtype", "parameter_dtype"), list(itertools.product(DTYPES, DTYPES)))
def test_dtypes(dtype, parameter_dtype):
    check_both(column_slice(2, 11, 21, dtype=dtype), parameter_dtype=parameter_dtype)


@pytest.mark.parametrize("extras", list(itertools.product([False, True], repeat=4)))
def test_optional_inputs(extras):
    check_both(torch.randn(2, 2, 9), extras=extras)


def test_documents_and_lengths_wherever_tiles_and_cores_end(chip):
    @settings(max_examples=150)
    @given(st.data(), st.integers(1, 3), st.integers(1, 40), st.integers(1, 6), st.sampled_from([1, 3, 40]))
    def run(data, batch, length, taps, cores):
        chip.cores = cores
        torch.manual_seed(data.draw(st.integers(0, 99)))
        starts = torch.rand(batch, length) < data.draw(st.sampled_from([0.0, 0.1, 0.5, 1.0]))
        lengths = data.draw(st.none() | st.lists(st.integers(0, length), min_size=batch, max_size=batch))
        x = torch.randn(batch, length, data.draw(st.sampled_from([3, 200])))
        for row, real in enumerate(lengths or []):
            x[row, real:] = torch.nan
        check_both(x, taps, starts.cumsum(1).int(), lengths)

    run()


def test_a_nan_stays_in_its_document():
    x = torch.randn(1, 12, 4)
    x[0, 4:8] = torch.nan
    (y, final), (dx, *_) = check_both(x, seq_idx=torch.arange(12, dtype=torch.int32)[None] // 4)
    assert torch.equal(y.isnan(), x.isnan()) and torch.equal(dx.isnan(), x.isnan()) and final.isfinite().all()


@pytest.mark.parametrize(
    "view", [lambda t: t.transpose(1, 2), lambda t: t.transpose(0, 1), lambda t: t[:, :1].expand(-1, 6, -1)]
)
def test_views(view):
    check_both(view(torch.randn(2, 7, 5)))


def test_too_many_taps_are_refused():
    args = (torch.zeros(1, 1, 2), torch.zeros(2, MAX_TAPS + 1), None, None, None, None, True)
    assert "65 taps" in refusal("causal_conv_fwd", args)
    assert "65 taps" in refusal("causal_conv_bwd", (args[0], None, *args))
