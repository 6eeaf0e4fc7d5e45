"""Every op's values and gradients against the fp64 recurrence."""

import math
from importlib import import_module

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mamba2_npu import ops
from tests.closeness import DTYPES, assert_close, assert_identical, with_gradients
from tests.conftest import Target
from tests.ops import samples

PORTABLE = Target("cpu", "portable")
flags, sizes, seeds = st.booleans(), st.integers, st.integers(0, 1000)
layouts = st.sampled_from(["contiguous", "sliced", "reversed"])
skips = st.sampled_from(["head", "channel", None])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", samples.VARIED)
def test_samples(target, name, dtype):
    samples.VARIED[name]().check(target, dtype)


@pytest.mark.parametrize("name", samples.VARIED)
def test_fp64_is_computed_in_fp64(name):
    samples.VARIED[name]().check(PORTABLE, torch.float64)


@pytest.mark.parametrize("layout", ["sliced", "reversed"])
@pytest.mark.parametrize("name", [*samples.SMALL, "ssd-odd", "linear-deep"])
def test_any_strides(target, name, layout):
    samples.VARIED[name]().check(target, layout=layout)


@pytest.mark.parametrize("name", ["chunk_cumsum", "causal_conv", "ssd", "selective_scan", "gated_norm"])
def test_fp32_parameters_with_bf16_activations(target, name):
    samples.SMALL[name]().check(target, torch.bfloat16, parameter_dtype=torch.float32)


@pytest.mark.parametrize("name", samples.SMALL)
def test_gradcheck(name):
    sample = samples.SMALL[name]()
    inputs = sample.inputs("cpu", torch.float64)
    assert torch.autograd.gradcheck(
        lambda *values: sample.call(PORTABLE, dict(zip(inputs, values, strict=True))), tuple(inputs.values())
    )


