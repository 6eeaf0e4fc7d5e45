"""Each kernel and ATB operation, paired with the portable op that it must agree with and is timed against."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import portable
from ..graphs import CannotCapture
from . import atb, fused_scan, weight_quant
from .decoder import OFFERS
from .graph import graph_capture
from .routing import LAUNCHERS, atb_norm, check_name, torch_gemm, workload
from .samples import (
    BLOCKS,
    CHUNK,
    CROWDED,
    DECODE_SIZES,
    FEW_ROWS,
    LONG_RAGGED,
    MANY_HEADS,
    MANY_ROWS,
    MANY_TASKS,
    MANY_TILES,
    NARROW_HEADS,
    RAGGED,
    TIMED_SIZES,
    TYPICAL,
    UNEVEN_HEADS,
    WIDE_HEADS,
    WIDE_ROWS,
    Samples,
    Sizes,
)
from .tiling import SUFFIXES
from .timing import REPLAYED, Timing, median_milliseconds, replayed_milliseconds

# Of an output's largest magnitude: a few roundings of the dtype, or for fp32 the error of a long sum.
TOLERANCE = {torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
TIMED_ROUNDS = 11
TIMED_BUDGET_MS = 100
SLOW_MS = 20  # far past the cost of launching, so the ratio stands for the larger sizes too


class Case(NamedTuple):
    native: Callable[..., Any]
    portable: Callable[..., Any]
    arguments: Callable[[Samples], Sequence[Any]]
    dtype: torch.dtype
    updated: tuple[int, ...] = ()  # the arguments that change in place
    kept: Callable[..., Sequence[Tensor]] = lambda *_: ()  # what `native` takes from its forward, after the arguments

    def calls(self, arguments: Sequence[Any]) -> list[Callable[..., Any]]:
        """`native` and `portable`, each with all that it takes."""
        return [partial(self.native, *arguments, *self.kept(*arguments)), partial(self.portable, *arguments)]


def kernel_of(check: str) -> str:
    """The kernel whose arguments this check's cases have."""
    if check.startswith("atb"):
        return "gemm" if check.startswith("atb_linear") else "gated_norm_fwd"
    if check.startswith("weight_quant"):
        return "quantized_linear_fwd"
    if check.startswith("cube_conv"):
        return check.replace("cube", "causal")
    return check.removeprefix("fused_").rpartition("_")[0] if check.startswith("fused") else check


def _kernel_cases(kernel: str) -> Iterator[Case]:
    samples = dict.fromkeys(kernel.replace("gated_norm", variant) for variant in ("gated_norm", "plain_norm", "gate"))
    native, updated = getattr(LAUNCHERS[kernel], kernel), (2, 3) if kernel == "step" else ()
    for dtype in TOLERANCE:
        for name in samples:
            yield Case(native, getattr(portable, kernel), getattr(Samples, name), dtype, updated)


def _fused_cases(kernel: str, operands: torch.dtype) -> Iterator[Case]:
    def forward(*args: Any, blocks: int | None = None) -> tuple[Tensor, ...]:
        return fused_scan.fused_scan_fwd(*args, blocks=blocks)[:2]

    def kept(dy: Tensor, d_final: Tensor | None, *args: Any) -> tuple[Tensor, ...]:
        return fused_scan.fused_scan_fwd(*args)[2:]

    for dtype in (each for each in TOLERANCE if fused_scan.operand_dtype(each) == operands):
        if kernel == "fused_scan_fwd":
            yield Case(forward, portable.scan_fwd, Samples.scan_fwd, dtype)
        else:
            yield Case(fused_scan.fused_scan_bwd, portable.scan_bwd, Samples.scan_bwd, dtype, kept=kept)


def _linear_cases(dtype: torch.dtype) -> Iterator[Case]:
    # The forward pass, the same with a bias, and the two gradients.
    uses = [(False, False, True), (True, False, True), (False, False, False), (False, True, False)]
    for bias, transpose_a, transpose_b in uses[:1] if dtype == torch.float32 else uses:
        arguments = partial(Samples.gemm, bias=bias, transpose_a=transpose_a, transpose_b=transpose_b)
        yield Case(atb.gemm, torch_gemm, arguments, dtype)


