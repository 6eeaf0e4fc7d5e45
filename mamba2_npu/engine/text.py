"""The parts of a request that need a tokenizer: stop strings and JSON schemas."""

import threading
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedTokenizerBase

from ..hf.tokenizers.streaming import Detokenizer
from ..hf.tokenizers.tokenizer import load_tokenizer
from .arguments import TokenIds
from .grammar import CompiledSchema, Grammar, grammar_vocabulary
from .params import SamplingParams

if TYPE_CHECKING:
    from .grammar import Vocabulary


class TextTools:
    """A checkpoint's tokenizer is loaded on first use: most requests need none, and some checkpoints have none."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None, checkpoint: str | None, revision: str | None) -> None:
        if not isinstance(tokenizer, PreTrainedTokenizerBase | None):
            raise TypeError(f"tokenizer is a {type(tokenizer).__name__}; expected one that load_tokenizer returns")
        self._tokenizer, self._checkpoint, self._revision = tokenizer, checkpoint, revision
        self._vocabulary: Vocabulary | None = None
        self._lock = threading.RLock()

    def _tokenizer_for(self, setting: str) -> PreTrainedTokenizerBase:
        with self._lock:
            if self._tokenizer is None:
                if self._checkpoint is None:
                    raise ValueError(f"{setting} needs a tokenizer; pass it as Engine(model, tokenizer=...)")
                self._tokenizer = load_tokenizer(self._checkpoint, revision=self._revision)
            return self._tokenizer

    def detokenizer(self, params: SamplingParams, prompt: TokenIds) -> Detokenizer | None:
        """What watches an answer for its stop strings, if there are any."""
        if not params.stop_strings:
            return None
        tokenizer = self._tokenizer_for("stop_strings")
        return Detokenizer(tokenizer, prompt.tolist(), params.stop_tokens, params.stop_strings)

    def compiled(self, schema: Any, vocab_size: int) -> CompiledSchema:
        tokenizer = self._tokenizer_for("json_schema")
        with self._lock:
            if self._vocabulary is None or self._vocabulary.vocab_size < vocab_size:
                self._vocabulary = grammar_vocabulary(tokenizer, vocab_size)
        if not isinstance(schema, CompiledSchema):
            return CompiledSchema(schema, self._vocabulary, tokenizer)
        if schema.vocabulary is not self._vocabulary:
            raise ValueError("json_schema was compiled for another vocabulary; use this engine's compile_schema")
        return schema

    def grammar(self, schema: Any, vocab_size: int, stop_tokens: Collection[int]) -> Grammar | None:
        return None if schema is None else Grammar(self.compiled(schema, vocab_size), stop_tokens)
