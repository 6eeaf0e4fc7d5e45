"""Upstream's functions for Mamba-3, with its names and layouts."""

import torch
from torch import Tensor

from .. import ops
from ..backends import checked_name
from ..nn.layout import SeqLayout
from ..ops.checks import FLOATS, check_positive, check_tensor, check_values
from .mamba3_scan import Recurrence, State, Tokens, rank_gates, scan, scan_documents, sum_ranks


def _checked_scan(
    tokens: Tokens, weights: Recurrence, state: State | None, cu_seqlens: Tensor | None, wants_state: bool
) -> tuple[Tensor, State]:
    """`scan` for upstream's functions, in whose `tokens` log_decay, dt and trap are still [batch, H, T]."""
    Q, K, V, ADT, DT, Trap, Angles = tokens
    check_tensor("V", V, ("batch", "length", "heads", "headdim"))
    batch, length, heads, headdim = V.shape
    check_tensor("Q", Q, (batch, length, "rank", "groups", "d_state"), device=V.device)
    rank, groups, d_state = Q.shape[2:]
    check_positive(rank=rank, groups=groups, chunk_size=weights.chunk_size)
    for name, values, shape in (
        ("K", K, Q.shape),
        *((name, values, (batch, heads, length)) for name, values in (("ADT", ADT), ("DT", DT), ("Trap", Trap))),
        ("Angles", Angles, (batch, length, heads, "angles")),
        ("Q_bias", weights.q_bias, (heads, rank, d_state)),
        ("K_bias", weights.k_bias, (heads, rank, d_state)),
    ):
        check_tensor(name, values, shape, device=V.device)
    if weights.D is not None:
        check_tensor("D", weights.D, (heads,), device=V.device)
    if weights.mimo_x is not None:
        check_tensor("MIMO_V", weights.mimo_x, (heads, rank, headdim), device=V.device)
    if heads % groups:
        raise ValueError(f"Q has {groups} groups; expected a divisor of the {heads} heads of V")
    if d_state % 2 or d_state < 2 * Angles.shape[3]:
        raise ValueError(f"Q has {d_state} channels; expected an even number, two for each of {Angles.shape[3]} angles")
    check_values("ADT", ADT, ~(ADT > 0), "no positive value, since it is the log of a decay")
    tokens = tokens._replace(log_decay=ADT.mT, dt=DT.mT, trap=Trap.mT)
    if cu_seqlens is not None and (wants_state or state is not None):
        return scan_documents(tokens, weights, state, cu_seqlens)
    return scan(tokens, weights, state, SeqLayout.of(V, cu_seqlens=cu_seqlens))


