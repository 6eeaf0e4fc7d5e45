"""Launches kernels/ascend/fused_scan: the scan on cube and vector cores together, for the sizes of published models.

The forward is two launches, and the backward, which takes the states that the forward kept, is three. bf16 and fp32
activations are multiplied as they are. States and gradients can leave fp16's range, so fp16 ones are first copied to
fp32. `seq_idx` may be any int32 or int64 ids. `blocks` keeps a call to that many of the chip's.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..precision import new_gradient
from . import runtime
from .scan.tiling import geometry
from .sequences import Sequences, slot_arguments
from .sum_parts import sum_parts
from .tiling import MOST_PITCH, as_matrix, ceil_div, contiguous, dtype_code, dtype_refusal, empty_fp32

# These mirror layout.h and tasks.h.
CHUNK_LENGTH, HEADDIMS, D_STATES = 128, (32, 64, 80, 128), (64, 128, 256)
_TERMS = 6
_MOST_TASK_HEADS = 16
_SIDE, _SLAB = 64, 128
_CAUSAL = 3 * _SIDE * _SIDE

_SUFFIXES = {torch.bfloat16: "bf16", torch.float32: "fp32"}  # of the kernels' names


def refusal(kernel: str, args: Sequence[Any]) -> str | None:
    x, dt, _, _, B = args[2:7] if kernel.endswith("bwd") else args[:5]
    for name, size, taken in (
        ("headdim", x.shape[3], HEADDIMS),
        ("d_state", B.shape[3], D_STATES),
        ("the chunk length", dt.shape[2], (CHUNK_LENGTH,)),
    ):
        if size not in taken:
            return f"{name} is {size}; the fused scan takes {' or '.join(map(str, taken))}"
    if (width := max(x.shape[2] * x.shape[3], B.shape[2] * B.shape[3])) > MOST_PITCH:
        return f"a token has {width} channels; the fused scan takes at most {MOST_PITCH}"
    return dtype_refusal(tuple(args))


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float16 else dtype


def new_kept(x: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    """Room for the state that enters each chunk, and for the per-token terms."""
    chunks = x.shape[0] * ((x.shape[1] + CHUNK_LENGTH - 1) // CHUNK_LENGTH)
    states = x.new_empty((chunks, *x.shape[2:], max(CHUNK_LENGTH, B.shape[3])), dtype=operand_dtype(x.dtype))
    return states, empty_fp32(x, chunks, x.shape[2], _TERMS, CHUNK_LENGTH)


def as_operand(activation: Tensor) -> Tensor:
    """As a cube core can load it."""
    if activation.dtype == torch.float16:
        return activation.to(torch.float32, memory_format=torch.contiguous_format)
    return as_matrix(activation)


@lru_cache(maxsize=1024)
def head_parts(group_heads: int, group_chunks: int, blocks: int) -> int:
    """Into how many tasks to cut a group's heads in one chunk, so that the busiest block finishes first."""

    def duration(parts: int) -> float:
        # In the time that the two vector cores take for a head each. A task costs half of that more, and about half of
        # a block's first and last task overlaps with nothing.
        task = ceil_div(ceil_div(group_heads, parts), 2) + 0.5
        return (ceil_div(group_chunks * parts, blocks) + 0.5) * task

    return min(range(ceil_div(group_heads, _MOST_TASK_HEADS), ceil_div(group_heads, 2) + 1), key=duration)


def block_slices(group_slices: int, groups: int, blocks: int) -> int:
    """How many slices' states a block carries at once. `groups` counts those of all rows."""
    # Two cores that share a slice both find its decays, so they take more than half of the time of a pair of slices.
    pairs, singles = (ceil_div(groups * ceil_div(group_slices, slices), blocks) for slices in (2, 1))
    return 2 if pairs <= 0.65 * singles else 1


def scratch_elements(task_heads: int, head_slices: int) -> int:
    return 4 * 3 * _CAUSAL + 2 * task_heads * (_CAUSAL + head_slices * 3 * CHUNK_LENGTH * _SIDE)


def _id_words(seq_idx: Tensor | None) -> int:
    return 1 if seq_idx is None else seq_idx.element_size() // 4


