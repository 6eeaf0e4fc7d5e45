"""The Mamba2 computation, over parts that belong to a `Mamba2Block` or to another library's layer."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from . import ops
from .backends.precision import state_dtype
from .layers import Linear, RMSNorm, runs_only_forward
from .ops.checks import INTEGERS, check_tensor
from .padding import RealTokensFirst
from .state import Mamba2State, restarted

# The convolution's input in one piece; the rows that a matrix product needs to run at full speed; and the tokens that
# repay passing a state on.
_PIECE_ELEMENTS, _FEWEST_PIECE_ROWS, _SHORTEST_PIECE = 1 << 22, 1024, 256


class MixerParts(NamedTuple):
    """The modules, parameters and sizes of one mixer.

    in_proj gives, in this order: an optional MLP gate and value, z [H * P], x [H * P], B and C [G * N], dt [H].
    norm takes the scan's output and the gate z. dt_bias, A_log: [H]. D: [H] or [H * P].
    """

    in_proj: Callable[[Tensor], Tensor]
    conv1d: nn.Conv1d
    dt_bias: Tensor
    A_log: Tensor
    D: Tensor
    norm: Callable[[Tensor, Tensor], Tensor]
    out_proj: Callable[[Tensor], Tensor]
    headdim: int
    d_state: int
    ngroups: int
    dt_limit: tuple[float, float]
    backend: str
    chunk_size: int | None = None


def state_shapes(parts: MixerParts, batch: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of a `Mamba2State`'s conv and ssm."""
    channels, _, taps = parts.conv1d.weight.shape
    return (batch, taps - 1, channels), (batch, parts.A_log.shape[0], parts.headdim, parts.d_state)


def _check_state(parts: MixerParts, state: object, batch: int | None, x: Tensor) -> None:
    if not isinstance(state, (tuple, list)) or len(state) != 2:
        raise TypeError(f"state is a {type(state).__name__}; expected a Mamba2State(conv, ssm), as init_state makes")
    for name, value, shape in zip(Mamba2State._fields, state, state_shapes(parts, 0), strict=True):
        check_tensor(
            f"state.{name}", value, ("slots" if batch is None else batch, *shape[1:]), (state_dtype(x),), x.device
        )


def _conv_weight(parts: MixerParts) -> Tensor:
    """[W, K]"""
    if not isinstance(parts.conv1d, nn.Conv1d):
        raise TypeError(
            f"conv1d is a {type(parts.conv1d)}; expected torch's Conv1d, whose weight is read directly. "
            "Adapters such as LoRA can wrap in_proj and out_proj, but not conv1d"
        )
    return parts.conv1d.weight.squeeze(1)


def _skip(parts: MixerParts) -> Tensor:
    """D as [H] or [H, P]."""
    return parts.D if parts.D.shape == parts.A_log.shape else parts.D.view(-1, parts.headdim)


def _project(parts: MixerParts, x: Tensor) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
    """x [..., d] -> the MLP part's output (if there is one), z, xBC and dt."""
    heads = parts.A_log.shape[0]
    sizes = [heads * parts.headdim, parts.conv1d.weight.shape[0], heads]
    projected = parts.in_proj(x)
    d_mlp = (projected.shape[-1] - sum(sizes)) // 2
    if d_mlp == 0:
        z, xBC, dt = projected.split(sizes, dim=-1)
        return None, z, xBC, dt
    gate, value, z, xBC, dt = projected.split([d_mlp, d_mlp, *sizes], dim=-1)
    return ops.gated_norm(value, gate, backend=parts.backend), z, xBC, dt


def _output(parts: MixerParts, mlp: Tensor | None, y: Tensor, z: Tensor) -> Tensor:
    y = parts.norm(y, z)
    return parts.out_proj(y if mlp is None else torch.cat([mlp, y], dim=-1))


