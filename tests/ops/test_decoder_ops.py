"""The decoder's ops against their fp64 oracles."""

import pytest
import torch

from tests.conftest import Target
from tests.ops.decoder import cases, experts

CASES = cases.FLOAT | cases.QUANTIZED


@pytest.mark.parametrize("name", CASES)
def test_values(target, name):
    CASES[name](target)


@pytest.mark.parametrize("threads", [1, 2, 3, 4, 7])
def test_experts_however_the_threads_share_them(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    for case in (experts.EXPERTS | experts.QUANTIZED_EXPERTS).values():
        experts.check_experts(Target("cpu", "cpu"), torch.float32, "contiguous", **case)
