"""The least time for a model's work: its products at the best rate of any GEMM on the machine."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedModel

from mamba2_npu.decoder.decoder import Decoder
from mamba2_npu.nn.layers import linear

from .harness import Measurement, seconds
from .streaming import routed_experts

_ROWS, _REPEATS = 512, 3


class Floor:
    """It counts the projections, the chosen experts, the head and attention, but not the scan or any pointwise work."""

    def __init__(self, model: PreTrainedModel) -> None:
        head = model.get_output_embeddings()
        weights = [each.weight for each in model.modules() if isinstance(each, nn.Linear) and each is not head]
        chosen = getattr(model.config, "num_experts_per_tok", 0)
        experts = sum(stack.shape[1] * stack.shape[2] * chosen for stack in routed_experts(model).values())
        self._per_token, self._per_logits = (
            2 * (sum(each.numel() for each in weights) + experts),
            2 * head.weight.numel(),
        )
        self._per_pair = sum(4 * spec.queries[0] * spec.queries[1] for spec in Decoder(model).specs)
        largest = max(weights, key=lambda each: each.numel())
        x, plain = torch.randn(_ROWS, largest.shape[1]), torch.randn(largest.shape)
        self._gemm_flops = 2 * _ROWS * largest.numel()
        self._gemms = [
            partial(linear, "auto", x.to(model.dtype), largest),
            partial(linear, "auto", x, plain),
            partial(F.linear, x, plain),
        ]

    @torch.no_grad()
    def _seconds_per_flop(self) -> float:
        return min(seconds(gemm) for gemm in self._gemms for _ in range(_REPEATS)) / self._gemm_flops

    def of(self, lengths: list[int], logits: int) -> Measurement:
        """For sequences of these lengths, of whose positions so many get logits."""
        flops = sum(n * self._per_token + n * n // 2 * self._per_pair for n in lengths) + logits * self._per_logits
        return lambda: flops * self._seconds_per_flop()
