"""Runs the checks on the device, in child processes: a bad kernel can hang, crash, or break the NPU's queue."""

import faulthandler
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from . import checks
from .build import Build, CompileError, cache_folder
from .machine import NO_ATB
from .timing import Timing

START_SECONDS = 300  # for a child to import torch_npu and open the device


def _check_here(results: Path, device: torch.device, seconds: float, names: list[str]) -> None:
    """Appends a line to `results` once the device is open, and then each check's failure or timings."""
    faulthandler.dump_traceback_later(START_SECONDS, exit=True)
    npu = torch.get_device_module(device)
    npu.set_device(device)
    npu.synchronize()
    with results.open("a", buffering=1) as lines:
        print("started", file=lines)
        for name in names:
            faulthandler.dump_traceback_later(seconds, exit=True)
            try:
                failure = checks.disagreement(name, device)
                faulthandler.dump_traceback_later(seconds, exit=True)  # timing gets its own allowance
                print(json.dumps(failure or checks.timings(name, device)), file=lines)
            except CompileError as error:
                print(json.dumps(str(error)), file=lines)
            except Exception as error:
                print(json.dumps(" ".join(str(error).split()) or repr(error)), file=lines)
                return  # torch_npu's queue takes no more work after a failure


def _check_in_child(names: list[str], device: torch.device, seconds: float, log: Path) -> list[str | list[Timing]]:
    """For one or more of the first `names`, why it failed or else its timings."""
    with tempfile.NamedTemporaryFile("r") as results, log.open("a") as output:
        program = f"import {__name__} as child; child.main()"
        command = [sys.executable, "-c", program, results.name, str(device), str(seconds), *names]
        # From beside this package, so that the child imports this very copy, whatever the user's folder holds.
        folder, variables = Path(__file__).parents[3], os.environ | {"MAMBA2_NPU_CACHE": str(cache_folder())}
        status = subprocess.run(command, stdout=output, stderr=output, cwd=folder, env=variables).returncode
        lines = results.read().splitlines()
    if not lines:
        raise RuntimeError(f"the self-check could not open {device}; see {log}")
    # A child that stopped after some checks is followed by a new one, where the next check has only itself to blame.
    return [json.loads(line) for line in lines[1:]] or [
        f"crashed, or ran for more than {seconds:g} s (exit status {status}); see {log}"
    ]


def run(build: Build, device: torch.device, seconds: float, progress: Callable[[str, str | None], None]) -> None:
    """Check and time everything, each for at most `seconds`, and save the verdicts that `auto` goes by."""
    log = build.folder / "self-check.log"
    log.unlink(missing_ok=True)
    verdicts: dict[str, str | None] = {}
    timings: dict[str, list[Timing]] = {}
    absent = [name for name in checks.CHECKS if name.startswith("atb_") and build.machine.atb is None]
    while remaining := [name for name in checks.CHECKS if name not in verdicts and name not in absent]:
        for name, outcome in zip(remaining, _check_in_child(remaining, device, seconds, log), strict=False):
            verdicts[name], timings[name] = (outcome, []) if isinstance(outcome, str) else (None, outcome)
            progress(name, verdicts[name])
    for name in absent:
        verdicts[name] = NO_ATB
        progress(name, NO_ATB)
    build.save_verdicts(verdicts, timings)


def main() -> None:
    """A child's program. Its arguments are RESULTS DEVICE SECONDS CHECK..."""
    _check_here(Path(sys.argv[1]), torch.device(sys.argv[2]), float(sys.argv[3]), sys.argv[4:])