def _mix_piece(
    parts: MixerParts, x: Tensor, real: Tensor | None, seq_idx: Tensor | None, state: Mamba2State | None
) -> tuple[Tensor, Mamba2State]:
    """real: bool [B, T], with any padding on the right."""
    conv_state, ssm_state = (None, None) if state is None else state
    lengths = None if real is None else real.sum(1, dtype=torch.int32)
    mlp, z, xBC, dt = _project(parts, x)
    xBC, conv_state = ops.causal_conv(
        xBC,
        _conv_weight(parts),
        parts.conv1d.bias,
        state=conv_state,
        seq_idx=seq_idx,
        lengths=lengths,
        backend=parts.backend,
    )
    group_width = parts.ngroups * parts.d_state
    inputs, B, C = xBC.split([z.shape[-1], group_width, group_width], dim=-1)
    y, ssm_state = ops.ssd(
        inputs.unflatten(-1, (dt.shape[-1], parts.headdim)),
        dt,
        -parts.A_log.to(state_dtype(xBC)).exp(),
        B.unflatten(-1, (parts.ngroups, parts.d_state)),
        C.unflatten(-1, (parts.ngroups, parts.d_state)),
        _skip(parts),
        dt_bias=parts.dt_bias,
        dt_mask=real,
        dt_limit=parts.dt_limit,
        state=ssm_state,
        seq_idx=seq_idx,
        chunk_size=parts.chunk_size,
        backend=parts.backend,
    )
    return _output(parts, mlp, y.flatten(-2), z), Mamba2State(conv_state, ssm_state)


def _piece_length(parts: MixerParts, x: Tensor) -> int | None:
    """How many tokens of each row to take at a time, if not all of them.

    On a CPU, pieces bound the intermediates, so their memory is reused. Smaller ones cost more in calls than they gain.
    """
    if x.device.type != "cpu" or torch.compiler.is_compiling():
        return None
    rows = max(_FEWEST_PIECE_ROWS, _PIECE_ELEMENTS // parts.conv1d.in_channels)
    length = max(_SHORTEST_PIECE, rows // max(1, x.shape[0]) // _SHORTEST_PIECE * _SHORTEST_PIECE)
    modules = [part for part in (parts.in_proj, parts.norm, parts.out_proj) if isinstance(part, nn.Module)]
    if x.shape[1] < length * 3 // 2 or not all(
        runs_only_forward(module, Linear, nn.Linear, RMSNorm) for module in modules
    ):
        return None
    return length


def _mix_in_pieces(
    parts: MixerParts, x: Tensor, real: Tensor | None, seq_idx: Tensor | None, state: Mamba2State | None, length: int
) -> tuple[Tensor, Mamba2State]:
    outputs = []
    for start, piece in zip(range(0, x.shape[1], length), x.split(length, dim=1), strict=True):
        if seq_idx is not None and state is not None and start > 0:
            state = restarted(state, seq_idx[:, start] != seq_idx[:, start - 1])
        piece_real, piece_ids = (
            None if values is None else values[:, start : start + length] for values in (real, seq_idx)
        )
        y, state = _mix_piece(parts, piece, piece_real, piece_ids, state)
        outputs.append(y)
    assert state is not None
    return torch.cat(outputs, dim=1), state


def mix(
    parts: MixerParts,
    x: Tensor,
    attention_mask: Tensor | None = None,
    seq_idx: Tensor | None = None,
    state: Mamba2State | None = None,
) -> tuple[Tensor, Mamba2State]:
    """x [B, T, d] -> y [B, T, d] and the state after it. The arguments are those of `Mamba2Block.forward`."""
    _conv_weight(parts)
    if state is not None:
        _check_state(parts, state, x.shape[0], x)
    if seq_idx is not None:
        check_tensor("seq_idx", seq_idx, x.shape[:2], INTEGERS, x.device)
    order = real = None
    if attention_mask is not None:
        order = RealTokensFirst(attention_mask, x)
        x, real = order.move(x), order.moved_real
        seq_idx = None if seq_idx is None else order.move_ids(seq_idx)
    length = _piece_length(parts, x)
    if length is None:
        y, state = _mix_piece(parts, x, real, seq_idx, state)
    else:
        y, state = _mix_in_pieces(parts, x, real, seq_idx, state, length)
    return y if order is None else order.move_back(y), state


@torch.no_grad()
def mix_step(parts: MixerParts, x: Tensor, state: Mamba2State, slots: Tensor | None = None) -> Tensor:
    """x [B, d] -> y [B, d], advancing `state` in place. The arguments are those of `Mamba2Block.step`."""
    conv_weight = _conv_weight(parts)
    _check_state(parts, state, x.shape[0] if slots is None else None, x)
    mlp, z, xBC, dt = _project(parts, x)
    y = ops.step(
        xBC,
        dt,
        *state,
        conv_weight,
        parts.conv1d.bias,
        parts.A_log,
        parts.dt_bias,
        _skip(parts),
        slots=slots,
        dt_limit=parts.dt_limit,
        backend=parts.backend,
    )
    return _output(parts, mlp, y, z)
