"""Logprobs in the two forms of OpenAI's API."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..engine import Logprobs

_IMPOSSIBLE = -9999.0  # JSON has no infinity
_BYTES = {symbol: byte for byte, symbol in bytes_to_unicode().items()}


class LogprobFormatter:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._before = tokenizer.encode("a", add_special_tokens=False)  # SentencePiece drops a text's first space
        self._spell = cache(self._spelling)

    def _spelling(self, token: int) -> tuple[str, tuple[int, ...]]:
        """A token's text and bytes. Part of a character is written as OpenAI does, such as bytes:\\xe2\\x80.

        The bytes are one shared tuple, since millions of lists would stall the server in a garbage collection.
        """
        before, text = (
            self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            for ids in (self._before, [*self._before, token])
        )
        if "\ufffd" not in text:
            return text[len(before) :], tuple(text[len(before) :].encode())
        piece = self._tokenizer.convert_ids_to_tokens(token)
        if byte := re.fullmatch("<0x(..)>", piece):
            data = bytes.fromhex(byte[1])
        else:
            data = bytes(map(_BYTES.__getitem__, piece)) if set(piece) <= _BYTES.keys() else piece.encode()
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), tuple(data)

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        text, data = self._spell(token)
        return {"token": text, "logprob": max(logprob, _IMPOSSIBLE), "bytes": data}

    def for_chat(self, scores: Iterable[Logprobs]) -> dict[str, Any]:
        content = [
            self._entry(each.token, each.logprob) | {"top_logprobs": [self._entry(*top) for top in each.top.items()]}
            for each in scores
        ]
        return {"content": content, "refusal": None}

    def _top(self, scores: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*scores.top.items(), (scores.token, scores.logprob)):
            top.setdefault(self._spell(token)[0], max(logprob, _IMPOSSIBLE))  # of two with one text, the likelier
        return top

    def for_completion(self, tokens: list[int], scores: list[Logprobs | None], offsets: list[int]) -> dict[str, Any]:
        """A prompt's first token has no score."""
        return {
            "tokens": [self._spell(token)[0] for token in tokens],
            "token_logprobs": [None if each is None else max(each.logprob, _IMPOSSIBLE) for each in scores],
            "top_logprobs": [None if each is None else self._top(each) for each in scores],
            "text_offset": offsets,
        }
