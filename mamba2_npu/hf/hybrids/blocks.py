"""The classes that a converted model's norms, MLPs, experts and attention take on. Only the mixers are elsewhere."""

from collections import defaultdict
from typing import cast

from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ... import ops
from ...backends.precision import state_dtype
from ...decoder import adapters
from ...decoder.bypass import MODEL_CODE, is_class
from ...decoder.reader import ACTIVATIONS, Checked, Factors, expert_weights, is_dense
from ...nn.layers import OnOurGemm, Projection, is_plain, scaled
from ...ops.library import runs_eagerly
from ...ops.low_rank import Origin
from ...ops.rotation import Rotation
from ...quantization import QuantizedWeight
from ...upstream import attention_implementation, has_own_experts_function
from ..cache import pop_cache
from .modules import Converted

_ONLY_FOR_ATTENTION = ("attention_mask", "position_ids", "use_cache", "position_embeddings")


def _is_unwatched(module: nn.Module) -> bool:
    return is_plain(module, type(module))


def _has_cache(kwargs: dict[str, object]) -> bool:
    return pop_cache(None, dict(kwargs)) is not None


def _activation(module: nn.Module) -> str | None:
    """Its kind for `ops.activation`, if that may stand in for it."""
    return (
        ACTIVATIONS[type(module).__name__]
        if is_class(module, MODEL_CODE, *ACTIVATIONS) and _is_unwatched(module)
        else None
    )


