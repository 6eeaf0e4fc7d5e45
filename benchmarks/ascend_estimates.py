"""An ESTIMATE of each launch's time on an Ascend 910B3, by the model in ascend_model.py. Nothing is timed.

    tests/ascend/simulate -m benchmarks.ascend_estimates [--dtype bf16] [--batch 1 ...]
    tests/ascend/simulate -m benchmarks.ascend_estimates --save

`--save` rewrites the estimates that `mamba2-npu build-ascend --report` prints beside a device's times.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Sequence

import torch

from mamba2_npu.backends.ascend import checks, routing
from mamba2_npu.backends.ascend import report as ascend_report
from mamba2_npu.backends.ascend.samples import Samples

from . import ascend_peer, ascend_scalar
from .ascend_workloads import (
    DTYPES,
    Cost,
    Shape,
    Work,
    count,
    count_block,
    count_decode,
    count_scan,
    count_selective_scan,
    microseconds,
    print_table,
    staged_scan,
    traffic,
)


def instructions_per_operation(costs: Sequence[Cost]) -> float:
    """The scalar unit's, for each vector instruction, copy or product of our kernels among `costs`."""
    runs = [cost.kernel for cost in costs if cost.kernel]
    return sum(sum(run.instructions) for run in runs) / sum(
        core.operations for run in runs for core in run.launch.cores
    )


def print_launches(title: str, costs: Sequence[Cost]) -> None:
    by_name = defaultdict(list)
    for cost in costs:
        by_name[cost.name if cost.kernel or cost.flops else "torch's other ops"].append(cost)
    rows: list[list[object]] = []
    for name, group in by_name.items():
        longest = max(group, key=lambda cost: cost.estimate.microseconds)
        row = [name, len(group), f"{traffic(group) / 1e6:.1f}", f"{microseconds(group):.0f}", longest.estimate.bound_by]
        if longest.kernel is None:
            rows.append([*row, "", ""])
        else:
            code = ascend_scalar.code_bytes(longest.kernel.source)[name]
            rows.append([*row, f"{instructions_per_operation(group):.0f}", f"{code / 1024:.0f}"])
    total = [len(costs), f"{traffic(costs) / 1e6:.1f}", f"{microseconds(costs):.0f}"]
    rows.append(["all", *total, "", f"{instructions_per_operation(costs):.0f}", ""])
    header = [title, "launches", "MB copied", "estimate, us", "busiest unit", "instructions per op", "code, KiB"]
    print_table(header, rows)


def print_scans(shape: Shape, dtype: torch.dtype) -> None:
    ways = {backend: count_scan(shape, dtype, backend) for backend in ("portable", "ascend")}
    with staged_scan():
        for chunk in (64, 128, 256):
            ways[f"staged, chunks of {chunk}"] = count_scan(shape, dtype, "ascend", chunk)
    rows = [[name, *(f"{microseconds(costs):.0f}" for costs in passes)] for name, passes in ways.items()]
    print_table(["the scan with its cumsum", "forward, est. us", "backward, est. us"], rows)


def print_selective_scan(shape: Shape, dtype: torch.dtype) -> None:
    ours, portable = (count_selective_scan(shape, dtype, backend) for backend in ("ascend", "portable"))
    print_launches("Mamba-1's scan, forward", ours.forward)
    print_launches("Mamba-1's scan, backward", ours.backward)
    rows = [
        [name, len(costs), f"{traffic(costs) / 1e6:.0f}", f"{microseconds(costs):.0f}"]
        for name, costs in portable._asdict().items()
    ]
    print_table(["the same on the portable back end", "launches", "MB copied", "estimate, us"], rows)


def print_peer(shape: Shape) -> None:
    """Each side has its cumsum, D and a gate. In fp32 the tensors are alike too, and our scan is the staged one."""
    theirs = {"its least": ascend_peer.least_microseconds(shape)}
    if shape == Shape():
        theirs["its replay"] = ascend_peer.REPLAYED_US
    rows = []
    for name, dtype in DTYPES.items():
        costs = count_scan(shape, dtype, "ascend", gated=True).forward
        ours = microseconds(costs)
        rows.append([name, len(costs), f"{ours:.0f}", *(f"{ours / time:.2f}" for time in theirs.values())])
    ratios = (f"over {name}, {time:.0f} us" for name, time in theirs.items())
    print_table(["the gated forward, against So-cean's in fp32", "launches", "est. us", *ratios], rows)


def report_estimate(check: str, dtype: torch.dtype) -> float:
    """In milliseconds, of the call that the report times."""
    case = ascend_report.cases(check)[dtype]
    arguments = case.arguments(Samples(ascend_report.SIZES, dtype, torch.device("npu")))
    calls: list[Work] = []
    count(lambda: calls.extend(case.calls(arguments)))  # so that a forward which it needs does no arithmetic either
    return round(microseconds(count(calls[0])) / 1e3, 3)


def save() -> None:
    estimates = {
        ascend_report.row_name(check, dtype): report_estimate(check, dtype)
        for check in checks.CHECKS
        if check.startswith(tuple(routing.LAUNCHERS))
        for dtype in ascend_report.cases(check)
    }
    ascend_report.ESTIMATES.write_text(
        json.dumps({"sizes": ascend_report.SIZES._asdict(), "milliseconds": estimates}, indent=2) + "\n"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", choices=DTYPES, nargs="+", default=list(DTYPES))
    parser.add_argument("--save", action="store_true")
    Shape.add_arguments(parser)
    args = parser.parse_args(argv)
    if args.save:
        return save()
    shape = Shape.from_arguments(args)
    for name in args.dtype:
        dtype = DTYPES[name]
        print(f"ESTIMATES for a 910B3, not measurements: {name}, {shape}\n")
        forward, backward = count_block(shape, dtype, "ascend")
        print_launches("block forward", forward)
        print_launches("block backward", backward)
        print_launches("block decode", count_decode(shape, dtype, "ascend"))
        print_scans(shape, dtype)
        print_selective_scan(shape, dtype)
    print_peer(shape)


if __name__ == "__main__":
    main()
