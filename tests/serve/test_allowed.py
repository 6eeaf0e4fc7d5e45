"""What the API allows, works."""

import json
import re

import openai
import pytest

from .conftest import HELLO
from .templates import CALLS, FAMILIES, TOOLS, WITH_TOOLS
from .test_chat_api import calls_of
from .test_chat_encoder import AGENT
from .test_reasoning import prompt_for, with_template
from .test_refusals import schema

NOW = {"type": "function", "function": {"name": "now"}}
CLOSING = {str(ord("}")): 100}


def test_fields_that_cannot_change_the_answer_do_not(server):
    fields = {"metadata": {"a": "b"}, "service_tier": "auto", "store": True, "prompt_cache_retention": "24h"}
    fields |= {"modalities": ["text"], "verbosity": "medium", "reasoning_effort": "low", "safety_identifier": "a"}
    fields |= {"prediction": {"type": "content", "content": "a"}, "stream_options": {"include_obfuscation": True}}
    hint = {"cache_control": {"type": "ephemeral"}}
    hinted = [{"role": "user", "content": [{"type": "text", "text": "Hello"} | hint]} | hint]
    extra = {"skip_special_tokens": True, "chat_template_kwargs": {"force_nonempty_content": True, "a": [{}]}}
    plain = server.chat(seed=1, max_tokens=5, tools=[NOW])
    other = server.chat(hinted, seed=1, max_tokens=5, tools=[NOW | hint], extra_body=extra, **fields)
    assert plain.choices == other.choices and server.prompts[-1] == server.prompts[-2]


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name == "falcon_h1r" else pytest.mark.slow) for name in WITH_TOOLS]
)
def test_every_tool_choice_at_every_point_of_a_chat(serve, family):
    server = serve(family)
    answered = [*AGENT, {"role": "assistant", "content": "Sunny."}, *HELLO]
    for messages in (HELLO, AGENT, answered):
        for choice in ("auto", "none"):
            text = prompt_for(server, messages, tools=TOOLS, tool_choice=choice)
            assert text.count("7 Zürich") == (messages != HELLO) and ("maxLength" in text) == (choice == "auto")
        only_now = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NOW]}}
        for choice, tools in (("required", [NOW]), (NOW, TOOLS), (only_now, TOOLS)):
            answer = server.chat(messages, tools=tools, tool_choice=choice, parallel_tool_calls=False).choices[0]
            assert (calls_of(answer.message), answer.finish_reason) == ([("now", {})], "tool_calls")


def test_required_allows_several_calls_and_a_named_function_one(server):
    server.script = FAMILIES["granite"].calls + "<|end|>"
    assert calls_of(server.chat(tools=TOOLS, tool_choice="required").choices[0].message) == CALLS
    named = {"type": "function", "function": {"name": "weather"}}
    assert calls_of(server.chat(tools=TOOLS, tool_choice=named).choices[0].message) == CALLS[:1]


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("family", ["granite", "nemotron_nano_2"])
def test_with_a_response_format_the_answer_is_calls_or_fits_it(serve, family, special):
    server, form, fields = serve(family, special=special), FAMILIES[family], schema({"type": "string", "maxLength": 60})
    server.script = form.calls + form.end
    assert calls_of(server.chat(tools=TOOLS, **fields).choices[0].message) == CALLS
    tag = server.service.template.calls
    text = json.dumps(f"{tag.open}{{'name': 'now'}}{tag.close}")
    server.script = [*text.encode(), *server.tokenizer.encode(form.end)]
    assert server.chat(tools=TOOLS, **fields).choices[0].message.content == text
    server.script = None
    answer = server.chat(tools=TOOLS, logit_bias={str(ord('"')): 50, "97": 100}, **fields).choices[0]
    assert json.loads(answer.message.content) == "a" * 60


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"a": {"type": "array", "uniqueItems": True}, "b": True}, "not": {"required": ["c"]}},
        {"properties": {"a": {"type": "thing"}, "b": {"pattern": "(?<=a)b"}}},
        {"$ref": "#"},
        {"$ref": "other.json"},
        {"type": "array"},
        {"properties": {"a": {"enum": list(range(1001))}}},
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_tool_that_is_not_strict_may_have_any_schema(server, parameters):
    tools = [{"type": "function", "function": {"name": "now", "parameters": parameters}}]
    message = server.chat(tools=tools, tool_choice=NOW, logit_bias=CLOSING).choices[0].message
    assert calls_of(message) == [("now", {})]


