"""Answers that follow a JSON schema. llguidance says which tokens may come next."""

import json
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from ..chat.tool_calls import CallFormat

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer
    from transformers import TokenizersBackend

    Vocabulary = LLTokenizer

# With free whitespace, a model that is unsure can write it until the token limit.
_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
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


class Calls(NamedTuple):
    """In place of a schema: free text, in which each tool call is a JSON value of `schema`.

    parallel: whether the answer may go on after its first call.
    """

    schema: Mapping[str, Any]
    form: CallFormat
    parallel: bool = True


def _calls_grammar(
    schema: dict[str, Any], calls: Calls, vocabulary: "Vocabulary", tokenizer: PreTrainedTokenizerBase
) -> str:
    """In llguidance's Lark. Its patterns match no special token, so a tag may be either text or such a token."""
    form, added = calls.form, tokenizer.get_added_vocab()
    special = {text: f"<[{token}]>" for text, token in added.items() if vocabulary.is_special_token(token)}
    openings = ["spelled", *([f"TEXT {special.pop(form.open)}"] if form.open in special else [])]
    closings = [json.dumps(form.close), *([special[form.close]] if form.close in special else [])]
    others = ",".join(token[2:-2] for token in special.values())
    marked, tagged = [f"TEXT <[{others}]>"] if others else [], ["opening body closing"]
    repeated, last = (tagged + marked, ["TEXT"]) if calls.parallel else (marked, [*tagged, "TEXT"])
    loop = f"({' | '.join(repeated)})* " if repeated else ""
    rules = [
        f"start: {loop}({' | '.join(last)})",
        r"TEXT: /(.|\n)*/",
        f"spelled[lazy]: TEXT {json.dumps(form.open)}",
        f"opening: {' | '.join(openings)}",
        f"closing: {' | '.join(closings)}",
        'body: "[" call (", " call)* "]"' if "[" in form.lead else r'body: "\n"? call "\n"?',
        f"call: %json {json.dumps(schema | {'x-guidance': _SPACING})}",
    ]
    return "\n".join(rules)


class SchemaError(ValueError):
    """llguidance cannot enforce a schema. A costly pattern may pass its limits only in the middle of an answer."""


def _check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        raise SchemaError(f"json_schema cannot be used: {matcher.get_error()}")


class CompiledSchema:
    """A schema that any number of answers can follow."""

    def __init__(self, schema: Any, vocabulary: "Vocabulary", tokenizer: PreTrainedTokenizerBase) -> None:
        from llguidance import LLMatcher, LLParserLimits

        schema, calls = (schema.schema, schema) if isinstance(schema, Calls) else (schema, None)
        if not isinstance(schema, Mapping):
            raise TypeError(f"json_schema is of type {type(schema).__name__}; expected a dict")
        try:
            text = json.dumps(dict(schema), allow_nan=False)
            if (depth := _reference_depth(json.loads(text))) > MAX_REFERENCE_DEPTH:
                raise ValueError(f"its $refs stand {depth:,} levels deep in all; the limit is {MAX_REFERENCE_DEPTH:,}")
            if calls is None:
                grammar = LLMatcher.grammar_from_json_schema(text, defaults=_SPACING)
            else:
                grammar = LLMatcher.grammar_from_lark(_calls_grammar(json.loads(text), calls, vocabulary, tokenizer))
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"json_schema cannot be used: {error}") from None
        # The default limits bound the work of compiling, and that of each mask, which the whole batch waits for.
        self.matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self.matcher.compute_bitmask()  # only this finds a schema that no value can start, such as {"$ref": "#"}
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
