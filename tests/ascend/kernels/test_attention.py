"""The kernels of paged attention and RoPE, against fp64."""

import functools
import types

import pytest
import torch

from mamba2_npu.backends import portable
from mamba2_npu.backends.ascend.decoder import attention, rope
from mamba2_npu.backends.ascend.samples import RAGGED, Samples
from tests.closeness import assert_close, assert_identical
from tests.conftest import Target
from tests.ops.decoder import attention as oracle


@pytest.fixture
def check_attention(chip, monkeypatch):
    """The op's own check, with the launcher in the op's place."""

    def launcher(*tensors, block_tables, context_lens, cu_seqlens, scale, num_decodes, max_seqlen, backend):
        scale, longest = scale or tensors[0].shape[2] ** -0.5, max_seqlen or len(tensors[0])
        args = *tensors, block_tables, context_lens, cu_seqlens, scale, num_decodes, longest
        assert attention.takes(*args)
        return attention.paged_attention(*args)

    monkeypatch.setattr(oracle, "ops", types.SimpleNamespace(paged_attention=launcher))
    return functools.partial(oracle.check_attention, Target("cpu", "portable"), layout="contiguous")


DECODES = dict(lengths=[1, 1, 0, 1, 1], contexts=[0, 1030, 7, 512, 65], num_decodes=5)
CASES = {
    "decodes": dict(DECODES, sharing=19, groups=1, head_dim=16, page_size=64),
    "wide-heads": dict(lengths=[1, 3], contexts=[140, 126], num_decodes=1, sharing=1, head_dim=160, page_size=128),
    "most": dict(lengths=[1], contexts=[130], num_decodes=1, groups=1, sharing=64, head_dim=256, page_size=128),
    "widest-prompt": dict(lengths=[17], contexts=[0], groups=1, sharing=1, head_dim=256, page_size=128),
    # The first queries see nothing of their last span, and the second core has no rows of the tasks after long ones.
    "prompts": dict(
        lengths=[137, 1, 0, 20, 2], contexts=[500, 0, 3, 1020, 9], groups=1, sharing=1, head_dim=16, page_size=32
    ),
    "large-scores": dict(
        lengths=[1, 9], contexts=[600, 508], num_decodes=1, groups=1, head_dim=16, page_size=16, scale=30.0
    ),
    "spoilt-sequences": dict(
        lengths=[1, 1, 6, 5, 2], contexts=[4, 7, 0, 3, 1], num_decodes=2, spoilt=(0, 3), head_dim=32, page_size=16
    ),
}


@pytest.mark.parametrize(("cores", "dtype"), [(2, torch.float16), (40, torch.bfloat16)])
@pytest.mark.parametrize("case", CASES)
def test_attention(check_attention, chip, case, cores, dtype):
    chip.cores = cores
    check_attention(dtype, **CASES[case])


@pytest.mark.parametrize("run", [attention.paged_attention, portable.paged_attention])
@pytest.mark.parametrize("real", [0, 1])
def test_idle_rows_reach_no_page_and_give_zeros(chip, run, real):
    torch.set_deterministic_debug_mode("default")
    query, key, value = torch.randn(3, 4, 2, 16).half()
    key[real:] = value[real:] = torch.nan
    caches, tables = torch.randn(2, 1, 2, 16, 16).half(), torch.zeros(4, 1, dtype=torch.int32)
    expected, bounds = caches.clone(), torch.arange(5, dtype=torch.int32).clamp(max=real)
    expected[:, 0, :, :real] = torch.stack([key[:real], value[:real]]).transpose(1, 2)
    y = run(query, key, value, *caches, tables, tables[:, 0], bounds, 1.0, 4, 1)
    assert_identical([y, caches], [value.nan_to_num(0), expected])


def test_tables_and_lengths_that_are_out_of_range_reach_no_other_memory(chip):
    """The emulator refuses any access outside the tensors."""
    chip.cores = 2
    query, key, value = torch.randn(3, 2, 1, 16).half()
    caches, integers = torch.zeros(2, 2, 1, 16, 16).half(), functools.partial(torch.tensor, dtype=torch.int32)
    paging = integers([[-3], [99]]), integers([10**6, -5]), integers([0, 1, 77])
    assert attention.paged_attention(query, key, value, *caches, *paging, 1.0, 1, 1).isfinite().all()


@pytest.mark.parametrize(("heads", "taken"), [(252, True), (256, False)])
def test_a_tokens_queries_must_fit_the_pitch_of_a_cube_cores_load(heads, taken):
    query, key, cache = (torch.empty(shape).half() for shape in ((2, heads, 256), (2, 4, 256), (1, 4, 16, 256)))
    assert attention.takes(query, key, key, cache, cache, torch.zeros(1, 1, dtype=torch.int32)) == taken


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("heads", "head_dim", "pairs"), [(67, 8, 4), (2, 41, 19), (9, 512, 256)])
def test_rope(chip, dtype, heads, head_dim, pairs):
    chip.cores = 1
    x = Samples(RAGGED, dtype, torch.device("cpu")).activation(10, heads + 1, head_dim)
    positions = torch.tensor([0, 1, 2, 3, 355, 4096, 131071, 2**20, 10**7, 2**24], dtype=torch.int32)
    inv_freq = 1e4 ** -torch.linspace(0, 1, pairs)
    angles = (positions[:, None, None] * inv_freq).double()
    expected = portable.attention.rotate(x.double(), 1.2 * angles.cos(), 1.2 * angles.sin(), interleaved=False)
    turned = torch.cat(rope.rope(x[:, :-1], x[:, -1:], positions, inv_freq, 1.2, False), dim=1)
    assert_close(turned, expected, dtype)
    assert_identical(turned[..., 2 * pairs :], x[..., 2 * pairs :])
