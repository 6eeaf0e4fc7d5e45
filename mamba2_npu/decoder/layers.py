"""The decoder's layers. Each maps the flat tokens x [T, d] of a step to [T, d], with our ops and views alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..ops.add_rms_norm import add_two_rms_norm
from ..ops.pointwise import concat, scaled_add
from ..ops.step import step_varlen
from .batch import Batch
from .projections import Project, project_all


class Step(NamedTuple):
    """What the layers see of a step. cache: the tensors of `Cache.layers`. embeddings: [T, d]."""

    batch: Batch
    cache: Sequence[Mapping[str, Tensor]]
    embeddings: Tensor

    @property
    def adapters(self) -> Tensor:
        return self.batch.adapter_ids


class Addends(NamedTuple):
    """x * x_scale + other * other_scale, left for the next norm to add up, which saves a device the launches."""

    x: Tensor
    x_scale: float
    other: Tensor
    other_scale: float


Layer = Callable[[Tensor, Step], Tensor]
Output = Tensor | Addends
BlockLayer = Callable[[Tensor, Step], Output]


def _sum(x: Tensor, x_scale: float, other: Tensor, other_scale: float, backend: str) -> Output:
    if x.device.type == "npu" and (x.shape, x.dtype) == (other.shape, other.dtype):
        return Addends(x, x_scale, other, other_scale)
    return scaled_add(x, x_scale, other=scaled_add(other, other_scale, backend=backend), backend=backend)


@dataclass
class Norm:
    """`ops.add_rms_norm`"""

    weight: Tensor
    eps: float
    backend: str
    residual_in_fp32: bool = False
    round_input: bool = False

    def __call__(self, x: Output, residual: Tensor | None = None, scale: float = 1.0) -> tuple[Tensor, Tensor]:
        if isinstance(x, Addends):
            options = self.weight, self.eps, self.residual_in_fp32, self.round_input, self.backend
            return add_two_rms_norm(x.x, x.x_scale * scale, x.other, x.other_scale * scale, residual, *options)
        return ops.add_rms_norm(
            x,
            residual,
            self.weight,
            eps=self.eps,
            scale=scale,
            residual_in_fp32=self.residual_in_fp32,
            round_input=self.round_input,
            backend=self.backend,
        )


@dataclass
class GatedNorm:
    """`ops.gated_norm`. Without a weight it only gates."""

    backend: str
    weight: Tensor | None = None
    eps: float = 1e-5
    group_size: int | None = None
    norm_before_gate: bool = False

    def __call__(self, x: Tensor, z: Tensor) -> Tensor:
        return ops.gated_norm(
            x,
            z,
            self.weight,
            eps=self.eps,
            group_size=self.group_size,
            norm_before_gate=self.norm_before_gate,
            backend=self.backend,
        )


@dataclass
class Conv:
    """A causal convolution that keeps its inputs in the slots of a layer's "conv". weight: [W, K]."""

    weight: Tensor
    bias: Tensor | None
    silu: bool
    backend: str

    def __call__(self, x: Tensor, state: Tensor, batch: Batch) -> Tensor:
        return ops.causal_conv_varlen(
            x,
            state,
            self.weight,
            self.bias,
            cu_seqlens=batch.cu_seqlens,
            slots=batch.slots,
            num_accepted=batch.for_replay(partial(self, x, state)),
            num_decodes=batch.num_decodes,
            max_seqlen=batch.max_seqlen,
            silu=self.silu,
            backend=self.backend,
        )


