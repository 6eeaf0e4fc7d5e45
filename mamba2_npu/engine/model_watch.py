"""Noticing that a model has changed, which makes cached states, and perhaps captured graphs, stale."""

import torch
from torch import Tensor, nn

_NARROW = 16  # a matrix with fewer rows or columns is compared whole
# PEFT switches and scales adapters through these, without touching a weight.
_ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")


def _samples(parameter: Tensor) -> list[Tensor]:
    """Views [n] that hold a value of every row and every column of `parameter`."""
    values = parameter.detach()
    if values.dim() != 2 or min(values.shape) < _NARROW:
        return [values.view(-1)] if values.is_contiguous() else [view for part in values for view in _samples(part)]
    tall = values if len(values) >= values.shape[1] else values.T
    return [square.diagonal() for square in tall.split(tall.shape[1])]


class ModelWatch:
    """Compares the model with what it was at the last look, without reading all its weights."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._wiring: list[object] = []
        self._versions: list[int] = []
        self._views: list[Tensor] = []  # these also keep alive the memory that a captured graph reads
        self._values = torch.empty(0)
        self.look(at_values=True)

    def look(self, at_values: bool) -> tuple[bool, bool]:
        """Whether its results may have changed, and whether it now runs other code or reads other memory.

        `at_values` also finds writes that leave a parameter's version as it was: those through `.data`, such as
        PEFT's merge, and a fused optimiser's. It takes longer.
        """
        wiring: list[object] = []
        parameters: list[Tensor] = []
        for module in self._model.modules():
            attributes = vars(module)
            wiring += [id(module), module.training, *module._forward_pre_hooks, *module._forward_hooks]
            wiring += [repr(attributes[name]) for name in _ADAPTER_SWITCHES if name in attributes]
            parameters += [parameter for parameter in module._parameters.values() if parameter is not None]
        plain = [parameter for parameter in parameters if type(parameter) is nn.Parameter]
        wiring += [*map(id, parameters), *(parameter.data_ptr() for parameter in plain)]
        rewired = wiring != self._wiring
        if rewired:
            self._views = [view for parameter in plain for view in _samples(parameter)]
        versions = [parameter._version for parameter in parameters if not parameter.is_inference()]
        changed = rewired or versions != self._versions
        if changed or at_values:
            values = torch.cat(self._views).cpu().view(torch.uint8)  # as bytes, a NaN equals itself
            changed = changed or not torch.equal(values, self._values)
            self._values = values
        self._wiring, self._versions = wiring, versions
        return changed, rewired
