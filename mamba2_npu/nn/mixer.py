"""The Mamba2 computation, over parts that belong to a `Mamba2Block` or to another library's layer."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .. import ops
from ..backends.portable.indexing import take_tokens
from ..backends.precision import cast, state_dtype
from ..ops.checks import check_tensor
from ..ops.step import checked_slots
from ..state import Mamba2State
from .layers import Projection, RMSNorm, is_plain, is_plain_conv
from .layout import SeqLayout, is_readable

# The parameters of the recurrence. They stay fp32 in a 16-bit language model, and take no weight decay.
RECURRENCE_PARAMETERS = ("A_log", "D", "dt_bias")

# On a CPU, long input is processed in segments, so that the intermediates stay small and their memory is reused.
_SEGMENT_ELEMENTS = 1 << 22  # of the convolution's input
_FEWEST_SEGMENT_ROWS = 1024  # with fewer, a GEMM does not reach full speed
_SHORTEST_SEGMENT = 256  # below this many tokens, carrying the state costs more than it saves


class MixerParts(NamedTuple):
    """The modules, parameters and sizes of one mixer.

    in_proj gives, in this order: an optional MLP gate and value, z [H * P], x [H * P], B and C [G * N], dt [H].
    norm takes the scan's output and the gate z. dt_bias, A_log: [H]. D: [H] or [H * P].
    """

    in_proj: Callable[[Tensor], Tensor]
    conv1d: Any
    dt_bias: Tensor
    A_log: Tensor
    D: Tensor
    norm: Callable[[Tensor, Tensor], Tensor]
    out_proj: Callable[[Tensor], Tensor]
    headdim: int
    d_state: int
    d_conv: int
    ngroups: int
    dt_limit: tuple[float, float]
    backend: str
    chunk_size: int | None = None


class HasConv(Protocol):
    """What `convolve` needs of a mixer's parts."""

    @property
    def conv1d(self) -> Any: ...
    @property
    def d_conv(self) -> int: ...
    @property
    def backend(self) -> str: ...


def conv_dim(parts: MixerParts) -> int:
    return parts.A_log.shape[0] * parts.headdim + 2 * parts.ngroups * parts.d_state


