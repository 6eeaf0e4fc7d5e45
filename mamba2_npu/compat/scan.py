"""mamba_ssm's scan, its fused layer function and its one-token update."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..backends import checked_name, precision
from ..nn.mixer import widened
from ..ops.checks import FLOATS, check_positive, check_tensor
from ..ops.documents import document_lengths
from .arguments import as_slots, fastest_chunk, is_silu, packed_layout, with_padding_document, zero_padding


def _like(x: Tensor, values: Any) -> Any:
    """Upstream takes operands of mixed precision. Anything but a floating tensor is left for the op to judge."""
    return values.to(x.dtype) if isinstance(values, Tensor) and values.is_floating_point() else values


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """`ops.ssd`. Returns y, followed in a tuple by the final and the per-document states if they are asked for.

    x, z, y: [batch, T, H, P]. dt: [batch, T, H]. A, dt_bias: [H]. B, C: [batch, T, G, N]. D: [H] or [H, P].
    initial_states: [batch, H, P, N], which the document with id 0 continues. seq_idx: [batch, T].
    The final states are fp32 [batch, H, P, N]; the others [documents, H, P, N], in `state_dtype` or that of C.
    """
    check_tensor("x", x, ("batch", "length", "heads", "headdim"))
    check_tensor("B", B, (*x.shape[:2], "groups", "d_state"))
    kept_dtype = precision.state_dtype(x)
    if state_dtype is not None and (state_dtype not in FLOATS or state_dtype.itemsize > kept_dtype.itemsize):
        raise ValueError(f"state_dtype is {state_dtype}; expected a floating dtype no wider than {kept_dtype}")
    layout, state = packed_layout(x, seq_idx, cu_seqlens), None
    if initial_states is not None:
        check_tensor("initial_states", initial_states, (len(x), *x.shape[2:], B.shape[3]), device=x.device)
        state = initial_states.to(kept_dtype)
        if seq_idx is not None:
            state = state.masked_fill((seq_idx[:, :1] != 0).any(1)[:, None, None, None], 0)
    operands = (x, dt, A, _like(x, B), _like(x, C), D)
    options: dict[str, Any] = {
        "z": _like(x, z),
        "dt_bias": dt_bias,
        "softplus": bool(dt_softplus),
        "dt_limit": dt_limit,
        "chunk_size": fastest_chunk(chunk_size, x.device, checked_name(None), x.shape[3] * B.shape[3]),
    }
    if not return_varlen_states:
        y, final = ops.ssd(*operands, state=state, seq_idx=layout.documents, **options)
        return (y, final) if return_final_states else y

    if cu_seqlens is None or len(x) != 1:
        raise ValueError("return_varlen_states is true; expected cu_seqlens and a batch of 1 with it")
    documents, cu_seqlens = len(cu_seqlens) - 1, with_padding_document(cu_seqlens, seq_idx)
    lengths = document_lengths(cu_seqlens, x.shape[1])
    filled = [document for document, length in enumerate(lengths) if length] or [0]
    if state is not None:
        state = torch.cat([state if i == filled[0] else torch.zeros_like(state) for i in range(len(lengths))])
    y, states = ops.ssd_documents(*operands, cu_seqlens=cu_seqlens, state=state, **options)
    final, states = states[filled[-1], None].clone(), states[:documents].to(state_dtype or C.dtype)
    return (y, final, states) if return_final_states else (y, states)


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """All of a Mamba2 layer after in_proj. Returns [batch, T, out], and the final states [batch, H, P, N] if asked for.

    zxbcdt: [batch, T, 2 * M + 2 * H * P + 2 * G * N + H], where M, often 0, is the width of a gated MLP.
    conv1d_weight: [H * P + 2 * G * N, K]. dt_bias, A: [H]. D: [H], with `headdim`, or [H, P].
    rmsnorm_weight: [H * P]. outproj_weight: [out, M + H * P].
    """
    check_tensor("zxbcdt", zxbcdt, ("batch", "length", "channels"))
    check_tensor("conv1d_weight", conv1d_weight, ("channels", "taps"))
    check_tensor("A", A, ("heads",))
    if headdim is None:
        if not isinstance(D, Tensor) or D.dim() != 2:
            raise ValueError("headdim is None; expected it, or a D of shape [heads, headdim]")
        headdim = D.shape[1]
    check_positive(headdim=headdim, ngroups=ngroups)
    if outproj_bias is not None and outproj_weight is None:
        raise ValueError("outproj_bias was given; expected outproj_weight with it")
    heads, d_ssm, d_conv = len(A), len(A) * headdim, len(conv1d_weight)
    d_state, odd_state = divmod(d_conv - d_ssm, 2 * ngroups)
    if d_state < 1 or odd_state:
        raise ValueError(f"conv1d_weight has {d_conv} channels; expected {d_ssm} + 2 * {ngroups} * d_state")
    d_mlp, odd_mlp = divmod(zxbcdt.shape[2] - d_ssm - d_conv - heads, 2)
    if d_mlp < 0 or odd_mlp:
        raise ValueError(f"zxbcdt has {zxbcdt.shape[2]} channels; expected {d_ssm + d_conv + heads} + 2 * d_mlp")

    gate, value, z, xBC, dt = zxbcdt.split([d_mlp, d_mlp, d_ssm, d_conv, heads], dim=-1)
    xBC, _ = ops.causal_conv(xBC, conv1d_weight, conv1d_bias, seq_idx=seq_idx, silu=is_silu(activation))
    x, B, C = widened(zero_padding(xBC, seq_idx)).split([d_ssm, ngroups * d_state, ngroups * d_state], dim=-1)
    y, final = mamba_chunk_scan_combined(
        x.unflatten(-1, (heads, headdim)),
        dt,
        A,
        B.unflatten(-1, (ngroups, d_state)),
        C.unflatten(-1, (ngroups, d_state)),
        chunk_size,
        D,
        dt_bias=dt_bias,
        initial_states=initial_states,
        seq_idx=seq_idx,
        dt_softplus=True,
        dt_limit=dt_limit,
        return_final_states=True,
        state_dtype=state_dtype,
    )
    y = ops.gated_norm(
        y.flatten(2),
        z.to(y.dtype),
        rmsnorm_weight,
        eps=rmsnorm_eps,
        group_size=d_ssm // ngroups,
        norm_before_gate=norm_before_gate,
    ).to(z.dtype)
    if d_mlp:
        y = torch.cat([ops.gated_norm(value, gate), y], dim=-1)
    if outproj_weight is not None:
        y = ops.linear(y, outproj_weight, outproj_bias)
    return (y, final) if return_final_states else y


def _with_axis(values: Any, axis: int, dims: int) -> Any:
    """`values` with the axis of heads or groups, which upstream lets callers leave out if there is only one."""
    return values.unsqueeze(axis) if isinstance(values, Tensor) and values.dim() == dims - 1 else values


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """One token, x [batch, H, P] -> y [batch, H, P], advancing state [S, H, P, N] in place.

    dt, z: like x. A: [H, P, N]. B, C: [batch, G, N]. D, dt_bias: [H, P]. The axes H and G may be left out.
    state_batch_indices: [batch], each row's place in the state; a negative one is idle.
    """
    x = _with_axis(x, 1, 3)
    check_tensor("x", x, ("batch", "heads", "headdim"))
    y = ops.ssm_update(
        x,
        _with_axis(state, 1, 4),
        _with_axis(dt, 1, 3),
        _with_axis(A, 0, 3),
        _with_axis(B, 1, 3),
        _with_axis(C, 1, 3),
        _with_axis(D, 0, 2),
        z=_with_axis(z, 1, 3),
        dt_bias=_with_axis(dt_bias, 0, 2),
        softplus=bool(dt_softplus),
        dt_limit=None,
        slots=as_slots("state_batch_indices", state_batch_indices, x),
    )
    return y if state.dim() == 4 else y[:, 0]
