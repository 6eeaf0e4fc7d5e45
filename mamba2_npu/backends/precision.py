"""The dtypes of states, sums and parameter gradients, which all back ends share."""

import torch
from torch import Tensor


def state_dtype(activation: Tensor) -> torch.dtype:
    """fp32, or fp64 for fp64 activations."""
    return torch.float64 if activation.dtype == torch.float64 else torch.float32


def lacks_bf16(device: torch.device) -> bool:
    """As the chips before the Atlas A2 do, such as the 310P and the first 910. They have no fused attention either."""
    return device.type == "npu" and not torch.get_device_module(device).is_bf16_supported()


def new_gradient(of: Tensor | None, activation: Tensor) -> Tensor:
    """Uninitialised room for a parameter's or state's gradient; of shape [0] if that input is absent."""
    return activation.new_empty((0,) if of is None else of.shape, dtype=state_dtype(activation))


def cast(value: Tensor, dtype: torch.dtype) -> Tensor:
    """`value.to(dtype)`, without its cost per decoded token when there is nothing to do."""
    return value if value.dtype == dtype else value.to(dtype)
