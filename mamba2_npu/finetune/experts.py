"""Autocast for routed experts. transformers multiplies them in their weights' dtype, which a full run keeps fp32."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ..ops.linear import autocast_dtype

_NAME = "mamba2_npu_autocast"


class _CastWeights:
    """The experts' module, with its own parameters as a GEMM under autocast would take them."""

    def __init__(self, experts: nn.Module) -> None:
        self._experts = experts
        vars(self).update({name: p.to(autocast_dtype(p)) for name, p in experts.named_parameters(recurse=False)})

    def __getattr__(self, name: str) -> object:
        return getattr(self._experts, name)


def _forward(experts: nn.Module, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    return ALL_EXPERTS_FUNCTIONS["grouped_mm"](_CastWeights(experts), hidden, ids, weights)


def autocast_experts(model: PreTrainedModel) -> None:
    if any(p.dim() == 3 and p.dtype == torch.float32 and ".experts." in name for name, p in model.named_parameters()):
        ALL_EXPERTS_FUNCTIONS.register(_NAME, _forward)
        model.set_experts_implementation(_NAME)
