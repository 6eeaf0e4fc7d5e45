"""The decode step as captured graphs, which spare a device its hundreds of launches and a CPU the Python."""

from collections.abc import Callable, Sequence
from itertools import count

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..backends.graphs import Capture, Graph
from ..backends.transfer import staged, upload
from ..decoder.batch import IDLE, Batch, Chunk

_MOST_CPU_ROWS = 16  # each size has its own graph and logits, and a larger batch's Python hardly counts
_LEAST_DEVICE_WIDTH = 16
_IDLE_ROW = Chunk([0], IDLE)

Outputs = tuple[Tensor, ...]  # each has a row for each chunk


def batch_sizes(max_batch: int) -> tuple[int, ...]:
    """The powers of two below `max_batch`, and `max_batch`."""
    return (*(2**power for power in range((max_batch - 1).bit_length())), max_batch)


def device_width(pages: int) -> int:
    """Portable attention reads all of a table's pages, so a device's are at most twice as wide as they must be."""
    return pages and max(_LEAST_DEVICE_WIDTH, 1 << (pages - 1).bit_length())


def table_width(chunks: Sequence[Chunk], device: torch.device) -> int:
    """Of the block tables of a graph for these chunks."""
    pages = max(len(chunk.block_table) for chunk in chunks)
    if device.type == "cpu":
        return pages and next(width for power in count(2) if (width := 16**power) >= pages)
    return device_width(pages)


def copy_in(inputs: Tensor, values: NDArray[np.int32]) -> None:
    """Give a graph another step's values, without waiting for the device."""
    if inputs.is_cpu:
        inputs.numpy()[:] = values
    else:
        inputs.copy_(staged(values, inputs.device), non_blocking=True)


class DecodeGraphs:
    """`step(batch)` for some numbers of decoded tokens and widths of their block tables, each captured when it comes.

    A device has graphs only for `batch_sizes`, and fills a smaller batch up with idle rows, which cost it next to
    nothing. It captures them all at once, unless the model is `paged`: pages exist only once a request has come.
    """

    def __init__(
        self, step: Callable[[Batch], Outputs], capture: Capture, max_batch: int, device: torch.device, paged: bool
    ) -> None:
        self._step, self._capture, self._device = step, capture, device
        self._sizes = range(1, _MOST_CPU_ROWS + 1) if device.type == "cpu" else batch_sizes(max_batch)
        self._graphs: dict[tuple[int, int], tuple[Graph[Outputs], Tensor]] = {}
        self.sizes: tuple[int, ...] = ()
        if device.type != "cpu" and not paged:
            for size in reversed(self._sizes):  # the smaller ones reuse the largest one's memory
                self._add(size, 0)

    def _add(self, size: int, width: int) -> None:
        # With every row idle, capturing leaves the sequences in progress as they are.
        inputs = upload(Batch.pack([_IDLE_ROW] * size, width), self._device)
        batch = Batch.unpack(inputs, [1] * size, width)
        self._graphs[size, width] = self._capture(lambda: self._step(batch)), inputs
        self.sizes = tuple(sorted({size for size, _ in self._graphs}))

    def replay(self, chunks: Sequence[Chunk]) -> Outputs | None:
        """The step's outputs, valid until the next replay, or None if it has no graph."""
        rows = len(chunks)
        if (size := next((size for size in self._sizes if size >= rows), None)) is None:
            return None
        width = table_width(chunks, self._device)
        if (size, width) not in self._graphs:
            self._add(size, width)
        graph, inputs = self._graphs[size, width]
        copy_in(inputs, Batch.pack([*chunks, *[_IDLE_ROW] * (size - rows)], width))
        outputs = graph.replay()
        return outputs if size == rows else tuple(output[:rows] for output in outputs)
