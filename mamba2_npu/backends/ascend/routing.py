"""What runs each call: ATB, one of our kernels, or torch's own op. Only what passed the self-check is used."""

import logging
import math
import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from importlib import import_module
from itertools import chain
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import activation_index, portable
from . import atb, build, fused_scan, runtime, weight_quant
from .graph import for_replay
from .machine import Unavailable, mismatches
from .timing import REPLAYED, Timing, speed_up

LAUNCHERS: dict[str, ModuleType] = {
    kernel: import_module(f".{op}", __package__)
    for op in ("chunk_cumsum", "causal_conv", "cube_conv", "scan", "fused_scan", "selective_scan", "gated_norm", "step")
    for kernel in ([op] if op == "step" else [f"{op}_fwd", f"{op}_bwd"])
}
# ATB is reached through our op, which F.linear does without, so it must win by more than the op's time on the host.
LINEAR_OP_MS = 0.2
_REMEMBERED_SIZES = 4096


def check_name(name: str, kind: torch.dtype | str | None = None) -> str:
    """Where each kind of operand has kernels of its own, each is checked, and used, on its own."""
    return name if kind is None else f"{name}_{str(kind).removeprefix('torch.')}"


@cache
def verdicts() -> dict[str, str | None]:
    return build.current().verdicts()


@cache
def timings() -> dict[tuple[str, str], list[Timing]]:
    """By check and form, in order of size."""
    grouped: dict[tuple[str, str], list[Timing]] = {}
    for check, rows in build.current().timings().items():
        for timing in sorted(rows):
            grouped.setdefault((check, timing.form), []).append(timing)
    return grouped


@cache
def unavailable() -> str | None:
    try:
        verdicts()
        runtime.binding()
    except (Unavailable, OSError) as error:
        return str(error)
    return None


def forget() -> None:
    """Look at the build again, after it has been made or checked."""
    for remembered in (verdicts, timings, unavailable, _warn_if_unbuilt, _timed_speed_up):
        remembered.cache_clear()


def all_strided(values: Sequence[Any]) -> bool:
    return runtime.binding().all_strided.default([value for value in values if isinstance(value, Tensor)])


class Candidate(NamedTuple):
    """One way to run a kernel. Its functions take the call's arguments."""

    name: str
    run: Callable[..., Any]
    refusal: Callable[..., str | None]
    kind: Callable[..., torch.dtype | str | None] = lambda *_: None
    overhead_ms: float = 0  # on the host, beyond that of torch's op
    copies_private_formats: bool = False

    def check(self, args: Sequence[Any]) -> str:
        return check_name(self.name, self.kind(*args))


def _ours(name: str, kind: Callable[..., torch.dtype | None] = lambda *_: None) -> Candidate:
    def refusal(*args: Any) -> str | None:
        if any(isinstance(arg, Tensor) and arg.dtype == torch.float64 for arg in args):
            return "the vector cores have no float64"
        return LAUNCHERS[name].refusal(name, args)

    return Candidate(name, getattr(LAUNCHERS[name], name), refusal, kind)


def _fused(kernel: str) -> Candidate:
    ours = _ours(f"fused_{kernel}", lambda *args: fused_scan.operand_dtype(args[activation_index(kernel)].dtype))
    return ours._replace(copies_private_formats=True)


def _vendors(name: str, run: Any, takes: Callable[..., bool], kind: Any, overhead_ms: float = 0) -> Candidate:
    return Candidate(name, run, lambda *args: None if takes(*args) else "it is past its limits", kind, overhead_ms)


def atb_norm(x: Tensor, z: Tensor | None, weight: Any, eps: float, *_: Any) -> Tensor:
    """ATB's RmsNorm with the arguments of `gated_norm_fwd`."""
    return atb.rms_norm(x, weight, eps)


def _atb_takes_norm(x: Tensor, z: Tensor | None, weight: Tensor | None, eps: float, group_size: int, _: bool) -> bool:
    return z is None and weight is not None and group_size == x.shape[1] and atb.takes_rms_norm(x, weight, eps)


_ATB_LINEAR = _vendors("atb_linear", atb.gemm, atb.takes_gemm, lambda a, *_: a.dtype, LINEAR_OP_MS)
# By kernel. Of those that were timed equal, the first is used. The kernel "gemm" is one matrix product of a projection.
CANDIDATES: dict[str, list[Candidate]] = {
    **{kernel: [_ours(kernel)] for kernel in LAUNCHERS if hasattr(portable, kernel)},
    **{f"fused_{kernel}": [_fused(kernel)] for kernel in ("scan_fwd", "scan_bwd")},
    **{f"causal_conv_{way}": [_ours(f"cube_conv_{way}"), _ours(f"causal_conv_{way}")] for way in ("fwd", "bwd")},
    "gated_norm_fwd": [
        _vendors("atb_rms_norm", atb_norm, _atb_takes_norm, lambda x, *_: x.dtype),
        _ours("gated_norm_fwd"),
    ],
    "gemm": [_ATB_LINEAR],
    "quantized_linear_fwd": [
        _vendors(
            "weight_quant",
            lambda *args: weight_quant.quantized_linear_fwd(*args),
            weight_quant.takes,
            lambda x, packed, scales, *_: weight_quant.form(packed, scales),
        )
    ],
}


