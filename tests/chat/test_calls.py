"""Calls that are malformed, ambiguous or loosely written, and the types of their values."""

import json

import pytest

from mamba2_npu.chat.arguments import Parameters
from mamba2_npu.chat.tool_calls import CallFormat, CallReader

TEXTS = {"properties": {"path": {"type": "string"}, "text": {"type": "string"}, "size": {"type": "integer"}}}
ESCAPED = {"path": "C:\\docs\n\t\x00#", "text": ["it's", "'\"", ""]}
READER = CallReader(
    CallFormat("<tool_call>", "</tool_call>", "\n"), [{"function": {"name": "save", "parameters": TEXTS}}]
)


def xml(body, name="save"):
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def parameter(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>\n"


@pytest.mark.parametrize(
    "text",
    [
        xml("<parameter=path>\na\n" + parameter("text", "b")),
        xml("<parameter=path>\na\n") + xml(parameter("path", "b")),
        xml(parameter("path", "a") * 2),
        xml(parameter("text", "a\n</parameter>\n<parameter=other>\nb")),
        xml(parameter("text", "a</parameter>\n<parameter=path>\nb")),
        xml(parameter("text", "a\n</parameter>\n</function>\n</tool_call> b")),
        xml(parameter("path", "a") + "words\n" + parameter("text", "b")),
        xml(parameter("text", "a\n</parameter>\n\n<parameter=path>\nb")),
        xml("<parameter=size>\n1\n" + parameter("other", 2)),
        xml("words"),
        xml(parameter("text", "a"), "unknown"),
        "<tool_call>\n<function=save>\n<parameter=text>\n" + xml(parameter("x", 1)) + xml(parameter("path", "a")),
        '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "save", "path": "a"}</tool_call>',
        '<tool_call>{"name": "save", "arguments": {"path": "a", "path": "b"}}</tool_call>',
        "<tool_call>{'name': 'save', 'arguments': {'path': 'a', 'path': 'b'}}</tool_call>",
        '<tool_call>{"name": "save", "arguments": {"size": 1e999}}</tool_call>',
        r'<tool_call>{"name": "save", "arguments": {"path": "C:\docs\new"}}</tool_call>',
        r'<tool_call>{"name": "save", "arguments": {"path": "C:\apps"}}</tool_call>',
        '<tool_call>{"name": "save", "arguments": {"path": ["a" "b"]}}</tool_call>',
        '<tool_call>{"name": "save", "arguments": {"text": "say ""hi"" twice"}}</tool_call>',
        '<tool_call>{"name": ["save"]}</tool_call>',
        "<tool_call>" + "[" * 5000 + "]" * 5000 + "</tool_call>",
    ],
    ids=lambda text: text[11:70],
)
def test_a_call_that_could_be_wrong_is_text(text):
    items = READER.read(text)
    assert all(isinstance(item, str) for item in items) and "".join(items) == text


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (xml("<parameter=path>a</parameter> <parameter=size>2</parameter>"), {"path": "a", "size": 2}),
        (xml("<parameter=path>\n</parameter>\n"), {"path": ""}),
        (xml("<parameter=path>\na</parameter>\n"), {"path": "a"}),
        (xml(parameter("size", 1) + parameter("other", 2)), {"size": 1, "other": 2}),
        (xml(parameter("text", xml(parameter("x", 1), "f"))), {"text": xml(parameter("x", 1), "f")}),
        (f"<tool_call>{ {'name': 'save', 'arguments': ESCAPED} }</tool_call>", ESCAPED),
        (xml(parameter("path", "a")).removesuffix("</tool_call>"), {"path": "a"}),
        ('<tool_call>{"name": "save", "parameters": "{\\"size\\": 1}"}</tool_call>', {"size": 1}),
    ],
)
def test_a_call_with_one_meaning_is_read(text, arguments):
    assert READER.read(text) == [("save", json.dumps(arguments))]


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"type": "string"}, {"2": "2", "null": "null", '"a"': '"a"', "[1]": "[1]"}),
        ({"type": "integer"}, {" 2": 2, "two": "two", "2 # or 3": "2 # or 3", "9" * 5000: "9" * 5000}),
        ({"type": "boolean"}, {"True": True, "false": False}),
        ({"type": "object"}, {'{"a":1}': {"a": 1}, "{'a': None}": {"a": None}}),
        ({"type": ["string", "number"]}, {"1.5": 1.5, "1.50": "1.50", "007": "007", "true": "true", "NaN": "NaN"}),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, {"None": None, "null": None, "3": "3"}),
        ({"type": "string", "nullable": True}, {"None": None}),
        ({"oneOf": [{"const": "1"}, {"const": 2}]}, {"1": "1", "2": 2}),
        ({"allOf": [{"type": ["string", "integer"]}, {"type": "string"}]}, {"1": "1"}),
        ({"$ref": "#/$defs/a~1b/anyOf/0"}, {"1": "1"}),
        ({"anyOf": [{"$ref": "#/$defs/call/properties/value"}, {"type": "integer"}]}, {"1": 1}),
        (True, {"1": 1, "a": "a"}),
        ({"$ref": "elsewhere", "type": [{}], "enum": None, "allOf": 3}, {"[1]": [1]}),
    ],
    ids=str,
)
def test_a_value_gets_the_type_that_its_schema_allows(schema, values):
    definitions = {"call": {"properties": {"value": schema}}, "a/b": {"anyOf": [{"type": "string"}]}}
    parameters = Parameters({"allOf": [{"$ref": "#/$defs/call"}], "$defs": definitions})
    assert repr({text: parameters.value("value", text) for text in values}) == repr(values)
