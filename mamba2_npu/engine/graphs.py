"""The decode step as captured graphs, which spare a device its hundreds of launches and a CPU the Python."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..backends.graphs import Capture, Graph
from ..decoder.batch import IDLE, Batch, Chunk

_MOST_CPU_ROWS = 16  # each size has its own graph and logits, and a larger batch's Python hardly counts

Outputs = tuple[Tensor, Tensor]


def batch_sizes(max_batch: int) -> tuple[int, ...]:
    """The powers of two below `max_batch`, and `max_batch`."""
    return (*(2**power for power in range((max_batch - 1).bit_length())), max_batch)


class DecodeGraphs:
    """`step(batch)` for some numbers of decoded tokens.

    A CPU captures each number when it first comes. A device captures `batch_sizes` at once, and fills a smaller batch
    up with idle rows, which cost it next to nothing.
    """

    def __init__(
        self, step: Callable[[Batch], Outputs], capture: Capture, max_batch: int, device: torch.device
    ) -> None:
        self._step, self._capture, self._device = step, capture, device
        self._graphs: dict[int, tuple[Graph[Outputs], Tensor, int]] = {}
        self.sizes: tuple[int, ...] = ()
        if device.type != "cpu":
            for size in reversed(batch_sizes(max_batch)):  # the smaller ones reuse the largest one's memory
                self._add(size, 0)

    def _add(self, size: int, width: int) -> None:
        # With every row idle, capturing leaves the sequences in progress as they are.
        inputs = torch.from_numpy(Batch.pack([Chunk([0], IDLE)] * size, width)).to(self._device)
        batch = Batch.unpack(inputs, [1] * size, width)
        self._graphs[size] = self._capture(lambda: self._step(batch)), inputs, width
        self.sizes = tuple(sorted(self._graphs))

    def replay(self, chunks: Sequence[Chunk]) -> Outputs | None:
        """The step's outputs, valid until the next replay, or None if it has no graph."""
        rows = len(chunks)
        if self._device.type != "cpu":
            size = next(size for size in self.sizes if size >= rows)
            graph, inputs, width = self._graphs[size]
            inputs.copy_(torch.from_numpy(Batch.pack([*chunks, *[Chunk([0], IDLE)] * (size - rows)], width)))
            hidden, logits = graph.replay()
            return hidden[:rows], logits[:rows]
        if rows > _MOST_CPU_ROWS:
            return None
        pages = max(len(chunk.block_table) for chunk in chunks)
        if rows not in self._graphs or self._graphs[rows][2] < pages:
            self._add(rows, pages and max(256, 4 * pages))
        graph, inputs, width = self._graphs[rows]
        inputs.numpy()[:] = Batch.pack(chunks, width)
        return graph.replay()
