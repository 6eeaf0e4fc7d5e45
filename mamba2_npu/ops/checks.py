"""Argument checks whose errors give the value and what was expected."""

from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral

import torch
from torch import Tensor

from ..backends.graphs import is_recording
from ..upstream import assert_async, is_fake, is_transformed

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)


def check_tensor(
    name: str,
    value: object,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype] = FLOATS,
    device: torch.device | None = None,
) -> None:
    """Refuse `value` unless it is such a tensor. A string in `shape` names an axis of any size."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a tensor of shape {_format(shape)}")
    fits = value.dim() == len(shape)
    # A trace holds only torch's own ops, which check their sizes. Comparing them here would fix them in the trace.
    for size, expected in () if torch.jit.is_tracing() else zip(value.shape, shape, strict=False):
        fits = fits and (isinstance(expected, str) or size == expected)
    if not fits:
        raise ValueError(f"{name} has shape {_format(value.shape)}; expected {_format(shape)}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; expected {' or '.join(map(str, dtypes))}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}; expected {device}, like the other tensors")


def _format(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def check_skip(D: Tensor | None, heads: int, headdim: int, device: torch.device) -> None:
    if D is not None:
        check_tensor("D", D, (heads, headdim) if isinstance(D, Tensor) and D.dim() == 2 else (heads,), device=device)


def check_steps(x: Tensor, dt: Tensor, *_: object) -> None:
    """For a scan's kernel, since symbolic sizes cannot settle it."""
    chunks, size = dt.shape[1:3]
    if x.shape[1] > chunks * size:
        raise ValueError(f"dt has {chunks} chunks of {size} steps; expected at least {x.shape[1]} steps, as x has")


def check_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if not torch.jit.is_tracing() and (not isinstance(size, (int, torch.SymInt, Integral)) or size < 1):
            raise ValueError(f"{name} is {size!r}; expected a positive integer")


def check_updatable(**states: Tensor) -> None:
    for name, state in states.items():
        if state.requires_grad:
            raise ValueError(f"{name} requires a gradient, which a step in place would spoil; expected a detached one")


def mark_updated(*states: Tensor) -> None:
    """After a kernel wrote to them, so that a backward which saved their old values fails loudly."""
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(states)


def is_on_host(values: Tensor) -> bool:
    """Whether its values exist by now, and can be read without waiting for a device."""
    return values.is_cpu and type(values) is Tensor and not (torch.compiler.is_compiling() or is_recording())


def checked_lengths(
    cu_seqlens: Tensor, tokens: int, num_decodes: int, max_seqlen: int | None, device: torch.device
) -> tuple[int, int]:
    """The number of sequences in flat tokens, and the most tokens that one may have. Only a CPU's values are read."""
    check_tensor("cu_seqlens", cu_seqlens, ("sequences + 1",), (torch.int32,), device)
    count, longest = cu_seqlens.shape[0] - 1, tokens if max_seqlen is None else max_seqlen
    if not 0 <= num_decodes <= count or longest < 0:
        raise ValueError(
            f"num_decodes is {num_decodes} and max_seqlen is {max_seqlen}; expected both to be at least 0, "
            f"and the first at most the {count} sequences of cu_seqlens"
        )
    if is_on_host(cu_seqlens):
        bounds = cu_seqlens.tolist()
        limits = [min(1, longest)] * num_decodes + [longest] * (count - num_decodes)
        fit = all(0 <= end - start <= limit for (start, end), limit in zip(pairwise(bounds), limits, strict=True))
        if bounds[0] or bounds[-1] > tokens or not fit:
            raise ValueError(
                f"cu_seqlens has {bounds}; expected boundaries that rise from 0 to at most {tokens}, by at most 1 for "
                f"the first num_decodes = {num_decodes} sequences and by at most max_seqlen = {longest}"
            )
    return count, longest


def step_size_range(dt_limit: Sequence[float]) -> tuple[float, float]:
    """The (min, max) that the kernels clamp a step size to."""
    if len(dt_limit) != 2 or not 0 <= dt_limit[0] <= dt_limit[1]:
        raise ValueError(f"dt_limit is {dt_limit}; expected (min, max) with 0 <= min <= max")
    return min(float(dt_limit[0]), 1e7), min(float(dt_limit[1]), 1e7)


def check_values(name: str, values: Tensor, valid: Tensor, expected: str) -> None:
    """Refuse `values` unless all of `valid` is true. Not on an NPU, where reading it would stall the task queue."""
    if values.device.type not in ("cpu", "cuda") or torch.jit.is_tracing():
        return
    if not torch.compiler.is_compiling() and is_transformed():  # under vmap, look at all the samples at once
        if not torch.func.debug_unwrap(valid).all():
            raise ValueError(f"{name}: expected {expected}")
        return
    if torch.compiler.is_compiling() or is_fake(valid) or (values.is_cuda and torch.cuda.is_current_stream_capturing()):
        assert_async(valid.all(), f"{name}: expected {expected}")
    elif not valid.all():
        shown = values.tolist() if values.numel() <= 16 else f"{values[~valid][0].item()} among its values"
        raise ValueError(f"{name} has {shown}; expected {expected}")
