"""Build the Ascend kernels for this chip and CANN, and check each against the portable op on the device.

`auto` then uses those that passed, at the sizes where they beat torch. Exits with 1 if any failed.
"""

import argparse

from ..utils.model_libraries import require_model_libraries


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=int, default=0, metavar="INDEX", help="the NPU to check on (default: 0)")
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="for each check (default: 300)")
    parser.add_argument("--report", action="store_true", help="go on to measure error and speed, also of small hybrids")


def run(args: argparse.Namespace) -> int:
    import torch

    from .. import backends
    from ..nn.block import Mamba2Block

    if args.report:  # only that runs models
        require_model_libraries()
        from . import model_report

    if not 0 < args.timeout < 1e6:
        raise ValueError(f"--timeout is {args.timeout:g}; expected a positive number of seconds, below a million")
    passed = backends.load("ascend").build_and_check(args.device, args.timeout, Mamba2Block if args.report else None)
    if args.report:
        passed &= model_report.write(torch.device("npu", args.device))
    return 0 if passed else 1
