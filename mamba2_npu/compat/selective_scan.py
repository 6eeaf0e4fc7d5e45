"""Mamba-1's functions in `mamba_ssm.ops.selective_scan_interface`, which take channels before time."""

import math
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .. import ops
from ..backends.precision import state_dtype
from ..ops.checks import FLOATS, check_tensor
from ..ops.library import allows_kernels, needs_gradients

_NUMBERS = (*FLOATS, torch.complex64, torch.complex128)


def _check_scan(u: Tensor, A: Tensor, B: Tensor, C: Tensor, **others: Tensor | None) -> None:
    check_tensor("u", u, ("batch", "channels", "length"))
    batch, channels, length = u.shape
    check_tensor("A", A, (channels, "d_state"), _NUMBERS, u.device)
    for name, values in (("B", B), ("C", C)):
        axes = getattr(values, "ndim", 3)
        if axes == 2:
            check_tensor(name, values, A.shape, _NUMBERS if A.is_complex() else FLOATS, u.device)
            continue
        tail = (A.shape[1], 2 * length if A.is_complex() else length)
        check_tensor(name, values, (batch, "groups", *tail) if axes == 4 else (batch, *tail), device=u.device)
        if axes == 4 and not torch.jit.is_tracing() and (not values.shape[1] or channels % values.shape[1]):
            raise ValueError(f"{name} has {values.shape[1]} groups; expected a divisor of the {channels} channels of u")
    for name, other in others.items():
        if other is not None:
            check_tensor(name, other, u.shape if name in ("delta", "z") else (channels,), device=u.device)


def _scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
) -> tuple[Tensor, Tensor]:
    _check_scan(u, A, B, C, delta=delta, D=D, z=z, delta_bias=delta_bias)
    if A.is_complex() or B.dim() == 2 or B.shape != C.shape:
        y, state = selective_scan_ref(u, delta, A, B, C, D, z, delta_bias, delta_softplus, return_last_state=True)
        return y, state
    dtype = reduce(torch.promote_types, [each.dtype for each in (u, delta, B, C, z) if each is not None])
    x, dt, B, C = (values.to(dtype).movedim(-1, 1) for values in (u, delta, B, C))
    z = None if z is None else z.to(dtype).transpose(1, 2)
    y, state = ops.selective_scan(x, dt, A, B, C, D, z=z, dt_bias=delta_bias, softplus=bool(delta_softplus))
    return y.transpose(1, 2).to(u.dtype), state


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`ops.selective_scan`. Returns y, followed in a tuple by the last state, fp32 [batch, W, N], if it is asked for.

    u, delta, z, y: [batch, W, T]. A: [W, N]. D, delta_bias: [W]. B, C: [batch, N, T] or [batch, G, N, T].
    The other forms, which `selective_scan_ref` lists, run as that function.
    """
    y, state = _scan(u, delta, A, B, C, D, z, delta_bias, delta_softplus)
    y = y.contiguous()  # callers `view` it
    return (y, state) if return_last_state else y


def _of_token(values: Tensor, t: int, channels: int) -> Tensor:
    """B or C, as [W, N] or [batch, G, N, T] -> what broadcasts to a state [batch, W, N]."""
    return values if values.dim() == 2 else values[..., t].repeat_interleave(channels // values.shape[1], dim=1)


def _recur(state: Tensor, u: Tensor, steps: Tensor, A: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    outputs = []
    for t, (x, step) in enumerate(zip(u[..., None].unbind(2), steps[..., None].unbind(2), strict=True)):
        state = (step * A).exp() * state + step * x * _of_token(B, t, len(A))
        outputs.append((state * _of_token(C, t, len(A))).sum(-1))
    y = torch.stack(outputs, -1)
    return 2 * y.real if y.is_complex() else y, state


def selective_scan_ref(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`selective_scan_fn` as its definition reads, a token at a time in plain torch.

    B or C may also be [W, N], the same for all tokens. A may be complex; y is then twice the real part, and a B or C
    with a time axis has 2 * T values there, real and imaginary parts in turn.
    """
    _check_scan(u, A, B, C, delta=delta, D=D, z=z, delta_bias=delta_bias)
    dtype, length = state_dtype(u), u.shape[2]
    x, steps = u.to(dtype), delta.to(dtype) + (0 if delta_bias is None else delta_bias.to(dtype)[:, None])
    steps = F.softplus(steps) if delta_softplus else steps
    A = A.to(dtype.to_complex() if A.is_complex() else dtype)

    def tokens(values: Tensor, span: slice) -> Tensor:
        if values.dim() == 2:
            return values.to(A.dtype)
        values = values[:, None] if values.dim() == 3 else values
        if not A.is_complex():
            return values[..., span].to(dtype)
        return torch.complex(values[..., 0::2][..., span].to(dtype), values[..., 1::2][..., span].to(dtype))

    # The backward recomputes each run of sqrt(T) tokens, so that it never holds all the states.
    recomputes, size = needs_gradients((x, steps, A, B, C)) and allows_kernels(), math.isqrt(length) + 1
    state, outputs = A.new_zeros(len(u), *A.shape), [x[..., :0]]
    for first in range(0, length, size):
        span = slice(first, first + size)
        operands = state, x[..., span], steps[..., span], A, tokens(B, span), tokens(C, span)
        y, state = checkpoint(_recur, *operands, use_reentrant=False) if recomputes else _recur(*operands)
        outputs.append(y)
    y = torch.cat(outputs, -1) + (0 if D is None else x * D.to(dtype)[:, None])
    y = (y if z is None else y * F.silu(z.to(dtype))).to(u.dtype)
    return (y, state) if return_last_state else y


