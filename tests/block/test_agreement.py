"""One right answer: whole, split, stepped, padded and packed runs agree with each other and with the recurrence."""

import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mamba2_npu.nn import mixer, reference
from tests.block.blocks import check_against_recurrence, make_block, make_input, make_state
from tests.closeness import assert_close, assert_identical, with_gradients
from tests.conftest import Target
from tests.ops.samples import random_documents

OPTIONS = [
    {},
    dict(ngroups=2),
    dict(d_ssm=16, bias=True),
    dict(D_has_hdim=True, conv_bias=False),
    dict(rmsnorm=False, d_conv=2),
    dict(norm_before_gate=True, ngroups=4, d_conv=1),
    dict(dt_limit=(0.05, 0.1), chunk_size=5),
    dict(d_model=96, headdim=32, d_state=17),
    dict(d_model=40, headdim=80, d_state=256),
    dict(expand=1.5, headdim=1),
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options_with_mask_packing_and_state(target, options):
    block = make_block(target, **options)
    mask, seq_idx = torch.rand(2, 21) < 0.7, random_documents(2, 21)
    check_against_recurrence(block, make_input(block, 2, 21), mask, seq_idx, make_state(block, 2))


@pytest.mark.parametrize("length", [1, 2, 32, 65, 150])
def test_lengths(target, length):
    block = make_block(target)
    check_against_recurrence(block, make_input(block, 1, length))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(target, dtype):
    block = make_block(target, dtype=dtype)
    # Five ops in a row each round to the dtype.
    check_against_recurrence(block, make_input(block, 2, 40), state=make_state(block, 2), times=2)


@pytest.mark.slow
def test_gradcheck_in_fp64():
    block = make_block(Target("cpu", "auto"), 4, torch.float64, headdim=4, d_state=2, chunk_size=2)
    mask, seq_idx = torch.tensor([[1, 0, 1, 1, 1]]), torch.tensor([[0, 0, 0, 1, 1]])

    def run(x, conv, ssm, *_):
        y, state = block(x, mask, seq_idx, state=(conv, ssm))
        return y, *state

    assert torch.autograd.gradcheck(run, (make_input(block, 1, 5), *make_state(block, 1), *block.parameters()))


@given(st.integers(0, 1000), st.lists(st.integers(0, 70), max_size=4), st.booleans())
def test_any_split_gives_the_whole_run(target, seed, cuts, masked):
    torch.manual_seed(seed)
    block = make_block(target, bias=True)
    x, first = make_input(block, 2, 70), make_state(block, 2)
    mask = (torch.rand(2, 70) < (0.6 if masked else 2)).to(target.device)
    inputs = [x, *first, *block.parameters()]
    pieces, state = [], first
    for start, end in pairwise([0, *sorted(cuts), 70]):
        y, state = block(x[:, start:end], mask[:, start:end] if masked else None, state=state)
        pieces.append(y)
    assert_close(
        with_gradients((torch.cat(pieces, 1), state), inputs), with_gradients(block(x, mask, state=first), inputs)
    )


@given(st.integers(0, 1000), st.lists(st.integers(0, 12), max_size=6), st.booleans())
def test_a_packed_row_may_be_split_anywhere(target, seed, cuts, masked):
    torch.manual_seed(seed)
    block = make_block(target, bias=True)
    x, state = make_input(block, 3, 12), block.init_state(3)
    mask, seq_idx = torch.rand(3, 12) < (0.6 if masked else 2), torch.randint(-1, 1, (3, 6)).repeat_interleave(2, 1)
    expected, outputs = reference.forward(block, x, mask, seq_idx, state), []
    for start, end in pairwise([0, *sorted(cuts), 12]):
        y, state = block(*(each[:, start:end].to(x.device) for each in (x, mask, seq_idx)), state=state)
        outputs.append(y)
    assert_close((torch.cat(outputs, 1), *state), (expected[0], *expected[1]))
    assert_identical(state.seq_idx, expected[1].seq_idx)


def test_a_state_keeps_its_document_until_it_is_unpacked(target, tmp_path):
    block = make_block(target)
    x, ids = make_input(block, 1, 9).detach(), torch.tensor([[7] * 6 + [8] * 3]).to(target.device)
    _, state = block(x[:, :4], seq_idx=ids[:, :4], state=block.init_state(1))
    torch.save(block(x[:, 4:5], state=state)[1].to("cpu"), tmp_path / "state")
    state = torch.load(tmp_path / "state").to(target.device).detach().clone()
    block.step(x[:, 5], state)
    assert_close(block(x[:, 6:], seq_idx=ids[:, 6:], state=state)[0], block(x[:, 6:]))
    conv, ssm = state
    assert_close(block(x[:, 6:], seq_idx=ids[:, 6:], state=(conv, ssm))[0], block(x)[:, 6:])


@given(st.integers(0, 1000), st.lists(st.integers(0, 40), min_size=1, max_size=4).filter(sum))
def test_packed_documents_are_as_if_alone(target, seed, lengths):
    torch.manual_seed(seed)
    block = make_block(target)
    x = make_input(block, 1, sum(lengths))
    inputs = [x, *block.parameters()]
    alone = with_gradients(torch.cat([block(document) for document in x.split(lengths, 1)], 1), inputs)
    bounds = torch.tensor([0, *lengths]).cumsum(0).to(target.device)
    seq_idx = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None].to(target.device)
    assert_close(with_gradients(block(x, cu_seqlens=bounds), inputs), alone)
    assert_close(with_gradients(block(x, seq_idx=seq_idx), inputs), alone)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_steps_give_the_whole_run(target, options):
    block = make_block(target, **options)
    x = make_input(block, 2, 9)
    expected = reference.forward(block, x)
    y, state = block(x[:, :3], state=block.init_state(2))
    state = state.detach()
    steps = [block.step(token, state) for token in x[:, 3:].unbind(1)]
    assert_close((torch.cat([y, torch.stack(steps, 1)], 1), state), expected)


