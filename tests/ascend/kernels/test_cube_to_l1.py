"""A product that goes from L0C to L1 is rounded, and is checked like any other write."""

import struct
from pathlib import Path

import pytest
import torch

from tests.ascend import emulator

SOURCE = Path(__file__).with_name("chained_kernel.cpp")


def chain(a, b, mistake=0):
    y = torch.empty_like(a)
    emulator.run(SOURCE, "chain", 1, [a, b, y], struct.pack("q", mistake))
    return y


def test_it_is_rounded_and_is_no_traffic():
    a, b = torch.randint(-20, 21, (2, 64, 64)).float()  # whose sums are exact in fp32, in any order
    with emulator.counting() as launches:
        y = chain(a.bfloat16(), b.bfloat16())
    assert torch.equal(y, ((a @ b).bfloat16().float() @ b).bfloat16()) and not torch.equal(y, (a @ b @ b).bfloat16())
    assert launches[0].cores[emulator.CUBE_CORE].bytes_written == y.nbytes


@pytest.mark.parametrize(("mistake", "fault"), [(1, "unordered pipes"), (2, "buffer overflow"), (3, "quantPre")])
def test_a_mistake_is_refused(mistake, fault):
    with pytest.raises(emulator.Fault, match=fault):
        chain(*torch.ones(2, 64, 64, dtype=torch.bfloat16), mistake)
