"""Sends a script's uses of CUDA to the NPU or, without one, to the CPU."""

import os
from functools import cache
from importlib import import_module

import torch

from .cuda_on_cpu import patch_torch

MODES = ("redirect", "pretend", "off")
# Holds the mode, so that the script's child processes follow it.
MODE_VARIABLE = "MAMBA2_NPU_CUDA"


@cache
def redirect() -> str | None:
    """Patch torch as the environment asks. Returns the device that now stands for CUDA, if any does."""
    mode = os.environ.get(MODE_VARIABLE, "off")
    if mode not in MODES:
        raise ValueError(f"{MODE_VARIABLE} is {mode!r}; expected one of {', '.join(MODES)}")
    if mode == "off" or torch.cuda.is_available():
        return None
    if hasattr(torch, "npu") and torch.npu.is_available():
        import_module("torch_npu.contrib.transfer_to_npu")
        return "NPU"
    patch_torch(pretend=mode == "pretend")
    return "CPU"
