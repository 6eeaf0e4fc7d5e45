"""Times on the device, and what they say about a call of another size."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from ..graphs import CannotCapture
from .graph import graph_capture

REPLAYED = ", replayed"  # ends the form of a timing in a graph
_CALLS_PER_GRAPH = 4  # a replay's own start would outweigh a single small call


class Timing(NamedTuple):
    """One of our kernels, or an ATB operation, beside torch's ops on the same arguments."""

    form: str  # what besides the size decides the speed: the dtype, and for some ops which inputs they have
    elements: int  # of the activation
    milliseconds: float
    torch_milliseconds: float


def device_milliseconds(work: Callable[[], object], device: torch.device) -> float:
    """One call's duration, between two events of the device."""
    npu = torch.get_device_module(device)
    start, end = npu.Event(enable_timing=True), npu.Event(enable_timing=True)
    npu.synchronize()
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def median_milliseconds(
    contenders: Sequence[Callable[[], object]], device: torch.device, rounds: int, budget_ms: float = torch.inf
) -> list[float]:
    """Each contender's time, over `rounds` alternated runs, or fewer once they have used up the budget."""
    turns: list[list[float]] = []
    while len(turns) < rounds and sum(map(sum, turns)) < budget_ms:
        turns.append([device_milliseconds(work, device) for work in contenders])
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def replayed_milliseconds(
    contenders: Sequence[Callable[[], object]], device: torch.device, rounds: int, budget_ms: float
) -> list[float] | None:
    """The same for a call in a graph, without the host's share, which is most of a small call. None if one fails."""

    def repeat(work: Callable[[], object]) -> None:
        for _ in range(_CALLS_PER_GRAPH):
            work()

    try:
        replays = [graph_capture(device)(partial(repeat, work)).replay for work in contenders]
    except CannotCapture:
        return None
    return [time / _CALLS_PER_GRAPH for time in median_milliseconds(replays, device, rounds, budget_ms)]


def speed_up(timings: Sequence[Timing], elements: int, overhead_ms: float = 0) -> float:
    """Over torch, at this size: the lower of the nearest timed sizes on either side. `timings` go by rising size."""
    below = [timing for timing in timings if timing.elements <= elements][-1:]
    above = [timing for timing in timings if timing.elements >= elements][:1]
    return min(timing.torch_milliseconds / (timing.milliseconds + overhead_ms) for timing in below + above)