def _weight_quant_cases(bits: int, group: int | None, is_stacked: bool, zeros: bool) -> Iterator[Case]:
    arguments = partial(Samples.quantized_linear_fwd, bits=bits, group=group, is_stacked=is_stacked, zeros=zeros)
    for dtype in weight_quant.DTYPES:
        yield Case(weight_quant.quantized_linear_fwd, portable.quantized_linear_fwd, arguments, dtype)


# For each `weight_quant.form`: the bits, the group unless it is a row, whether the weight is part of a stack, and
# whether it has zero points.
_QUANTIZED_FORMS: dict[str, tuple[int, int | None, bool, bool]] = {
    "int8": (8, 32, False, False),
    "int4": (4, 32, False, False),
    "int8_channels": (8, None, True, False),
    "int8_columns": (8, 32, True, False),
    "int4_columns": (4, 128, True, False),
    "int4_zeros": (4, 128, True, True),
}
OFFERED = {
    check_name(offer.name, dtype): (offer, dtype)
    for offers in OFFERS.values()
    for offer in offers
    for dtype in offer.dtypes
}
CHECKS: dict[str, list[Case]] = {
    **{kernel: list(_kernel_cases(kernel)) for kernel in LAUNCHERS if not kernel.startswith(("fused", "cube"))},
    **{check_name("atb_linear", dtype): list(_linear_cases(dtype)) for dtype in atb.DTYPES},
    **{
        check_name("atb_rms_norm", dtype): [Case(atb_norm, portable.gated_norm_fwd, Samples.plain_norm_fwd, dtype)]
        for dtype in atb.DTYPES
    },
    **{check_name("weight_quant", form): list(_weight_quant_cases(*how)) for form, how in _QUANTIZED_FORMS.items()},
    **{
        check: [Case(offer.run, offer.reference, sample, dtype, offer.updated) for sample in offer.samples]
        for check, (offer, dtype) in OFFERED.items()
    },
}
# These come last: if their cores deadlocked, a driver that is slow to free them would fail the later checks too.
CHECKS |= {check: CHECKS.pop(check) for check in OFFERED if check.startswith(("paged_attention", "varlen_fused"))}
CHECKS |= {
    name: [
        Case(getattr(launcher, name), getattr(portable, kernel_of(name)), getattr(Samples, name), dtype)
        for dtype in SUFFIXES
    ]
    for name, launcher in LAUNCHERS.items()
    if name.startswith("cube")
}
CHECKS |= {
    check_name(kernel, dtype): list(_fused_cases(kernel, dtype))
    for dtype in (torch.bfloat16, torch.float32)
    for kernel in LAUNCHERS
    if kernel.startswith("fused")
}


def _outputs(case: Case, sizes: Sizes, device: torch.device, native: bool) -> list[Tensor]:
    arguments = case.arguments(Samples(sizes, case.dtype, device))
    options = {"blocks": BLOCKS[sizes]} if sizes in BLOCKS else {}
    return _results(case, arguments, case.calls(arguments)[0](**options) if native else case.portable(*arguments))


def _replayed_outputs(case: Case, sizes: Sizes, device: torch.device) -> list[Tensor]:
    """Captured on zeros, so that an op which keeps any of its inputs' values goes wrong."""
    arguments = case.arguments(Samples(sizes, case.dtype, device))
    inputs = [(each, each.clone()) for each in arguments if isinstance(each, Tensor) and all(each.stride())]
    for each, _ in inputs:
        each.zero_()
    graph = graph_capture(device)(case.calls(arguments)[0])
    for each, values in inputs:
        each.copy_(values)
    return [each.cpu() for each in _results(case, arguments, graph.replay())]