def state_shapes(parts: MixerParts, batch: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of a `Mamba2State`'s conv and ssm."""
    return (batch, parts.d_conv - 1, conv_dim(parts)), (batch, parts.A_log.shape[0], parts.headdim, parts.d_state)


def check_state(parts: MixerParts, state: Mamba2State, batch: int | str, x: Tensor) -> None:
    """Refuse a state that does not fit this mixer and its input x. A string as `batch` allows any size."""
    for name, value, shape in zip(("conv", "ssm"), (state.conv, state.ssm), state_shapes(parts, 0), strict=True):
        check_tensor(f"state.{name}", value, (batch, *shape[1:]), (state_dtype(x),), x.device)


def convolve(parts: HasConv, x: Tensor, state: Tensor | None, layout: SeqLayout) -> tuple[Tensor, Tensor]:
    """`ops.causal_conv` of x [batch, T, W] with `conv1d`'s weights, or by calling it if it is hooked or wrapped."""
    conv1d, lengths = parts.conv1d, None if layout.padding is None else layout.padding.lengths
    if is_plain_conv(conv1d):
        options: dict[str, Any] = {"state": state, "seq_idx": layout.documents, "lengths": lengths}
        return ops.causal_conv(x, conv1d.weight.squeeze(1), conv1d.bias, **options, backend=parts.backend)

    if getattr(conv1d, "padding_mode", "zeros") != "zeros":
        raise ValueError(f"conv1d has padding_mode {conv1d.padding_mode!r}; expected 'zeros', as a new state holds")
    # The module knows neither states nor documents, so it is given the state first, and zeros between the documents.
    (batch, length, width), history = x.shape, parts.d_conv - 1
    earlier = x.new_zeros(batch, history, width, dtype=state_dtype(x)) if state is None else state
    if not x.numel():
        return x, earlier.clone()
    places = torch.arange(length, device=x.device).expand(batch, length)
    ends = places[:, -1:] + 1 if lengths is None else lengths[:, None]
    if layout.documents is not None:
        gaps = history * layout.documents.values
        most = int(gaps.max()) if is_readable(gaps) else history * length
        places, ends = places + gaps, ends + gaps[:, -1:]
        x = x.new_zeros(batch, length + most, width).scatter(1, places[..., None].expand_as(x), x)
    inputs = torch.cat([earlier, x.to(earlier.dtype)], dim=1)
    given = x if state is None else inputs.to(x.dtype)
    y = conv1d(given.mT).mT
    if y.shape[1] != given.shape[1] + history:
        raise ValueError(
            f"conv1d gave {y.shape[1]} steps for {given.shape[1]}; expected {history} more, as a causal one"
        )
    y = take_tokens(y, places if state is None else places + history)
    final = take_tokens(inputs, ends + torch.arange(history, device=x.device))
    return nn.functional.silu(y).to(x.dtype), final


def _skip(parts: MixerParts) -> Tensor:
    """D as [H] or [H, P]."""
    return parts.D if parts.D.shape == parts.A_log.shape else parts.D.view(-1, parts.headdim)


def _split_projection(parts: MixerParts, projected: Tensor) -> tuple[Tensor, ...]:
    """The MLP's gate and value (if there is one), z, xBC and dt."""
    heads = parts.A_log.shape[0]
    sizes = [heads * parts.headdim, conv_dim(parts), heads]
    d_mlp = (projected.shape[-1] - sum(sizes)) // 2
    return projected.split(sizes if d_mlp == 0 else [d_mlp, d_mlp, *sizes], dim=-1)


def _mlp(parts: MixerParts, gate_and_value: list[Tensor]) -> Tensor | None:
    return ops.gated_norm(gate_and_value[1], gate_and_value[0], backend=parts.backend) if gate_and_value else None


def branches(parts: MixerParts, projected: Tensor) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
    """in_proj's output -> the MLP part's output (if there is one), z, xBC and dt."""
    *of_mlp, z, xBC, dt = _split_projection(parts, projected)
    return _mlp(parts, of_mlp), z, xBC, dt


def widened(values: Tensor) -> Tensor:
    """The scan's output can exceed fp16's range before the norm brings it back, so fp16 is scanned in fp32."""
    return values.float() if values.dtype == torch.float16 else values


def gate(parts: MixerParts, mlp: Tensor | None, y: Tensor, z: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """out_proj's input. `dtype` is that of the projection, if z has been widened already."""
    dtype = dtype or z.dtype
    y = parts.norm(y, z) if y.dtype == dtype else parts.norm(y, cast(z, y.dtype)).to(dtype)
    return y if mlp is None else torch.cat([mlp, y], dim=-1)


def split_xBC(parts: MixerParts, xBC: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The convolved xBC [batch, T, W] -> the scan's x [batch, T, H, P], and its B and C [batch, T, G, N]."""
    groups, width = (parts.ngroups, parts.d_state), parts.ngroups * parts.d_state
    x, B, C = widened(xBC).split([conv_dim(parts) - 2 * width, width, width], dim=-1)
    rows = x.shape[:-1]  # ONNX's tracing exporter would fix these sizes in an `unflatten`
    return x.view(*rows, parts.A_log.shape[0], parts.headdim), B.view(*rows, *groups), C.view(*rows, *groups)


def scan(
    parts: MixerParts, x: Tensor, B: Tensor, C: Tensor, dt: Tensor, state: Tensor | None, layout: SeqLayout
) -> tuple[Tensor, Tensor]:
    """The results of `split_xBC` and dt [batch, T, H] -> y [batch, T, H * P] and the next ssm state."""
    y, state = ops.ssd(
        x,
        dt,
        -parts.A_log.to(state_dtype(x)).exp(),
        B,
        C,
        _skip(parts),
        dt_bias=parts.dt_bias,
        dt_mask=None if layout.padding is None else layout.padding.moved_real,
        dt_limit=parts.dt_limit,
        state=state,
        seq_idx=layout.documents,
        chunk_size=parts.chunk_size,
        backend=parts.backend,
    )
    return y.flatten(-2), state


def segment_length(parts: MixerParts, x: Tensor, *steps: object) -> int | None:
    """How many tokens of each row to process at a time, if not all of them.

    steps: the parts that would be called on each segment. A hook on one of them expects whole rows.
    """
    if x.device.type != "cpu" or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return None
    rows = max(_FEWEST_SEGMENT_ROWS, _SEGMENT_ELEMENTS // conv_dim(parts))
    length = max(_SHORTEST_SEGMENT, rows // max(1, x.shape[0]) // _SHORTEST_SEGMENT * _SHORTEST_SEGMENT)
    if x.shape[1] < length * 3 // 2 or not is_plain_conv(parts.conv1d):
        return None
    modules = [part.module if isinstance(part, Projection) else part for part in steps]
    if not all(is_plain(module, nn.Linear, RMSNorm) for module in modules if isinstance(module, nn.Module)):
        return None
    return length


def _mix(
    parts: MixerParts, projected: Tensor, layout: SeqLayout, state: Mamba2State | None
) -> tuple[Tensor, Mamba2State]:
    """in_proj's output -> out_proj's input and the next state. Both tensors are in the order of `layout.move`."""
    conv, ssm = (None, None) if state is None else (layout.initial(state.conv), layout.initial(state.ssm))
    mlp, z, xBC, dt = branches(parts, projected)
    xBC, conv = convolve(parts, xBC, conv, layout)
    y, ssm = scan(parts, *split_xBC(parts, xBC), dt, ssm, layout)
    seq_idx = layout.next_ids(None if state is None else state.seq_idx)
    return gate(parts, mlp, y, z), Mamba2State(conv, ssm, seq_idx)


def segments(x: Tensor, layout: SeqLayout, bounds: tuple[int, ...]) -> list[tuple[Tensor, SeqLayout]]:
    pieces = x.split([end - start for start, end in pairwise(bounds)], dim=1)
    return list(zip(pieces, layout.split(bounds), strict=True))


def _segments_of(size: int | None, x: Tensor, layout: SeqLayout) -> list[tuple[Tensor, SeqLayout]]:
    return [(x, layout)] if size is None else segments(x, layout, (*range(0, x.shape[1], size), x.shape[1]))


def joined(outputs: list[Tensor]) -> Tensor:
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def prefill(
    parts: MixerParts, x: Tensor, layout: SeqLayout, state: Mamba2State | None = None, rollback: int = 0
) -> tuple[Tensor, list[Mamba2State]]:
    """x [batch, T, d] -> y [batch, T, d], and a list that ends with the next state. `state` is left unchanged.

    rollback: the list also gets the states from up to this many tokens earlier, for speculative decoding.
    """
    if state is not None:
        check_state(parts, state, x.shape[0], x)
    if rollback and x.shape[1] > 1:
        return prefill_projected(parts, layout.move_back(parts.in_proj(layout.move(x))), layout, state, rollback)
    outputs = []
    for segment, each in _segments_of(segment_length(parts, x, parts.in_proj, parts.norm, parts.out_proj), x, layout):
        y, state = _mix(parts, parts.in_proj(each.move(segment)), each, state)
        outputs.append(each.move_back(parts.out_proj(y)))
    assert state is not None
    return joined(outputs), [state]


def prefill_projected(
    parts: MixerParts, projected: Tensor, layout: SeqLayout, state: Mamba2State | None = None, rollback: int = 0
) -> tuple[Tensor, list[Mamba2State]]:
    """`prefill` from in_proj's output [batch, T, channels], for a caller that needs that too."""
    if state is not None:
        check_state(parts, state, projected.shape[0], projected)
    length, outputs, states = projected.shape[1], [], []
    if rollback and length > 1:
        for segment, each in segments(projected, layout, (0, *range(max(length - rollback, 1), length + 1))):
            y, state = _mix(parts, each.move(segment), each, state)
            outputs.append(each.move_back(y))
            states.append(state)
        # The projections still see all tokens at once, which is what makes verifying a draft cheap.
        return parts.out_proj(joined(outputs)), states
    for segment, each in _segments_of(segment_length(parts, projected, parts.norm, parts.out_proj), projected, layout):
        y, state = _mix(parts, each.move(segment), each, state)
        outputs.append(each.move_back(parts.out_proj(y)))
    assert state is not None
    return joined(outputs), [state]


def _decode_by_prefill(parts: MixerParts, x: Tensor, state: Mamba2State, slots: Tensor | None) -> Tensor:
    rows = (
        torch.arange(len(x), device=x.device)
        if slots is None
        else checked_slots(slots, len(x), len(state.ssm), x.device)
    )
    active = (rows >= 0) & (rows < len(state.ssm))
    y, (after,) = prefill(parts, x[:, None], SeqLayout(), state.map(lambda values: values[rows * active]))
    for values, new in zip(state, after, strict=True):
        values[rows[active]] = new[active]
    return y[:, 0]


@torch.no_grad()
def decode(parts: MixerParts, x: Tensor, state: Mamba2State, slots: Tensor | None = None) -> Tensor:
    """x [batch, d] -> y [batch, d], advancing `state` in place. The arguments are those of `Mamba2Block.step`."""
    check_state(parts, state, x.shape[0] if slots is None else "slots", x)
    if not is_plain_conv(parts.conv1d):
        return _decode_by_prefill(parts, x, state, slots)
    projected = parts.in_proj(x)
    *of_mlp, z, xBC, dt = _split_projection(parts, projected)
    if (wide := widened(projected)) is not projected:  # one launch for all three
        z, xBC, dt = _split_projection(parts, wide)[-3:]
    y = ops.step(
        xBC,
        dt,
        state.conv,
        state.ssm,
        parts.conv1d.weight.squeeze(1),
        parts.conv1d.bias,
        parts.A_log,
        parts.dt_bias,
        _skip(parts),
        slots=slots,
        dt_limit=parts.dt_limit,
        backend=parts.backend,
    )
    return parts.out_proj(gate(parts, _mlp(parts, of_mlp), y, z, projected.dtype))
