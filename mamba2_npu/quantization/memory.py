"""Memory for packed weights, on huge pages where the system has them: a CPU streams those a tenth faster.

NumPy asks for them for each large array. Most weights are smaller than one such page, so they share arrays.
"""

import math
import threading

import numpy as np
import torch
from torch import Tensor

_SHARED_BYTES, _ALIGNMENT = 2**25, 64
_lock = threading.Lock()
_room = np.empty(0, np.uint8)


def _aligned(size: int) -> np.ndarray:
    block = np.empty(size + _ALIGNMENT, np.uint8)
    return block[-block.ctypes.data % _ALIGNMENT :][:size]


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A CPU tensor with a storage of its own. A shared array is freed with the last of its tensors."""
    global _room
    size = math.prod(shape) * dtype.itemsize
    if size > _SHARED_BYTES // 2:
        block = _aligned(size)
    else:
        with _lock:
            _room = _room if size <= len(_room) else _aligned(_SHARED_BYTES)
            block, _room = _room[:size], _room[size + -size % _ALIGNMENT :]
    return torch.from_numpy(block).view(dtype).view(shape)