class ConvertedBlock(Converted):
    """Its own forward, on our GEMM. A compiler or a transform gets transformers' code, which it can see into."""

    def forward(self: Checked, *args: object, **kwargs: object) -> object:
        if not runs_eagerly():
            return super().forward(*args, **kwargs)
        if not kwargs and len(args) == 1 and (y := self.on_our_ops(*args)) is not None:
            return y
        with OnOurGemm(self.backend):
            return super().forward(*args, **kwargs)

    def on_our_ops(self, x: Tensor) -> Tensor | None:
        """The forward, or None if the module has been changed in a way that only its own would obey."""
        return None

    def project(self, module: nn.Module, x: Tensor) -> Tensor:
        return x if is_plain(module, nn.Identity) else Projection(module, self.backend)(x)

    def project_activated(
        self, module: nn.Module, kind: str, x: Tensor, other: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        backend = self.backend

        def activate(gate: Tensor, value: Tensor | None) -> Tensor:
            factors = None if value is None else value.flatten(0, -2)
            return ops.activation(gate.flatten(0, -2), kind, factors, scale=scale, backend=backend).view(gate.shape)

        return Projection(module, backend)(activate(x, other), Origin(activate, (x, other)))

    def run_experts(self, module: nn.Module, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """x [T, d] through the experts `ids` [T, top_k]. PEFT would add each adapter to a copy of all their weights."""
        experts: Checked = module
        factors: Factors = defaultdict(list)
        while adapters.is_parameter_lora(experts) and _is_unwatched(experts):
            factors[experts.parameter_name] += adapters.parameter_factors(experts)
            experts = experts.base_layer
        if factors and isinstance(experts, ConvertedExperts) and experts.takes_our_op():
            return experts(x, ids, weights, factors=factors)
        return module(x, ids, weights)


class ConvertedExperts(Converted):
    def takes_our_op(self: Checked) -> bool:
        if not runs_eagerly():
            return False
        are_ours = all(is_dense(each, QuantizedWeight) for each in self.parameters())
        return are_ours and _activation(self.act_fn) is not None and not has_own_experts_function(self)

    def forward(
        self: Checked, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, factors: Factors | None = None
    ) -> Tensor:
        """factors: the adapters of each stack, which only our op takes."""
        if not self.takes_our_op():
            return super().forward(hidden_states, top_k_index, top_k_weights)
        stacks = {name: getattr(self, name) for name in ("gate_up_proj" if self.has_gate else "up_proj", "down_proj")}
        up, down = (expert_weights(stack, factors[name] if factors else []) for name, stack in stacks.items())
        x = hidden_states.to(stacks["down_proj"].dtype)
        options = {"activation": _activation(self.act_fn), "gated": self.has_gate, "backend": self.backend}
        y = ops.experts(x, top_k_weights.to(state_dtype(x)), top_k_index.int(), up, down, **options)
        return y.to(hidden_states.dtype)


class ConvertedAttention(ConvertedBlock):
    """Without a cache, its projections are ours, LoRA included. transformers' chosen function still attends."""

    def forward(self: Checked, *args: object, **kwargs: object) -> object:
        angles = cast(tuple[Tensor, ...], kwargs.get("position_embeddings") or ())
        attend = ALL_ATTENTION_FUNCTIONS.get(attention_implementation(self.config))  # "eager" is the family's own
        is_usual = not args and "hidden_states" in kwargs and not _has_cache(kwargs)
        if attend is None or not is_usual or not runs_eagerly() or any(each.requires_grad for each in angles):
            return super().forward(*args, **kwargs)

        x, mask = cast(Tensor, kwargs.pop("hidden_states")), kwargs.pop("attention_mask", None)
        kwargs.pop("position_embeddings", None)
        pop_cache(None, kwargs)
        projections = self.q_proj, self.k_proj, self.v_proj
        query, key, value = (self.project(each, x).unflatten(-1, (-1, self.head_dim)) for each in projections)
        key = scaled(key, getattr(self, "key_multiplier", 1))
        if angles:
            query, key = (Rotation.apply(each, *(angle[:, :, None] for angle in angles)) for each in (query, key))
        heads = (each.transpose(1, 2) for each in (query, key, value))
        dropout = self.attention_dropout if self.training else 0.0
        with OnOurGemm(self.backend):
            y, weights = attend(self, *heads, mask, dropout=dropout, scaling=self.scaling, **kwargs)
        return self.project(self.o_proj, y.flatten(2)), weights


class ConvertedFalconLayer(Converted):
    """Without a cache, its sums take the multipliers in, which spares five tensors that would scatter the heap."""

    def forward(self: Checked, *args: Tensor, **kwargs: object) -> object:
        if len(args) != 1 or _has_cache(kwargs) or not runs_eagerly():
            return super().forward(*args, **kwargs)
        mixer_mask, normed = kwargs.pop("mamba_attention_mask", None), self.input_layernorm(*args)
        for_mixer = {name: value for name, value in kwargs.items() if name not in _ONLY_FOR_ATTENTION}
        mixed = self.mamba(hidden_states=normed, attention_mask=mixer_mask, **for_mixer)
        x = args[0].add(mixed, alpha=self.ssm_out_multiplier)
        del mixed
        attended = self.self_attn(hidden_states=scaled(normed, self.attention_in_multiplier), **kwargs)[0]
        x.add_(attended, alpha=self.attn_out_multiplier)
        del attended
        return (x + self.feed_forward(self.pre_ff_layernorm(x)),)


class ConvertedRMSNorm(ConvertedBlock):
    def on_our_ops(self: Checked, x: Tensor) -> Tensor | None:
        if not is_dense(self.weight) or self.weight.dtype != x.dtype:  # each family promotes in its own way
            return None
        return ops.gated_norm(x, None, self.weight, eps=self.variance_epsilon, backend=self.backend)


class ConvertedGatedMLP(ConvertedBlock):
    """Falcon-H1's has multipliers."""

    def on_our_ops(self: Checked, x: Tensor) -> Tensor | None:
        if (kind := _activation(self.act_fn)) is None:
            return None
        gate, value = self.project(self.gate_proj, x), self.project(self.up_proj, x)
        y = self.project_activated(self.down_proj, kind, gate, value, getattr(self, "gate_multiplier", 1.0))
        return scaled(y, getattr(self, "down_multiplier", 1))


class ConvertedGraniteMLP(ConvertedBlock):
    def on_our_ops(self: Checked, x: Tensor) -> Tensor | None:
        if (kind := _activation(self.activation)) is None:
            return None
        return self.project_activated(self.output_linear, kind, *self.project(self.input_linear, x).chunk(2, -1))


class ConvertedNemotronMLP(ConvertedBlock):
    def on_our_ops(self: Checked, x: Tensor) -> Tensor | None:
        if (kind := _activation(self.act_fn)) is None:
            return None
        return self.project_activated(self.down_proj, kind, self.project(self.up_proj, x))


class ConvertedGraniteMoE(ConvertedBlock):
    def on_our_ops(self: Checked, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        _, weights, ids = self.router(rows)
        return self.run_experts(self.experts, rows, ids, weights).view(x.shape)


class ConvertedNemotronMoE(ConvertedBlock):
    def on_our_ops(self: Checked, x: Tensor) -> Tensor:
        _, weights, ids = self.gate(x)
        routed = self.run_experts(self.experts, self.project(self.fc1_latent_proj, x.flatten(0, -2)), ids, weights)
        return self.project(self.fc2_latent_proj, routed).view(x.shape) + self.shared_experts(x)


_PREFIXES = ("Bamba", "FalconH1", "GraniteMoeHybrid", "NemotronH")
# By the name of transformers' class.
BLOCKS: dict[str, type[Converted]] = {
    **{f"{prefix}RMSNorm": ConvertedRMSNorm for prefix in (*_PREFIXES, "Mamba2", "Zamba2")},
    **{f"{prefix}Attention": ConvertedAttention for prefix in _PREFIXES},
    "BambaMLP": ConvertedGatedMLP,
    "FalconH1DecoderLayer": ConvertedFalconLayer,
    "FalconH1MLP": ConvertedGatedMLP,
    "GraniteMoeHybridExperts": ConvertedExperts,
    "GraniteMoeHybridMLP": ConvertedGraniteMLP,
    "GraniteMoeHybridMoE": ConvertedGraniteMoE,
    "NemotronHExperts": ConvertedExperts,
    "NemotronHMLP": ConvertedNemotronMLP,
    "NemotronHMoE": ConvertedNemotronMoE,
    "Zamba2Attention": ConvertedBlock,
    "Zamba2MLP": ConvertedBlock,
}
