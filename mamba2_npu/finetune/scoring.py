"""Scores a file of rows on the tokens that training would predict."""

import sys
from typing import Any

import torch
from tqdm import tqdm
from transformers import PreTrainedModel

from .files import data_path
from .packing import collate
from .readers import read_files
from .recipe import Recipe
from .rows import RowParser
from .sequences import Counts, Encoder


@torch.inference_mode()
def score_rows(
    model: PreTrainedModel, tokenizer: Any, recipe: Recipe, max_length: int | None
) -> tuple[int, float, Counts]:
    """The number of predicted tokens, their summed loss in nats, and the counts."""
    if max_length == 1:
        raise ValueError("a context of 1 token leaves nothing to predict in a row; expected at least 2")
    parser, encoder = (
        RowParser(recipe.columns, recipe.chat, max_length or 0),
        Encoder(tokenizer, max_length or sys.maxsize),
    )
    rows = read_files(list(map(data_path, recipe.data)), parser, recipe.encoding)
    tokens, nats = 0, 0.0
    for sequence in tqdm(encoder(rows), unit=" rows", disable=None, leave=False):
        if sequence.label is not None:
            raise ValueError("the rows have labels, which eval cannot score; --columns '{text: text}' scores the texts")
        batch = collate([[{"input_ids": sequence.ids, "learned": sequence.learned}]])
        count = sum(sequence.learned[1:])
        loss = model(
            **{name: value.to(model.device) for name, value in batch.items()}, use_cache=False, skip_logits=True
        ).loss
        tokens, nats = tokens + count, nats + count * loss.item()
    parser.check_named_columns()
    encoder.counts.unused = sorted(parser.unused.union(encoder.counts.unused))
    if not tokens:
        raise ValueError(f"nothing to score in {recipe.data[0]}: {encoder.counts.describe()}")
    return tokens, nats, encoder.counts