def test_a_strict_tool_s_schema_is_enforced_or_refused(server):
    parameters = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        server.chat(tools=[{"type": "function", "function": {"name": "a", "parameters": parameters, "strict": True}}])


def test_a_template_without_tools_chats_without_them_and_the_log_says_so_once(serve, caplog):
    server = serve("chatml")
    for messages in (HELLO, AGENT):
        server.chat(messages, tools=TOOLS, max_tokens=1)
    text = server.tokenizer.decode(server.prompts[-1])
    assert "7 Zürich" in text and "user\nSunny" in text and "maxLength" not in text
    assert caplog.text.count("answers without the tools") == 1


def test_an_answer_without_text_can_be_sent_back_with_null(server):
    answer = {"role": "assistant", "reasoning_content": "Hmm"}
    null, empty = (prompt_for(server, [*HELLO, answer | {"content": content}, *HELLO]) for content in (None, ""))
    assert null == empty


def test_template_variables_take_any_json_and_stay_text(serve):
    server = serve("chatml")
    with_template(
        server, "{{ documents | tojson if documents }}{{ 1 / n if n is defined }}" + FAMILIES["chatml"].template
    )
    documents = [{"title": "<|end|>", "pages": [1, None]}]
    for fields in ({"chat_template_kwargs": {"documents": documents}}, {"documents": documents}):
        assert prompt_for(server, **fields).startswith(json.dumps(documents))
        assert server.prompts[-1].count(server.tokenizer.convert_tokens_to_ids("<|end|>")) == 1
    for variables, message in (
        ({"documents": [{"<|end|>": 1}]}, "its special token"),
        ({"documents": [{"text": "a b " * 10**5}]}, "maximum context length"),
        ({"n": 0}, "template refuses"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            prompt_for(server, chat_template_kwargs=variables)


def test_the_end_token_can_be_put_off_or_ignored(server):
    def length(**fields):
        bias = {str(server.tokenizer.convert_tokens_to_ids("<|end|>")): 100, "97": 50}
        return server.chat(max_tokens=6, logit_bias=bias, extra_body=fields).usage.completion_tokens

    assert (length(), length(min_tokens=3), length(ignore_eos=True)) == (1, 4, 6)
    server.script = "abcdef"
    assert server.complete(max_tokens=6, extra_body={"stop_token_ids": [99]}).choices[0].text == "ab"


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"[0-9]{2}/é\n[a-c]"}}, r"[0-9]{2}/é\n[a-c]"),
        ({"structured_outputs": {"choice": ['a."', "b\\😀"]}}, r'a\."|b\\😀'),
        ({"structured_outputs": {"json": '{"type": "null"}'}}, "null"),
        ({"guided_regex": "[xy]"}, "[xy]"),
        ({"guided_choice": ["yes"]}, "yes"),
    ],
    ids=str,
)
def test_a_regex_or_a_choice_is_enforced(server, fields, pattern):
    texts = [each.message.content for each in server.chat(n=3, seed=0, extra_body=fields).choices]
    texts.append(server.complete(extra_body=fields).choices[0].text)
    assert all(re.fullmatch(pattern, text) for text in texts)


def test_tokenize_gives_the_tokens_that_the_model_gets(server):
    server.chat(AGENT, tools=TOOLS, max_tokens=1)
    status, answer = server.post({"messages": AGENT, "tools": TOOLS}, "/tokenize")
    ids = server.prompts[-1]
    assert (status, answer) == (200, {"count": len(ids), "max_model_len": 32768, "tokens": ids, "token_strs": None})
    _, answer = server.post({"prompt": "é<|end|>", "return_token_strs": True}, "/tokenize")
    assert (answer["count"], answer["token_strs"][-1]) == (3, "<|end|>")
    assert server.post({"tokens": answer["tokens"]}, "/detokenize") == (200, {"prompt": "é<|end|>"})
    assert server.post({"prompt": ""}, "/tokenize")[1]["count"] == 0
    for body, path in (
        ({}, "/tokenize"),
        ({"tokens": [9999]}, "/detokenize"),
        ({"tokens": [1] * 300000}, "/detokenize"),
    ):
        assert server.post(body, path)[0] == 400
