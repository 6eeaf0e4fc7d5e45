"""Keeps a NaN or an Inf inside its packed document.

The scan's kernels separate documents by multiplying with zeros, and zero times NaN is NaN. Avoiding that would slow
every call, so the rare packed row whose result is not finite is scanned again, one document at a time.
"""

from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor


def _nonfinite_rows(seq_idx: Tensor | None, *results: Tensor) -> list[int]:
    # On an NPU, reading the answer would stall the task queue in every layer. torch_npu can make `is_cuda` true there.
    if seq_idx is None or seq_idx.device.type not in ("cpu", "cuda"):
        return []
    if seq_idx.is_cuda and torch.cuda.is_current_stream_capturing():
        return []
    sums = sum(result.flatten(1).sum(1, dtype=torch.float32) for result in results if result.dim() > 1)
    return (~torch.isfinite(sums) & (seq_idx[:, -1] > 0)).nonzero()[:, 0].tolist()  # type: ignore[arg-type]


class _Document:
    """One document of one row, as a batch of its own that starts where its first chunk starts."""

    def __init__(self, row: int, start: int, end: int, size: int, length: int) -> None:
        self.row, self.tokens, self.lead = slice(row, row + 1), slice(start, end), start % size
        self.chunks = slice(start // size, -(-end // size))
        self.is_first, self.is_last = start == 0, end == length

    def take(self, values: Tensor) -> Tensor:
        """[batch, T, ...] -> [1, lead + tokens, ...], with zeros for the earlier documents' part of the first chunk."""
        own = values[self.row, self.tokens]
        return torch.cat([own.new_zeros(1, self.lead, *own.shape[2:]), own], dim=1)

    def put(self, values: Tensor, part: Tensor) -> None:
        values[self.row, self.tokens] = part[:, self.lead : self.lead + self.tokens.stop - self.tokens.start]

    def operands(
        self, x: Tensor, dt: Tensor, dacs: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Any, state: Any
    ) -> tuple:
        steps, sums = dt[self.row, self.chunks].clone(), dacs[self.row, self.chunks].clone()
        if self.lead:  # the first chunk's sums decay only the entering state, which belongs to another document
            steps[:, 0, : self.lead] = sums[:, 0] = 0
        state = state[self.row] if self.is_first and state is not None else None
        return self.take(x), steps, sums, A, self.take(B), self.take(C), D, state, None


def _documents(seq_idx: Tensor, row: int, size: int) -> Iterator[_Document]:
    lengths = seq_idx[row].unique_consecutive(return_counts=True)[1].tolist()
    for start, end in pairwise(accumulate(lengths, initial=0)):
        yield _Document(row, start, end, size, seq_idx.shape[1])


def scan_fwd(kernel: Callable[..., Any], *operands: Any) -> tuple[Tensor, Tensor]:
    y, final = kernel(*operands)
    *tensors, seq_idx = operands
    for row in _nonfinite_rows(seq_idx, y, final):
        for document in _documents(seq_idx, row, tensors[1].shape[2]):
            part, final[document.row] = kernel(*document.operands(*tensors))
            document.put(y, part)
    return y, final


def scan_bwd(kernel: Callable[..., Any], dy: Tensor, d_final: Tensor | None, *operands: Any) -> tuple[Tensor, ...]:
    """The gradients of A and D stay as they are, since all the documents share them."""
    gradients = dx, d_dt, d_dacs, _, dB, dC, _, d_state = kernel(dy, d_final, *operands)
    *tensors, seq_idx = operands
    for row in _nonfinite_rows(seq_idx, dx, d_dt, d_dacs, dB, dC, d_state):
        for document in _documents(seq_idx, row, d_dt.shape[2]):
            leaving = d_final[document.row] if document.is_last and d_final is not None else None
            own = kernel(document.take(dy), leaving, *document.operands(*tensors))
            own_dx, own_d_dt, own_d_dacs, _, own_dB, own_dC, _, own_d_state = own
            if document.lead:
                own_d_dacs[:, 0] = 0
            for total, part in ((dx, own_dx), (dB, own_dB), (dC, own_dC)):
                document.put(total, part)
            for total, part in ((d_dt, own_d_dt), (d_dacs, own_d_dacs)):
                document.put(total.flatten(1, 2), part.flatten(1, 2))
            if document.is_first and d_state.dim() > 1:
                d_state[document.row] = own_d_state
    return gradients
