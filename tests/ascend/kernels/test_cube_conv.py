import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mamba2_npu.backends import portable
from mamba2_npu.backends.ascend.cube_conv import cube_conv_bwd, cube_conv_fwd, refusal
from tests.closeness import assert_identical

from .compare import DTYPES, check, column_slice, in_fp64

pytestmark = pytest.mark.usefixtures("chip")


HALVES = [torch.bfloat16, torch.float16]


def activation(*shape, dtype=torch.bfloat16):
    return column_slice(*shape, dtype=dtype)


def check_both(x, seq_idx=None, lengths=None, parameter_dtype=torch.bfloat16, extras=True):
    """`extras` says whether there is a bias, and a state in the forward."""
    batch, _, width = x.shape
    weight = torch.randn(width, 4).to(parameter_dtype)
    bias, state = (weight[:, 0].flip(0), torch.randn(batch, 3, width)) if extras else (None, None)
    lengths = None if lengths is None else torch.tensor(lengths, dtype=torch.int32)
    check(cube_conv_fwd, x, weight, bias, state, seq_idx, lengths, True, reference=portable.causal_conv_fwd)

    args = (activation(*x.shape, dtype=x.dtype), None, x, weight, bias, None, seq_idx, lengths, True)
    gradients = cube_conv_bwd(*args)
    assert [each.dtype for each in gradients] == [each.dtype for each in portable.causal_conv_bwd(*args)]
    for actual, exact in zip(gradients, portable.causal_conv_bwd(*in_fp64(args)), strict=True):
        scale = exact.abs().max().item() if exact.numel() else 0.0
        # The gradient before the activation is multiplied as two parts, and so has 16 bits. In fp16, the sums limit it.
        tolerance = {
            "rtol": torch.finfo(actual.dtype).eps,
            "atol": 2.0 ** (-16 if x.dtype == torch.bfloat16 else -18) * scale,
        }
        torch.testing.assert_close(actual.double(), exact, **tolerance)


@pytest.mark.parametrize(
    ("shape", "cores"), [((1, 1000, 16), 2), ((2, 190, 144), 2), ((2, 193, 80), 6), ((1, 130, 64), 40), ((3, 1, 16), 2)]
)
@pytest.mark.parametrize("dtype", HALVES)
def test_shapes(chip, shape, cores, dtype):
    chip.cores = cores
    check_both(activation(*shape, dtype=dtype), parameter_dtype=dtype)


@pytest.mark.parametrize("parameter_dtype", DTYPES)
@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("dtype", HALVES)
def test_parameters(chip, parameter_dtype, extras, dtype):
    chip.cores = 2
    check_both(activation(1, 200, 32, dtype=dtype), parameter_dtype=parameter_dtype, extras=extras)


def test_documents_and_lengths_wherever_tiles_and_blocks_end(chip):
    @settings(max_examples=40)
    @given(st.data(), st.integers(1, 3), st.sampled_from([2, 9, 40, 195]), st.sampled_from([2, 6]))
    def run(data, batch, length, cores):
        chip.cores = cores
        torch.manual_seed(data.draw(st.integers(0, 99)))
        starts = torch.rand(batch, length) < data.draw(st.sampled_from([0, 2, 9])) / length
        lengths = data.draw(st.none() | st.lists(st.integers(0, length), min_size=batch, max_size=batch))
        x = activation(batch, length, 16)
        for row, real in enumerate(lengths or []):
            x[row, real:] = torch.nan
        check_both(x, starts.cumsum(1).int(), lengths)

    run()


def test_a_nan_stays_in_its_document(chip):
    chip.cores = 2
    x, dy, weight = activation(1, 12, 16), activation(1, 12, 16), torch.randn(16, 4)
    others = (weight, None, None, torch.arange(12, dtype=torch.int32)[None] // 4, None, True)

    def outer_documents():
        y, final_state = cube_conv_fwd(x, *others)
        dx = cube_conv_bwd(dy, None, x, *others)[0]
        return [y[:, :4], y[:, 8:], dx[:, :4], dx[:, 8:], final_state]

    clean = outer_documents()
    x[:, 4:8] = dy[:, 4:8] = torch.nan
    assert_identical(outer_documents(), clean)


@pytest.mark.parametrize("view", [lambda t: t.mT, lambda t: t.transpose(0, 1), lambda t: t[:, :1].expand(-1, 6, -1)])
def test_views(chip, view):
    chip.cores = 2
    check_both(view(torch.randn(2, 16, 16).bfloat16()))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"x": torch.empty(1, 128, 16)}, "only bf16"),
        ({"weight": torch.empty(16, 3)}, "4 taps"),
        ({"silu": False}, "SiLU"),
        ({"x": activation(1, 128, 24)}, "in 16s"),
        ({"x": activation(1, 127, 16)}, "128 tokens"),
        ({"state": torch.empty(1, 3, 16)}, "neither a state"),
        ({"d_final": torch.empty(1, 3, 16)}, "final state's gradient"),
    ],
)
def test_refusals(changes, reason):
    x = activation(1, 128, 16)
    taken = {"dy": x, "d_final": None, "x": x, "weight": torch.empty(16, 4)}
    taken |= dict.fromkeys(["bias", "state", "seq_idx", "lengths"]) | {"silu": True}
    assert refusal("cube_conv_bwd", list(taken.values())) is None
    assert reason in refusal("cube_conv_bwd", list((taken | changes).values()))


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_an_overflow_in_fp16_reaches_every_gradient_so_that_the_step_is_skipped(value):
    x, dy = (activation(2, 130, 16, dtype=torch.float16) for _ in range(2))
    dy[0, 70, 3] = value
    weight, bias = torch.randn(16, 4), torch.randn(16)
    dx, d_weight, d_bias, _ = cube_conv_bwd(dy, None, x, weight, bias, None, None, None, True)
    assert not any(each.isfinite().all() for each in (dx[0, :, 3], d_weight[3], d_bias[3]))
    assert dx[1].isfinite().all()