def _selected(
    name: str, given: Tensor | None, projected: Tensor, bias: Tensor | None, norm: Tensor | None, eps: float, A: Tensor
) -> Tensor:
    """B or C as `selective_scan_fn` takes it: the one that was given, or else x_proj's part [batch, T, N]."""
    if given is not None:
        if bias is not None or norm is not None:
            raise ValueError(f"{name} was given with a bias or a norm's weight; expected those only if x_proj gives it")
        return given
    values = projected if bias is None else projected + bias.to(projected.dtype)
    values = values if norm is None else ops.gated_norm(values, None, norm, eps=eps)
    return values.unflatten(2, (-1, 2)).transpose(1, 2).flatten(2) if A.is_complex() else values.transpose(1, 2)


def _scan_operands(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    A: Tensor,
    B: Tensor | None,
    C: Tensor | None,
    biases: tuple[Tensor | None, Tensor | None],
    norms: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None),
    eps: float = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The u, delta, B, C and z of `selective_scan_fn`. biases: B's and C's. norms: B's, C's and delta's weights."""
    check_tensor("A", A, ("channels", "d_state"), _NUMBERS)
    check_tensor("xz", xz, ("batch", 2 * A.shape[0], "length"))
    check_tensor("conv1d_weight", conv1d_weight, (A.shape[0], 1, "taps"))
    check_tensor("delta_proj_weight", delta_proj_weight, (A.shape[0], "dt_rank"))
    width = 2 * A.shape[1] if A.is_complex() else A.shape[1]
    sizes = [delta_proj_weight.shape[1], width if B is None else 0, width if C is None else 0]
    check_tensor("x_proj_weight", x_proj_weight, ("outputs", A.shape[0]))
    if not torch.jit.is_tracing() and len(x_proj_weight) < sum(sizes):
        raise ValueError(f"x_proj_weight has {len(x_proj_weight)} rows; expected {sum(sizes)}, for delta, B and C")
    x, z = xz.transpose(1, 2).chunk(2, dim=2)
    x, _ = ops.causal_conv(x, conv1d_weight[:, 0], conv1d_bias)
    # In torch's order of sums, which the tolerances of upstream's tests of these functions take for granted.
    projected = F.linear(x, x_proj_weight)
    delta, own_B, _, own_C = projected.split([*sizes[:2], projected.shape[2] - sum(sizes), sizes[2]], dim=2)
    delta = F.linear(delta, delta_proj_weight)
    delta = delta if norms[2] is None else ops.gated_norm(delta, None, norms[2], eps=eps)
    B, C = _selected("B", B, own_B, biases[0], norms[0], eps, A), _selected("C", C, own_C, biases[1], norms[1], eps, A)
    return x.transpose(1, 2), delta.transpose(1, 2), B, C, z.transpose(1, 2)


def mamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
    checkpoint_lvl: int = 1,
    b_rms_weight: Tensor | None = None,
    c_rms_weight: Tensor | None = None,
    dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6,
) -> Tensor:
    """All of a Mamba-1 layer after in_proj: xz [batch, 2 * W, T], x and then the gate -> [batch, T, d_model].

    conv1d_weight: [W, 1, K]. delta_proj_weight: [W, R]. out_proj_weight: [d_model, W].
    x_proj_weight: [R + 2 * N, W], without the rows of a B or C that is given.
    The RMS norms are of B, C and the widened delta. Both values of `checkpoint_lvl` run the same code.
    """
    if checkpoint_lvl not in (0, 1):
        raise ValueError(f"checkpoint_lvl is {checkpoint_lvl!r}; expected 0 or 1")
    weights = conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight
    biases, norms = (B_proj_bias, C_proj_bias), (b_rms_weight, c_rms_weight, dt_rms_weight)
    u, delta, B, C, z = _scan_operands(xz, *weights, A, B, C, biases, norms, b_c_dt_rms_eps)
    y, _ = _scan(u, delta, A, B, C, D, z, delta_bias, delta_softplus)
    return F.linear(y.transpose(1, 2), out_proj_weight, out_proj_bias)


def mamba_inner_fn_no_out_proj(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
) -> Tensor:
    """The forks' `mamba_inner_fn` up to out_proj. Returns [batch, W, T]."""
    weights = conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight
    u, delta, B, C, z = _scan_operands(xz, *weights, A, B, C, (B_proj_bias, C_proj_bias))
    return _scan(u, delta, A, B, C, D, z, delta_bias, delta_softplus)[0].contiguous()


def bimamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    A_b: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
) -> Tensor:
    """The forks' `mamba_inner_fn` that adds a second scan, which runs backwards in time with A_b [W, N]."""
    check_tensor("A_b", A_b, ("channels", "d_state"))
    weights = conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight
    u, delta, B, C, z = _scan_operands(xz, *weights, A, B, C, (B_proj_bias, C_proj_bias))
    y, _ = _scan(u, delta, A, B, C, D, z, delta_bias, delta_softplus)
    u, delta, B, C, z = (values if values.dim() == 2 else values.flip(-1) for values in (u, delta, B, C, z))
    y = y + _scan(u, delta, A_b, B, C, D, z, delta_bias, delta_softplus)[0].flip(-1)
    return F.linear(y.transpose(1, 2), out_proj_weight, out_proj_bias)
