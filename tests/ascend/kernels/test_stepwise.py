"""The kernels for a pass with drafts give each token the bits of a step of its own."""

import pytest
import torch

from mamba2_npu.backends.ascend.decoder.attention import paged_attention
from mamba2_npu.backends.ascend.step import step
from tests.ops.decoder.stepwise import check_attention, check_steps


@pytest.mark.parametrize(("cores", "dtype"), [(1, torch.float32), (40, torch.bfloat16)])
@pytest.mark.parametrize("sizes", [{}, {"heads": 2, "headdim": 64, "d_state": 128}, {"taps": 1, "d_state": 32}])
def test_the_convolution_and_the_scan(chip, sizes, cores, dtype):
    chip.cores = cores
    check_steps(step, step, [16, 2, 1, 5], dtype, **sizes)


@pytest.mark.parametrize(("cores", "dtype"), [(2, torch.float16), (40, torch.bfloat16)])
def test_attention_across_pages_and_spans(chip, cores, dtype):
    chip.cores = cores
    check_attention(paged_attention, [4, 0, 5, 1], [62, 3, 510, 0], dtype)
