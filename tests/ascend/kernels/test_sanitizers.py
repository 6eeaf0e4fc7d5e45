"""Runs the kernels' tests again with the kernels and the emulator built under AddressSanitizer and UBSan."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ascend.emulator.build import ROOT, sanitizer_environment

HERE = Path(__file__).parent
KERNEL_TESTS = [
    "test_chunk_cumsum.py",
    "test_causal_conv.py",
    "test_choice.py",
    "test_dense.py",
    "test_cube_conv.py::test_shapes",
    "test_gated_norm.py",
    "test_scan.py",
    "test_selective_scan.py",
    "test_step.py",
    "test_sum_parts.py",
    "test_varlen.py",
    *(
        f"test_fused_scan.py::test_{name}"
        for name in ("dtypes_and_state_sizes", "groups_and_cores", "against_the_recurrence")
    ),
]


def sanitized_python(*args):
    environment = {**os.environ, **sanitizer_environment()}
    return subprocess.run([sys.executable, *args], cwd=ROOT, env=environment, capture_output=True, text=True)


def test_every_kernel_is_clean():
    # A report ends the process, so pytest must not hold on to the output.
    result = sanitized_python("-m", "pytest", "-xq", "--capture=no", *(HERE / name for name in KERNEL_TESTS))
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(("index", "report"), [(4, "stack-buffer-overflow"), (2**16, "signed integer overflow")])
def test_the_sanitizers_are_on(index, report):
    script = f"""
import pathlib, struct
from tests.ascend import emulator
emulator.run(pathlib.Path({str(HERE / "faulty_kernels.cpp")!r}), "scalar_code", 1, [], struct.pack("q", {index}))
"""
    result = sanitized_python("-c", script)
    assert result.returncode != 0 and report in result.stderr
