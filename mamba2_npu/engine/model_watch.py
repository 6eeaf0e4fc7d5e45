"""Noticing that a model has changed, which makes cached states, and perhaps captured graphs, stale."""

import torch
from torch import Tensor, nn

_SAMPLES_PER_PARAMETER = 64
# PEFT switches and scales adapters through these, without touching a weight.
_ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")


def _samples(parameter: Tensor) -> Tensor:
    """A view of values from all over `parameter`."""
    values = parameter.detach()
    while not values.is_contiguous():
        values = values[0]
    # An odd stride visits every column of the usual even widths.
    return values.view(-1)[:: values.numel() // _SAMPLES_PER_PARAMETER | 1]


class ModelWatch:
    """Compares the model with what it was at the last look, without reading all its weights."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._wiring: list[object] = []
        self._versions: list[int] = []
        self._views: list[Tensor] = []  # these also keep alive the memory that a captured graph reads
        self._values = torch.empty(0)
        self.look()

    def look(self) -> tuple[bool, bool]:
        """Whether its results may have changed, and whether it now runs other code or reads other memory."""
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
            self._views = [_samples(parameter) for parameter in plain]
        versions = [parameter._version for parameter in parameters if not parameter.is_inference()]
        # Writes through `.data`, such as PEFT's merge, and fused optimisers leave the versions as they were.
        values = torch.cat(self._views).cpu().view(torch.uint8)
        changed = rewired or versions != self._versions or not torch.equal(values, self._values)
        self._wiring, self._versions, self._values = wiring, versions, values
        return changed, rewired
