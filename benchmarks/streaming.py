"""The floor of decoding: the bytes that a token reads, and the fastest rate at which we can read memory."""

import mmap
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from mamba2_npu import ops
from mamba2_npu.quantization import QuantizedWeight

from .harness import seconds

BUFFER_BYTES, PASSES = 2**30, 4  # far more than a processor's caches hold


def stored_bytes(weight: Tensor) -> int:
    return weight.packed.nbytes + weight.scales.nbytes if type(weight) is QuantizedWeight else weight.nbytes


def routed_experts(model: PreTrainedModel) -> dict[str, Tensor]:
    """Their stacked weights, [experts, out, in], by name."""
    return {name: weight for name, weight in model.named_parameters() if weight.dim() == 3 and "conv1d" not in name}


def active_bytes(model: PreTrainedModel) -> int:
    """Of the weights that one token reads. That leaves out the other experts, and embeddings that are not the head."""
    total = sum(map(stored_bytes, model.parameters()))
    if (embeddings := model.get_input_embeddings().weight) is not model.get_output_embeddings().weight:
        total -= stored_bytes(embeddings)
    for weight in routed_experts(model).values():
        total -= stored_bytes(weight) // len(weight) * (len(weight) - model.config.num_experts_per_tok)
    return total


def readers() -> dict[str, Callable[[], float]]:
    """Ways to read memory. Each times itself, and returns the seconds for one byte."""
    memory = mmap.mmap(-1, BUFFER_BYTES, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not every system has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    flat = torch.frombuffer(memory, dtype=torch.float32).fill_(1)
    matrix, x = flat.view(-1, 4096), torch.ones(1, 4096)
    ways = {
        "torch's sum": flat.sum,
        "torch's GEMV": partial(torch.mv, matrix, x[0]),
        "our GEMV": partial(ops.linear, x, matrix),
    }

    def per_byte(read: Callable[[], Tensor]) -> float:
        return seconds(lambda: [read() for _ in range(PASSES)]) / (PASSES * BUFFER_BYTES)

    return {name: partial(per_byte, read) for name, read in ways.items()}
