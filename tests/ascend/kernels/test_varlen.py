"""The kernels that advance the slots of a state in place, against the portable ops in fp64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mamba2_npu.backends.ascend.decoder.varlen import OFFERS
from mamba2_npu.backends.ascend.padding import Chunks
from mamba2_npu.backends.ascend.sequences import Sequences
from mamba2_npu.ops import varlen_padded
from tests.ops.decoder.tensors import boundaries, integers
from tests.ops.decoder.varlen import in_pages

from .compare import DTYPES, assert_near, column_slice, in_fp64

pytestmark = pytest.mark.usefixtures("chip")
(CONV,), (RECURRENCE, FUSED, STAGED) = OFFERS["causal_conv_varlen"], OFFERS["ssd_varlen"]
PADDING = 2


def prompts(lengths, slots, fresh=()):
    has_state = integers([s not in fresh for s in range(len(slots))])
    return sum(lengths) + PADDING, (boundaries(lengths), integers(slots), has_state, None, 0, 0, max(lengths))


def drafts(room):
    """The second is idle, and the third has an idle slot for its second token."""
    slots = torch.arange(1, 4 * room + 1, dtype=torch.int32).view(4, room)
    slots[1], slots[2, 1] = 0, 0
    lengths = [room, 2, room - 1, 1]
    return sum(lengths) + PADDING, (boundaries(lengths), slots, None, integers([2, 1, 1, room]), 0, 0, room)


DECODES = 4, (None, integers([[3, 9], [0, 9], [-1, 9], [1, 9]])[:, 0], None, None, 0, 0, 1)


def conv_arguments(batch, width=21, taps=4, room=1, dtype=torch.float32):
    tokens, (cu_seqlens, slots, *others) = batch
    state = torch.randn(4 * room + 4, taps - 2 + room, width).to(dtype)
    operands = column_slice(tokens, width, dtype=dtype), state, torch.randn(width, taps) / 2, torch.randn(width), True
    return [*operands, cu_seqlens, slots if slots.dim() == 1 else slots[:, 0], *others]


def scan_arguments(batch, heads=4, headdim=9, groups=2, d_state=17, room=1, dtype=torch.float32):
    tokens, sequences = batch
    x = column_slice(tokens, heads * headdim, dtype=dtype).unflatten(1, (heads, headdim))
    B, C = (column_slice(tokens, groups * d_state, dtype=dtype).unflatten(1, (groups, d_state)) for _ in "BC")
    state, dt = torch.randn(4 * room + 4, heads, headdim, d_state).to(dtype), column_slice(tokens, heads, dtype=dtype)
    return [
        x,
        state,
        dt,
        -torch.rand(heads) / 4,
        B,
        C,
        torch.randn(heads),
        torch.randn(heads) - 2,
        0.0,
        1e7,
        *sequences,
    ]


def check(offer, args, tolerance=None):
    """The null block holds NaN, and so do the gaps between the slots."""
    args[1][0] = torch.nan
    exact = in_fp64(args)
    expected = (varlen_padded.causal_conv_varlen if offer is CONV else varlen_padded.ssd_varlen)(*exact, "portable")
    args[1], gaps = in_pages(args[1], "cpu")
    for actual, wanted in ((offer.run(*args), expected), (args[1], exact[1])):
        if tolerance is None:
            assert_near(actual, wanted)
        else:
            scale = wanted.nan_to_num().abs().max().item()
            torch.testing.assert_close(actual.double(), wanted, rtol=0, atol=tolerance * scale, equal_nan=True)
    assert all(gap.isnan().all() for gap in gaps)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("taps", "d_state"), [(4, 128), (3, 17)])
def test_decodes(dtype, taps, d_state):
    check(CONV, conv_arguments(DECODES, taps=taps, dtype=dtype))
    check(RECURRENCE, scan_arguments(DECODES, d_state=d_state, dtype=dtype))


@pytest.mark.parametrize(("room", "cores", "dtype"), [(3, 40, torch.bfloat16), (16, 1, torch.float32)])
def test_drafts(chip, room, cores, dtype):
    """With 16 tokens, these sizes take the most of the unified buffer."""
    chip.cores = cores
    for taps in (1, 4):
        check(CONV, conv_arguments(drafts(room), 512, taps, room, dtype))
    check(RECURRENCE, scan_arguments(drafts(room), 2, 40, 1, 256, room, dtype))


@given(st.lists(st.integers(0, 40), min_size=4, max_size=4), st.sampled_from([1, 4, 20]), st.sampled_from([1, 3, 40]))
def test_the_convolution_of_any_prompts(chip, lengths, taps, cores):
    torch.manual_seed(0)
    chip.cores = cores
    check(CONV, conv_arguments(prompts(lengths, [3, 0, 1, 5], fresh=(2,)), 256, taps))


def test_short_prompts_are_one_launch():
    args = scan_arguments(prompts([16, 3, 0, 1, 5], [3, 0, 2, 1, 5], fresh=(2, 4)), dtype=torch.bfloat16)
    assert RECURRENCE.takes(*args)
    check(RECURRENCE, args)
    assert not RECURRENCE.takes(*scan_arguments(prompts([17], [1])))


@pytest.mark.parametrize(
    ("offer", "sizes", "dtype", "cores"),
    [
        (STAGED, (2, 9, 1, 17), torch.float32, 3),
        (FUSED, (1, 32, 1, 64), torch.bfloat16, 40),
        (FUSED, (2, 80, 1, 128), torch.float16, 2),
    ],
)
def test_the_scan_of_prompts(chip, offer, sizes, dtype, cores):
    """One prompt ends with its chunk, one is idle, one is empty and new, and the last has a spare chunk."""
    chip.cores = cores
    args = scan_arguments(prompts([128, 3, 0, 1, 300, 127], [3, 0, 2, 1, 5, 7], fresh=(2, 4)), *sizes, dtype=dtype)
    assert offer.takes(*args)
    check(offer, args, {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}[dtype])


@pytest.mark.parametrize(("width", "cores"), [(3, 1), (50, 40), (4200, 3)])
def test_sequences_are_cut_into_chunks_and_put_back_without_touching_any_other(chip, width, cores):
    """The second is idle, the third empty, and the last says that it goes past the end."""
    chip.cores = cores
    bounds, slots = integers([0, 5, 7, 7, 8, 99]), integers([2, -1, 1, 3, 0])
    chunks = Chunks(Sequences(torch.empty(4, 1), 10, bounds, slots, idle_slot=3, longest=6), 4)
    flat = column_slice(10, width, dtype=torch.bfloat16)
    flat[5:8] = torch.nan
    expected = flat.new_zeros(1, 24, width)
    expected[0, :5], expected[0, 20:22] = flat[:5], flat[8:]
    assert torch.equal(chunks.take(flat), expected)
    assert torch.equal(chunks.mask(), (expected[..., 0] != 0) * 1.0)
    assert torch.equal(chunks.put(expected), flat.nan_to_num(0))


def test_a_long_prompt_does_not_lengthen_the_short_ones():
    lengths = [4000, *[20] * 200]
    sequences = Sequences(torch.empty(1, 1), sum(lengths), boundaries(lengths), None)
    assert Chunks(sequences, 128).rows <= sum(lengths) + 128 * len(lengths)
