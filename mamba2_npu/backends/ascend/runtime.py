"""What a launcher needs: the chip's core count, and a way to launch a kernel."""

import functools
import struct
from collections.abc import Sequence

import torch
from torch import Tensor


def pack_tiling(tiling: Sequence[int | float]) -> bytes:
    """The bytes of a C struct with an int64_t for each int and a float for each float."""
    layout = "".join("f" if isinstance(value, float) else "q" for value in tiling)
    return struct.pack(f"@{layout}0q", *tiling)


@functools.cache
def vector_cores(device: torch.device) -> int:
    """The number of vector cores that the chip reports."""
    return torch.ops.mamba2_ascend.vector_cores(device.index)


def launch(
    source: str,
    entry: str,
    blocks: int,
    tensors: Sequence[Tensor | None],
    tiling: Sequence[int | float],
) -> None:
    """Queue `entry` of kernels/ascend/`source`.cpp on the tensors' device and current stream."""
    words = memoryview(pack_tiling(tiling)).cast("q").tolist()
    torch.ops.mamba2_ascend.launch(source, entry, blocks, tensors, words)
