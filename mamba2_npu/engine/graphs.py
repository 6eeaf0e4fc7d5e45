"""The decode step as captured graphs, which spare an NPU or GPU its hundreds of launches from Python."""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

GRAPH_CLASSES = {"npu": "NPUGraph", "cuda": "CUDAGraph"}
_IDLE = -1
_one_capture_at_a_time = threading.Lock()

Step = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def batch_sizes(max_batch: int) -> tuple[int, ...]:
    """The powers of two below `max_batch`, and `max_batch`."""
    return (*(2**power for power in range((max_batch - 1).bit_length())), max_batch)


class CapturedSteps:
    """`step(token_ids [B], slots [B])` for a few B. A smaller batch is filled up with idle rows."""

    def __init__(self, step: Step, max_batch: int, device: torch.device) -> None:
        self.sizes = batch_sizes(max_batch)
        self._graphs = {}
        accelerator = torch.get_device_module(device)
        pool, stream = accelerator.graph_pool_handle(), accelerator.Stream(device)
        with _one_capture_at_a_time:
            for size in reversed(self.sizes):  # the smaller ones reuse the largest one's memory
                # With every row idle, capturing leaves the sequences in progress as they are.
                inputs = self._inputs([], [], size).to(device)
                stream.wait_stream(accelerator.current_stream())
                graph = getattr(accelerator, GRAPH_CLASSES[device.type])()
                with accelerator.stream(stream):  # a capture that fails does not leave its stream by itself
                    step(inputs[0], inputs[1])  # kernels load and check themselves on first use
                    with accelerator.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                        outputs = step(inputs[0], inputs[1])
                self._graphs[size] = graph, inputs, outputs

    @staticmethod
    def _inputs(token_ids: Sequence[int], slots: Sequence[int], size: int) -> Tensor:
        """[2, size], so that one copy takes both to the device."""
        idle = size - len(slots)
        return torch.tensor([[*token_ids, *[0] * idle], [*slots, *[_IDLE] * idle]], dtype=torch.int32, device="cpu")

    def replay(self, token_ids: Sequence[int], slots: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The step's outputs, valid until the next replay."""
        rows = len(slots)
        size = next(size for size in self.sizes if size >= rows)
        graph, inputs, (hidden, logits) = self._graphs[size]
        inputs.copy_(self._inputs(token_ids, slots, size))
        graph.replay()
        return hidden[:rows], logits[:rows]