class _Call:
    """What the launches of one direction share. `kept` is as `new_kept` makes it."""

    def __init__(
        self,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None,
        kept: Sequence[Tensor],
        blocks: int | None,
    ) -> None:
        self.x, self.B, self.C = map(as_operand, (x, B, C))
        self.suffix = _SUFFIXES[self.x.dtype]
        self.dt, self.A, self.D = dt.contiguous(), A.contiguous(), contiguous(D)
        self.shape = shape = geometry(x, dt, B, self.x)._replace(chunk=CHUNK_LENGTH)
        self.blocks = blocks or runtime.vector_cores(x.device) // 2  # a block is a cube core and two vector cores
        self.chunks = shape.batch * shape.chunks
        self.head_slices = ceil_div(shape.headdim, _SIDE)
        self.parts = head_parts(shape.group_heads, self.chunks * shape.groups, self.blocks)
        self.entering, self.terms = map(Tensor.contiguous, kept)

    def new_state(self) -> Tensor:
        return empty_fp32(self.x, self.shape.batch, self.shape.heads, self.shape.headdim, self.shape.d_state)

    def _launch(self, name: str, blocks: int, tensors: Sequence[Tensor | None], *tiling: int) -> None:
        runtime.launch(f"fused_scan/{name}", f"fused_{name}_{self.suffix}", blocks, tensors, [*self.shape, *tiling])

    def _pass_states(
        self,
        tokens: Tensor,
        keys: Tensor,
        tensors: Sequence[Tensor | None],
        id_words: int,
        sequences: Sequences | None = None,
    ) -> None:
        groups, group_slices = self.shape.batch * self.shape.groups, self.shape.group_heads * self.head_slices
        # Beside fp32's buffers, neither a vector core nor L1 has room for a pair of the widest states.
        pair_fits = self.shape.d_state <= _SLAB or self.x.dtype == torch.bfloat16
        slices = block_slices(group_slices, groups, self.blocks) if pair_fits else 1
        blocks = min(groups * ceil_div(group_slices, slices), self.blocks)
        tiling = *tokens.stride()[:3], *keys.stride()[:3], dtype_code(self.A), id_words, slices
        of_slots, slot_tiling = slot_arguments(sequences)
        self._launch("states", blocks, [tokens, keys, *tensors, self.terms, *of_slots], *tiling, *slot_tiling)

    def find_states(
        self, dacs: Tensor, seq_idx: Tensor | None, state: Tensor | None, final: Tensor, sequences: Sequences | None
    ) -> None:
        tensors = [contiguous(state), self.entering, self.entering, final, None, None]
        tensors += [self.dt, dacs.contiguous(), self.A, seq_idx]
        self._pass_states(self.x, self.B, tensors, _id_words(seq_idx), sequences)

    def find_state_gradients(self, dy: Tensor, d_final: Tensor | None, d_state: Tensor | None) -> list[Tensor]:
        """The weighted dy, and the gradients of the state that leaves each chunk and of the chunk's decay."""
        weighted, d_leaving = (self.entering.new_empty(self.entering.shape) for _ in range(2))
        d_decay = empty_fp32(dy, self.chunks, self.head_slices, 2, self.shape.heads)
        tensors = [contiguous(d_final), weighted, d_leaving, d_state, self.entering, d_decay, *[None] * 4]
        self._pass_states(dy, self.C, tensors, 1)
        return [weighted, d_leaving, d_decay]

    def run_tasks(self, name: str, tensors: Sequence[Tensor | None], *tiling: int) -> None:
        task_heads = ceil_div(self.shape.group_heads, self.parts)
        blocks = min(self.chunks * self.shape.groups * self.parts, self.blocks)
        scratch = self.x.new_empty(blocks, scratch_elements(task_heads, self.head_slices))
        self._launch(
            name,
            blocks,
            [self.x, self.B, self.C, self.D, self.terms, self.entering, scratch, *tensors],
            *(stride for tensor in (self.x, self.B, self.C) for stride in tensor.stride()[:3]),
            *((0, 0) if self.D is None else (dtype_code(self.D), self.D.numel() // self.shape.heads)),
            *(self.parts, task_heads, *tiling),
        )


def fused_scan_fwd(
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
    blocks: int | None = None,
    sequences: Sequences | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """y and the final state, and then what the backward takes after the same arguments.

    sequences: those that `padding.Chunks` laid out as the one row. Each then advances its own slot.
    """
    call = _Call(x, dt, A, B, C, D, new_kept(x, B), blocks)
    y, final_state = x.new_empty(x.shape), call.new_state()
    call.find_states(dacs, contiguous(seq_idx), state, final_state, sequences)
    call.run_tasks("outputs", [y])
    return y, final_state, call.entering, call.terms


def fused_scan_bwd(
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
    entering: Tensor,
    terms: Tensor,
    *,
    blocks: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    call, dy = _Call(x, dt, A, B, C, D, (entering, terms), blocks), as_operand(dy)
    d_state = new_gradient(None, x) if state is None else call.new_state()
    of_states = call.find_state_gradients(dy, d_final, None if state is None else d_state)

    dx = x.new_empty(x.shape)
    new_steps = dt.new_empty if call.shape.steps == call.shape.length else dt.new_zeros
    d_dt, d_dacs = new_steps(dt.shape), new_steps(dt.shape)
    parts = {"A": empty_fp32(x, call.chunks, *A.shape)}
    if D is not None:
        parts["D"] = empty_fp32(x, call.chunks, *D.shape)
    if call.parts > 1:
        parts |= {name: empty_fp32(x, call.parts, *B.shape) for name in "BC"}
    written = parts if call.parts > 1 else parts | {name: B.new_empty(B.shape) for name in "BC"}
    tensors = [dy, *of_states, call.dt, call.A, dx, d_dt, d_dacs, *map(written.get, "ABCD")]
    call.run_tasks("gradients", tensors, *dy.stride()[:3], dtype_code(A))

    sums = sum_parts(list(parts.values()), [B.dtype if name in "BC" else torch.float32 for name in parts])
    gradients = {"D": new_gradient(None, x), **written, **dict(zip(parts, sums, strict=True))}
    return dx, d_dt, d_dacs, gradients["A"], gradients["B"], gradients["C"], gradients["D"], d_state
