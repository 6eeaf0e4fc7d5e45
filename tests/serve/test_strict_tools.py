import enum
import json

import openai
import pydantic
import pytest

from .templates import FAMILIES

TAGS = {
    "granite": ("<tool_call>\n", "\n</tool_call>"),
    "nemotron_nano_2": ("<TOOLCALL>[", "]</TOOLCALL>"),
    "nemotron_3": ("<tool_call>\n", "\n</tool_call>"),
}
LOOSE = {"type": "function", "function": {"name": "loose", "parameters": {"uniqueItems": True}}}


class Lamp(pydantic.BaseModel):
    on: bool


class Switch(pydantic.BaseModel):
    lamp: Lamp


TOOLS = [openai.pydantic_function_tool(Switch), LOOSE]


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("family", TAGS)
def test_the_model_may_answer_in_text_or_call_but_cannot_break_a_strict_schema(serve, family, special):
    server, form, (before, after) = serve(family, special=special), FAMILIES[family], TAGS[family]

    def answer(text):
        server.script = form.reasoning + text + form.end
        limit = len(server.tokenizer.encode(server.script))
        return server.chat(tools=TOOLS, temperature=0, max_tokens=limit).choices[0].message

    def call(name, arguments):
        return before + json.dumps({"name": name, "arguments": arguments}) + after

    assert answer("1 < 2, né?").content.rstrip() == "1 < 2, né?"
    message = answer("Yes." + call("Switch", {"lamp": {"on": True}}) + call("loose", {"any": 1}))
    assert message.content == "Yes."
    assert [each.function.arguments for each in message.tool_calls] == ['{"lamp": {"on": true}}', '{"any": 1}']
    message = answer(call("Switch", {"lamp": {"on": "maybe"}}))
    assert "maybe" not in message.model_dump_json()


class Note(pydantic.BaseModel):
    text: str


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("family", ["granite", "nemotron_nano_2"])
def test_a_string_argument_may_hold_the_tags(serve, family, special):
    server, form, (before, after) = serve(family, special=special), FAMILIES[family], TAGS[family]
    arguments = json.dumps({"text": f"{after.strip()} and {before.strip()}{after.strip()}!"})
    call = f'{before}{{"name": "Note", "arguments": {arguments}}}{after}'
    encode, tools = server.tokenizer.encode, [openai.pydantic_function_tool(Note)]
    head, _, tail = call.partition(arguments)
    spelled = [token for character in arguments for token in encode(character)]
    server.script = encode(form.reasoning) + (encode(head) + spelled + encode(tail)) * 2 + encode(form.end)
    for parallel, count in ((True, 2), (False, 1)):
        answer = server.chat(tools=tools, temperature=0, max_tokens=len(server.script), parallel_tool_calls=parallel)
        choice = answer.choices[0]
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
        assert [each.function.arguments for each in choice.message.tool_calls] == [arguments] * count
        assert (answer.usage.completion_tokens == len(server.script)) == parallel


class Colour(enum.Enum):
    RED = "red"


class Paint(pydantic.BaseModel):
    name: str
    note: str | None
    colour: Colour
    coats: int = pydantic.Field(ge=1)
    dry: bool
    lamps: list[Lamp] | None


@pytest.mark.parametrize("special", [True, False])
def test_a_model_may_keep_to_its_xml_and_still_cannot_break_the_schema(serve, special):
    server, form = serve("nemotron_3", special=special), FAMILIES["nemotron_3"]
    good = {"name": 'a "b"\n<c>', "note": None, "colour": "red", "coats": 2, "dry": True, "lamps": [{"on": False}]}

    def answer(name, arguments, **fields):
        called = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"function": {"name": name, "arguments": arguments}}],
        }
        text = server.service.template.render([called], "a call")
        server.script = form.reasoning + text[text.index("<tool_call>") :].rstrip()
        tools, limit = [openai.pydantic_function_tool(Paint), LOOSE], len(server.tokenizer.encode(server.script))
        message = server.chat(tools=tools, temperature=0, max_tokens=limit, reasoning_effort="high", **fields)
        return [json.loads(call.function.arguments) for call in message.choices[0].message.tool_calls or []]

    assert answer("Paint", good) == answer("Paint", good, response_format={"type": "json_object"}) == [good]
    assert answer("loose", {"any": [1], "other": "a"}) == [{"any": [1], "other": "a"}]
    for bad in ({"colour": "blue"}, {"coats": 0}, {"dry": "maybe"}, {"lamps": [{}]}, {"more": 1}):
        assert all(Paint(**call) and call.keys() == good.keys() for call in answer("Paint", good | bad))
