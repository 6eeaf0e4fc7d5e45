"""Each kernel and ATB operation, paired with the portable op that it must agree with."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import portable
from . import atb
from .routing import LAUNCHERS
from .samples import MANY_HEADS, MANY_ROWS, RAGGED, TYPICAL, WIDE_ROWS, Samples, Sizes

# Of an output's largest magnitude: a few roundings of the dtype, or for fp32 the error of a long sum.
TOLERANCE = {torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Case(NamedTuple):
    native: Callable[..., Any]
    portable: Callable[..., Any]
    arguments: Callable[[Samples], Sequence[Any]]
    dtype: torch.dtype
    updated: tuple[int, ...] = ()  # the arguments that change in place


def _portable_product(a: Tensor, b: Tensor, bias: Tensor | None, transpose_a: bool, transpose_b: bool) -> Tensor:
    return portable.linear_fwd(a.T if transpose_a else a, b if transpose_b else b.T, bias)


def _atb_norm(x: Tensor, z: None, weight: Tensor, eps: float, *_: Any) -> Tensor:
    return atb.rms_norm(x, weight, eps)


def _kernel_cases(kernel: str) -> Iterator[Case]:
    samples = dict.fromkeys(kernel.replace("gated_norm", form) for form in ("gated_norm", "plain_norm", "gate"))
    native, updated = getattr(LAUNCHERS[kernel], kernel), (2, 3) if kernel == "step" else ()
    for dtype in TOLERANCE:
        for name in samples:
            yield Case(native, getattr(portable, kernel), getattr(Samples, name), dtype, updated)


def _linear_cases(dtype: torch.dtype) -> Iterator[Case]:
    # The forward pass, the same with a bias, and the two gradients.
    uses = [(False, False, True), (True, False, True), (False, False, False), (False, True, False)]
    for bias, transpose_a, transpose_b in uses[:1] if dtype == torch.float32 else uses:
        arguments = partial(Samples.product, bias=bias, transpose_a=transpose_a, transpose_b=transpose_b)
        yield Case(atb.product, _portable_product, arguments, dtype)


CHECKS: dict[str, list[Case]] = {
    **{kernel: list(_kernel_cases(kernel)) for kernel in LAUNCHERS},
    **{atb.check_name("linear", dtype): list(_linear_cases(dtype)) for dtype in atb.DTYPES},
    **{
        atb.check_name("rms_norm", dtype): [Case(_atb_norm, portable.gated_norm_fwd, Samples.plain_norm_fwd, dtype)]
        for dtype in atb.DTYPES
    },
}


def _outputs(function: Callable[..., Any], case: Case, sizes: Sizes, device: torch.device) -> list[Tensor]:
    arguments = case.arguments(Samples(sizes, case.dtype, device))
    result = function(*arguments)
    return [*(result if isinstance(result, tuple) else [result]), *(arguments[index] for index in case.updated)]


def relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest difference, as a fraction of its tensor's largest magnitude. Infinite for a NaN or a wrong shape."""
    errors = [0.0]
    for got, wanted in zip(actual, expected, strict=True):
        if got.shape != wanted.shape or got.dtype != wanted.dtype:
            return torch.inf
        if wanted.numel():
            got, wanted = got.cpu().double(), wanted.cpu().double()
            error = (got - wanted).abs().max() / wanted.abs().max().clamp(min=1e-30)
            errors.append(error.nan_to_num(nan=torch.inf, posinf=torch.inf).item())
    return max(errors)


def largest_error(case: Case, sizes: Sizes, device: torch.device) -> float:
    # The kernel goes first, so that one which writes nothing cannot inherit the right answer from freed memory.
    return relative_error(_outputs(case.native, case, sizes, device), _outputs(case.portable, case, sizes, device))


def _sizes(check: str) -> list[Sizes]:
    """Those that take a kernel through each way in which it cuts up its work."""
    if check.startswith("atb"):
        return [RAGGED, TYPICAL]
    return [RAGGED, TYPICAL, *([MANY_HEADS] if check.startswith(("scan", "chunk_cumsum")) else [MANY_ROWS, WIDE_ROWS])]


def disagreement(check: str, device: torch.device) -> str | None:
    """How the first case that is out of tolerance differs, if one does."""
    for case in CHECKS[check]:
        for sizes in _sizes(check):
            if (error := largest_error(case, sizes, device)) > TOLERANCE[case.dtype]:
                return f"differs from the portable op by {error:.1e} of its scale for {case.dtype}, {sizes}"
    return None
