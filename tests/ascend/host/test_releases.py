"""The decoder's ops with the stand-in as each older CANN."""

import pytest
import torch

from mamba2_npu import ops
from mamba2_npu.backends.ascend import checks
from tests.ascend.standin import launches
from tests.ascend.standin.releases import OLDER, as_release
from tests.ops.decoder.experts import ROUTERS, check_route

from .helpers import ASCEND


@pytest.fixture(autouse=True, params=OLDER)
def release(request):
    with as_release(request.param):
        yield


def test_the_stand_in_refuses_what_the_release_lacks():
    x = torch.ones(2, 2).bfloat16().npu()
    with pytest.raises((RuntimeError, TypeError)):
        torch.mm(x, x, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", [*ROUTERS.values(), {"tokens": 70, "scale": 0.5}], ids=[*ROUTERS, "a-prompt"])
def test_the_routers_are_right(case, dtype):
    check_route(ASCEND, dtype, "sliced", **case)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_a_decode_step_s_router_is_two_launches(sigmoid):
    x, weight = torch.randn(8, 96).bfloat16().npu(), torch.randn(64, 96).bfloat16().npu()
    with launches.recording() as log:
        ops.route(x, weight, 6, sigmoid=sigmoid)
    assert len(log) == 2


def test_the_routers_self_checks_pass():
    for check in (each for each in checks.CHECKS if each.startswith(("router", "chosen_softmax", "moe_gating"))):
        assert checks.disagreement(check, torch.device("npu", 0)) is None, check
