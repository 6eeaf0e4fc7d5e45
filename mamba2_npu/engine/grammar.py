"""Answers that follow a JSON schema. llguidance says which tokens may come next."""

import json
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from .answer_form import SPACING, AnswerForm, LarkWriter, Schema

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer
    from transformers import TokenizersBackend

    Vocabulary = LLTokenizer

# llguidance follows references by recursion. Past about 2,000 levels it overflows the stack, which ends the process.
MAX_REFERENCE_DEPTH = 1500


def _reference_depth(schema: Any) -> int:
    """A bound on the levels that a schema's references lead through: each is followed once, from where it stands."""
    depths: dict[tuple[int, str], int] = {}
    pending = [(schema, 1, 0)]
    while pending:
        value, depth, base = pending.pop()
        if isinstance(value, list):
            pending += ((item, depth, base) for item in value)
        elif isinstance(value, dict):
            if any(isinstance(value.get(key), str) for key in ("$id", "id")):
                base = id(value)  # below it, the same reference means another schema
            if isinstance(reference := value.get("$ref"), str):
                depths[base, reference] = max(depth, depths.get((base, reference), 0))
            pending += ((item, depth + 1, base) for item in value.values())
    return sum(depths.values())


def grammar_vocabulary(tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> "Vocabulary":
    """The tokenizer as llguidance needs it. This takes about a second, so keep the result."""
    try:
        from llguidance.hf import from_tokenizer
    except ImportError as error:
        raise ImportError("json_schema needs llguidance; run `pip install 'mamba2-npu[serve]'`") from error
    if tokenizer.eos_token_id is None:
        raise ValueError("json_schema needs a tokenizer with an eos_token, and this one has none")
    fast = cast("TokenizersBackend", tokenizer)  # llguidance refuses any other
    return from_tokenizer(fast, n_vocab=max(vocab_size, len(tokenizer)))


def _check_references(schema: Schema) -> None:
    if (depth := _reference_depth(json.loads(json.dumps(dict(schema))))) > MAX_REFERENCE_DEPTH:
        raise ValueError(f"its $refs stand {depth:,} levels deep in all; the limit is {MAX_REFERENCE_DEPTH:,}")


def _matcher(grammar: str, vocabulary: "Vocabulary") -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    # The default limits bound the work of compiling, and that of each mask, which the whole batch waits for.
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # only this finds a schema that no value can start, such as {"$ref": "#"}
    return matcher


def _grammar(schema: Schema | AnswerForm, vocabulary: "Vocabulary", tokenizer: PreTrainedTokenizerBase) -> str:
    from llguidance import LLMatcher

    if not isinstance(schema, AnswerForm):
        _check_references(schema)
        text = json.dumps(dict(schema), allow_nan=False)
        return LLMatcher.grammar_from_json_schema(text, defaults=cast("Any", SPACING))
    special = {text: token for text, token in tokenizer.get_added_vocab().items() if vocabulary.is_special_token(token)}
    writer = LarkWriter(special, _check_references, lambda lark: not _matcher(lark, vocabulary).is_error())
    return LLMatcher.grammar_from_lark(writer.grammar(schema))


class SchemaError(ValueError):
    """llguidance cannot enforce a schema. A costly pattern may pass its limits only in the middle of an answer."""


def _check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        raise SchemaError(f"json_schema cannot be used: {matcher.get_error()}")


class CompiledSchema:
    """A schema that any number of answers can follow."""

    def __init__(self, schema: Any, vocabulary: "Vocabulary", tokenizer: PreTrainedTokenizerBase) -> None:
        if not isinstance(schema, (Mapping, AnswerForm)):
            raise TypeError(f"json_schema is of type {type(schema).__name__}; expected a dict")
        try:
            grammar = _grammar(schema, vocabulary, tokenizer)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"json_schema cannot be used: {error}") from None
        self.matcher = _matcher(grammar, vocabulary)
        _check(self.matcher)
        self.vocabulary = vocabulary


class Grammar:
    """One answer's progress through its schema."""

    def __init__(self, schema: CompiledSchema, stop_tokens: Collection[int]) -> None:
        self._matcher, self._stop_tokens = schema.matcher.deep_copy(), list(stop_tokens)

    def banned(self, vocab_size: int) -> NDArray[np.bool_]:
        """[vocab_size], true for the tokens that would break the schema."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        _check(self._matcher)
        banned = np.unpackbits(~bits, count=vocab_size, bitorder="little").view(bool)
        banned[self._stop_tokens] = not self._matcher.is_accepting()
        return banned

    def advance(self, token: int) -> bool:
        """Take the next token. Returns whether the value is complete, so that nothing can follow."""
        self._matcher.consume_token(token)
        _check(self._matcher)
        return self._matcher.is_stopped()
