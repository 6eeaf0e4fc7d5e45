"""A text file as rows of token ids."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ROW_TOKENS = 512
_CHARACTERS_PER_TOKEN = 8  # more than any usual text has


def calibration_ids(tokenizer: "PreTrainedTokenizerBase", path: Path, tokens: int) -> Tensor:
    """[rows, T]: at most this many tokens, in passages from all over the file. Each starts as a document does."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}); expected a plain text file") from None
    if not text.strip():
        raise ValueError(f"{path} is empty; expected text to calibrate on")
    length = min(tokens, ROW_TOKENS)
    count, span = tokens // length, length * _CHARACTERS_PER_TOKEN
    if len(text) > count * span:  # only the passages of a large file are tokenised
        text = "".join(text[start : start + span] for start in _spread(len(text), span, count))
    start = [id for id in tokenizer.encode("a")[:1] if id == tokenizer.bos_token_id and length > 1]
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    length = min(length - len(start), len(ids))
    firsts = _spread(len(ids), length, min(count, len(ids) // length))
    return torch.tensor([start + ids[first : first + length] for first in firsts], device="cpu")


def _spread(total: int, length: int, count: int) -> list[int]:
    """Where `count` passages of this length start, evenly spaced."""
    return [(total - length) * i // max(1, count - 1) for i in range(count)]
