"""A second module tree over a hybrid's weights, which can be rewired while the model itself stays as it is."""

import copy
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from ...backends.cpu.graph import uncaptured
from ...nn.layers import Projection
from .conversion import convert, mamba2_mixers


class _Proxy:
    """Stands where transformers' code expects `module`, and runs `call` in its place."""

    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        self._module, self._call = module, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _rebound(value: Any, module: nn.Module, twin: nn.Module) -> Any:
    """An attribute of `module`, for `twin`. accelerate's hooks, for one, put a bound `forward` on the instance."""
    if isinstance(value, MethodType) and value.__self__ is module:
        return MethodType(value.__func__, twin)
    if isinstance(value, partial) and any(argument is module for argument in value.args):
        return partial(value.func, *(twin if each is module else each for each in value.args), **value.keywords)
    return value.copy() if isinstance(value, (dict, set)) else value


def _copy_tree(module: nn.Module, rewired: set[nn.Module]) -> nn.Module:
    """Copies the modules in `rewired` and those above them. All others, and all tensors, are shared."""
    children = {name: _copy_tree(child, rewired) for name, child in module.named_children()}
    if module not in rewired and all(child is module.get_submodule(name) for name, child in children.items()):
        return module
    twin = object.__new__(type(module))
    vars(twin).update({name: _rebound(value, module, twin) for name, value in nn.Module.__getstate__(module).items()})
    for name, child in children.items():
        twin.add_module(name, child)
    return twin


def _is_projection(module: nn.Module) -> bool:
    """An nn.Linear, or what wraps or replaces one. LoRA's wrapper around all the experts has `in_features` too."""
    return hasattr(module, "in_features") and not hasattr(module, "num_experts")


def _reads_values(module: nn.Module) -> bool:
    """Whether its work depends on its inputs' values: it picks experts, or grows a table of positions."""
    return isinstance(getattr(module, "experts", None), nn.Module) or "RotaryEmbedding" in type(module).__name__


def _holds_proxies(module: nn.Module) -> bool:
    is_stock = type(module).__module__.startswith("transformers.")
    return is_stock and any(_is_projection(child) or _reads_values(child) for child in module.children())


def converted_twin(backbone: Any, attention: str) -> Any:
    """The backbone, converted, with this `AttentionInterface` function and with its projections on our GEMM."""
    mixers: list[Any] = list(mamba2_mixers(backbone).values())
    configured = {module for module in backbone.modules() if vars(module).get("config") is backbone.config}
    holders = set(filter(_holds_proxies, backbone.modules()))
    twin: Any = _copy_tree(backbone, configured | holders | {*mixers, *(mixer.norm for mixer in mixers)})
    config = copy.copy(backbone.config)
    copies = set(twin.modules()) - set(backbone.modules())
    for module in copies:
        if vars(module).get("config") is backbone.config:
            module.config = config
    convert(twin).set_attn_implementation(attention)

    mixers = list(mamba2_mixers(twin).values())
    for module in copies.difference(mixers):
        for name, child in module.named_children():
            if _is_projection(child):
                vars(module)[name] = _Proxy(child, Projection(child, mixers[0].backend))
            elif _reads_values(child):
                vars(module)[name] = _Proxy(child, partial(uncaptured, child))
    return twin
