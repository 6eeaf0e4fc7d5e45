"""Scripts that ask for CUDA, on a machine without it. Each runs in a process of its own, since torch gets patched."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mamba2_npu

SCRIPT = Path(__file__).with_name("cuda_script.py")


def run(*arguments):
    path = os.pathsep.join(filter(None, [str(SCRIPT.parents[2]), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "mamba2_npu.compat", "--force", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_script_and_its_child_run_on_the_cpu_and_it_is_said_once():
    done = run(SCRIPT, "everything")
    assert done.stdout.splitlines() == ["cpu False"] * 2, done.stderr
    assert done.stderr.count("the CPU takes its place") == 1


@pytest.mark.slow
def test_the_script_can_be_told_that_there_is_a_gpu():
    done = run("--cuda", "pretend", SCRIPT)
    assert done.stdout.splitlines() == ["cpu True"], done.stderr


@pytest.mark.slow
def test_the_flag_turns_it_off():
    done = run("--cuda", "off", SCRIPT)
    assert done.returncode and "torch.cuda.set_device(0)" in done.stderr and "takes its place" not in done.stderr


def test_install_patches_nothing_in_torch():
    owners = torch, torch.Tensor, torch.cuda, torch.nn.Module, torch.autocast, torch.GradScaler
    before = [dict(vars(owner)) for owner in owners]
    mamba2_npu.compat.install(force=True)
    mamba2_npu.compat.uninstall()
    for owner, attributes in zip(owners, before, strict=True):
        assert all(vars(owner)[name] is value for name, value in attributes.items())