def _refusal(candidate: Candidate, args: Sequence[Any]) -> str | None:
    if (reason := candidate.refusal(*args)) is not None:
        return reason
    if (failure := verdicts()[candidate.check(args)]) is not None:
        return f"it failed its self-check: {failure}"
    return (
        None
        if candidate.copies_private_formats or all_strided(args)
        else "a tensor is in one of the chip's private formats"
    )


def refusal(kernel: str, args: Sequence[Any]) -> str | None:
    if kernel in _PROJECTIONS:
        return None
    for candidate in CANDIDATES[kernel]:
        if (reason := _refusal(candidate, args)) is None:
            break
    return reason


class Workload(NamedTuple):
    """All that the timings tell apart about a call."""

    dtype: torch.dtype
    variant: str  # for the ops whose speed depends on which inputs they have
    elements: int  # of the activation; for a GEMM, its multiplications

    @property
    def form(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {self.variant}".rstrip()


@cache
def _gemm_variant(bias: bool, transpose_a: bool, transpose_b: bool) -> str:
    operands = f"{'a.T' if transpose_a else 'a'} @ {'b.T' if transpose_b else 'b'}"
    return f"{operands} + bias" if bias else operands


def workload(kernel: str, args: Sequence[Any]) -> Workload:
    if kernel == "gemm":
        a, b, bias, transpose_a, transpose_b = args
        multiplications = a.numel() * b.shape[0 if transpose_b else 1]
        return Workload(a.dtype, _gemm_variant(bias is not None, transpose_a, transpose_b), multiplications)
    if kernel == "quantized_linear_fwd":
        return Workload(args[0].dtype, "", args[0].numel() * args[4])
    activation, variant = args[activation_index(kernel)], ""
    if kernel.startswith("gated_norm"):
        z, weight = args[-5:-3]
        variant = "gate" if weight is None else "norm" if z is None else "gated norm"
    return Workload(activation.dtype, variant, activation.numel())


def _speed_up(check: str, work: Workload, overhead_ms: float = 0) -> float:
    """Over torch's ops; 0 for what failed its check, or has no timings of this form."""
    return _timed_speed_up(check, work, overhead_ms, not torch.compiler.is_compiling() and for_replay.get())


@lru_cache(_REMEMBERED_SIZES)
def _timed_speed_up(check: str, work: Workload, overhead_ms: float, replayed: bool) -> float:
    if verdicts().get(check, "not checked") is not None:
        return 0
    if not timings():  # verdicts that no self-check made
        return math.inf
    if replayed and (measured := timings().get((check, work.form + REPLAYED))):
        return speed_up(measured, work.elements)
    measured = timings().get((check, work.form))
    return speed_up(measured, work.elements, overhead_ms) if measured else 0


def _ranked(kernel: str, args: Sequence[Any], work: Workload, only_if_faster: bool) -> list[Candidate]:
    """Fastest first."""
    timed = [(_speed_up(each.check(args), work, each.overhead_ms), each) for each in CANDIDATES[kernel]]
    return [each for ratio, each in sorted(timed, key=lambda pair: -pair[0]) if ratio > 1 or not only_if_faster]


def _choose(kernel: str, args: Sequence[Any], only_if_faster: bool) -> Callable[..., Any]:
    """The fastest candidate that passed its check and takes this call, or else torch's ops."""
    for candidate in _ranked(kernel, args, workload(kernel, args), only_if_faster):
        if _refusal(candidate, args) is None:
            return candidate.run
    return torch_gemm if kernel == "gemm" else getattr(portable, kernel)


def _run(kernel: str, *args: Any, only_if_faster: bool = False) -> Any:
    return _choose(kernel, args, only_if_faster)(*args)


def _atb_wins_gemm(dtype: torch.dtype, variant: str, elements: int) -> bool:
    return _speed_up(check_name(_ATB_LINEAR.name, dtype), Workload(dtype, variant, elements), LINEAR_OP_MS) > 1


def is_usable() -> bool:
    if unavailable() is None:
        return True
    _warn_if_unbuilt()
    return False


def fastest(kernel: str, args: Sequence[Any]) -> Callable[..., Any]:
    """What `auto` runs: of the candidates that passed and take this call, the one that was timed fastest."""
    if not is_usable():
        return getattr(portable, kernel)
    return _PROJECTIONS.get(kernel) or _choose(kernel, args, only_if_faster=True)


def fuses_scan(operands: Sequence[Any], with_backward: bool, only_if_faster: bool) -> bool:
    """Whether the fused scan is the choice in each direction. A length that is symbolic counts as a long one."""
    if unavailable() is not None:
        return False
    x = operands[0]
    work = Workload(x.dtype, "", elements if isinstance(elements := x.numel(), int) else sys.maxsize)

    def wins(kernel: str, args: Sequence[Any]) -> bool:
        (fused,) = CANDIDATES[f"fused_{kernel}"]
        # The staged scan is not asked, since its refusal would fix a symbolic length.
        ratio, of_staged = _speed_up(fused.check(args), work), _speed_up(kernel, work)
        return _refusal(fused, args) is None and ratio >= of_staged and (ratio > 1 or not only_if_faster)

    return wins("scan_fwd", operands) and (not with_backward or wins("scan_bwd", (x, None, *operands)))


def _with_strided(launcher: Callable[..., Any], *args: Any) -> Any:
    """`fuses_scan` may have been asked before the tensors existed, so those in a private format are copied."""

    def strided(value: Any) -> Any:
        if all_strided([value]):
            return value
        return torch.empty(value.shape, dtype=value.dtype, device=value.device).copy_(value)

    return launcher(*(args if all_strided(args) else map(strided, args)))


def speeds_up_linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> bool:
    """Whether ATB beats torch at this projection in `dtype`, or at a gradient that it will need."""
    if not is_usable() or not (elements := x.numel() * weight.shape[0]):
        return False
    if _atb_wins_gemm(dtype, _gemm_variant(bias is not None, False, True), elements):
        return True
    if not torch.is_grad_enabled():
        return False
    return (x.requires_grad and _atb_wins_gemm(dtype, _gemm_variant(False, False, False), elements)) or (
        weight.requires_grad and _atb_wins_gemm(dtype, _gemm_variant(False, True, False), elements)
    )


@cache
def _warn_if_unbuilt() -> None:
    try:
        verdicts()
    except build.NotBuilt as error:
        # Logged, since a warning that the user has made an error would stop a call that can be served.
        logging.getLogger("mamba2_npu").warning("mamba2_npu is using plain torch, as its Ascend kernels are %s", error)
    except (Unavailable, OSError):
        pass  # a build would not help


def _describe_check(check: str, failure: str | None) -> str:
    if failure is not None:
        return f"{check}: not used: {failure}"
    measured = [timing for (name, _), rows in timings().items() if name == check for timing in rows]
    overhead = max((each.overhead_ms for each in chain(*CANDIDATES.values()) if check.startswith(each.name)), default=0)
    wins = sum(
        timing.milliseconds + (0 if timing.form.endswith(REPLAYED) else overhead) < timing.torch_milliseconds
        for timing in measured
    )
    return f"{check}: passed" + (f", faster than torch in {wins} of {len(measured)} timings" if measured else "")


def describe() -> list[str]:
    lines = [f"mismatch: {line}" for line in mismatches()]
    if unavailable() is None:
        lines += [str(build.current().machine), *(_describe_check(*verdict) for verdict in verdicts().items())]
    return lines


def torch_gemm(a: Tensor, b: Tensor, bias: Tensor | None, transpose_a: bool, transpose_b: bool) -> Tensor:
    """Torch's op with the arguments of `atb.gemm`."""
    a = a.T if transpose_a else a
    if transpose_b:
        return portable.linear_fwd(a, b, bias)
    return a.mm(b) if bias is None else bias.addmm(a, b)


_gemm = partial(_run, "gemm")


def linear_fwd(x: Tensor, weight: Tensor, bias: Tensor | None, only_if_faster: bool = False) -> Tensor:
    return _gemm(x, weight, bias, False, True, only_if_faster=only_if_faster)


def linear_bwd(
    dy: Tensor, x: Tensor, weight: Tensor, need_dx: bool, need_dweight: bool, only_if_faster: bool = False
) -> tuple[Tensor, Tensor]:
    def gradient(needed: bool, other: Tensor, transpose: bool) -> Tensor:
        return _gemm(dy, other, None, transpose, False, only_if_faster=only_if_faster) if needed else x.new_empty(0)

    return gradient(need_dx, weight, False), gradient(need_dweight, x, True)


gated_norm_fwd, quantized_linear_fwd = partial(_run, "gated_norm_fwd"), partial(_run, "quantized_linear_fwd")
causal_conv_fwd, causal_conv_bwd = partial(_run, "causal_conv_fwd"), partial(_run, "causal_conv_bwd")
fused_scan_fwd = partial(_with_strided, fused_scan.fused_scan_fwd)
fused_scan_bwd = partial(_with_strided, fused_scan.fused_scan_bwd)

# What `auto` runs for the kernels that refuse no call, since torch's GEMMs are the vendor's too.
_PROJECTIONS: dict[str, Callable[..., Any]] = {
    "linear_fwd": partial(linear_fwd, only_if_faster=True),
    "linear_bwd": partial(linear_bwd, only_if_faster=True),
    "quantized_linear_fwd": partial(quantized_linear_fwd, only_if_faster=True),
    "quantized_linear_bwd": portable.quantized_linear_bwd,
}
