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
    """For each device, and for the first process, which loads and saves."""
    shown = launch("mamba2_npu", "finetune", *arguments, "--preview", "--processes", processes)
    (each,) = _sizes("Memory on .*:", shown)
    return each, max([each, *_sizes("needs up to", shown)])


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
