"""transformers' top-p filter without its sort, which on a CPU takes as long as a small model's whole token."""

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor, TopPLogitsWarper

from ..upstream import ReplacesLogitsProcessors


class QuickTopP(TopPLogitsWarper):
    """It cuts the same tokens, so a seed gives the same text. NumPy sorts bare values ten times as fast."""

    def __init__(self, stock: TopPLogitsWarper) -> None:
        self.__dict__ = vars(stock)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not scores.is_cpu or scores.dtype != torch.float32 or scores.requires_grad:
            return super().__call__(input_ids, scores)
        filtered = scores.numpy().copy()
        ascending = np.sort(filtered)
        sums = torch.from_numpy(ascending).softmax(-1).cumsum(-1)[:, : -self.min_tokens_to_keep]
        for row, values, is_cut in zip(filtered, ascending, (sums <= 1 - self.top_p).numpy(), strict=True):
            count = np.count_nonzero(is_cut)
            if count and values[count - 1] == values[count]:  # only torch's sort knows which of equals it would cut
                row[:] = super().__call__(input_ids, torch.from_numpy(row)[None])[0].numpy()
            else:
                np.putmask(row, row < values[count], self.filter_value)
        return torch.from_numpy(filtered)


class SamplesQuickly(ReplacesLogitsProcessors):
    """A mixin for a model with transformers' `generate`."""

    def replace_logits_processor(self, processor: LogitsProcessor) -> LogitsProcessor:
        return QuickTopP(processor) if type(processor) is TopPLogitsWarper else processor
