"""Timing and memory measurement. A machine's speed drifts, so contenders take turns and only ratios count."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from mamba2_npu.backends.ascend.timing import device_milliseconds

Result = TypeVar("Result")
Measurement = Callable[[], float]  # does the work once, and returns its figure
clock = time.perf_counter  # a program may choose another


def seconds(work: Callable[[], object], device: torch.device | str = "cpu") -> float:
    """One call's duration: by the clock on a CPU, between device events elsewhere."""
    if torch.device(device).type == "cpu":
        started = clock()
        work()
        return clock() - started
    return device_milliseconds(work, torch.device(device)) / 1000


def take_turns(measurements: Mapping[str, Measurement], rounds: int, warm_up: int = 1) -> dict[str, float]:
    """The median of what each function returns over `rounds` turns, after those that warm up."""
    turns = [{name: measure() for name, measure in measurements.items()} for _ in range(warm_up + rounds)]
    return {name: statistics.median(turn[name] for turn in turns[warm_up:]) for name in measurements}


def alternate(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 7, device: torch.device | str = "cpu"
) -> dict[str, float]:
    """Each contender's median seconds."""
    return take_turns({name: partial(seconds, work, device) for name, work in contenders.items()}, rounds)


def in_fresh_process(function: Callable[..., Result], *args: object) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def resident_mib(field: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def peak_memory_growth(work: Callable[[], object], device: torch.device | str = "cpu") -> float:
    """By how many MiB memory peaks above its level before the call.

    On a CPU that is resident memory (Linux only), so call it in a fresh process, where no freed memory is at hand.
    """
    if torch.device(device).type == "cpu":
        Path("/proc/self/clear_refs").write_text("5")
        before = resident_mib("VmRSS")
        work()
        return resident_mib("VmHWM") - before
    accelerator = torch.get_device_module(device)
    accelerator.reset_peak_memory_stats()
    before = accelerator.memory_allocated()
    work()
    return (accelerator.max_memory_allocated() - before) / 2**20
