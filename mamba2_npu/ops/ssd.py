"""`chunk_cumsum` and `scan` together, over whole sequences."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import checked_name, chunk_length
from ..backends.precision import state_dtype
from .checks import check_positive, check_tensor
from .chunk_cumsum import chunk_cumsum
from .documents import DocumentNumbers, document_lengths
from .gated_norm import gated_norm
from .scan import check_scan_operands, scan_of_precision


def _in_chunks(values: Tensor, size: int) -> Tensor:
    """[batch, T, H] -> [batch, C, size, H], zero-filled."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        # A spare chunk, which the scan never reads, keeps C above 1. An axis of 1 would specialise the graph,
        # and so would a reshape.
        length = values.shape[1]
        starts = torch.arange((length + size - 1) // size + 1, device=values.device)[:, None] * size
        return F.pad(values, (0, 0, 0, 1))[:, (starts + torch.arange(size, device=values.device)).clamp(max=length)]
    if missing := -values.shape[1] % size:
        values = F.pad(values, (0, 0, 0, missing))
    return values.unflatten(1, (values.shape[1] // size, size))


def ssd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    softplus: bool = True,
    dt_mask: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    state: Tensor | None = None,
    seq_idx: Tensor | DocumentNumbers | None = None,
    chunk_size: int | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`scan` from raw step sizes: dt [batch, T, H] goes through `chunk_cumsum` first.

    z: [batch, T, H, P], a gate: y is multiplied by silu(z).
    softplus: false for step sizes that are already positive.
    dt_mask: bool [batch, T]; where it is false the state stands still.
    chunk_size: changes only speed and rounding; by default, the one that suits the back end.
    """
    backend = checked_name(backend)
    check_scan_operands(x, B, C, D, state)
    check_tensor("dt", dt, x.shape[:3], device=x.device)
    if z is not None:
        check_tensor("z", z, x.shape, (x.dtype,), x.device)
    if chunk_size is None:
        chunk_size = chunk_length(x.device, "portable" if torch.jit.is_tracing() else backend, x.shape[3] * B.shape[3])
    check_positive(chunk_size=chunk_size)
    if dt_mask is not None:
        check_tensor("dt_mask", dt_mask, x.shape[:2], (torch.bool,), x.device)
        dt_mask = _in_chunks(dt_mask[..., None].to(state_dtype(x)), chunk_size)
    in_16_bits = dt.element_size() == 2  # an fp16 block widens x, B and C, but not dt
    if state_dtype(dt) != state_dtype(x):
        dt = dt.to(state_dtype(x))
    dt = _in_chunks(dt, chunk_size)
    dt, dacs, _ = chunk_cumsum(A, dt, dt_bias, dt_mask, dt_limit, softplus=softplus, backend=backend)
    y, state = scan_of_precision(x, dt, dacs, A, B, C, D, state, seq_idx, backend, in_16_bits)
    if z is not None:
        y = gated_norm(y.flatten(2), z.flatten(2), backend=backend).view(y.shape)
    return y, state


def ssd_documents(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    cu_seqlens: Tensor | Sequence[int],
    z: Tensor | None = None,
    state: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`ssd` over one packed row, with a state for each document. It reads `cu_seqlens` on the host.

    x: [1, T, H, P], and the other operands as in `ssd`. cu_seqlens: [0, end_1, ..., T].
    state: fp32 [documents, H, P, N], what each document continues; zeros by default.
    options: `ssd`'s dt_bias, softplus, dt_limit, chunk_size and backend.

    Returns y [1, T, H, P] and the state after each document, [documents, H, P, N].
    """
    if others := options.keys() - {"dt_bias", "softplus", "dt_limit", "chunk_size", "backend"}:
        raise TypeError(f"ssd_documents takes no {', '.join(sorted(others))}")
    check_tensor("x", x, (1, "length", "heads", "headdim"))
    check_scan_operands(x, B, C, D, None)
    check_tensor("dt", dt, x.shape[:3], device=x.device)
    if z is not None:
        check_tensor("z", z, x.shape, (x.dtype,), x.device)
    lengths = document_lengths(cu_seqlens, x.shape[1])
    if state is not None:
        check_tensor("state", state, (len(lengths), *x.shape[2:], B.shape[3]), (state_dtype(x),), x.device)
    absent = [None] * len(lengths)
    gates, states = absent if z is None else z.split(lengths, 1), absent if state is None else state.split(1)
    xs, dts, Bs, Cs = (values.split(lengths, 1) for values in (x, dt, B, C))
    results = [ssd(xs[i], dts[i], A, Bs[i], Cs[i], D, z=gates[i], state=states[i], **options) for i in range(len(xs))]
    return torch.cat([y for y, _ in results], dim=1), torch.cat([final for _, final in results])
