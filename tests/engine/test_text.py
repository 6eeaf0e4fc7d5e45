"""Stop strings and JSON schemas."""

import json
import math
import sys

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import GenerationConfig

from mamba2_npu.hf.loading import byte_tokenizer
from mamba2_npu.hf.tokenizers.streaming import Detokenizer

from .support import WAIT, tiny_model

TOKENIZER = byte_tokenizer()
END = TOKENIZER.eos_token_id
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["é", "日本", None]}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}


@pytest.fixture
def model():
    return tiny_model(vocab_size=264, eos_token_id=END)  # padded past the tokenizer, as published models are


@pytest.fixture
def engine(start):
    return start(tokenizer=TOKENIZER)


def saying(engine, text, **options):
    """A finished request whose answer was forced to be `text`."""
    script = TOKENIZER.encode(text)

    def force(input_ids, scores):
        scores.fill_(-math.inf)[0, script[input_ids.shape[1] - 1]] = 0
        return scores

    request = engine.submit([65], max_new_tokens=len(script), logits_processor=force, **options)
    request.result(WAIT)
    return TOKENIZER.decode(request.tokens), request.finish_reason, request.stop_string


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text("ab日😀", max_size=12), st.lists(st.text("ab日😀", min_size=1, max_size=3), max_size=3))
def test_streamed_text_ends_before_the_first_stop_string_and_holds_back_no_more_than_it_must(text, stops):
    stream, shown = Detokenizer(TOKENIZER, [65], stop_strings=stops), ""
    for end in range(1, len(text) + 1):
        shown += "".join(map(stream.add, TOKENIZER.encode(text[end - 1])))
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            assert stream.stop_string == max(ending, key=len)
            assert shown + stream.add(97) + stream.flush() == text[: end - len(stream.stop_string)]
            return
        held = max((n for stop in stops for n in range(len(stop)) if text[:end].endswith(stop[:n])), default=0)
        assert shown == text[: end - held]
    assert (shown + stream.flush(), stream.stop_string) == (text, None)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop_strings": ["\n<|endoftext|>"]}, "a"),
        ({"stop_strings": ["<|endoftext|>c"]}, "a\nb"),
        ({"skip_special_tokens": False}, "a\n<|endoftext|>b"),
    ],
)
def test_special_tokens_count_for_stop_strings_but_are_shown_only_on_request(options, expected):
    stream = Detokenizer(TOKENIZER, [65], **options)
    assert "".join(map(stream.add, [97, 10, END, 98])) + stream.flush() == expected


def test_a_stop_string_is_seen_in_a_token_that_also_starts_another_character():
    tokenizer = TOKENIZER.train_new_from_iterator(["a.é", "a.è", "a.ê"], vocab_size=260)
    first, last = tokenizer.encode("a.é")
    stream = Detokenizer(tokenizer, [first, last])
    assert [stream.add(first), stream.add(last)] == ["a.", "é"]
    stream = Detokenizer(tokenizer, [first, last], stop_strings=["."])
    assert (stream.add(first), stream.stop_string) == ("a", ".")


def test_a_stop_string_ends_the_answer_with_the_token_that_completes_it(engine):
    assert saying(engine, "a 日本語 b", stop_strings=["b", "日本"]) == ("a 日本", "stop", "日本")
    assert saying(engine, "a b", stop_strings="b") == ("a b", "stop", "b")
    assert saying(engine, "a b", stop_strings=["Aa", "bc"]) == ("a b", "length", None)  # the prompt's "A" is no part


def test_stop_strings_come_from_the_generation_config_and_the_tokenizer_from_the_checkpoint(start, model, tmp_path):
    model.generation_config = GenerationConfig(stop_strings=["."])
    model.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    engine = start(tmp_path)
    assert saying(engine, "a.b") == ("a.", "stop", ".")
    assert saying(engine, "a.b", stop_strings=[]) == ("a.b", "length", None)


@pytest.mark.parametrize("stop_tokens", [None, ()])
@pytest.mark.parametrize("schema", [PERSON, {"type": "integer", "minimum": 1, "maximum": 999}, {"const": "x"}])
def test_a_random_model_gives_values_of_the_schema(engine, schema, stop_tokens):
    options = {"json_schema": schema, "stop_tokens": stop_tokens, "max_new_tokens": 120, "logit_bias": {END: 3}}
    for request in [engine.submit([65], temperature=1, seed=seed, **options) for seed in range(6)]:
        jsonschema.validate(json.loads(TOKENIZER.decode(request.result(WAIT), skip_special_tokens=True)), schema)
        assert request.finish_reason == "stop"


@pytest.mark.parametrize(
    ("schema", "error", "message"),
    [
        ("{}", TypeError, "json_schema is of type str"),
        ({"type": "word"}, ValueError, "json_schema cannot be used: .*word"),
        ({"const": {1}}, ValueError, "json_schema cannot be used: .*set"),
        ({"$ref": "#/$defs/missing"}, ValueError, "json_schema cannot be used: .*missing"),
        ({"$ref": "#"}, ValueError, "json_schema cannot be used"),
        ({"type": "array", "uniqueItems": True}, ValueError, "json_schema cannot be used: .*uniqueItems"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, ValueError, "json_schema cannot be used"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_at_once(engine, schema, error, message):
    with pytest.raises(error, match=message):
        engine.submit([65], json_schema=schema)


@pytest.mark.parametrize("nesting", [1, 50])
def test_a_chain_of_references_that_would_overflow_the_stack_is_refused(engine, nesting):
    def chain(levels):
        count, links = levels // (nesting + 3), {}
        for index in range(count):
            link = {"$ref": f"#/$defs/{index + 1}"}
            for _ in range(nesting):
                link = {"type": "array", "items": link}
            links[str(index)] = link
        return {"$ref": "#/$defs/0", "$defs": links | {str(count): {"type": "null"}}}

    assert engine.submit([65], json_schema=chain(1499), max_new_tokens=1).result(WAIT) == [ord("[")]
    with pytest.raises(ValueError, match="levels deep in all; the limit is 1,500"):
        engine.submit([65], json_schema=chain(10000))


def test_without_llguidance_the_error_says_what_to_install(engine, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance.hf", None)
    with pytest.raises(ImportError, match=r"mamba2-npu\[serve\]"):
        engine.submit([65], json_schema=PERSON)


def test_a_function_of_the_tokens_can_end_an_answer(engine):
    assert saying(engine, "abc", stop_when=lambda token: token == ord("b")) == ("ab", "stop", None)
    with pytest.raises(TypeError, match="stop_when is 1"):
        engine.submit([65], stop_when=1)
