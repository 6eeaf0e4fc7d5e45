"""The memory that `--preview` announces, and the most that each process of the run then has resident."""

import os
import re
import resource
import sys

from mamba2_npu.cli import main

from .launching import launch

_UNITS = {"MiB": 2**20, "GiB": 2**30}


def _sizes(pattern, text):
    return [float(number) * _UNITS[unit] for number, unit in re.findall(rf"{pattern} ([\d.]+) (.iB)", text)]


def announced(arguments, processes):
    """For each device, and what the first process needs besides."""
    shown = launch("mamba2_npu", "finetune", *arguments, "--preview", "--processes", processes)
    return _sizes("Memory on .*:", shown)[0], sum(_sizes("also needs", shown))


def measured(arguments, processes):
    """By rank."""
    rendezvous = ["--nproc-per-node", processes, "--master-addr", "127.0.0.1", "--master-port", "PORT", "-m"]
    launcher = ["torch.distributed.run", *rendezvous] if processes > 1 else []
    shown = launch(*launcher, __name__, "finetune", *arguments)
    return [_sizes(f"peak of rank {rank}:", shown)[0] for rank in range(processes)]


if __name__ == "__main__":
    status = main(sys.argv[1:])
    print(f"peak of rank {os.environ.get('RANK', 0)}: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024} MiB")
    sys.exit(status)
