"""Drafts from the text itself: what followed its last tokens where they stood before."""

import sys
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from .arguments import TokenIds

# The least length of each class of matches, and how often such a match goes on until the answer shows otherwise.
_LENGTHS = (1, 2, 3, 4, 6, 10, 16, 32, 64)
_PRIOR_CHANCES = (0.2, 0.4, 0.55, 0.65, 0.78, 0.88, 0.94, 0.97, 0.985)
_PRIOR_WEIGHT = 6  # in tokens
_MEMORY = 0.99  # how much of a class's record outlasts its next trial
# Where a match of the first length breaks off, one token may have been replaced. That counts as a match of the second.
_QUOTATION, _RESUMED = 6, 3
_MOST_SCORED = 64  # of the tokens that came while no drafts were asked for. Each may take a search of the whole text
_CHARACTERS = sys.maxunicode + 1


def _as_text(tokens: TokenIds | Sequence[int]) -> str:
    return (np.asarray(tokens, "<u4") % _CHARACTERS).tobytes().decode("utf-32-le", "surrogatepass")


class Lookup:
    """Each token is a character of a string, which Python searches quickly and without an index.

    It scores its guess at every token, drafted or not, so it learns its chances without costing the model a row.
    """

    def __init__(self, prompt: TokenIds) -> None:
        self._text = _as_text(prompt)
        self._prompt_length = len(prompt)
        self._source = self._length = 0  # the text ends with the `_length` tokens that stand before `_source`
        self._hits, self._trials = [0.0] * len(_LENGTHS), [0.0] * len(_LENGTHS)

    def follow(self, generated: Sequence[int]) -> None:
        """Catch up with the answer."""
        new = generated[len(self._text) - self._prompt_length :]
        if len(new) > _MOST_SCORED:
            self._text, self._length = self._text + _as_text(new[:-_MOST_SCORED]), 0
        for token in new[-_MOST_SCORED:]:
            self._text += chr(token % _CHARACTERS)
            is_hit = self._length > 0 and self._text[self._source] == self._text[-1]
            if self._length:
                kind = bisect_right(_LENGTHS, self._length) - 1
                self._hits[kind] = self._hits[kind] * _MEMORY + is_hit
                self._trials[kind] = self._trials[kind] * _MEMORY + 1
            source, length = self._source + 1, self._length + 1
            if not is_hit:
                found, matched = self._search()
                source, length = (
                    (source, _RESUMED) if self._length >= _QUOTATION and matched < _RESUMED else (found, matched)
                )
            self._source, self._length = source, length

    def _search(self) -> tuple[int, int]:
        """The longest end of the text that it has earlier too: where that was last followed, and its length."""
        text, end, length = self._text, len(self._text) - 1, 0
        while length < _LENGTHS[-1] and (start := text.rfind(text[-length - 1 :], 0, end)) >= 0:
            length += 1
            end = start + length
        return end, length

    def chance(self, depth: int) -> float:
        """That the draft with this index is right, if those before it are."""
        if not self._length:
            return 0.0
        kind = bisect_right(_LENGTHS, self._length + depth) - 1
        return (self._hits[kind] + _PRIOR_WEIGHT * _PRIOR_CHANCES[kind]) / (self._trials[kind] + _PRIOR_WEIGHT)

    def drafts(self, count: int) -> list[int]:
        """What runs into the end of the text goes on with itself."""
        following = self._text[self._source : self._source + count]
        return [ord(following[at % len(following)]) for at in range(count)]
