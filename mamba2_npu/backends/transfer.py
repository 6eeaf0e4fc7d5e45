"""Copies between the host and a device that do not wait for it."""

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


def download(tensor: Tensor) -> Tensor:
    """A tensor on the host, which has the values once the host has waited for any later work of the stream."""
    if tensor.device.type not in ("npu", "cuda"):
        return tensor.cpu()
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)


def wait_for(device: torch.device) -> None:
    """Until every `download` so far has its values."""
    if device.type in ("npu", "cuda"):
        torch.get_device_module(device).current_stream(device).synchronize()
