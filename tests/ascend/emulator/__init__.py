"""A strict emulator of the Atlas A2's vector and cube cores, which runs AscendC source compiled by g++.

It refuses what the chip refuses or leaves undefined: buffer overflow, misalignment, parameters out
of range, unsupported dtypes, uninitialised data, unordered pipes, cores that race under any
legal schedule, and flags that deadlock, overflow or are left set. It says
nothing about the silicon's rounding or timing; cycle counts are the vendor's theoretical rates.
"""

import contextlib
import ctypes
import enum
import functools
import json
from typing import NamedTuple

import numpy as np

from .build import build_emulator, build_kernel, entries


class Fault(RuntimeError):
    """The kernel did something that the chip refuses or leaves undefined."""


class CoreCounts(NamedTuple):
    bytes_read: int  # from global memory
    bytes_written: int
    copies: int
    vector_cycles: int
    vector_instructions: int
    scalar_accesses: int
    cube_cycles: int = 0
    cube_instructions: int = 0

    @property
    def operations(self) -> int:
        """All that the scalar unit issues to the other pipes, but for flags and barriers."""
        return self.copies + self.vector_instructions + self.cube_instructions


Pipe = enum.IntEnum("Pipe", "S V MTE2 MTE3 M MTE1 FIX", start=0)
CUBE_CORE = 2  # its place in a block, after the two vector cores


class Work(enum.IntEnum):
    """What a step of a trace does, and what its `amount` is."""

    VECTOR = 0  # cycles at the theoretical rate
    VECTOR_OF_TWO = 1  # the same, for an instruction that reads two tensors or widens one
    MULTIPLY = 2  # cycles
    LOAD_LEFT = 3  # bytes from L1 to L0A
    LOAD_RIGHT = 4  # bytes from L1 to L0B
    FILL = 5  # bytes of L1
    COPY = 6  # bytes to or from global memory, each row rounded up to 32
    SET = 7
    WAIT = 8  # the index of the SET step that it waits for
    BARRIER = 9
    COPY_SHORT_ROWS = 10  # as COPY, for rows of under 64 bytes with gaps between them


# `new_bytes` are those of a copy that the launch has not touched before.
Step = np.dtype([(name, np.int64) for name in ("block", "core", "pipe", "work", "amount", "new_bytes")])


class Launch(NamedTuple):
    kernel: str
    mixed: bool
    cores: list[CoreCounts]  # in a mixed launch, each block's two vector cores and then its cube core
    sites: list[str]  # the flags, barriers and queues it passed, as "FILE:LINE what"
    furthest: int  # the largest byte offset it reached in a tensor given to `run`
    steps: np.ndarray  # in the order in which they ran; empty unless traced


@functools.cache
def _emulator():
    library = ctypes.CDLL(build_emulator())
    library.emulator_allow_tensor.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    library.emulator_record.argtypes = [ctypes.c_bool] * 4
    library.emulator_take_steps.argtypes = [ctypes.c_void_p]
    library.emulator_record.restype = ctypes.c_char_p
    return library


@functools.cache
def _kernels(source):
    return ctypes.CDLL(build_kernel(source))


def kernel_names(source):
    return list(entries(source))


def pack_arguments(tensors, tiling):
    return b"".join(bytes(ctypes.c_void_p(0 if t is None else t.data_ptr())) for t in tensors) + tiling


def run(source, kernel, blocks, tensors, tiling=b""):
    """Runs `kernel(*tensors, tiling)` on CPU tensors, outside which it may touch nothing."""
    entry = getattr(_kernels(source), f"emulate_{kernel}")
    entry.argtypes = [ctypes.c_uint32, ctypes.c_char_p, ctypes.c_size_t]
    entry.restype = ctypes.c_char_p
    for tensor in tensors:
        if tensor is not None and tensor.numel():
            last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
            _emulator().emulator_allow_tensor(tensor.data_ptr(), (last + 1) * tensor.element_size())
    packed = pack_arguments(tensors, tiling)
    if fault := entry(blocks, packed, len(packed)):
        raise Fault(fault.decode())


@contextlib.contextmanager
def counting(compute=True, last_block_only=False, trace=False):
    """Yields a list that, once the block ends, holds the launches that ran in it on any thread.

    With `compute` off, kernels are only counted and checked for bounds, and leave their outputs unwritten.
    `last_block_only` reaches the far end of huge tensors quickly. `trace` keeps every step, for a cost model.
    """
    launches = []
    _emulator().emulator_record(True, compute, last_block_only, trace)
    try:
        yield launches
    finally:
        records = [json.loads(line) for line in _emulator().emulator_record(False, True, False, False).splitlines()]
        steps = np.empty(sum(record["steps"] for record in records), Step)
        _emulator().emulator_take_steps(steps.ctypes.data)
        for record in records:
            cores = [CoreCounts(*core) for core in record["cores"]]
            own, steps = np.split(steps, [record["steps"]])
            launches.append(
                Launch(record["kernel"], bool(record["mixed"]), cores, record["sites"], record["furthest"], own)
            )


@contextlib.contextmanager
def without(site):
    """Kernels run as if the flag, barrier or queue hand-over at `site` were not in their source."""
    _emulator().emulator_drop_site(site.encode())
    try:
        yield
    finally:
        _emulator().emulator_drop_site(b"")
