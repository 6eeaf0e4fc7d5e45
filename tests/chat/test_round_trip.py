"""Calls that a template writes come back equal, in whatever tokens they arrive. What is ambiguous stays text."""

import json
import random
from functools import cache

import pytest

from mamba2_npu.chat.answers import AnswerParser
from mamba2_npu.chat.encoder import ChatEncoder
from mamba2_npu.chat.template import QUESTION
from mamba2_npu.chat.tool_calls import CallReader

from ..serve.templates import FAMILIES, WITH_TOOLS, tokenizer_for

EXAMPLES = 20
AWKWARD = ["a", "7", " ", "\n", "\\", '"', "'", "é", "中😀", "<", ">", "{", "}]", "null", "True", "1.50", "\t", "\r\n"]
AWKWARD += ["<tool_call>", "</tool_call>", "<TOOLCALL>", "</TOOLCALL>", "<think>", "</think>", "<|go|>"]
AWKWARD += ["</function>", " <parameter=other> ", "</parameter>.", "\n</parameter>\n.", '{"name": "save"}']
# With these, the XML of one call can be that of another, or of one that lacks a tag.
AMBIGUOUS = ["\n</parameter>\n", "</parameter>", "<parameter=text>\n", "<parameter=x>\n", "\n", "a", "<function=save>"]
AMBIGUOUS += ["</function>\n</tool_call>", "<tool_call>", "</think>"]
PARAMETERS = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "note": {"$ref": "#/$defs/Note"},
        "count": {"allOf": [{"$ref": "#/$defs/Count"}]},
        "ratio": {"type": ["number", "null"]},
        "flag": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "level": {"enum": [1, "2", None]},
        "tree": {"$ref": "#/$defs/Tree"},
        "list": {"type": "array"},
    },
    "$defs": {"Note": {"type": "string"}, "Count": {"type": "integer"}, "Tree": {"properties": {"a": {"$ref": "#"}}}},
}
TOOLS = [{"type": "function", "function": {"name": "save", "parameters": PARAMETERS}}]


def some_text(rng, fragments):
    return "".join(rng.choices(fragments, k=rng.randrange(6)))


def some_json(rng, fragments, depth=2):
    scalars = [some_text(rng, fragments), rng.randrange(-(10**20), 10**20), rng.gauss(0, 1e-7), True, None]
    if not depth or rng.random() < 0.5:
        return rng.choice(scalars)
    items = [some_json(rng, fragments, depth - 1) for _ in range(rng.randrange(3))]
    return rng.choice([items, {some_text(rng, fragments): item for item in items}])


def some_arguments(rng, fragments):
    values = {
        "text": some_text(rng, fragments),
        "note": some_text(rng, fragments),
        "count": rng.randrange(-9, 10**18),
        "ratio": rng.choice([None, rng.random(), 1e-9, 3]),
        "flag": rng.choice([True, False, None]),
        "level": rng.choice([1, "2", None]),
        "tree": {"a": some_json(rng, fragments)},
        "list": [some_json(rng, fragments)],
    }
    return {key: values[key] for key in rng.sample(sorted(values), rng.randrange(5))}


class Model:
    """Writes calls as its template does, in tokens that start and end anywhere in a tag."""

    def __init__(self, tokenizer):
        self.tokenizer, self.template = tokenizer, ChatEncoder(tokenizer)
        self.prompt = self.template.encode([QUESTION], "chat", TOOLS)
        self.opening = "" if self.template.starts_in_reasoning(self.prompt) else "<think>"
        sample, rng = self.text([{"text": "a", "count": 1}] * 2) + "</think>\n<think>", random.Random(0)
        starts = rng.choices(range(len(sample) - 1), k=80)
        tokenizer.add_tokens(sorted({sample[at : at + rng.randrange(2, 9)] for at in starts}))
        self.pieces = {text.encode(): token for text, token in tokenizer.get_added_vocab().items()}

    def text(self, arguments):
        calls = [{"type": "function", "function": {"name": "save", "arguments": each}} for each in arguments]
        chat = [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, {"role": "tool", "content": "."}]
        text = self.template.render(chat, "chat", TOOLS).partition("Question")[2]
        form = self.template.calls
        return text[text.index(form.open) : text.rindex(form.close) + len(form.close)]

    def tokens(self, text, rng):
        data, tokens = text.encode(), []
        while data:
            longer = [piece for piece in self.pieces if data.startswith(piece)]
            piece = rng.choice(longer) if longer and rng.random() < 0.8 else data[:1]
            tokens.append(self.pieces.get(piece, piece[0]))
            data = data[len(piece) :]
        return tokens

    def parse(self, tokens, cut=False):
        parser = AnswerParser(self.template, self.prompt, self.template.end_tokens, (), TOOLS)
        parts = [part for token in tokens for part in parser.add(token)] + parser.finish(cut)
        texts = ("".join(value for kind, value in parts if kind == each) for each in ("reasoning_content", "content"))
        return *texts, [value.arguments for kind, value in parts if kind == "tool_calls"]