def _results(case: Case, arguments: Sequence[Any], result: Tensor | tuple[Tensor, ...]) -> list[Tensor]:
    updated = (arguments[index].cpu().nan_to_num(nan=-1) for index in case.updated)  # a sample's own NaNs must stay
    return [*(result if isinstance(result, tuple) else [result]), *updated]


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
    return relative_error(_outputs(case, sizes, device, native=True), _outputs(case, sizes, device, native=False))


def _sizes(check: str, dtype: torch.dtype) -> list[Sizes]:
    """Those that take a kernel through each way in which it cuts up its work."""
    if check in OFFERED:
        return list(OFFERED[check][0].sizes)
    if check.startswith(("atb", "weight_quant")):
        return [RAGGED, TYPICAL, *(FEW_ROWS if check.startswith("weight_quant") else ())]
    if check.startswith("cube"):
        return [TYPICAL, MANY_TILES]
    if check.startswith("fused"):
        # fp16 differs from fp32 only in how the results are stored, in parts or whole.
        if dtype == torch.float16:
            return [TYPICAL, MANY_TASKS]
        return [LONG_RAGGED, TYPICAL, MANY_TASKS, CROWDED, NARROW_HEADS, UNEVEN_HEADS, WIDE_HEADS]
    is_scan = check.startswith(("scan", "selective_scan", "chunk_cumsum"))
    return [RAGGED, TYPICAL, *([MANY_HEADS] if is_scan else [MANY_ROWS, WIDE_ROWS])]


def _difference(case: Case, sizes: Sizes, device: torch.device) -> str | None:
    if (error := largest_error(case, sizes, device)) > TOLERANCE[case.dtype]:
        return f"differs from the portable op by {error:.1e} of its scale for {case.dtype}, {sizes}"
    return None


def _replayed_difference(case: Case, sizes: Sizes, device: torch.device) -> str | None:
    try:
        actual = _replayed_outputs(case, sizes, device)
    except CannotCapture:  # then the engine has no graph either, and the op still serves
        return None
    if (error := relative_error(actual, _outputs(case, sizes, device, native=False))) > TOLERANCE[case.dtype]:
        return f"differs from the portable op by {error:.1e} of its scale in a graph, for {case.dtype}, {sizes}"
    return None


def disagreement(check: str, device: torch.device) -> str | None:
    """How the first case that is out of tolerance differs, if one does."""
    differences = (_difference(case, sizes, device) for case in CHECKS[check] for sizes in _sizes(check, case.dtype))
    cases = CHECKS[check] if check in OFFERED else []
    replayed = (_replayed_difference(case, _sizes(check, case.dtype)[0], device) for case in cases[:1])
    return next(filter(None, chain(differences, replayed)), None)


def timings(check: str, device: torch.device) -> list[Timing] | str:
    """Each case beside torch's ops, from a decode step's size up to a prefill's; or how it differs at a large size."""
    if check in OFFERED:
        return []
    kernel, found = kernel_of(check), []
    for case in CHECKS[check]:
        for sizes in DECODE_SIZES if check == "step" else TIMED_SIZES:
            try:
                # Only a real size keeps the whole chip busy, where a race would show.
                if max(sizes.batch, sizes.length) >= CHUNK and (difference := _difference(case, sizes, device)):
                    return difference
                arguments = case.arguments(Samples(sizes, case.dtype, device))
                pair = case.calls(arguments)
                for warm_up in pair:
                    warm_up()
                ours, torch_ops = median_milliseconds(pair, device, TIMED_ROUNDS, TIMED_BUDGET_MS)
            except torch.OutOfMemoryError:  # as on a shared device; it says nothing against the kernel
                break
            work = workload(kernel, arguments)
            found.append(Timing(work.form, work.elements, ours, torch_ops))
            if max(ours, torch_ops) > SLOW_MS:
                break
            if (
                sizes.length == 1
                and "bwd" not in check
                and (times := replayed_milliseconds(pair, device, TIMED_ROUNDS, TIMED_BUDGET_MS))
            ):
                found.append(Timing(work.form + REPLAYED, work.elements, *times))
    return found