def test_gradcheck_of_the_scan_with_independent_sums():
    shapes = [(1, 5, 2, 2), (1, 3, 2, 2), (1, 3, 2, 2), (2,), (1, 5, 1, 3), (1, 5, 1, 3)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(ops.scan, inputs)


@given(seeds, sizes(1, 3), sizes(1, 4), sizes(1, 40), sizes(1, 20), flags, layouts)
def test_chunk_cumsum_of_any_shape(target, seed, batch, chunks, length, heads, mask, layout):
    torch.manual_seed(seed)
    samples.chunk_cumsum(batch, chunks, length, heads, mask).check(target, layout=layout)


@given(
    seeds, st.tuples(sizes(1, 3), sizes(1, 20), sizes(1, 40), sizes(1, 5), flags, flags, flags, flags, flags), layouts
)
def test_causal_conv_of_any_shape(target, seed, arguments, layout):
    torch.manual_seed(seed)
    samples.causal_conv(*arguments).check(target, layout=layout)


@given(
    seeds,
    st.tuples(
        sizes(1, 2),
        sizes(1, 40),
        sizes(1, 2),
        sizes(1, 3),
        sizes(1, 20),
        sizes(1, 20),
        sizes(1, 24),
        skips,
        flags,
        flags,
    ),
    layouts,
)
def test_scan_of_any_shape(target, seed, arguments, layout):
    torch.manual_seed(seed)
    samples.ssd(*arguments).check(target, layout=layout)


@given(seeds, st.tuples(sizes(1, 9), sizes(1, 3), sizes(1, 40), flags, st.just(True), flags), layouts)
def test_gated_norm_of_any_shape(target, seed, arguments, layout):
    torch.manual_seed(seed)
    samples.gated_norm(*arguments).check(target, layout=layout)


@given(seeds, st.tuples(sizes(1, 50), sizes(1, 70), sizes(1, 70), flags), layouts)
def test_linear_of_any_shape(target, seed, arguments, layout):
    torch.manual_seed(seed)
    samples.linear(*arguments).check(target, layout=layout)


@given(seeds, st.tuples(sizes(1, 3), sizes(1, 2), sizes(1, 3), sizes(1, 20), sizes(1, 20), sizes(1, 5), skips), layouts)
def test_step_of_any_shape(target, seed, arguments, layout):
    torch.manual_seed(seed)
    samples.check_step(target, torch.float32, *arguments, layout=layout)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("slots", [None, [4, 0, 2], [-1, 0, -1], [3, -1, 1], [-1, -1, -1]], ids=str)
def test_step_on_slots(target, slots, dtype):
    samples.check_step(target, dtype, slots=slots)


def test_step_in_fp64():
    samples.check_step(PORTABLE, torch.float64, slots=[3, -1, 1])


def test_portable_scan_over_several_spans(monkeypatch):
    monkeypatch.setattr(import_module("mamba2_npu.backends.portable.scan"), "_SPAN_CHUNKS", 2)
    samples.ssd(length=19, state=True, packed=True).check(PORTABLE, torch.float64)


def test_step_sizes_at_the_extremes(target):
    raw = torch.tensor([-math.inf, -1e4, -30, -10, 0, 19.9, 20.1, 1e3, 1e9, math.inf])
    one = torch.ones(1).to(target.device)
    dt_out, _, _ = ops.chunk_cumsum(-one, raw.view(1, 1, -1, 1).to(target.device), 0 * one, backend=target.backend)
    expected = torch.nn.functional.softplus(raw.double()).clamp(max=1e7).float()
    torch.testing.assert_close(dt_out.flatten().cpu(), expected, rtol=1e-5, atol=1e-30)


def test_nan_at_a_masked_step_goes_nowhere(target):
    sample = samples.chunk_cumsum(mask=True)
    results = []
    for filler in (0.0, math.nan):
        sample.tensors["dt"].masked_fill_(sample.options["dt_mask"] == 0, filler)
        inputs = sample.inputs(target.device, torch.float32)
        results.append(with_gradients(sample.call(target, inputs), inputs))
    assert_identical(*results)


def test_huge_decay_keeps_gradients_finite_and_right(target):
    sample = samples.ssd(length=70, chunk_size=None, state=True)
    sample.tensors["dt_bias"].fill_(50)
    sample.tensors["A"].fill_(-100)
    sample.check(target)


def test_one_huge_step_does_not_blur_the_small_ones_after_it(target):
    sample = samples.ssd(batch=1, length=30, chunk_size=None)
    sample.tensors["dt_bias"].fill_(-7)
    sample.tensors["A"].fill_(-100)
    sample.tensors["dt"][:, 2:5] = 500
    sample.check(target)


@given(
    seeds, st.tuples(sizes(1, 3), sizes(1, 20), sizes(1, 2), sizes(1, 20), sizes(1, 20), flags, flags, flags), layouts
)
def test_selective_scan_of_any_shape(target, seed, arguments, layout):
    torch.manual_seed(seed)
    samples.selective_scan(*arguments).check(target, layout=layout)


def test_selective_scan_with_channels_before_time(target):
    sample = samples.VARIED["selective_scan-odd"]()
    inputs = sample.inputs(target.device, torch.float32)
    turned = inputs | {name: inputs[name].mT.contiguous().mT for name in ("x", "dt", "z")}
    assert_close(*(with_gradients(sample.call(target, each), inputs) for each in (turned, inputs)))


def test_selective_scan_with_huge_decays(target):
    sample = samples.selective_scan()
    sample.tensors["dt"][:, 2:5] = 500
    sample.tensors["A"][:, 1:] *= 1e6
    sample.check(target)


def test_selective_scan_keeps_a_nan_in_its_document_and_out_of_a_masked_step(target):
    sample, results = samples.selective_scan(length=21), []
    sample.options |= {
        "seq_idx": (torch.arange(21) // 7).expand(2, 21),
        "dt_mask": (torch.arange(21) != 3).expand(2, 21),
    }
    for filler in (0.0, math.nan):
        sample.tensors["dt"][:, 3] = sample.tensors["x"][:, 9] = sample.tensors["C"][:, 11] = filler
        inputs = sample.inputs(target.device, torch.float32)
        y, final, *gradients = with_gradients(sample.call(target, inputs), inputs)
        named = dict(zip(inputs, gradients, strict=True))
        per_token = y, *(named[name] for name in ("x", "dt", "B", "C", "z"))
        results.append(
            [final, named["state"], *(each[:, part] for each in per_token for part in (slice(7), slice(14, 21)))]
        )
    assert_identical(*results)


def test_selective_scan_of_a_long_row_is_that_of_its_pieces(target):
    """The backward kernels take 4096 tokens at a time."""
    inputs = samples.selective_scan(1, 4200, 1, 2, d_state=2).inputs(target.device, torch.float32)
    slow = inputs | {"A": inputs["A"] / 100}
    state, pieces = slow["state"], []
    for part in (slice(2100), slice(2100, None)):
        own = {name: slow[name][:, part] for name in samples.ACTIVATIONS}
        y, state = ops.selective_scan(**slow | own | {"state": state}, backend=target.backend)
        pieces.append(y)
    whole = ops.selective_scan(**slow, backend=target.backend)
    total, parts = (sum(each.sin().sum() for each in outputs) for outputs in (whole, (*pieces, state)))
    assert_close(
        *(torch.autograd.grad(each, [*inputs.values()], retain_graph=True) for each in (total, parts)), times=5
    )


def test_gradient_through_the_final_state_alone(target):
    sample = samples.ssd(state=True)
    inputs, exact = sample.inputs(target.device, torch.float32), sample.inputs("cpu", torch.float64)
    expected = with_gradients(sample.reference(**exact, **sample.options)[1], exact)
    assert_close(with_gradients(sample.call(target, inputs)[1], inputs), expected)


def test_linear_with_a_frozen_weight(target):
    x, weight = torch.randn(30, 16).to(target.device).requires_grad_(), torch.randn(32, 16).to(target.device)
    expected = with_gradients(torch.nn.functional.linear(x, weight), x)
    assert_close(with_gradients(ops.linear(x, weight, backend=target.backend), x), expected)
