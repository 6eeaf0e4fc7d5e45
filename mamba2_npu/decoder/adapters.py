"""PEFT's layers as the decoder's projections. LoRA stays two thin products, and never becomes a copy of the weight."""

from dataclasses import replace
from typing import TYPE_CHECKING, TypeGuard, cast

import torch
from torch import Tensor, nn

from ..backends.precision import state_dtype
from ..quantization.weight import QuantizedWeight
from .bypass import PEFT, is_class
from .projections import Affine, Embedding, Linear, Lora, NewLogits, Project, Sum

if TYPE_CHECKING:
    from peft.tuners import lora
    from peft.tuners.trainable_tokens import TrainableTokensLayer
    from peft.utils.other import ModulesToSaveWrapper


def is_pefts(module: nn.Module) -> bool:
    """By name, so that PEFT is not imported for a model without adapters."""
    return type(module).__module__.startswith(PEFT)


def is_lora(module: nn.Module) -> "TypeGuard[lora.Linear | lora.Embedding]":
    return is_class(module, "peft.tuners.lora.layer", "Linear", "Embedding")


def is_parameter_lora(module: nn.Module) -> "TypeGuard[lora.ParamWrapper]":
    return is_class(module, PEFT, "ParamWrapper")


def is_trained_tokens(module: nn.Module) -> "TypeGuard[TrainableTokensLayer]":
    return is_class(module, PEFT, "TrainableTokensLayer")


def chosen_module(module: nn.Module) -> nn.Module | None:
    """The module that a wrapper would call in its place, if it is such a wrapper."""
    if is_class(module, PEFT, "TrainableTokensWrapper"):
        return module.get_submodule("token_adapter")
    if not is_class(module, PEFT, "ModulesToSaveWrapper"):
        return None
    wrapper = cast("ModulesToSaveWrapper", module)
    names = [] if wrapper.disable_adapters else wrapper.active_adapters
    is_active = names and all(name in wrapper.modules_to_save for name in names)
    return wrapper.modules_to_save[names[0]] if is_active else wrapper.original_module


def active_adapters(
    layer: "lora.Linear | lora.Embedding | lora.ParamWrapper | TrainableTokensLayer", held: nn.Module
) -> list[str]:
    """Those of the adapters in `held`, a dict by their names, that the layer's forward would add."""
    if layer.disable_adapters and layer.merged:
        layer.unmerge()  # as its forward would
    names = dict(held.named_children()) | dict(held.named_parameters(recurse=False))
    return [] if layer.disable_adapters or layer.merged else [name for name in layer.active_adapters if name in names]


def _scaled(up: Tensor, scale: float) -> Tensor:
    """A contiguous copy, in which each rank's outputs lie side by side."""
    return up.to(state_dtype(up), memory_format=torch.contiguous_format, copy=True).mul_(scale)


def _weights(layer: "lora.Linear | lora.Embedding | lora.ParamWrapper", name: str) -> tuple[Tensor, Tensor]:
    return cast(Tensor, layer.lora_A[name].weight), cast(Tensor, layer.lora_B[name].weight)


def linear_factors(layer: "lora.Linear | lora.Embedding", name: str) -> tuple[Tensor, Tensor]:
    """[rank, I] and [rank, O]"""
    down, up = _weights(layer, name)
    return down.detach().to(state_dtype(down)), _scaled(up.T, layer.scaling[name])


def embedding_factors(layer: "lora.Linear | lora.Embedding", name: str) -> tuple[Tensor, Tensor]:
    """[rank, V] and [rank, d]"""
    up = _scaled(layer.lora_embedding_B[name].T, layer.scaling[name])
    return layer.lora_embedding_A[name].detach().to(up.dtype), up


def is_dora(layer: "lora.Linear | lora.Embedding", name: str) -> bool:
    """DoRA with a bias in its factors is left to PEFT."""
    return type(layer.lora_variant.get(name)).__name__ == "DoraLinearVariant" and layer.lora_B[name].bias is None


def dora_gains(weight: Tensor, down: Tensor, up: Tensor, magnitudes: Tensor) -> Tensor:
    """[O]: what brings the rows of the adapted weight to the lengths `magnitudes`."""
    values = weight.dequantize() if isinstance(weight, QuantizedWeight) else weight
    return magnitudes / torch.addmm(values.to(up.dtype), up.T, down).norm(dim=1)


def with_lora(layer: "lora.Linear | lora.Embedding", base: Project, backend: str) -> Project | None:
    """None for a variant that only PEFT can run."""
    if is_class(layer, PEFT, "Embedding"):
        for name in active_adapters(layer, layer.lora_embedding_A):
            if name in layer.lora_variant:
                return None
            down, up = embedding_factors(layer, name)
            base = Sum(base, Embedding(down.T, backend), Linear(up.T.contiguous(), None, backend), backend)
        return base
    for name in active_adapters(layer, layer.lora_A):
        down, up = linear_factors(layer, name)
        bias = layer.lora_B[name].bias
        if name not in layer.lora_variant:
            base = Lora(base, down, up, backend)
            base = base if bias is None else Affine(base, None, bias * layer.scaling[name], backend)
        elif is_dora(layer, name) and type(base) is Linear:
            gains = dora_gains(base.weight, down, up, cast(Tensor, layer.lora_magnitude_vector[name].weight))
            base = Affine(Lora(replace(base, bias=None), down, up, backend), gains, base.bias, backend)
        else:
            return None
    return base


def with_trained_tokens(layer: "TrainableTokensLayer", base: Project, backend: str) -> Project | None:
    """The embeddings or the head, with the rows that an adapter has trained."""
    if not (names := active_adapters(layer, layer.trainable_tokens_delta)):
        return base
    ids = [index for name in names for index in layer.token_indices[name]]
    if not isinstance(base, Linear | Embedding) or len(set(ids)) != len(ids):
        return None
    new_ids = torch.tensor(ids, dtype=torch.int32, device=base.weight.device)
    rows = torch.cat([layer.trainable_tokens_delta[name] for name in names]).to(new_ids.device, base.weight.dtype)
    if isinstance(base, Embedding):
        return replace(base, new_ids=new_ids, new_rows=rows)
    return NewLogits(base, new_ids, Linear(rows, None if base.bias is None else base.bias[ids], backend), backend)


def parameter_factors(layer: "lora.ParamWrapper") -> list[tuple[Tensor, Tensor]]:
    """Each active adapter of a stack of E weights, or of one weight with E = 1, as [E, rank, I] and [E, rank, O]."""
    factors = []
    for name in active_adapters(layer, layer.lora_A):
        down, up = _weights(layer, name)
        down = down.unflatten(0, (layer.num_experts, -1))
        up = up.unflatten(1, (-1, layer.num_experts)).transpose(0, 1)
        up = (up.contiguous() if up.is_cpu else up).permute(2, 0, 1)  # in one step, each read would miss the cache
        factors.append((down.to(state_dtype(down)), _scaled(up, layer.scaling[name])))
    return factors
