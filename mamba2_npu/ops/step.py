"""The decode step, for one token of each sequence or for a few."""

import math

import torch
from torch import Tensor

from ..backends import checked_name, portable
from ..backends.graphs import is_recording
from ..backends.precision import state_dtype
from .checks import (
    INTEGERS,
    check_positive,
    check_skip,
    check_tensor,
    check_updatable,
    check_values,
    checked_lengths,
    is_transformed,
    mark_updated,
    step_size_range,
)
from .library import define_inference_kernel, define_kernel
from .varlen import check_accepted, check_slots

_OPERANDS = (
    "Tensor xBC, Tensor dt, Tensor(a!) conv_state, Tensor(b!) ssm_state, Tensor conv_weight, Tensor? conv_bias, "
    "Tensor A_log, Tensor dt_bias, Tensor? D, Tensor? slots, float dt_min, float dt_max"
)
_op = define_kernel("step", _OPERANDS, "Tensor")
_varlen_op = define_inference_kernel(
    "step_varlen", f"{_OPERANDS}, Tensor cu_seqlens, Tensor? num_accepted, SymInt max_seqlen", "Tensor"
)


def checked_slots(slots: Tensor, batch: int, slot_count: int, device: torch.device) -> Tensor:
    """`slots` as int32, once it is sure that no two rows would advance one state."""
    check_tensor("slots", slots, (batch,), INTEGERS, device)
    if device.type != "npu" and not is_recording():  # spares launches for a check that is not read there
        ordered = slots.sort().values
        distinct = (ordered != ordered.roll(1)) | (ordered == -1) | (batch == 1)
        valid = distinct & (ordered >= -1) & (ordered < slot_count)
        check_values("slots", ordered, valid, "distinct rows of the state, or -1 for an idle row")
    return slots.to(torch.int32)


def _check_operands(
    xBC: Tensor,
    dt: Tensor,
    conv_state: Tensor,
    ssm_state: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    A_log: Tensor,
    dt_bias: Tensor,
    D: Tensor | None,
    slots: Tensor | None,
) -> None:
    check_tensor("xBC", xBC, ("batch", "channels"))
    batch, width = xBC.shape
    device, dtypes = xBC.device, (state_dtype(xBC),)
    check_tensor(
        "ssm_state", ssm_state, (batch if slots is None else "slots", "heads", "headdim", "d_state"), dtypes, device
    )
    slot_count, heads, headdim, d_state = ssm_state.shape
    check_tensor("conv_weight", conv_weight, (width, "taps"), device=device)
    check_positive(heads=heads, headdim=headdim, d_state=d_state, taps=conv_weight.shape[1])
    groups = (width - heads * headdim) // (2 * d_state)
    if groups < 1 or heads % groups or width != heads * headdim + 2 * groups * d_state:
        raise ValueError(
            f"xBC has {width} channels; expected {heads} * {headdim} + 2 * groups * {d_state}, "
            f"with groups a divisor of {heads}"
        )
    check_tensor("conv_state", conv_state, (slot_count, conv_weight.shape[1] - 1, width), dtypes, device)
    check_tensor("dt", dt, (batch, heads), (xBC.dtype,), device)
    check_tensor("A_log", A_log, (heads,), device=device)
    check_tensor("dt_bias", dt_bias, (heads,), device=device)
    if conv_bias is not None:
        check_tensor("conv_bias", conv_bias, (width,), device=device)
    check_skip(D, heads, headdim, device)
    for name, state in (("conv_state", conv_state), ("ssm_state", ssm_state)):
        if not state.is_contiguous():
            raise ValueError(f"{name} has strides {state.stride()}; expected a contiguous tensor to update in place")
    check_updatable(conv_state=conv_state, ssm_state=ssm_state)
    if slots is not None:
        check_positive(slot_count=slot_count)


def step(
    xBC: Tensor,
    dt: Tensor,
    conv_state: Tensor,
    ssm_state: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    A_log: Tensor,
    dt_bias: Tensor,
    D: Tensor | None = None,
    *,
    slots: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    backend: str | None = None,
) -> Tensor:
    """One token through the convolution, SiLU and the recurrence. Updates both states in place; has no gradient.

    xBC: [batch, W], with W = H * P + 2 * G * N. dt: [batch, H].
    conv_state: [S, K - 1, W] and ssm_state: [S, H, P, N], contiguous fp32.
    conv_weight: [W, K]. conv_bias: [W]. A_log, dt_bias: [H]. D: [H] or [H, P].
    slots: [batch], each row's place in the states, by default its own. A row with -1 is idle: its output is 0.

    Returns y [batch, H * P].
    """
    if is_transformed():
        raise RuntimeError("step updates its states in place, so it has no derivative; use the forward with a state")
    if torch.jit.is_tracing():  # a trace holds only torch's own ops
        parameters = conv_weight, conv_bias, A_log, dt_bias, D
        return portable.step(xBC, dt, conv_state, ssm_state, *parameters, slots, *step_size_range(dt_limit)).detach()
    _check_operands(xBC, dt, conv_state, ssm_state, conv_weight, conv_bias, A_log, dt_bias, D, slots)
    if slots is not None:
        slots = checked_slots(slots, xBC.shape[0], ssm_state.shape[0], xBC.device)
    limits = step_size_range(dt_limit)
    with torch.no_grad():
        y = _op(
            xBC,
            dt,
            conv_state,
            ssm_state,
            conv_weight,
            conv_bias,
            A_log,
            dt_bias,
            D,
            slots,
            *limits,
            checked_name(backend),
        )
    mark_updated(conv_state, ssm_state)
    return y


def step_varlen(
    xBC: Tensor,
    dt: Tensor,
    conv_state: Tensor,
    ssm_state: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    A_log: Tensor,
    dt_bias: Tensor,
    D: Tensor | None = None,
    *,
    cu_seqlens: Tensor,
    slots: Tensor,
    num_accepted: Tensor | None = None,
    max_seqlen: int | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    backend: str | None = None,
) -> Tensor:
    """`step` for a few tokens of each sequence, end to end. Each token gets the bits that a step of its own would give.

    The sequences are those of `causal_conv_varlen`. These states have room for one token, so with `num_accepted` only
    each sequence's first token advances them.
    """
    operands = xBC, dt, conv_state, ssm_state, conv_weight, conv_bias, A_log, dt_bias, D, slots
    _check_operands(*operands)
    count, longest = checked_lengths(cu_seqlens, xBC.shape[0], 0, max_seqlen, xBC.device)
    check_tensor("slots", slots, (count,), (torch.int32,), xBC.device)
    check_slots(slots, ssm_state.shape[0], -1)
    if num_accepted is not None:
        check_accepted(num_accepted, cu_seqlens, 1, longest)
    y = _varlen_op(*operands, *step_size_range(dt_limit), cu_seqlens, num_accepted, longest, checked_name(backend))
    mark_updated(conv_state, ssm_state)
    return y