@cache
def model_for(family, special):
    return Model(tokenizer_for(family, special))


def dumped(arguments):
    """As text, since True == 1 == 1.0."""
    return [json.dumps(each, ensure_ascii=False) for each in arguments]


def cases(family, special, fragments):
    model = model_for(family, special)
    for seed in range(EXAMPLES):
        rng = random.Random(f"{family} {special} {seed}")
        arguments = [some_arguments(rng, fragments) for _ in range(rng.randrange(1, 4))]
        thought = f"{model.opening}Hmm.\n</think>\n" if model.template.has_reasoning else ""
        yield model, rng, arguments, thought


every_template = pytest.mark.parametrize(
    ("family", "special"), [(family, special) for family in WITH_TOOLS for special in (True, False)]
)


@every_template
def test_any_arguments_in_any_pieces_come_back_equal(family, special):
    for model, rng, arguments, thought in cases(family, special, AWKWARD):
        text = f"{thought}I will.\n{model.text(arguments)}\n"
        assert model.parse(model.tokens(text, rng)) == ("Hmm." * bool(thought), "I will.", dumped(arguments)), text


@every_template
def test_a_call_is_exact_or_it_is_text(family, special):
    for model, rng, arguments, thought in cases(family, special, AMBIGUOUS):
        text = model.text(arguments)
        _, content, calls = model.parse(model.tokens(thought + text, rng))
        if content:
            assert "<function=" in model.text([{}]) and text.endswith(content), text
            assert calls == dumped(arguments)[: len(calls)], text
        else:  # the template itself may write other arguments in just the same way
            assert calls == dumped(arguments) or model.text(map(json.loads, calls)) == text, text


@every_template
def test_an_answer_that_is_cut_anywhere_has_only_whole_calls(family, special):
    for model, rng, arguments, thought in cases(family, special, AWKWARD):
        tokens = model.tokens(model.text(arguments), rng)
        _, content, calls = model.parse(model.tokens(thought, rng) + tokens[: rng.randrange(1, len(tokens))], cut=True)
        assert calls == dumped(arguments)[: len(calls)] and (calls or content)


@pytest.mark.parametrize("family", [family for family in WITH_TOOLS if FAMILIES[family].reasoning])
def test_a_call_in_the_reasoning_counts_unless_an_answer_follows(family):
    for model, rng, arguments, _ in cases(family, True, AWKWARD):
        text, ending = model.text(arguments), rng.choice(["", "\n", "\n</think>\n"])
        assert model.parse(model.tokens(f"{model.opening}Hmm.\n{text}{ending}", rng)) == ("Hmm.", "", dumped(arguments))
        draft = model.text([{"text": "a draft"}])
        tokens = model.tokens(f"{model.opening}Hmm.\n{draft} No.\n</think>\n{text}", rng)
        assert model.parse(tokens) == (f"Hmm.\n{draft} No.", "", dumped(arguments))


@pytest.mark.parametrize("family", ["granite", "nemotron_3"])
def test_a_value_full_of_tags_is_not_read_again_at_each(family, monkeypatch):
    model, arguments, looks = model_for(family, True), [{"text": "</tool_call><tool_call>" * 200}], []
    monkeypatch.setattr(CallReader, "settled", lambda *_, look=CallReader.settled: looks.append(1) or look(*_))
    thought = "</think>" * model.template.has_reasoning
    assert model.parse(model.tokens(thought + model.text(arguments), random.Random(0)))[2] == dumped(arguments)
    assert len(looks) < 40
