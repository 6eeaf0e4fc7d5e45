"""One method per vector kernel of the scan: its outputs, its share of the cores and its launch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...precision import new_gradient
from .. import runtime
from ..sequences import Sequences, slot_arguments
from ..tiling import ceil_div, contiguous, dtype_code, empty_fp32, with_dense_rows
from .tiling import TERMS, block_rows, geometry, head_parts, slice_size, strip_width


class Operands(NamedTuple):
    """The activations in chunks, as `bmm` takes them; zero past the last token."""

    inputs: Tensor  # [(b c g r) l p]: dt * x
    written: Tensor  # [(b c g) l (r p)]: the same, decayed to the chunk's end
    B: Tensor  # [(b c g) l n]
    C: Tensor
    d_within: Tensor  # [(b c g r) l p]: dy; empty in the forward
    d_read: Tensor  # [(b c g) l (r p)]: dy, decayed from the chunk's start; empty in the forward


class Stages:
    """The kernels of one call of the scan. `pack` comes first: it makes the decays that the others read."""

    def __init__(
        self,
        x: Tensor,
        dt: Tensor,
        dacs: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None,
        seq_idx: Tensor | None,
    ) -> None:
        self.x, self.B, self.C = map(with_dense_rows, (x, B, C))
        self.dt, self.dacs, self.A = dt.contiguous(), dacs.contiguous(), A.contiguous()
        self.D, self.seq_idx = contiguous(D), seq_idx
        # States and gradients can leave fp16's range, so its products are taken in fp32.
        self.like_operand = x if x.dtype == torch.bfloat16 else dt
        self.shape = shape = geometry(x, dt, B, self.like_operand)
        self.head_chunks = shape.batch * shape.chunks * shape.heads
        self.group_chunks = shape.batch * shape.chunks * shape.groups
        self.cores = runtime.vector_cores(x.device)
        width = strip_width(shape.chunk)
        count = ceil_div(shape.chunk, width)
        self.strips = width, count, head_parts(shape.group_heads, self.group_chunks * count, self.cores)
        self.terms = empty_fp32(x, self.head_chunks, TERMS, shape.chunk)

    def _operand(self, *shape: int) -> Tensor:
        return self.like_operand.new_empty(shape)

    def _skip_layout(self) -> tuple[int, int]:
        """D's dtype, and its values per head."""
        return (0, 0) if self.D is None else (dtype_code(self.D), self.D.numel() // self.shape.heads)

    def _launch(self, source: str, entry: str, items: int, tensors: Sequence[Tensor | None], *tiling: int) -> None:
        runtime.launch(f"scan/{source}", entry, min(items, self.cores), tensors, [*self.shape, *tiling])

    def pack(self, dy: Tensor | None) -> Operands:
        shape = self.shape
        by_head = self.head_chunks, shape.chunk, shape.headdim
        by_group = self.group_chunks, shape.chunk, shape.group_width
        of_group = self.group_chunks, shape.chunk, shape.d_state
        gradients = ((0,), (0,)) if dy is None else (by_head, by_group)
        packed = Operands(*(self._operand(*size) for size in (by_head, by_group, of_group, of_group, *gradients)))
        dy = None if dy is None else with_dense_rows(dy)
        rows = block_rows(shape.chunk, shape.d_state, self.group_chunks, self.cores)
        self._launch(
            "pack",
            "scan_pack",
            max(self.head_chunks, self.group_chunks * ceil_div(shape.chunk, rows)),
            [self.x, dy, self.B, self.C, self.dt, self.dacs, self.A, self.seq_idx, self.terms, *packed],
            *self.x.stride()[:3],
            *((0, 0, 0) if dy is None else dy.stride()[:3]),
            *self.B.stride()[:3],
            *self.C.stride()[:3],
            dtype_code(self.A),
            rows,
        )
        return packed

    def _slices(self) -> tuple[int, int]:
        """The size and the number of the slices of a head's state."""
        state_size = self.shape.headdim * self.shape.d_state
        size = slice_size(state_size, self.shape.batch * self.shape.heads, self.cores)
        return size, ceil_div(state_size, size)

    def _pass(
        self,
        states: Tensor,
        first: Tensor | None,
        entering: Tensor | None,
        d_decay: Tensor | None,
        sequences: Sequences | None = None,
    ) -> Tensor:
        shape = self.shape
        last = empty_fp32(self.x, shape.batch, shape.heads, shape.headdim, shape.d_state)
        size, slices = self._slices()
        of_slots, slot_tiling = slot_arguments(sequences)
        tensors = [states, self.terms, contiguous(first), last, entering, d_decay, *of_slots]
        self._launch("pass_states", "scan_pass_states", shape.batch * shape.heads * slices, tensors, size, *slot_tiling)
        return last

    def pass_states(
        self, own: Tensor, state: Tensor | None, sequences: Sequences | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each chunk's own state [(b c g) (r p) n] -> the one that enters it (in place), and the final state."""
        return own, self._pass(own, state, None, None, sequences)

    def pass_states_bwd(
        self, d_read_states: Tensor, entering: Tensor, d_final: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """-> the gradients of the state leaving each chunk (in place), the first state and each chunk's decay."""
        d_chunk_decay = empty_fp32(self.x, self.head_chunks, self._slices()[1])
        return d_read_states, self._pass(d_read_states, d_final, entering, d_chunk_decay), d_chunk_decay

    def _launch_strips(self, entry: str, tensors: Sequence[Tensor]) -> None:
        width, count, parts = self.strips
        self._launch("mixing", entry, self.group_chunks * parts * count, tensors, width, parts)

    def mixing(self, scores: Tensor) -> Tensor:
        """C B^T [(b c g) l l] -> the weight of input s in output t, [(b c g r) l l]."""
        mixing = self._operand(self.head_chunks, *scores.shape[1:])
        self._launch_strips("scan_mixing", [scores, self.terms, mixing])
        return mixing

    def mixing_bwd(self, scores: Tensor, d_mixing: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """-> the mixing (in place of its gradient), d_scores, and each strip's part of the log decays' gradient."""
        _, count, parts = self.strips
        d_scores = self._operand(self.group_chunks, parts, *scores.shape[1:])
        d_log_decay = empty_fp32(self.x, self.head_chunks, count, self.shape.chunk)
        self._launch_strips("scan_mixing_bwd", [scores, self.terms, d_mixing, d_scores, d_log_decay])
        return d_mixing, d_scores.sum(1) if parts > 1 else d_scores.squeeze(1), d_log_decay

    def output(self, within: Tensor, read: Tensor) -> Tensor:
        """y, from the chunk's own tokens [(b c g r) l p] and from the entering state [(b c g) l (r p)]."""
        y = self.x.new_empty(self.x.shape)
        tensors = [within, read, self.x, self.D, self.terms, y]
        self._launch("output", "scan_output", self.head_chunks, tensors, *self.x.stride()[:3], *self._skip_layout())
        return y

    def group_gradients(self, dB_parts: Sequence[Tensor], dC_parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """dB and dC, each from two parts [(b c g) l n]."""
        dB, dC = self.B.new_empty(self.B.shape), self.C.new_empty(self.C.shape)
        rows = block_rows(self.shape.chunk, self.shape.d_state, self.group_chunks, self.cores)
        items = self.group_chunks * ceil_div(self.shape.chunk, rows)
        self._launch("gradients", "scan_group_gradients", items, [*dB_parts, *dC_parts, dB, dC], rows)
        return dB, dC

    def head_gradients(
        self, dy: Tensor, d_inputs: Tensor, d_written: Tensor, read: Tensor, d_log_decay: Tensor, d_chunk_decay: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """dx, d_dt, d_dacs, dA and dD."""
        shape, dy = self.shape, with_dense_rows(dy)
        dx = self.x.new_empty(self.x.shape)
        new_steps = self.dt.new_empty if shape.steps == shape.length else self.dt.new_zeros
        d_dt, d_dacs = new_steps(self.dt.shape), new_steps(self.dt.shape)
        dA = empty_fp32(self.x, shape.batch * shape.chunks, shape.heads)
        dD = None if self.D is None else empty_fp32(self.x, shape.batch * shape.chunks, *self.D.shape)
        products = [d_inputs, d_written, read, d_log_decay, d_chunk_decay]
        self._launch(
            "gradients",
            "scan_head_gradients",
            self.head_chunks,
            [*products, self.x, dy, self.dt, self.A, self.D, self.terms, dx, d_dt, d_dacs, dA, dD],
            *self.x.stride()[:3],
            *dy.stride()[:3],
            *self._skip_layout(),
            dtype_code(self.A),
            d_log_decay.shape[1],
            d_chunk_decay.shape[1],
        )
        return dx, d_dt, d_dacs, dA.sum(0), new_gradient(None, dx) if dD is None else dD.sum(0)
