"""Whether torch's GEMM or ours is the faster on this machine: timed once and stored, so that all runs round alike."""

import hashlib
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from ...utils.resources import cache_dir, installed_version
from ..graphs import recording
from . import extension

Gemm = Callable[[], object]

SIZES = 512, 1536, 768  # the timed GEMM's rows, inputs and outputs: mamba2-130m's out_proj
_TURNS, _MARGIN = 5, 1.1
_PROCESSOR_FIELDS = ("vendor_id", "cpu family", "model", "model name", "CPU implementer", "CPU part")
_BLAS_VARIABLES = ("MKL_ENABLE_INSTRUCTIONS", "MKL_CBWR", "ONEDNN_MAX_CPU_ISA", "OPENBLAS_CORETYPE")


def _file(case: str) -> Path:
    """Named after all that the answer depends on, since machines may share a home."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = sorted({line for line in lines if line.partition(":")[0].strip() in _PROCESSOR_FIELDS})
    versions = str(torch.__version__), installed_version("mamba2-npu")
    facts = processor, extension.instruction_set, versions, [*map(os.environ.get, _BLAS_VARIABLES)]
    return cache_dir() / "cpu" / f"{case}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"


def _seconds(gemm: Gemm) -> float:
    started = time.perf_counter()
    gemm()
    return time.perf_counter() - started


def _is_clearly_faster(challenger: Gemm, usual: Gemm) -> bool:
    """In every turn, and with the cores to ourselves: other work slows the two by different amounts."""
    challenger(), usual()
    started = time.process_time()
    turns = [(_seconds(challenger), _seconds(usual)) for _ in range(_TURNS)]
    had_cores = time.process_time() - started > 0.75 * torch.get_num_threads() * sum(map(sum, turns))
    return had_cores and all(new * _MARGIN < old for new, old in turns)


def prefers_torch(case: str, by_rule: bool, gemms: Callable[[], tuple[Gemm, Gemm]]) -> bool:
    """`by_rule`, unless this machine has shown otherwise. `gemms` makes torch's GEMM and ours."""
    mode = os.environ.get("MAMBA2_NPU_GEMM") or "measured"
    if mode not in ("measured", "fixed"):
        raise ValueError(f"MAMBA2_NPU_GEMM is {mode!r}; expected measured or fixed")
    if mode == "fixed":
        return by_rule
    usual, other = ("torch", "ours") if by_rule else ("ours", "torch")
    try:
        file = _file(case)
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=file.parent) as folder:
                draft = Path(folder, "choice")
                draft.write_text(usual)
                Path(folder, "trial").hardlink_to(draft)  # without hard links or room, fail before the timing
                with recording(None):  # a graph that is being captured must not take the timed GEMMs
                    gemm = dict(zip(("torch", "ours"), gemms(), strict=True))
                    draft.write_text(other if _is_clearly_faster(gemm[other], gemm[usual]) else usual)
                with suppress(FileExistsError):  # of processes that start together, all follow the first
                    file.hardlink_to(draft)
        return by_rule != (file.read_bytes().strip() == other.encode())
    except (OSError, RuntimeError):  # with no home or no cache, a timed choice could differ in the next run
        return by_rule
