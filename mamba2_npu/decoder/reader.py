"""Turns a model's modules into the decoder's layers, and refuses those that it cannot stand in for."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from .. import ops
from ..backends import checked_name, runs_on_cpu_kernels
from ..backends.precision import state_dtype
from ..families import Family
from ..nn.layers import is_causal_conv
from ..quantization.weight import QuantizedWeight
from . import adapters
from .bypass import MODEL_CODE, CannotBypass, foreign_code, is_class, refusal
from .cache import PAGE_SIZE, CacheSpec, TensorSpec
from .layers import Attend, Conv, GatedNorm, Mamba2, Norm, Rope, Router
from .mixed import MixedAdapters, Updates, WithThinProducts, mixed_projection
from .projections import Called, Embedding, Linear, Project, stored

# A module of a class that `Reader.enter` has checked. Its attributes are that class's, which nn.Module cannot declare.
Checked: TypeAlias = Any
Factors = dict[str, list[tuple[Tensor, Tensor]]]

ACTIVATIONS = {
    **dict.fromkeys(("SiLU", "SiLUActivation"), "silu"),
    "GELUActivation": "gelu",
    **dict.fromkeys(("GELUTanh", "NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation"), "gelu_tanh"),
    "ReLU": "relu",
    "ReLUSquaredActivation": "relu2",
}
# Within max_position_embeddings, these all turn by fixed frequencies.
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "proportional")


def is_dense(weight: object, *more: type) -> bool:
    """Another library's tensor subclass, such as a quantised or sharded weight, knows only torch's own ops."""
    return (
        isinstance(weight, Tensor) and type(weight) in (nn.Parameter, Tensor, *more) and weight.layout == torch.strided
    )


def expert_weights(stack: Tensor, factors: list[tuple[Tensor, Tensor]]) -> ops.ExpertWeights:
    """A stack of weights, with the `parameter_factors` of its adapters."""
    weight, scales, encoding = stored(stack)
    if not factors:
        return ops.ExpertWeights(weight, scales, encoding=encoding)
    down, up = (parts[0] if len(parts) == 1 else torch.cat(parts, dim=1) for parts in zip(*factors, strict=True))
    return ops.ExpertWeights(weight, scales, down, up, encoding)


class Reader:
    """It gathers the layers' `specs`, and whether they make only calls that a CPU's graph can hold.

    backend: for the modules that have none of their own. mixed: the adapters that a batch's tokens choose among.
    """

    def __init__(
        self,
        model: nn.Module,
        backend: str | None,
        device: torch.device,
        dtype: torch.dtype,
        mixed: MixedAdapters | None = None,
    ) -> None:
        self.model, self.backend, self.device, self.dtype = model, checked_name(backend), device, dtype
        self.specs: list[CacheSpec] = []
        self.calls_modules = self.has_adapters = False
        self._backends = {self.backend}
        self._mixed, self._updates = mixed or MixedAdapters(), dict[tuple[nn.Module, str], Updates]()
        if self._mixed.ids and any(map(adapters.is_pefts, model.modules())):
            raise ValueError("the model has been given an adapter of its own, beside those of the engine")
        for name, updates in self._mixed.updates.items():
            path, _, parameter = name.rpartition(".")
            self._updates[model.get_submodule(path), parameter] = updates

    @property
    def on_cpu_kernels(self) -> bool:
        return all(runs_on_cpu_kernels(self.device, self.dtype, backend) for backend in self._backends)

    def name(self, module: nn.Module) -> str:
        return next((name for name, each in self.model.named_modules() if each is module), "") or "the model"

    def backend_of(self, module: nn.Module) -> str:
        self._backends.add(backend := vars(module).get("backend", self.backend))
        return backend

    def _bypass(self, module: nn.Module) -> None:
        if problem := foreign_code(module):
            raise refusal(self.name(module), f"has {problem}")

    def enter(self, module: nn.Module, *classes: str) -> Checked:
        """The module, once it is sure that it would only run the forward of one of these classes."""
        while (chosen := adapters.chosen_module(module)) is not None:
            self._bypass(module)
            module, self.has_adapters = chosen, True
        if not is_class(module, MODEL_CODE, *classes):
            kind = f"{type(module).__module__}.{type(module).__qualname__}"
            raise refusal(self.name(module), f"is a {kind} in place of {classes[0]}")
        self._bypass(module)
        return module

    def parameter(self, module: nn.Module, name: str, *more: type) -> Tensor:
        if not is_dense(value := getattr(module, name), *more):
            raise refusal(f"{self.name(module)}.{name}", f"is a {type(value).__name__} with ops of its own")
        return value

    def _known_projection(self, module: nn.Module, backend: str) -> Project | None:
        """None if the module has to run itself."""
        if (chosen := adapters.chosen_module(module)) is not None:
            self.has_adapters = True
            return self._known_projection(chosen, backend)
        if type(module) is nn.Linear and is_dense(module.weight, QuantizedWeight):
            return Linear(module.weight, module.bias, backend)
        if type(module) is nn.Embedding and is_dense(module.weight, QuantizedWeight) and module.max_norm is None:
            return Embedding(module.weight, backend)
        if adapters.is_lora(module) and (base := self._known_projection(module.base_layer, backend)):
            self.has_adapters = True
            return adapters.with_lora(module, base, backend)
        if adapters.is_trained_tokens(module) and (base := self._known_projection(module.base_layer, backend)):
            self.has_adapters = True
            return adapters.with_trained_tokens(module, base, backend)
        return None

    def projection(self, module: nn.Module, backend: str | None = None, is_head: bool = False) -> Project:
        """A projection or the embeddings. One with a hook, or of an unknown kind, is called for each step."""
        backend = backend or self.backend
        parts = (part for part in module.modules() if not isinstance(part, nn.ModuleDict | nn.ParameterDict))
        known = None if any(map(foreign_code, parts)) else self._known_projection(module, backend)
        self.calls_modules |= known is None
        base = known or Called(module, backend, is_head)
        if (updates := self._updates.get((module, "weight"))) is None:
            return base
        return mixed_projection(module, base, updates, len(self._mixed.ids), backend)

    def with_factors(self, module: nn.Module, kind: str) -> tuple[Checked, Factors]:
        """The module under any LoRA on its bare parameters, and each parameter's `adapters.parameter_factors`."""
        factors: Factors = defaultdict(list)
        while adapters.is_parameter_lora(module):
            self._bypass(module)
            factors[module.parameter_name] += adapters.parameter_factors(module)
            module, self.has_adapters = module.base_layer, True
        return self.enter(module, kind), factors

    def router(
        self, router: nn.Module, factors: Factors, route: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    ) -> Router:
        """Its weight [E, d] is so small that an adapter is added to a copy."""
        weight = self.parameter(router, "weight")
        for down, up in factors["weight"]:
            weight = weight + up[0].T @ down[0]
        if (mixed := self._updates.get((router, "weight"), Updates()).factors) is None:
            return Router(route, weight)
        return Router(
            route,
            torch.cat([weight.to(mixed.up.dtype), mixed.up.T], 1),
            WithThinProducts(mixed, self.dtype, self.backend),
        )

    def expert_weights(self, experts: nn.Module, name: str, factors: Factors) -> ops.ExpertWeights:
        stack = self.parameter(experts, name, QuantizedWeight)
        if (mixed := self._updates.get((experts, name), Updates()).factors) is None:
            return expert_weights(stack, factors[name])
        weight, scales, encoding = stored(stack)
        return ops.ExpertWeights(weight, scales, mixed.down, mixed.up, encoding, mixed.owners)

    def activation(self, module: nn.Module) -> str:
        if not is_class(module, MODEL_CODE, *ACTIVATIONS):
            kinds = ", ".join(dict.fromkeys(ACTIVATIONS.values()))
            raise CannotBypass(
                f"the activation {self.name(module)} is a {type(module).__name__}; Engine runs {kinds}. "
                "Use the model's generate"
            )
        self._bypass(module)
        return ACTIVATIONS[type(module).__name__]

    def norm(self, module: nn.Module, kind: str, residual_in_fp32: bool = False, round_input: bool = False) -> Norm:
        norm = self.enter(module, kind)
        if getattr(norm, "group_size", None) or getattr(norm, "bias", None) is not None:
            raise refusal(self.name(norm), "has groups or a bias")
        eps = vars(norm).get("variance_epsilon")
        weight = self.parameter(norm, "weight")
        return Norm(weight, norm.eps if eps is None else eps, self.backend_of(norm), residual_in_fp32, round_input)

    def conv(self, module: nn.Module, silu: bool, backend: str) -> tuple[Conv, TensorSpec]:
        conv1d = self.enter(module, "Conv1d")
        if not is_causal_conv(conv1d):
            raise refusal(self.name(conv1d), "has a padding, a stride or a dilation of its own")
        weight = self.parameter(conv1d, "weight").squeeze(1)
        bias = None if conv1d.bias is None else self.parameter(conv1d, "bias")
        return Conv(weight, bias, silu, backend), TensorSpec((weight.shape[1] - 1, len(weight)), self._state_dtype)

    @property
    def _state_dtype(self) -> torch.dtype:
        return state_dtype(torch.empty(0, dtype=self.dtype, device="cpu"))

    def _mamba2(
        self, mixer: Checked, norm: GatedNorm, headdim: int, d_state: int, dt_limit: tuple[float, float]
    ) -> Mamba2:
        if (activation := vars(mixer).get("activation", "silu")) not in ("silu", "swish"):
            raise CannotBypass(f"{self.name(mixer)} has the activation {activation!r}; expected 'silu'")
        backend = self.backend_of(mixer)
        conv, conv_spec = self.conv(mixer.conv1d, True, backend)
        A_log, dt_bias, D = (self.parameter(mixer, name) for name in ("A_log", "dt_bias", "D"))
        ssm_spec = TensorSpec((len(A_log), headdim, d_state), conv_spec.dtype)
        self.specs.append(CacheSpec({"conv": conv_spec, "ssm": ssm_spec}, {}))
        in_proj, out_proj = self.projection(mixer.in_proj, backend), self.projection(mixer.out_proj, backend)
        D = D if D.shape == A_log.shape else D.view(-1, headdim)
        return Mamba2(len(self.specs) - 1, in_proj, conv, A_log, dt_bias, D, dt_limit, norm, out_proj, backend)

    def block(self, module: nn.Module, kind: str) -> Mamba2:
        """A `Mamba2Block`, as the class `kind`."""
        mixer = self.enter(module, kind)
        mixer.parts()  # which refuses settings that it cannot obey
        norm = GatedNorm(self.backend_of(mixer))
        if mixer.norm is not None:
            gate = self.enter(mixer.norm, "RMSNorm")
            weight = self.parameter(gate, "weight")
            norm = GatedNorm(self.backend_of(gate), weight, gate.eps, gate.group_size, gate.norm_before_gate)
        return self._mamba2(mixer, norm, mixer.headdim, mixer.d_state, mixer.dt_limit)

    def mixer(self, module: nn.Module, family: Family) -> Mamba2:
        """One of transformers' mixers, converted or not."""
        mixer = self.enter(module, family.mixer_class)
        gate, norm = self.enter(mixer.norm, family.norm_class, "Identity"), GatedNorm(self.backend_of(mixer))
        if type(gate) is not nn.Identity:
            size, is_first = mixer.intermediate_size // mixer.n_groups, vars(gate).get("norm_before_gate", False)
            norm = GatedNorm(
                self.backend_of(gate), self.parameter(gate, "weight"), gate.variance_epsilon, size, is_first
            )
        layer = self._mamba2(mixer, norm, mixer.head_dim, mixer.ssm_state_size, tuple(mixer.time_step_limit))
        if family.input_scale is not None and family.output_scale is not None:
            layer.input_scale, gains = getattr(mixer, family.input_scale), getattr(mixer, family.output_scale).view(-1)
            layer.projection_gains = None if not gains.is_meta and bool((gains == 1).all()) else gains
            if type(layer.in_proj) is Linear and layer.in_proj.bias is None:  # then one op can apply both
                layer.input_scale, layer.projection_scale = 1.0, layer.input_scale
        return layer

    def rope(self, module: nn.Module | None, family: Family) -> Rope | None:
        if module is None:
            return None
        rotary = self.enter(module, family.prefix + "RotaryEmbedding")
        if (kind := rotary.config.rope_parameters["rope_type"]) not in _ROPE_TYPES:
            reason = "would let one request's length change another" if kind == "longrope" else "Engine does not know"
            raise CannotBypass(f"the model's rope_type is {kind!r}, which {reason}. Use the model's generate")
        # A longer text in the model's own forward leaves it with other frequencies.
        inv_freq = rotary.original_inv_freq if kind == "dynamic" else rotary.inv_freq
        return Rope(inv_freq.to(self.device), rotary.attention_scaling)

    def attend(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        scale: float | None,
        rope: Rope | None,
        conv: TensorSpec | None = None,
    ) -> Attend:
        values = TensorSpec((kv_heads, PAGE_SIZE, head_dim), self.dtype)
        # The CPU's kernel computes a vector of scores at once, from one channel of many keys.
        keys = values._replace(transposed=self.device.type == "cpu")
        per_slot = {} if conv is None else {"conv": conv}
        self.specs.append(CacheSpec(per_slot, {"keys": keys, "values": values}, (heads, head_dim)))
        return Attend(len(self.specs) - 1, scale, rope, self.backend)