@dataclass
class Mamba2:
    """in_proj gives an optional MLP's gate and value, z, xBC and dt, as in `MixerParts`. index: in the cache."""

    index: int
    in_proj: Project
    conv: Conv
    A_log: Tensor
    dt_bias: Tensor
    D: Tensor
    dt_limit: tuple[float, float]
    norm: GatedNorm
    out_proj: Project
    backend: str
    input_scale: float = 1.0
    projection_scale: float = 1.0
    projection_gains: Tensor | None = None

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        backend, dtype, cache = self.backend, x.dtype, step.cache[self.index]
        conv_state, ssm_state = cache["conv"], cache["ssm"]
        projected = self.in_proj(scaled_add(x, self.input_scale, backend=backend), step.adapters)
        # The scan's output can exceed fp16's range before the norm brings it back.
        wider = torch.float32 if dtype == torch.float16 else None
        projected = scaled_add(projected, self.projection_scale, self.projection_gains, dtype=wider, backend=backend)
        heads, headdim, _ = ssm_state.shape[1:]
        sizes = [heads * headdim, conv_state.shape[2], heads]
        d_mlp = (projected.shape[1] - sum(sizes)) // 2
        gate, value, z, xBC, dt = projected.split_with_sizes([d_mlp, d_mlp, *sizes], dim=1)
        y = self.norm(self._mix(xBC, dt, conv_state, ssm_state, step.batch), z)
        if d_mlp:
            y = concat(ops.activation(gate, "silu", value, backend=backend), y, backend=backend)
        return self.out_proj(scaled_add(y, dtype=dtype, backend=backend), step.adapters)

    def _mix(self, xBC: Tensor, dt: Tensor, conv_state: Tensor, ssm_state: Tensor, batch: Batch) -> Tensor:
        if batch.stepwise:
            return self._steps(xBC, dt, conv_state, ssm_state, batch)
        count = batch.num_decodes
        if count == len(xBC) == len(batch.slots):
            return self._decode(xBC, dt, conv_state, ssm_state, batch)
        if xBC.is_cpu or not 0 < count < len(batch.slots):
            return self._prefill(xBC, dt, conv_state, ssm_state, batch)
        # A device's scan would pad each decoded token to a whole chunk.
        decodes = batch._replace(slots=batch.slots[:count])
        prompts = batch._replace(slots=batch.slots[count:], cu_seqlens=batch.cu_seqlens[count:] - count, num_decodes=0)
        decoded = self._decode(xBC[:count], dt[:count], conv_state, ssm_state, decodes)
        return torch.cat([decoded, self._prefill(xBC[count:], dt[count:], conv_state, ssm_state, prompts)])

    def _decode(self, xBC: Tensor, dt: Tensor, conv_state: Tensor, ssm_state: Tensor, batch: Batch) -> Tensor:
        """With one token for each sequence, one op does both."""
        weights = self.conv.weight, self.conv.bias, self.A_log, self.dt_bias, self.D
        return ops.step(
            xBC, dt, conv_state, ssm_state, *weights, slots=batch.slots, dt_limit=self.dt_limit, backend=self.backend
        )

    def _steps(self, xBC: Tensor, dt: Tensor, conv_state: Tensor, ssm_state: Tensor, batch: Batch) -> Tensor:
        return step_varlen(
            *(xBC, dt, conv_state, ssm_state, self.conv.weight, self.conv.bias, self.A_log, self.dt_bias, self.D),
            cu_seqlens=batch.cu_seqlens,
            slots=batch.slots,
            num_accepted=batch.for_replay(partial(self._steps, xBC, dt, conv_state, ssm_state)),
            max_seqlen=batch.max_seqlen,
            dt_limit=self.dt_limit,
            backend=self.backend,
        )

    def _prefill(self, xBC: Tensor, dt: Tensor, conv_state: Tensor, ssm_state: Tensor, batch: Batch) -> Tensor:
        heads, headdim, d_state = ssm_state.shape[1:]
        width = (xBC.shape[1] - heads * headdim) // 2
        x, B, C = self.conv(xBC, conv_state, batch).split([heads * headdim, width, width], dim=1)
        return ops.ssd_varlen(
            x.unflatten(1, (heads, headdim)),
            ssm_state,
            dt,
            -self.A_log.to(ssm_state.dtype).exp(),  # of weights alone, so a graph may keep it
            B.unflatten(1, (-1, d_state)),
            C.unflatten(1, (-1, d_state)),
            self.D,
            cu_seqlens=batch.cu_seqlens,
            slots=batch.slots,
            dt_bias=self.dt_bias,
            dt_limit=self.dt_limit,
            num_decodes=batch.num_decodes,
            max_seqlen=batch.max_seqlen,
            backend=self.backend,
        ).flatten(1)


class Rope(NamedTuple):
    inv_freq: Tensor
    scale: float = 1.0
    interleaved: bool = False


@dataclass
class Attend:
    """The part of attention between its projections: [T, heads * head_dim] each. index: its place in the cache."""

    index: int
    scale: float | None
    rope: Rope | None
    backend: str

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, step: Step) -> Tensor:
        batch, cache = step.batch, step.cache[self.index]
        query, key, value = (each.unflatten(1, (-1, cache["keys"].shape[3])) for each in (query, key, value))
        if (rope := self.rope) is not None:
            query, key = ops.rope(
                query,
                key,
                batch.positions,
                rope.inv_freq,
                scale=rope.scale,
                interleaved=rope.interleaved,
                backend=self.backend,
            )
        return ops.paged_attention(
            query,
            key,
            value,
            cache["keys"],
            cache["values"],
            block_tables=batch.block_tables,
            context_lens=batch.context_lens,
            cu_seqlens=batch.cu_seqlens,
            scale=self.scale,
            num_decodes=batch.num_decodes,
            max_seqlen=batch.max_seqlen,
            stepwise=batch.stepwise,
            backend=self.backend,
        ).flatten(1)


@dataclass
class Attention:
    q_proj: Project
    k_proj: Project
    v_proj: Project
    attend: Attend
    o_proj: Project

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        query, key, value = project_all(x, self.q_proj, self.k_proj, self.v_proj, adapter_ids=step.adapters)
        return self.o_proj(self.attend(query, key, value, step), step.adapters)


