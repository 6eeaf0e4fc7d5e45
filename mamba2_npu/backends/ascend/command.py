"""The work of `mamba2-npu build-ascend`."""

import os
from functools import partial

import torch

from . import build, machine, report, routing, self_check


def build_and_check(index: int, seconds: float, report_on: report.BlockClass | None) -> bool:
    """Build, check each kernel on the NPU of this index for at most `seconds`, and return whether all passed.

    report_on: go on to measure the kernels and such a block at a model's size.
    """
    say = partial(print, flush=True)
    current = build.current()
    if current.is_borrowed:  # its verdicts on ATB's operations must stay
        current = build.Build(current.machine)
    count = torch.get_device_module("npu").device_count()
    if not 0 <= index < count:
        raise ValueError(f"--device is {index}; expected 0 to {count - 1}")
    device = torch.device("npu", index)

    say(f"{current.machine}\nbuilding in {current.folder}")
    for mismatch in machine.mismatches():
        say(f"mismatch: {mismatch}")
    machine.check_launch_calls()
    # Ranks that start together take turns, so that none is timed beside another, and only the first does the work.
    with current.locked() as done_meanwhile:
        if not done_meanwhile:
            current.compile(jobs=os.cpu_count() or 1, progress=say)
            say(f"checking and timing on {device}")
            self_check.run(current, device, seconds, lambda name, why: say(f"{name}: {why or 'passed'}"))
    routing.forget()
    if (reason := routing.unavailable()) is not None:
        raise RuntimeError(reason)

    verdicts = routing.verdicts()
    passed = [name for name, why in verdicts.items() if why is None]
    say(f"{len(passed)} of {len(verdicts)} passed, and `auto` will use each where it beat torch")
    agrees = report_on is None or report.write(passed, report_on, device)
    return agrees and set(verdicts.values()) <= {None, machine.NO_ATB, build.OtherCube.REASON}
