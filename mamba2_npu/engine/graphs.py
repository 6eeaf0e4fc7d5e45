"""The decode step as captured graphs, which spare a device its hundreds of launches and a CPU the Python."""

import logging
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..backends.cpu.graph import CannotCapture, CpuGraph
from ..nn.layers import forward_hooks
from ..ops.linear import may_skip_ops
from .kv_cache import KvCache

logger = logging.getLogger(__name__)

GRAPH_CLASSES = {"npu": "NPUGraph", "cuda": "CUDAGraph"}
_IDLE = -1
_MOST_CPU_ROWS = 16  # each size has its own graph and logits, and a larger batch's Python hardly counts
_MOST_CPU_BYTES = 2**28  # of all graphs together. DoRA, for one, would keep copies of the weights in each
# Code that only computes. Any other may count its calls or look at its values, which a replay would leave out.
_KNOWN_MODULES = ("kernels.", "mamba2_npu.", "peft.", "torch.nn.modules.", "torch.utils.", "transformers.")
_KNOWN_HOOKS = ("mamba2_npu.hf.", "transformers.")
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


def _is_from(code: object, packages: tuple[str, ...]) -> bool:
    """A decorator copies a function's `__module__`, but not its globals."""
    home = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", "")
    inner = getattr(code, "__wrapped__", None)
    return str(home).startswith(packages) and (inner is None or _is_from(inner, packages))


def only_computes(module: nn.Module) -> bool:
    """Whether nothing is lost if a replay stands in for its forward."""
    known = _is_from(type(module), _KNOWN_MODULES) and _is_from(module.forward, _KNOWN_MODULES)
    return known and "forward" not in vars(module) and all(_is_from(h, _KNOWN_HOOKS) for h in forward_hooks(module))


class CpuSteps:
    """`step(token_ids [B], rows [B], lengths [B], slots)`, captured for each B when it first comes."""

    def __init__(self, step: Callable[..., tuple[Tensor, Tensor]], kv: KvCache) -> None:
        self._step, self._kv = step, kv
        self._graphs: dict[int, tuple[CpuGraph, Tensor]] = {}
        self._most_rows = _MOST_CPU_ROWS
        self.sizes: tuple[int, ...] = ()

    def replay(self, token_ids: Sequence[int], slots: Sequence[int]) -> tuple[Tensor, Tensor] | None:
        """The step's outputs, valid until the next replay, or None if it has no graph."""
        if not (len(slots) in self._graphs or len(slots) <= self._most_rows) or not may_skip_ops():
            return None
        held = [layer for slot in slots for layer in self._kv.sequences[slot].layers]
        values = [token_ids, slots, self._kv.lengths(slots)]
        if len(slots) not in self._graphs:
            inputs = torch.tensor(values, dtype=torch.int32, device="cpu")
            room = _MOST_CPU_BYTES - sum(graph.bytes for graph, _ in self._graphs.values())
            try:
                with _one_capture_at_a_time:  # torch's modes save and restore flags that all threads share
                    self._graphs[len(slots)] = CpuGraph(lambda: self._step(*inputs, slots), held, room), inputs
            except CannotCapture as reason:
                logger.info("The decode step gets no graph for %d rows or more: %s", len(slots), reason)
                self._most_rows = len(slots) - 1
                return None
            self.sizes = tuple(sorted(self._graphs))
        graph, inputs = self._graphs[len(slots)]
        inputs.numpy()[:] = values
        return graph.replay(held)
