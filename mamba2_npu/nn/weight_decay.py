"""Which parameters take weight decay."""

from typing import Any

from torch import Tensor, nn

from .mixer import RECURRENCE_PARAMETERS


def takes_weight_decay(name: str, parameter: Tensor) -> bool:
    """Matrices and filters do. Norms and biases do not, nor the recurrence, which decay would pull out of range."""
    return parameter.ndim > 1 and name.rpartition(".")[2] not in RECURRENCE_PARAMETERS


def parameter_groups(module: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """The module's trainable parameters as two groups for an optimizer: with `weight_decay`, and with none."""
    if not weight_decay >= 0:
        raise ValueError(f"weight_decay is {weight_decay}; expected 0 or more")
    trained = [(takes_weight_decay(name, p), p) for name, p in module.named_parameters() if p.requires_grad]
    return [
        {"params": [p for decayed, p in trained if decayed], "weight_decay": weight_decay},
        {"params": [p for decayed, p in trained if not decayed], "weight_decay": 0.0},
    ]