@dataclass
class MHA:
    """mamba_ssm's attention. in_proj gives `sizes` for query, key and value, then an MLP's value and gate."""

    in_proj: Project
    sizes: list[int]
    conv: Conv | None
    attend: Attend
    out_proj: Project
    backend: str

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        projected, width = self.in_proj(x, step.adapters), sum(self.sizes)
        d_mlp = (projected.shape[1] - width) // 2
        qkv, value, gate = projected.split([width, d_mlp, d_mlp], dim=1)
        if self.conv is not None:
            qkv = self.conv(qkv, step.cache[self.attend.index]["conv"], step.batch)
        q, k, v = qkv.split(self.sizes, dim=1)
        y = self.attend(q, k, v, step)
        if d_mlp:
            y = concat(y, ops.activation(gate, "silu", value, backend=self.backend), backend=self.backend)
        return self.out_proj(y, step.adapters)


@dataclass
class MLP:
    """down(activation(gate * gate_scale) * up), or down(activation(up)) without a gate.

    gate_half: for an `up` that gives both, which half of it is the gate.
    """

    up: Project
    down: Project
    activation: str
    backend: str
    gate: Project | None = None
    gate_half: int | None = None
    gate_scale: float = 1.0

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        other: Tensor | None
        if self.gate is not None:
            other, activated = project_all(x, self.up, self.gate, adapter_ids=step.adapters)
        elif self.gate_half is not None:
            halves = self.up(x, step.adapters).chunk(2, dim=1)
            activated, other = halves[self.gate_half], halves[1 - self.gate_half]
        else:
            activated, other = self.up(x, step.adapters), None
        y = ops.activation(activated, self.activation, other, scale=self.gate_scale, backend=self.backend)
        return self.down(y, step.adapters)


@dataclass
class Router:
    """`route` is `ops.route` with its options. inputs: what it makes of x first, for mixed adapters."""

    route: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    weight: Tensor
    inputs: Project | None = None

    def __call__(self, x: Tensor, adapter_ids: Tensor) -> tuple[Tensor, Tensor]:
        return self.route(x if self.inputs is None else self.inputs(x, adapter_ids), self.weight)


@dataclass
class MoE:
    """Routed experts beside a shared one. latent: the projections into and out of the routed ones' narrower space."""

    route: Router
    up: ops.ExpertWeights
    down: ops.ExpertWeights
    activation: str
    gated: bool
    shared: Layer
    backend: str
    latent: tuple[Project, Project] | None = None

    def __call__(self, x: Tensor, step: Step) -> Output:
        weights, ids = self.route(x, step.adapters)
        y = x if self.latent is None else self.latent[0](x, step.adapters)
        y = ops.experts(
            y,
            weights,
            ids,
            self.up,
            self.down,
            activation=self.activation,
            gated=self.gated,
            adapter_ids=step.adapters,
            backend=self.backend,
        )
        y = y if self.latent is None else self.latent[1](y, step.adapters)
        return _sum(y, 1.0, self.shared(x, step), 1.0, self.backend)


@dataclass
class SideBySide:
    """Falcon-H1's mixer and attention, on the same input."""

    mixer: Layer
    mixer_scale: float
    attention: Layer
    attention_in_scale: float
    attention_out_scale: float
    backend: str

    def __call__(self, x: Tensor, step: Step) -> Output:
        attended = self.attention(scaled_add(x, self.attention_in_scale, backend=self.backend), step)
        return _sum(self.mixer(x, step), self.mixer_scale, attended, self.attention_out_scale, self.backend)


@dataclass
class Block:
    """A norm and a layer, whose output times `scale` joins the residual stream in the next block's norm."""

    norm: Norm
    layer: BlockLayer
    scale: float = 1.0

    def __call__(self, x: Output, scale: float, residual: Tensor | None, step: Step) -> tuple[Output, Tensor]:
        """The stream is x * scale + residual. Returns the layer's output, and the stream before it."""
        x, residual = self.norm(x, residual, scale)
        return self.layer(x, step), residual


@dataclass(kw_only=True)
class SharedBlock(Block):
    """Zamba2's hybrid layer: a transformer over the stream and the embeddings adds to the mixer's input alone."""

    attention_norm: Norm
    attention: Layer
    mlp_norm: Norm
    mlp: Layer
    linear: Project
    backend: str

    def __call__(self, x: Output, scale: float, residual: Tensor | None, step: Step) -> tuple[Output, Tensor]:
        assert isinstance(x, Tensor)  # only mixers come before it
        residual = scaled_add(x, scale, other=residual, backend=self.backend)
        y = self.attention(self.attention_norm(concat(residual, step.embeddings, backend=self.backend))[0], step)
        y = self.linear(self.mlp(self.mlp_norm(y)[0], step), step.adapters)
        return self.layer(self.norm(y, residual)[0], step), residual
