"""What a Mamba-1 layer computes between in_proj and out_proj, for the drop-in's layer and for converted ones."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from .. import ops
from ..backends.precision import cast, state_dtype
from ..state import Mamba2State
from .layers import Projection
from .layout import SeqLayout
from .mixer import convolve


class Mamba1Parts(NamedTuple):
    """The modules and parameters of one direction. Its sizes are read from them, since some projects prune them.

    x_proj gives, in this order: dt_proj's input, B [N] and C [N]. `norms`, if there are any, are for those three.
    A_log: [W, N]. D: [W].
    """

    conv1d: nn.Module
    x_proj: nn.Module
    dt_proj: nn.Module
    A_log: Tensor
    D: Tensor
    d_conv: int
    backend: str
    norms: tuple[Callable[[Tensor], Tensor], ...] = ()


class Selection(NamedTuple):
    """What the tokens choose: dt [batch, T, W], before its bias [W], and B and C [batch, T, N]."""

    dt: Tensor
    dt_bias: Tensor | None
    B: Tensor
    C: Tensor


def select(parts: Mamba1Parts, x: Tensor) -> Selection:
    """Of the convolved x [batch, T, W]."""
    selected, d_state = Projection(parts.x_proj, parts.backend)(x), parts.A_log.shape[1]
    dt, B, C = selected.split([selected.shape[-1] - 2 * d_state, d_state, d_state], dim=-1)
    if parts.norms:
        dt, B, C = (cast(norm(values), values.dtype) for norm, values in zip(parts.norms, (dt, B, C), strict=True))
    return Selection(*Projection(parts.dt_proj, parts.backend).before_bias(dt), B, C)


def scan(
    parts: Mamba1Parts,
    x: Tensor,
    z: Tensor | None,
    layout: SeqLayout,
    state: Tensor | None,
    selection: Selection | None = None,
) -> tuple[Tensor, Tensor]:
    """The convolved x and the gate z [batch, T, W] -> y [batch, T, W] and the next ssm state."""
    dt, dt_bias, B, C = selection or select(parts, x)
    return ops.selective_scan(
        x,
        cast(dt, x.dtype),
        -parts.A_log.to(state_dtype(x)).exp(),
        cast(B, x.dtype),
        cast(C, x.dtype),
        parts.D,
        z=z,
        dt_bias=dt_bias,
        dt_mask=None if layout.padding is None else layout.padding.moved_real,
        state=state,
        seq_idx=layout.documents,
        backend=parts.backend,
    )


def mix(
    parts: Mamba1Parts, x: Tensor, z: Tensor | None, layout: SeqLayout, state: Mamba2State | None = None
) -> tuple[Tensor, Mamba2State]:
    """x and the gate z [batch, T, W], in the order of `layout.move` -> out_proj's input and the next state.

    A state's conv is [batch, d_conv - 1, W] and its ssm [batch, W, N]. `state` is left unchanged.
    """
    conv, ssm = (None, None) if state is None else (layout.initial(state.conv), layout.initial(state.ssm))
    x, conv = convolve(parts, x, conv, layout)
    y, ssm = scan(parts, x, z, layout, ssm)
    return y, Mamba2State(conv, ssm, layout.next_ids(None if state is None else state.seq_idx))
