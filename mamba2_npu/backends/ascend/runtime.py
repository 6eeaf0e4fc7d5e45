"""The compiled binding, and what a launcher needs of it: the chip's core count, and a way to launch a kernel."""

import atexit
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import build


@cache
def binding() -> Any:
    """The ops of kernels/ascend/host/binding.cpp."""
    torch.ops.load_library(str(build.current().binding))
    atexit.register(release)  # runs before torch_npu's own handler shuts ACL down
    return torch.ops.mamba2_ascend


@cache
def _kernel(source: str, entry: str, device: torch.device) -> int:
    return binding().open_kernel(str(build.current().kernel_binary(source)), entry, device)


def release() -> None:
    """Unload every kernel and destroy every ATB object. Graphs captured so far must not be replayed afterwards."""
    _kernel.cache_clear()
    binding().release()


def pack_tiling(tiling: Sequence[int | float]) -> bytes:
    """The bytes of a C struct with an int64_t for each int and a float for each float."""
    layout = "".join("f" if isinstance(value, float) else "q" for value in tiling)
    return struct.pack(f"@{layout}0q", *tiling)


@cache
def vector_cores(device: torch.device) -> int:
    """The number of vector cores that the chip reports."""
    return binding().vector_cores(device.index)


def launch(
    source: str, entry: str, blocks: int, tensors: Sequence[Tensor | None], tiling: Sequence[int | float]
) -> None:
    """Queue `entry` of kernels/ascend/`source`.cpp on the tensors' device and its current stream.

    The kernel gets each tensor's address, null for one that is None or empty, and then `tiling` as a struct.
    """
    device = next(tensor.device for tensor in tensors if tensor is not None)
    words = memoryview(pack_tiling(tiling)).cast("q").tolist()
    binding().launch.default(_kernel(source, entry, device), blocks, tensors, words)


@contextmanager
def dump_arguments(folder: str | PathLike[str]) -> Iterator[None]:
    """Have CANN write the arguments of each kernel launched inside into `folder`; warns if this CANN cannot."""
    npu = torch.get_device_module("npu")
    Path(folder).mkdir(parents=True, exist_ok=True)
    npu.synchronize()
    if why_not := binding().start_argument_dump(str(Path(folder).resolve())):
        warnings.warn(f"kernel arguments are not dumped: {why_not}", stacklevel=3)
        yield
        return
    try:
        yield
        npu.synchronize()
    finally:
        binding().stop_argument_dump()
