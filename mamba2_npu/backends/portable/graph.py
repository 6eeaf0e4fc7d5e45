"""torch's own graphs, which spare an NPU or a GPU its hundreds of launches for each token."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

import torch

from ..graphs import CannotCapture, Capture, Graph, Outputs

_GRAPH_CLASSES = {"npu": "NPUGraph", "cuda": "CUDAGraph"}
_one_capture_at_a_time = threading.Lock()


@dataclass
class _DeviceGraph(Generic[Outputs]):
    graph: Graph[None]
    outputs: Outputs

    def replay(self, then: Callable[[], object] | None = None) -> Outputs:
        self.graph.replay()
        if then is not None:
            then()
        return self.outputs


def graph_capture(device: torch.device) -> Capture | None:
    """A capture first runs the step once, since kernels load and check themselves on first use."""
    if device.type not in _GRAPH_CLASSES:
        return None
    accelerator = torch.get_device_module(device)
    pool, stream = accelerator.graph_pool_handle(), accelerator.Stream(device)

    def capture(step: Callable[[], Outputs]) -> Graph[Outputs]:
        stream.wait_stream(accelerator.current_stream())
        graph = getattr(accelerator, _GRAPH_CLASSES[device.type])()
        try:
            with _one_capture_at_a_time, accelerator.stream(stream):  # a capture that fails would stay on its stream
                step()
                with accelerator.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                    return _DeviceGraph(graph, step())
        except RuntimeError as error:
            raise CannotCapture(error) from error

    return capture
