"""Show versions, devices, and which back ends can run and why."""

import argparse
import platform

from ..utils.ascend_releases import torch_mismatch
from ..utils.resources import installed_version


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no options."""


def run(args: argparse.Namespace) -> None:
    for package in ("mamba2-npu", "torch", "transformers", "torch-npu"):
        print(f"{package}: {installed_version(package)}")
    print(f"python: {platform.python_version()} on {platform.system()} {platform.machine()}")
    try:
        import torch
    except (
        ImportError,
        RuntimeError,
    ) as error:  # torch loads torch_npu, which fails on the wrong torch or without CANN
        versions = installed_version("torch"), installed_version("torch-npu")
        if "not installed" in versions:
            raise
        advice = (
            torch_mismatch(*versions) or "source CANN's set_env.sh, and check that torch_npu is listed for that CANN"
        )
        raise RuntimeError(f"torch does not load ({error}): {advice}") from error

    from .. import backends

    print(f"accelerator: {torch.accelerator.current_accelerator(check_available=True) or 'none'}")
    print(f"threads: {torch.get_num_threads()}")
    print(f"default back end: {backends.checked_name(None)}")
    for name in ("portable", *backends.NATIVE_FOR_DEVICE.values()):
        backend = backends.load(name)
        reason = backend.unavailable()
        print(
            f"{name} back end: " + ("available" if reason is None else f"unavailable, so auto uses portable: {reason}")
        )
        for line in backend.describe():
            print(f"  {line}")
