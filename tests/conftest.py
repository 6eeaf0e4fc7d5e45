import os
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["MAMBA2_NPU_GEMM"] = "fixed"  # tests neither depend on the user's cache nor write to it


class Target(NamedTuple):
    device: str
    backend: str


def pytest_addoption(parser):
    parser.addoption(
        "--target",
        action="append",
        metavar="DEVICE:BACKEND",
        help="where the op and block tests run; by default cpu:portable, cpu:cpu, and cuda:portable if there is a GPU",
    )


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        default = ["cpu:portable", "cpu:cpu", *(["cuda:portable"] if torch.cuda.is_available() else [])]
        names = metafunc.config.getoption("target") or default
        metafunc.parametrize("target", [Target(*name.rsplit(":", 1)) for name in names], ids=names)


@pytest.fixture
def avx512_bf16(monkeypatch):
    """bitsandbytes' layers believe that the processor has these instructions."""
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
