"""Text of any length to tokens and back, a chunk at a time."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import Any

_MARGIN = 1024  # characters; how far text is taken to affect the tokens beside it
_LONGEST_TOKEN = 128  # in characters
_CONTEXT_TOKENS = 8
_LONGEST_CHARACTER = 4  # in tokens, at one byte each


def _encode(tokenizer: Any, text: str) -> list[tuple[int, int]]:
    """Each token's id and first character."""
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return [(token, start) for token, (start, _) in zip(encoding.input_ids, encoding.offset_mapping, strict=True)]


def _encode_from(tokenizer: Any, text: str, first: int) -> list[tuple[int, int]]:
    """The tokens of text[first:], as they are with the text before them."""
    # In a long run of one character, whether a token starts at the cut depends on where the context starts.
    for skip in range(min(first, _LONGEST_TOKEN)):
        if any(skip + start == first for _, start in _encode(tokenizer, text[skip : first + _MARGIN])):
            break
    else:
        skip = first
    return [(token, skip + start) for token, start in _encode(tokenizer, text[skip:]) if skip + start >= first]


def token_stream(tokenizer: Any, chunks: Iterable[str]) -> Iterator[int]:
    """The token ids of the chunks joined together, without ever holding all of them."""
    text, first = "", 0
    for chunk in chunks:
        text += chunk
        tokens = _encode_from(tokenizer, text, first)
        cut = max((start for _, start in tokens if start <= len(text) - _MARGIN), default=first)
        if cut > first:
            yield from (token for token, start in tokens if start < cut)
            context = max((start for _, start in tokens if start <= cut - _MARGIN), default=max(0, first - _MARGIN))
            text, first = text[context:], cut - context
    yield from (token for token, _ in _encode_from(tokenizer, text, first))


class StopStrings:
    """Passes text on up to the first of `strings` to be completed, which `found` then names."""

    def __init__(self, strings: Iterable[str]) -> None:
        self.strings = tuple(strings)
        self.found: str | None = None
        self._held, self._shown = "", list[bool]()  # the text that may start a stop string, and which of it to show

    def release(self, new: str, shown: bool = True, hold: bool = True) -> str:
        """The text that is safe to show. shown: False only watches `new`. hold: False gives up what was held back."""
        if self.found is not None:
            return ""
        text, flags = self._held + new, self._shown + [shown] * len(new)
        end = len(text)
        if found := [(start + len(stop), start, stop) for stop in self.strings if (start := text.find(stop)) >= 0]:
            _, end, self.found = min(found)
        elif hold and self.strings:
            end = next((at for at in range(end) if any(stop.startswith(text[at:]) for stop in self.strings)), end)
        self._held, self._shown = text[end:], flags[end:]
        return "".join(compress(text[:end], flags))


class Detokenizer:
    """Turns new tokens into text one at a time.

    Text is held back until its last character is whole, and while it may be the start of a stop string. It ends
    before the first stop string to be completed, which `stop_string` then names. A stop string may name a special
    token, even if that is not shown.
    keep_open: whether a character that the prompt leaves open is shown even if it never becomes whole.
    """

    def __init__(
        self,
        tokenizer: Any,
        prompt: Sequence[int],
        stop_ids: Iterable[int] = (),
        stop_strings: Iterable[str] = (),
        skip_special_tokens: bool = True,
        keep_open: bool = False,
    ) -> None:
        self.tokenizer, self.stop_ids, self._stops = tokenizer, set(stop_ids), StopStrings(stop_strings)
        self.skip_special_tokens = skip_special_tokens
        # A token's text can depend on those before it. The tokens of a character that the prompt leaves open wait.
        for end in range(len(prompt), max(len(prompt) - _CONTEXT_TOKENS, 0) - 1, -1):
            self.context, self.pending = list(prompt[max(end - _CONTEXT_TOKENS, 0) : end]), list(prompt[end:])
            is_whole = not self._decode(self.context).endswith("\ufffd")
            while self._decode(self.context).startswith("\ufffd"):  # it starts inside a character
                del self.context[0]
            if is_whole or self._decode(self.context)[-1:] not in ("", "\ufffd"):
                break
        rest = self._decode(self.context + self.pending)[len(self._decode(self.context)) :]
        self._taken = len(rest.rstrip("\ufffd"))  # characters of the pending tokens
        # Replacement characters that are the prompt's, unless they become whole.
        self._open = 0 if keep_open else len(rest) - self._taken

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(
            tokens, skip_special_tokens=self.skip_special_tokens, clean_up_tokenization_spaces=False
        )

    def add(self, token: int) -> str:
        """The text that this token makes safe to show."""
        if token in self.stop_ids or self.stop_string is not None:
            return ""
        self.pending.append(token)
        text = self._characters(only_whole=True)
        if self._stops.strings and not text and not self._decode([token]):
            return self._stops.release(self.tokenizer.decode([token], skip_special_tokens=False), shown=False)
        return self._stops.release(text)

    def flush(self) -> str:
        """The text that was held back."""
        return self._stops.release(self._characters(only_whole=False), hold=False)

    def _characters(self, only_whole: bool) -> str:
        tokens = self.context + self.pending
        text = self._decode(tokens)[len(self._decode(self.context)) :]
        if only_whole and text.endswith("\ufffd") and len(self.pending) < _CONTEXT_TOKENS * _LONGEST_CHARACTER:
            new = text.rstrip("\ufffd")[self._taken :]  # a token may end one character and start the next
            self._taken += len(new)
            return self._after_prompt(new)
        new, self._taken = text[self._taken :], 0
        self.context, self.pending = self.pending if text else tokens[-_CONTEXT_TOKENS:], []
        return self._after_prompt(new)

    def _after_prompt(self, new: str) -> str:
        if new and self._open:
            new, self._open = new[: self._open].lstrip("\ufffd") + new[self._open :], 0
        return new
