"""Copies from the host that do not wait for the device."""

import numpy as np
import torch
from torch import Tensor


def staged(values: np.ndarray, device: torch.device) -> Tensor:
    """The values in pinned memory, if `device` has that. A copy from any other memory waits for the device's work."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type in ("npu", "cuda") else tensor


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    tensor = staged(values, device)
    return tensor if device.type == "cpu" else tensor.to(device, non_blocking=tensor.is_pinned())
