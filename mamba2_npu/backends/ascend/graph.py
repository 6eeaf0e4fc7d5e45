"""The NPU's graphs. A replay costs the host nothing, so what is captured is chosen by its time in one."""

from collections.abc import Callable
from contextvars import ContextVar

import torch

from .. import portable
from ..graphs import Capture, Graph, Outputs

# It also covers the run before the capture, which must load the same kernels.
for_replay = ContextVar("for_replay", default=False)


def graph_capture(device: torch.device) -> Capture:
    inner = portable.graph_capture(device)
    assert inner is not None

    def capture(step: Callable[[], Outputs]) -> Graph[Outputs]:
        outer = for_replay.set(True)
        try:
            return inner(step)
        finally:
            for_replay.reset(outer)

    return capture
