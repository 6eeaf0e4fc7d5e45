"""The chunked scan on Ascend: vector kernels for everything elementwise, `torch.bmm` for the matrix products.

Axes: b batch, c chunk, g group, r head in the group, l token in the chunk, p headdim, n d_state.
Each operand is written as the contiguous [matrices, rows, columns] that its product takes, so `bmm` copies nothing.
Products with B or C take a whole group's heads at once, as (r p).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...precision import new_gradient
from ..sequences import Sequences
from ..tiling import dtype_refusal
from .stages import Stages
from .tiling import MAX_CHUNK_LENGTH, MAX_D_STATE, MAX_HEADDIM


def refusal(kernel: str, args: Sequence[Any]) -> str | None:
    x, dt, _, _, B = args[2:7] if kernel == "scan_bwd" else args[:5]
    for name, size, limit in (
        ("headdim", x.shape[3], MAX_HEADDIM),
        ("d_state", B.shape[3], MAX_D_STATE),
        ("the chunk length", min(dt.shape[2], x.shape[1]), MAX_CHUNK_LENGTH),
    ):
        if size > limit:
            return f"{name} is {size}; the scan's kernels take at most {limit}"
    return dtype_refusal(tuple(args))


def scan_fwd(
    x: Tensor,
    dt: Tensor,
    dacs: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    state: Tensor | None,
    seq_idx: Tensor | None,
    *,
    sequences: Sequences | None = None,
) -> tuple[Tensor, Tensor]:
    """sequences: those that `padding.Chunks` laid out as the one row. Each then advances its own slot."""
    stages = Stages(x, dt, dacs, A, B, C, D, seq_idx)
    inputs, written, B, C, _, _ = stages.pack(None)

    entering, final_state = stages.pass_states(torch.bmm(written.mT, B), state, sequences)
    del written
    read = torch.bmm(C, entering.mT)
    del entering

    within = torch.bmm(stages.mixing(torch.bmm(C, B.mT)), inputs)
    return stages.output(within, read), final_state


def scan_bwd(
    dy: Tensor,
    d_final: Tensor | None,
    x: Tensor,
    dt: Tensor,
    dacs: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    state: Tensor | None,
    seq_idx: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    stages = Stages(x, dt, dacs, A, B, C, D, seq_idx)
    inputs, written, B, C, d_within, d_read = stages.pack(dy)

    # Within each chunk.
    mixing, d_scores, d_log_decay = stages.mixing_bwd(torch.bmm(C, B.mT), torch.bmm(d_within, inputs.mT))
    del inputs
    d_inputs = torch.bmm(mixing.mT, d_within)
    del mixing, d_within

    # Through the states: read by their own chunk's outputs, and passed on to the later chunks.
    entering, _ = stages.pass_states(torch.bmm(written.mT, B), state)
    d_leaving, d_state, d_chunk_decay = stages.pass_states_bwd(torch.bmm(d_read.mT, C), entering, d_final)

    dB, dC = stages.group_gradients(
        (torch.bmm(d_scores.mT, C), torch.bmm(written, d_leaving)),
        (torch.bmm(d_scores, B), torch.bmm(d_read, entering)),
    )
    del d_scores, written, d_read
    dx, d_dt, d_dacs, dA, dD = stages.head_gradients(
        dy, d_inputs, torch.bmm(B, d_leaving.mT), torch.bmm(C, entering.mT), d_log_decay, d_chunk_decay
    )
    return dx, d_dt, d_dacs, dA, dB, dC, dD, new_gradient(None, x) if state is None else d_state
