"""A strict emulator of the Atlas A2 vector core, which runs AscendC source compiled by g++.

It refuses what the chip refuses or leaves undefined: buffer overflow, misalignment, parameters out
of range, unsupported dtypes, uninitialised data, unordered pipes, and cores that race. It says
nothing about the silicon's rounding or timing; cycle counts are the vendor's theoretical rates.
"""

import contextlib
import ctypes
import functools
import json
from typing import NamedTuple

from .build import ENTRY, build_emulator, build_kernel


class Fault(RuntimeError):
    """The kernel did something that the chip refuses or leaves undefined."""


class CoreCounts(NamedTuple):
    bytes_read: int  # from global memory
    bytes_written: int
    copies: int
    vector_cycles: int
    vector_instructions: int
    scalar_accesses: int


class Launch(NamedTuple):
    kernel: str
    cores: list[CoreCounts]
    sites: list[str]  # the flags, barriers and queues it passed, as "FILE:LINE what"
    furthest: int  # the largest byte offset it reached in a tensor given to `run`


@functools.cache
def _emulator():
    library = ctypes.CDLL(build_emulator())
    library.emulator_allow_tensor.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    library.emulator_record.argtypes = [ctypes.c_bool] * 3
    library.emulator_record.restype = ctypes.c_char_p
    return library


@functools.cache
def _kernels(source):
    return ctypes.CDLL(build_kernel(source))


def kernel_names(source):
    return ENTRY.findall(source.read_text())


def run(source, kernel, blocks, tensors, tiling=b""):
    """Runs `kernel(*tensors, tiling)` on CPU tensors, outside which it may touch nothing."""
    entry = getattr(_kernels(source), f"emulate_{kernel}")
    entry.argtypes = [ctypes.c_uint32, ctypes.c_char_p, ctypes.c_size_t]
    entry.restype = ctypes.c_char_p
    for tensor in tensors:
        if tensor is not None and tensor.numel():
            last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
            _emulator().emulator_allow_tensor(tensor.data_ptr(), (last + 1) * tensor.element_size())
    pointers = (bytes(ctypes.c_void_p(0 if t is None else t.data_ptr())) for t in tensors)
    packed = b"".join(pointers) + tiling
    if fault := entry(blocks, packed, len(packed)):
        raise Fault(fault.decode())


@contextlib.contextmanager
def counting(compute=True, last_block_only=False):
    """Yields a list that, once the block ends, holds the launches that ran in it on any thread.

    With `compute` off, kernels are only counted and checked for bounds, and leave their outputs unwritten.
    `last_block_only` reaches the far end of huge tensors quickly.
    """
    launches = []
    _emulator().emulator_record(True, compute, last_block_only)
    try:
        yield launches
    finally:
        for line in _emulator().emulator_record(False, True, False).splitlines():
            record = json.loads(line)
            cores = [CoreCounts(*core) for core in record["cores"]]
            launches.append(Launch(record["kernel"], cores, record["sites"], record["furthest"]))


@contextlib.contextmanager
def without(site):
    """Kernels run as if the flag, barrier or queue hand-over at `site` were not in their source."""
    _emulator().emulator_drop_site(site.encode())
    try:
        yield
    finally:
        _emulator().emulator_drop_site(b"")
