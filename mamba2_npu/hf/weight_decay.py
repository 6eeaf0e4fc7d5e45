"""Keeps parameters out of the weight decay of transformers' `Trainer`, and of every trainer built on it."""

from torch import nn


class _UndecayedName(str):
    """`Trainer` spares a parameter only if `name.lower()` looks like a bias or a norm, and offers a model no other say.

    Checkpoints fix these parameters' names, so the name itself stays, and only that one question is answered otherwise.
    """

    __slots__ = ()

    def lower(self) -> str:
        return f"{super().lower()}_bias"


def exempt_from_weight_decay(module: nn.Module, *names: str) -> None:
    """Exempt these of the module's own parameters."""
    parameters = dict(module._parameters)
    module._parameters.clear()
    module._parameters.update({_UndecayedName(name) if name in names else name: p for name, p in parameters.items()})
