"""Every kernel at real sizes, counted but not computed: balance, traffic, and offsets past 32 bits."""

import math
import mmap

import pytest
import torch

from mamba2_npu.backends.ascend.causal_conv import causal_conv_fwd
from mamba2_npu.backends.ascend.chunk_cumsum import chunk_cumsum_fwd
from mamba2_npu.backends.ascend.gated_norm import gated_norm_bwd
from mamba2_npu.backends.ascend.step import step
from tests.ascend import emulator

from .calls import Sizes, launcher_calls
from .compare import check
from .test_step import arguments as step_arguments

MAP_NORESERVE = 0x4000


def untouched(*shape, dtype):
    """Zeros that take address space but no memory until they are written."""
    size = math.prod(shape) * dtype.itemsize
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


@pytest.fixture
def big_chip(chip, monkeypatch):
    """Outputs take no memory either."""

    def new_empty(like, *shape, dtype=None):
        shape = shape[0] if isinstance(shape[0], tuple) else shape
        return untouched(*shape, dtype=dtype or like.dtype) if math.prod(shape) else torch.empty(shape)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    return chip


def count(name, sizes, **options):
    call = launcher_calls(sizes, torch.bfloat16, untouched)[name]
    with emulator.counting(compute=False, **options) as launches:
        call()
    return launches


def bytes_moved(core):
    return core.bytes_read + core.bytes_written


STREAMING = {"causal_conv_fwd": 2, "causal_conv_bwd": 3, "gated_norm_fwd": 3, "gated_norm_bwd": 5}


@pytest.mark.parametrize("cores", [40, 48])
@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("name", [*STREAMING, "gate_fwd", "gate_bwd", "chunk_cumsum_fwd", "chunk_cumsum_bwd", "step"])
def test_the_busiest_core_is_near_the_mean(big_chip, name, batch, cores):
    big_chip.cores = cores
    for launch in count(name, Sizes(batch, 2048, heads=16, headdim=64, d_state=128, groups=4)):
        if launch.kernel == "sum_parts":  # a few hundred numbers
            continue
        for work in ([core.vector_cycles for core in launch.cores], [*map(bytes_moved, launch.cores)]):
            assert max(work) <= 1.25 * sum(work) / cores, (launch.kernel, max(work) * cores / sum(work))


@pytest.mark.parametrize(("name", "tensors"), STREAMING.items())
def test_each_activation_moves_once(big_chip, name, tensors):
    (launch,) = count(name, Sizes(4, 2048, heads=16, headdim=64, d_state=128, groups=4))
    least = tensors * 4 * 2048 * (2048 if "conv" in name else 1024) * 2
    assert least <= sum(map(bytes_moved, launch.cores)) <= 1.01 * least


def test_a_step_is_two_launches_that_move_the_state_once(big_chip):
    launches = count("step", Sizes(8, 1, heads=16, headdim=64, d_state=128, groups=4))
    state_bytes = 2 * 8 * (16 * 64 * 128 + 3 * 2048) * 4
    assert len(launches) == 2
    assert sum(bytes_moved(core) for launch in launches for core in launch.cores) <= 1.06 * state_bytes


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        *((name, Sizes(4, 2**20, 64, 64, 16, 1)) for name in STREAMING),
        *((f"chunk_cumsum_{way}", Sizes(2, 2**22, 1024, 1, 1, 1)) for way in ("fwd", "bwd")),
        *((f"scan_{way}", Sizes(2**11, 2**16, 1, 64, 64, 1)) for way in ("fwd", "bwd")),
        *((f"fused_scan_{way}", Sizes(2**11, 2**16, 1, 64, 64, 1)) for way in ("fwd", "bwd")),
        *((f"selective_scan_{way}", Sizes(2**15, 2**12, 1, 64, 16, 1)) for way in ("fwd", "bwd")),
        *((f"cube_conv_{way}", Sizes(4, 2**20, 64, 64, 16, 1)) for way in ("fwd", "bwd")),
        ("step", Sizes(2**13, 1, 64, 64, 256, 1)),
    ],
)
def test_offsets_into_2_33_elements_do_not_wrap(big_chip, monkeypatch, name, sizes):
    big_chip.cores = 2048
    monkeypatch.setattr(torch, "bmm", lambda a, b: untouched(*a.shape[:2], b.shape[2], dtype=a.dtype))
    launches = count(name, sizes, last_block_only=True)
    assert max(launch.furthest for launch in launches) > 4 * 2**32 - 2**30


def far_apart(*shape):
    """Random values whose rows are 2^32 + 5 elements apart, which no 32-bit offset or copy stride can span."""
    rows, stride = math.prod(shape[:-1]), 2**32 + 5
    return untouched(rows, stride, dtype=torch.bfloat16)[:, : shape[-1]].normal_().view(shape)


def test_strides_past_32_bits(chip):
    chip.cores = 1
    check(chunk_cumsum_fwd, -torch.rand(5), far_apart(2, 2, 2, 5), torch.rand(5), None, 0.0, 1e7)
    check(causal_conv_fwd, far_apart(2, 3, 5), torch.randn(5, 4), None, None, None, None, True)
    check(gated_norm_bwd, far_apart(3, 6), far_apart(3, 6), far_apart(3, 6), torch.randn(6), 1e-5, 6, False)


def test_a_slot_past_2_32_elements(chip):
    near = step_arguments(batch=1, slots=[0])
    far, slot = list(near), 2**32 // near[3][0].numel() + 1
    for index in (2, 3):
        far[index] = untouched(slot + 1, *near[index].shape[1:], dtype=torch.float32)
        far[index][slot] = near[index][0]
    far[9] = torch.tensor([slot], dtype=torch.int32)
    assert torch.equal(step(*far), step(*near))
    assert torch.equal(far[2][slot], near[2][0]) and torch.equal(far[3][slot], near[3][0])
