"""The emulator accepts a correct kernel, counts its work, and refuses each kind of mistake."""

import re
import struct
from pathlib import Path

import pytest
import torch

from tests.ascend import emulator
from tests.ascend.emulator.build import build_kernel


def mistakes_in(source):
    """{name: the words of its refusal}"""
    return dict(re.findall(r"^  k(\w+), +// (.+)$", source.read_text(), re.MULTILINE))


SOURCE = Path(__file__).with_name("faulty_kernels.cpp")
MISTAKES = mistakes_in(SOURCE)


def twice(mistake=0, blocks=2):
    x, y = torch.randn(128), torch.zeros(128)
    emulator.run(SOURCE, "twice", blocks, [x, y], struct.pack("q", mistake))
    return x, y


def test_a_correct_kernel_runs_and_is_counted():
    with emulator.counting() as launches:
        x, y = twice()
    assert torch.equal(y, 2 * x)
    core = emulator.CoreCounts(256, 256, copies=2, vector_cycles=2, vector_instructions=2, scalar_accesses=0)
    assert [(launch.kernel, launch.cores) for launch in launches] == [("twice", [core, core])]


def test_counting_alone_gives_the_same_counts_and_writes_nothing():
    with emulator.counting() as computed:
        twice()
    with emulator.counting(compute=False) as counted:
        _, y = twice()
    assert [launch.cores for launch in counted] == [launch.cores for launch in computed] and not y.any()


@pytest.mark.parametrize(("number", "name"), list(enumerate(MISTAKES, start=1)), ids=list(MISTAKES))
def test_a_mistake_is_refused_and_leaves_nothing_behind(number, name):
    with pytest.raises(emulator.Fault, match=MISTAKES[name]):
        twice(number)
    x, y = twice()
    assert torch.equal(y, 2 * x)


def test_brcb_takes_16_bit_values_and_passes_on_which_are_uninitialised():
    x, y = torch.arange(1, 17, dtype=torch.float16), torch.zeros(16, 16, dtype=torch.float16)
    emulator.run(SOURCE, "spread_halves", 1, [x, y], struct.pack("I", 16))
    assert torch.equal(y, x[:, None].expand(16, 16))
    with pytest.raises(emulator.Fault, match="uninitialised data reaches global memory"):
        emulator.run(SOURCE, "spread_halves", 1, [x, y], struct.pack("I", 15))


def test_a_bad_launch_is_refused():
    with pytest.raises(emulator.Fault, match="block count"):
        twice(blocks=0)
    with pytest.raises(emulator.Fault, match="size of the kernel's parameters"):
        emulator.run(SOURCE, "twice", 1, [torch.zeros(64), torch.zeros(64)], bytes(16))
    x, y = twice()
    assert torch.equal(y, 2 * x)


def test_fp64_does_not_compile(tmp_path):
    source = tmp_path / "fp64.cpp"
    source.write_text('#include "kernel_operator.h"\ndouble scale;\nfloat halved(float x) { return x * 0.5; }\n')
    with pytest.raises(RuntimeError, match='poisoned "double"'):
        build_kernel(source)


def test_new_tensors_hold_nan_so_that_unwritten_outputs_show(chip):
    assert torch.ones(1).new_empty(5).isnan().all()
