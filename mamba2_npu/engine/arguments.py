"""Checks of what callers pass in, made on their own thread so that a mistake never reaches a batch."""

import math
import sys
from collections.abc import Mapping, Sequence, Set
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

TokenIds = NDArray[np.int32]
ANY_VOCABULARY = 2**31  # the size that admits every token id


def checked_integer(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} is {value}; expected at least {least}{_up_to(most)}")
    return int(value)


def checked_number(name: str, value: Any, least: float = 0, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}; expected a number")
    number: Any = value  # compared as it is, since an integer may be too large for a float
    if not least <= number <= min(most, sys.float_info.max):
        raise ValueError(f"{name} is {value}; expected a finite number, at least {least:g}{_up_to(most)}")
    return float(value)


def _up_to(most: float) -> str:
    return "" if most == math.inf else f" and at most {most}"


def checked_strings(name: str, value: Any) -> tuple[str, ...]:
    """One string, or a collection of them."""
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, (Sequence, Set)) or not all(isinstance(string, str) for string in strings):
        raise TypeError(f"{name} is {value!r}; expected a string or a list of strings")
    if not all(strings):
        raise ValueError(f"{name} holds an empty string; expected at least one character in each")
    return tuple(strings)


def checked_tokens(name: str, tokens: Any, vocab_size: int) -> TokenIds:
    """A copy of `tokens`: a sequence, array or tensor of shape [T] or [1, T]."""
    if isinstance(tokens, (str, bytes)):
        raise TypeError(f"{name} is text; expected token ids, such as tokenizer.encode(text) gives")
    if isinstance(tokens, Mapping):
        raise TypeError(f"{name} is a mapping; expected token ids, such as its input_ids")
    if isinstance(tokens, torch.Tensor):
        tokens = tokens.tolist()
    try:
        ids = np.asarray(tokens)
    except ValueError:
        raise ValueError(f"{name} holds rows of different lengths; expected one sequence of token ids") from None
    if ids.ndim == 2 and len(ids) == 1:
        ids = ids[0]
    if ids.ndim == 0:
        raise TypeError(f"{name} is of type {type(tokens).__name__}; expected a sequence of token ids")
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"{name} holds {ids.dtype.name} values; expected integer token ids")
    if ids.ndim != 1:
        raise ValueError(f"{name} has shape {list(ids.shape)}; expected one sequence of token ids")
    outside = np.flatnonzero((ids < 0) | (ids >= vocab_size))
    if outside.size:
        raise ValueError(f"{name}[{outside[0]}] is {ids[outside[0]]}; expected a token id from 0 to {vocab_size - 1}")
    return ids.astype(np.int32)
