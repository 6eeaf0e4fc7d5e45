"""The main process reads the weights and sends them to the others' devices, so the host holds one copy at most."""

from collections.abc import Iterable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..quantization import QuantizedWeight
from .processes import on_main


def _received(tensor: Tensor, device: torch.device) -> Tensor:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    dist.broadcast(copy if tensor.is_meta else copy.copy_(tensor.detach()), src=0)
    return copy


def _outline(weight: Tensor) -> tuple | None:
    """The arguments that make a quantised weight, with meta tensors in the form that its device gave it."""
    if type(weight) is not QuantizedWeight:
        return None
    codes = (torch.empty_like(part, device="meta") for part in (weight.packed, weight.scales))
    return *codes, weight.outputs, weight.dtype, weight.backend, weight.number


def broadcast_parameters(parameters: Iterable[Tensor], device: torch.device) -> None:
    """Give each process the main one's values, on its device. The others' weights may be floats on the meta device."""
    for parameter in parameters:
        weight = parameter.to(device) if type(parameter) is QuantizedWeight else parameter
        if (outline := on_main(partial(_outline, weight))) is None:
            weight = _received(weight, device)
        else:
            codes = (weight.packed, weight.scales) if type(weight) is QuantizedWeight else outline[:2]
            packed, scales = (_received(part, device) for part in codes)
            weight = QuantizedWeight(packed, scales, *outline[2:])
        torch.utils.swap_tensors(parameter, nn.Parameter(weight, parameter.requires_grad))


def broadcast_buffers(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, _received(buffer, device))
