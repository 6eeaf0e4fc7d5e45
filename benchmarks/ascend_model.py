"""An ESTIMATE of a launch's time on an Ascend 910B3, from counted work and the vendor's rates. Nothing is fitted.

One of our kernels is replayed step by step: a core's scalar unit issues its instructions in order, each pipe works
through its own, and flags and barriers make them wait. A vendor's op takes as long as its memory or its cube work.

Rates marked M are those of the vendor's cost model, msopmodeling 1.0.9, for the 910B1, which has the same cores.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tests.ascend.emulator import CUBE_CORE, Launch, Pipe, Work

CUBE_CORES, CYCLES_PER_US = 20, 1800  # from CANN's platform file for the chip
CUBE_FLOPS_PER_US = CUBE_CORES * 8192 * CYCLES_PER_US  # in 16 bits; a quarter of it in fp32
# The shortest Add on all 40 vector cores in the device profiles that come with M. The tuning guide says 20.
LAUNCH_US = 4.2
SCALAR_CYCLES = 1  # per instruction, as the manual gives for those that it lists

# In bytes per microsecond (M). All but the first are per core.
MEMORY_RATE = 1_638_000
FROM_MEMORY = {"vector": 42_000, "cube": 135_000}  # with all cores copying
TO_MEMORY = {"vector": 43_000, "cube": 70_000}
FROM_L2 = {"vector": 137_000, "cube": 221_000}
TO_L2 = {"vector": 93_000, "cube": 70_000}
SHORT_ROWS = 12_061  # M's fit for packets under 64 bytes; we take it for rows that short with gaps between them
TO_L0A, TO_L0B = 441_000, 220_500

# M's default table allows for bank conflicts, which double the cycles of an instruction that reads two tensors.
CONFLICT_FACTOR = 2
VECTOR_START_CYCLES, BARRIER_CYCLES = 14, 18


class Estimate(NamedTuple):
    microseconds: float  # with the launch
    busy: dict[str, float]  # by unit; for a core's unit, on the core where it is busiest

    @property
    def bound_by(self) -> str:
        return max(self.busy, key=self.busy.__getitem__)


def of_vendor_op(moved: int, flops: int, in_fp32: bool) -> Estimate:
    busy = {"memory": moved / MEMORY_RATE, "cube": flops / CUBE_FLOPS_PER_US * (4 if in_fp32 else 1)}
    return Estimate(LAUNCH_US + max(busy.values()), busy)


def _durations(steps: np.ndarray) -> np.ndarray:
    """Of each step on its pipe. Bytes that the launch has touched before are taken to be in L2, and no others."""
    work, amount = steps["work"], steps["amount"].astype(float)
    new = np.minimum(steps["new_bytes"], amount)
    on_cube, loads = steps["core"] == CUBE_CORE, steps["pipe"] == Pipe.MTE2

    def rate(of_loads: dict[str, int], of_stores: dict[str, int]) -> np.ndarray:
        return np.where(loads, *(np.where(on_cube, rates["cube"], rates["vector"]) for rates in (of_loads, of_stores)))

    by_work = {
        Work.VECTOR: (VECTOR_START_CYCLES + amount) / CYCLES_PER_US,
        Work.VECTOR_OF_TWO: (VECTOR_START_CYCLES + CONFLICT_FACTOR * amount) / CYCLES_PER_US,
        Work.MULTIPLY: amount / CYCLES_PER_US,
        Work.LOAD_LEFT: amount / TO_L0A,
        Work.LOAD_RIGHT: amount / TO_L0B,
        Work.FILL: amount / FROM_L2["cube"],
        Work.COPY: new / rate(FROM_MEMORY, TO_MEMORY) + (amount - new) / rate(FROM_L2, TO_L2),
        Work.COPY_SHORT_ROWS: amount / SHORT_ROWS,
        Work.BARRIER: np.full_like(amount, BARRIER_CYCLES / CYCLES_PER_US),
    }
    return np.select([work == kind for kind in by_work], list(by_work.values()))


def _replay(steps: np.ndarray, durations: np.ndarray, first: int, scalar_us: Sequence[float]) -> float:
    """When one block ends. A core's scalar time is spread evenly over its steps."""
    per_step = [
        time / max(count, 1)
        for time, count in zip(scalar_us, np.bincount(steps["core"], minlength=3).tolist(), strict=False)
    ]
    free = [[0.0] * len(Pipe) for _ in scalar_us]  # when each pipe of each core has done all that it was given
    ends: list[float] = []
    waiting = int(Work.WAIT)
    columns = (steps[name].tolist() for name in ("core", "pipe", "work", "amount"))
    for core, pipe, work, amount, duration in zip(*columns, durations.tolist(), strict=True):
        pipes = free[core]
        pipes[0] += per_step[core]
        pipes[pipe] = max(pipes[pipe], pipes[0], ends[amount - first] if work == waiting else 0.0) + duration
        ends.append(pipes[pipe])
    return max(map(max, free))


def _unit(core: int, pipe: int) -> str:
    if pipe in (Pipe.MTE2, Pipe.MTE3):
        return "cube loads" if core == CUBE_CORE else "loads" if pipe == Pipe.MTE2 else "stores"
    return {Pipe.S: "scalar", Pipe.V: "vector", Pipe.M: "cube", Pipe.MTE1: "L1 to L0", Pipe.FIX: "write-back"}[
        Pipe(pipe)
    ]


def of_kernel(launch: Launch, instructions: Sequence[int]) -> Estimate:
    """`launch` was traced, and `instructions` are each core's scalar ones. The block with most to do is replayed."""
    steps, durations = launch.steps, _durations(launch.steps)
    scalar_us = np.reshape(instructions, (-1, 3 if launch.mixed else 1)) * SCALAR_CYCLES / CYCLES_PER_US
    block = int((np.bincount(steps["block"], durations) + scalar_us.sum(1)).argmax())
    first, end = np.searchsorted(steps["block"], [block, block + 1]).tolist()
    own, own_durations = steps[first:end], durations[first:end]

    busy: dict[str, float] = defaultdict(float, memory=steps["new_bytes"].sum() / MEMORY_RATE, scalar=scalar_us.max())
    for place, time in enumerate(np.bincount(own["core"] * len(Pipe) + own["pipe"], own_durations).tolist()):
        if time:
            unit = _unit(*divmod(place, len(Pipe)))
            busy[unit] = max(busy[unit], time)
    replayed = _replay(own, own_durations, first, scalar_us[block].tolist())
    return Estimate(LAUNCH_US + max(replayed, busy["memory"]), dict(busy))
