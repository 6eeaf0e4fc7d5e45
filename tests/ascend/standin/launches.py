"""A record of all that is launched on the simulated devices."""

import json
from collections.abc import Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from .ledger import acl


class Launch(NamedTuple):
    name: str
    kind: str  # "ascendc", "atb" or "aten"
    device: int
    stream: int
    thread: int
    bytes: int = 0  # of the distinct elements that a vendor's op reads and writes; the emulator counts our kernels'
    blocks: int = 0
    inputs: Sequence = ()  # (shape, dtype) of each tensor of a vendor's op
    outputs: Sequence = ()
    reads_back: bool = False  # the host waits for a value from the device
    blocks_host: bool = False  # a copy that first waits for the stream's earlier work


class Recorder:
    active = False
    compute = True


@contextmanager
def recording(compute=True):
    """Yields a list that holds, once the block ends, each launch inside it, in order.

    Without `compute` the vendor's ops, copies aside, leave their floating-point results unwritten.
    """
    log = []
    torch.npu.synchronize()  # drains every device's queue
    acl.standin_record(True, compute)
    Recorder.active, Recorder.compute = True, compute
    try:
        yield log
        torch.npu.synchronize()
    finally:
        Recorder.active, Recorder.compute = False, True
        for line in acl.standin_record(False, True).splitlines():
            record = json.loads(line)
            for side in ("inputs", "outputs"):
                record[side] = [(tuple(shape), getattr(torch, dtype)) for shape, dtype in record.get(side, ())]
            log.append(Launch(**record))
