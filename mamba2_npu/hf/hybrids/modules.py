"""The classes that a converted model's mixers and norms take on."""

from functools import cache, partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from ... import ops
from ...backends.precision import cast
from ...nn import parallel
from ...nn.layers import HasBackend, Projection, is_plain, scaled
from ...nn.layout import SeqLayout
from ...nn.mamba1 import Mamba1Parts, mix
from ...nn.mixer import RECURRENCE_PARAMETERS, MixerParts, joined, prefill, segments
from ...upstream import KeepsInFp32, keeps_op_results
from ..cache import pop_cache
from ..inputs import model_layout
from ..stock_cache import mix_on_stock_cache, read_state, state_ids, states_to_keep, write_states


class Converted(HasBackend):
    """A mixin that goes in front of one module's own class, so its parameters, hooks and attributes all stay."""

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _new_converted, type(self).__bases__, self.__getstate__()


@cache
def converted_class(mixin: type, original: type) -> type:
    """It keeps the original's name, by which transformers and accelerate know modules, and a model's module too."""
    home = original.__module__ if issubclass(original, PreTrainedModel) else __name__
    return type(original.__name__, (mixin, original), {"__module__": home, "stock": original})


def stock_class(kind: type) -> type:
    """The class that was converted, or `kind` itself if it is not a converted one."""
    return getattr(kind, "stock", kind)


def _new_converted(mixin: type, original: type) -> object:
    return object.__new__(converted_class(mixin, original))


class ConvertedNorm(Converted):
    def forward(self: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
        return ops.gated_norm(
            hidden_states,
            gate,
            self.weight,
            eps=self.variance_epsilon,
            group_size=self.group_size,
            norm_before_gate=vars(self).get("norm_before_gate", False),
            backend=self.backend,
        )


class ConvertedMixer(Converted, KeepsInFp32):
    kept_in_fp32 = RECURRENCE_PARAMETERS
    context_group: dist.ProcessGroup | None = None  # set by `context_parallel`

    def _scaled_projection(self: Any, x: Tensor) -> Tensor:
        in_proj = self.in_proj
        projected = Projection(in_proj, self.backend)(scaled(x, getattr(self, self.family.input_scale)))
        scale = cast(getattr(self, self.family.output_scale).view(-1), projected.dtype)
        untouched = is_plain(in_proj, nn.Linear) and not projected.requires_grad and not keeps_op_results()
        return projected.mul_(scale) if untouched else projected * scale  # this is the layer's largest tensor

    def parts(self: Any) -> MixerParts:
        return MixerParts(
            Projection(self.in_proj, self.backend) if self.family.input_scale is None else self._scaled_projection,
            self.conv1d,
            self.dt_bias,
            self.A_log,
            self.D,
            partial(ops.gated_norm, backend=self.backend) if type(norm := self.norm) is nn.Identity else norm,
            Projection(self.out_proj, self.backend),
            self.head_dim,
            self.ssm_state_size,
            self.conv_kernel_size,
            self.n_groups,
            tuple(self.time_step_limit),
            self.backend,
        )

    def forward(
        self: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        cache = pop_cache(cache, kwargs)
        layout: SeqLayout | None = kwargs.get("seq_layout")
        if layout is None:  # a decode step, or a mixer that is called by itself
            given = {"attention_mask": attention_mask, "seq_idx": kwargs.get("seq_idx")}
            layout = model_layout(
                hidden_states, given, cache is not None, state_ids(cache, self.layer_idx), self.context_group
            )
        layout = layout.to(hidden_states.device)
        if cache is None and self.context_group is not None:
            return parallel.prefill(self.parts(), hidden_states, layout, None, self.context_group)[0]
        if cache is None:
            return prefill(self.parts(), hidden_states, layout)[0]
        return mix_on_stock_cache(self.parts(), hidden_states, layout, cache, self.layer_idx)


class ConvertedMamba1Mixer(Converted, KeepsInFp32):
    kept_in_fp32 = ("A_log", "D")
    context_group: dist.ProcessGroup | None = None  # set by `context_parallel`

    def forward(
        self: Any,
        hidden_states: Tensor,
        cache: Cache | None = None,
        attention_mask: Tensor | SeqLayout | None = None,
        **kwargs: Any,
    ) -> Tensor:
        cache, index, layout = pop_cache(cache, kwargs), self.layer_idx, attention_mask
        if not isinstance(layout, SeqLayout):
            given = {"attention_mask": layout, "seq_idx": kwargs.get("seq_idx")}
            layout = model_layout(hidden_states, given, cache is not None, state_ids(cache, index), self.context_group)
        layout = layout.to(hidden_states.device)
        norms = (self.dt_layernorm, self.b_layernorm, self.c_layernorm) if hasattr(self, "dt_layernorm") else ()
        modules, taps = (self.conv1d, self.x_proj, self.dt_proj), self.conv_kernel_size
        parts = Mamba1Parts(*modules, self.A_log, self.D, taps, self.backend, norms)
        in_proj, out_proj = Projection(self.in_proj, self.backend), Projection(self.out_proj, self.backend)
        projected = in_proj(layout.move(hidden_states))
        if cache is None:
            x, z = projected.chunk(2, dim=-1)
            group = self.context_group
            y = mix(parts, x, z, layout)[0] if group is None else parallel.mix_mamba1(parts, x, z, layout, group)
            return layout.move_back(out_proj(y))

        projected, length = layout.move_back(projected), hidden_states.shape[1]
        bounds = (0, *range(max(length - states_to_keep(cache, index, layout), 1), length + 1))
        state, outputs, states = read_state(cache, index, taps), [], []
        for segment, each in segments(projected, layout, bounds):
            x, z = each.move(segment).chunk(2, dim=-1)
            y, state = mix(parts, x, z, each, state)
            outputs.append(each.move_back(y))
            states.append(state)
        write_states(cache, index, layout, projected.chunk(2, dim=-1)[0], states)
        return out_proj(joined(outputs))