def test_an_idle_row_leaves_its_state_alone(target):
    block = make_block(target)
    x, before = make_input(block, 2, 1), make_state(block, 3).detach()
    state = before.clone()
    y = block.step(x[:, 0], state, torch.tensor([-1, 2]).to(target.device))
    expected, after = block(x[1:], state=[t[2:] for t in before])
    assert_close([y[1:], [t[2:] for t in state]], [expected[:, 0], after])
    assert_identical([t[:2] for t in state], [t[:2] for t in before])


@pytest.mark.parametrize(
    "rows", [[[0, 0, 1, 1, 1], [1, 1, 1, 0, 0]], [[0] * 5, [0, 1, 0, 0, 1]]], ids=["sides", "holes"]
)
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64, torch.float32], ids=str)
def test_padding_is_skipped_with_a_bias_too(target, rows, mask_dtype):
    block = make_block(target, bias=True)
    seq_idx = torch.tensor(rows) * 5 - 1  # the padding's own id must not start a document
    check_against_recurrence(
        block, make_input(block, 2, 5), torch.tensor(rows, dtype=mask_dtype), seq_idx, make_state(block, 2)
    )


def test_the_state_passed_in_is_unchanged(target):
    block = make_block(target)
    state = make_state(block, 2).detach()
    before = state.clone()
    with torch.no_grad():
        for length in (0, 1, 5):
            _, after = block(make_input(block, 2, length), state=state)
            block.step(make_input(block, 2, 1)[:, 0], after)
    assert_identical(state, before)


def test_views_are_as_their_copies(target):
    block = make_block(target)
    base = torch.randn(16, 40, 4).to(target.device)
    for x in (base.permute(2, 1, 0), base.permute(2, 1, 0)[1:, ::3], base[:, :1, :1].permute(2, 1, 0).expand(2, 7, 16)):
        assert_close(block(x), block(x.contiguous()))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_poison_stays_in_its_row_or_masked_position(target, poison):
    block = make_block(target, bias=True)
    x, mask = make_input(block, 3, 40), (torch.rand(3, 40) < 0.7).to(target.device)
    inputs = [x, *block.parameters()]
    clean = with_gradients(block(x, mask, state=block.init_state(3)), inputs)
    with torch.no_grad():
        x.masked_fill_(~mask[..., None], poison)
    assert_identical(with_gradients(block(x, mask, state=block.init_state(3)), inputs), clean)
    with torch.no_grad():
        x[1] = poison
    y, state = block(x, mask, state=block.init_state(3))
    assert_identical([t[::2] for t in (y, *state)], [t[::2] for t in clean[:3]])


def test_huge_decay(target):
    block = make_block(target)
    with torch.no_grad():
        block.dt_bias.fill_(50)
        block.A_log.fill_(math.log(100))
    check_against_recurrence(block, make_input(block, 1, 70))


@pytest.mark.parametrize("backend", ["portable", "cpu"])
@pytest.mark.slow
def test_bf16_state_does_not_drift_over_thousands_of_steps(backend):
    block = make_block(
        Target("cpu", backend), dtype=torch.bfloat16, A_init_range=(0.01, 0.02), dt_min=1e-3, dt_max=2e-3
    )
    x, state = make_input(block, 1, 2000).detach(), block.init_state(1)
    for token in x.unbind(1):
        block.step(token, state)
    assert state.ssm.dtype == state.conv.dtype == torch.float32
    # A bf16 state would not decay at all, at 0.99998 a step, and would lose most of each new term.
    assert_close(state.ssm, block(x, state=block.init_state(1))[1].ssm, torch.float16, floor=0)


@pytest.mark.parametrize(("batch", "length"), [(0, 4), (2, 0)])
def test_empty_input(target, batch, length):
    block = make_block(target)
    x, state = make_input(block, batch, length), make_state(block, batch)
    y, after = block(x, state=state)
    assert y.shape == x.shape
    assert_identical(after, state)
    y.sum().backward()
    assert not block.in_proj.weight.grad.any()


def test_long_input_taken_in_segments(target, monkeypatch):
    monkeypatch.setattr(mixer, "segment_length", lambda *_: 4)
    block = make_block(target, bias=True)
    mask, seq_idx = torch.rand(3, 22) < 0.8, torch.arange(22) // torch.tensor([[4], [5], [30]])
    check_against_recurrence(block, make_input(block, 3, 22), None, seq_idx)
    check_against_recurrence(block, make_input(block, 3, 22), mask, seq_idx, make_state(block, 3))


@torch.no_grad()
def test_a_scan_output_beyond_fp16_s_range_is_normalised(target):
    block = make_block(target, dtype=torch.float16, d_state=64)
    block.A_log.fill_(-7), block.dt_bias.fill_(20), block.conv1d.bias.fill_(3)
    x = make_input(block, 1, 1).expand(1, 30, 16)
    expected, last = reference.forward(block, x)
    assert last.ssm.sum(-1).max() > 65504
    y, state = block(x[:, :-1], state=block.init_state(1))
    assert_close([y, block.step(x[:, -1], state)], [expected[:, :-1], expected[:, -1]], torch.float16, times=2)
