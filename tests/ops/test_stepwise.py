"""The CPU's ops for a pass with drafts give each token the bits of a step of its own."""

import pytest
import torch

from mamba2_npu import ops
from mamba2_npu.backends import cpu, portable
from tests.closeness import assert_identical

from .decoder.stepwise import check_attention, check_steps

DTYPES = [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sizes", [{}, {"headdim": 64, "d_state": 128}, {"taps": 1, "d_state": 32}])
def test_the_convolution_and_the_scan(sizes, dtype):
    check_steps(cpu.step, cpu.step_varlen, [16, 2, 1, 5], dtype, **sizes)


def test_the_portable_convolution_and_scan():
    """One sequence, since torch's own ops may round by the batch."""
    check_steps(portable.step, portable.step_varlen, [5], torch.float32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("sharing", "head_dim"), [(1, 10), (3, 64), (16, 32)])
def test_attention_across_pages_and_spans(sharing, head_dim, dtype):
    check_attention(cpu.paged_attention, [4, 16, 0, 1, 7], [62, 505, 3, 0, 1020], dtype, sharing, head_dim)


def test_the_portable_attention():
    check_attention(portable.paged_attention, [4, 5, 0, 1], [62, 70, 3, 0], torch.float32)


@pytest.mark.parametrize("rank", [3, 32])
def test_lora(rank):
    x, down, up, base = (torch.randn(shape) for shape in ((24, 200), (rank, 200), (rank, 1100), (24, 1100)))
    alone = torch.cat([ops.lora(x[at : at + 1], down, up, base[at : at + 1]) for at in range(24)])
    for rows in (2, 5, 24):
        assert_identical(ops.lora(x[:rows], down, up, base[:rows]), alone[:rows])