def mamba3_siso_combined(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    Angles: Tensor,
    D: Tensor | None = None,
    Z: Tensor | None = None,
    Input_States: tuple[Tensor, ...] | None = None,
    chunk_size: int = 64,
    return_final_states: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Returns y [batch, T, H, P], followed in a tuple by the four final states if they are asked for.

    Q, K: [batch, T, G, N]. V and the gate Z: [batch, T, H, P]. ADT, DT, Trap: [batch, H, T]. Q_bias, K_bias: [H, N].
    Angles: [batch, T, H, S]. D: [H]. The states are [rows, H, S], [rows, H, P, N], [rows, H, N] and [rows, H, P],
    with a row for each of the batch or, with cu_seqlens, for each document.
    """
    check_tensor("Q", Q, ("batch", "length", "groups", "d_state"))
    check_tensor("K", K, Q.shape)
    state = None
    if Input_States is not None and any(each is not None for each in Input_States):
        state = State(*Input_States)
        check_tensor("the k state", state.k, ("rows", "heads", "d_state"))
        state = state._replace(k=state.k[:, None])
    tokens = Tokens(Q[:, :, None], K[:, :, None], V, ADT, DT, Trap, Angles)
    weights = Recurrence(Q_bias[:, None], K_bias[:, None], D, None, chunk_size, checked_name(None))
    y, final = _checked_scan(tokens, weights, state, cu_seqlens, return_final_states)
    if Z is not None:
        check_tensor("Z", Z, V.shape, device=V.device)
        y = ops.gated_norm(y.flatten(3), rank_gates(Z, None, y)).view(y.shape)
    y = y[:, :, 0].to(V.dtype)
    return (y, final.angle, final.ssm, final.k[:, 0], final.x) if return_final_states else y


def mamba3_siso_step(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    Angles: Tensor,
    D: Tensor | None = None,
    Z: Tensor | None = None,
    Input_States: tuple[Tensor, ...] | None = None,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """`mamba3_siso_combined` for one token, so without the axis T. Returns y and the next states."""
    check_tensor("V", V, ("batch", "heads", "headdim"))
    tokens = Q[:, None], K[:, None], V[:, None], ADT[..., None], DT[..., None], Trap[..., None]
    others = Q_bias, K_bias, Angles[:, None], D, None if Z is None else Z[:, None], Input_States
    y, *states = mamba3_siso_combined(*tokens, *others, return_final_states=True)
    return y[:, 0], tuple(states)


def mamba3_mimo(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    MIMO_V: Tensor,
    MIMO_Z: Tensor | None,
    MIMO_Out: Tensor | None,
    Angles: Tensor,
    D: Tensor | None,
    Z: Tensor | None,
    chunk_size: int,
    rotary_dim_divisor: int,
    dtype: torch.dtype,
    return_state: bool = False,
    cu_seqlens: Tensor | None = None,
    fuse_pregate_headwise_rms_norm: bool = False,
    outproj_norm_weight: Tensor | None = None,
    outproj_norm_eps: float = 1e-5,
) -> Tensor | tuple[Tensor, ...]:
    """`mamba3_siso_combined` with R ranks. y, in `dtype`, is [batch, T, R, H, P] if there is no MIMO_Out.

    Q, K: [batch, T, R, G, N]. Q_bias, K_bias: [H, R, N]. MIMO_V, MIMO_Z, MIMO_Out: [H, R, P].
    Angles: [batch, T, H, N / rotary_dim_divisor]. outproj_norm_weight: [H, P] or [H * P], for a norm before the gate.
    """
    check_positive(rotary_dim_divisor=rotary_dim_divisor)
    check_tensor("MIMO_V", MIMO_V, ("heads", "rank", "headdim"))
    check_tensor("Angles", Angles, ("batch", "length", "heads", Q.shape[-1] // rotary_dim_divisor))
    if dtype not in FLOATS:
        raise TypeError(f"dtype is {dtype}; expected a floating dtype")
    if outproj_norm_weight is not None and not fuse_pregate_headwise_rms_norm:
        raise ValueError("outproj_norm_weight was given; expected fuse_pregate_headwise_rms_norm=True with it")
    weights = Recurrence(Q_bias, K_bias, D, MIMO_V, chunk_size, checked_name(None))
    y, final = _checked_scan(Tokens(Q, K, V, ADT, DT, Trap, Angles), weights, None, cu_seqlens, return_state)
    gate = norm_weight = None
    if Z is not None:
        check_tensor("Z", Z, V.shape, device=V.device)
        check_tensor("MIMO_Z", MIMO_Z, MIMO_V.shape, device=V.device)
        gate = rank_gates(Z, MIMO_Z, y)
    if fuse_pregate_headwise_rms_norm:
        norm_weight = (y.new_ones(y.shape[3:]) if outproj_norm_weight is None else outproj_norm_weight).flatten()
    if gate is not None or norm_weight is not None:
        y = ops.gated_norm(
            y.flatten(3), gate, norm_weight, eps=outproj_norm_eps, group_size=y.shape[4], norm_before_gate=True
        ).view(y.shape)
    if MIMO_Out is not None:
        check_tensor("MIMO_Out", MIMO_Out, MIMO_V.shape, device=V.device)
        y = sum_ranks(y, MIMO_Out)
    return (y.to(dtype), *final) if return_state else y.to(dtype)
