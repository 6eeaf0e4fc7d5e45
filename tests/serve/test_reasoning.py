"""Whether and how long a model reasons, and what applies only to its answer."""

import json

import pytest

from mamba2_npu.chat.encoder import ChatEncoder
from tests.engine.drafting import drafts_are_free

from .conftest import HELLO, seeded_model
from .templates import FAMILIES, TOOLS
from .test_chat_api import calls_of, streamed
from .test_load import metrics

LETTERS = {"logit_bias": {"97": 100}, "max_tokens": 12}
BOOLEAN = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "boolean"}}}


def texts(response):
    message = response.choices[0].message
    return getattr(message, "reasoning_content", ""), message.content or ""


def with_template(server, template):
    server.tokenizer.chat_template = template
    server.service.template = ChatEncoder(server.tokenizer)


def prompt_for(server, messages=HELLO, **fields):
    server.chat(messages, max_tokens=1, extra_body=fields)
    return server.tokenizer.decode(server.prompts[-1])


def test_stop_strings_apply_only_to_the_content(serve):
    server, form = serve("nemotron_3"), FAMILIES["nemotron_3"]
    server.script = "Add.\n\nFour.\n</think>\n\nFour.\n\nMore?<|end|>"
    for response in (server.chat(stop=["\n\n", "</think>"]), streamed(server, stop="\n\n")):
        assert texts(response) == ("Add.\n\nFour.", "Four.") and response.choices[0].finish_reason == "stop"
    assert server.chat(stop="\n\n").usage.completion_tokens == len(server.tokenizer.encode(server.script)) - 6
    server.script = f"{form.reasoning}Wait.\n{form.calls}{form.end}"
    assert len(calls_of(server.chat(stop="\n", tools=TOOLS).choices[0].message)) == 2
    server.script = "<|go|>a</think>b<|go|>c"
    assert texts(server.chat(stop="<|go|>")) == ("a", "b")


@pytest.mark.parametrize("special", [True, False])
def test_a_budget_ends_the_reasoning_and_the_answer_goes_on(serve, special):
    server = serve("nemotron_3", special=special)
    response = server.chat(extra_body={"thinking_token_budget": 4}, **LETTERS)
    assert texts(response) == ("a" * 4, "a" * 7) and response.usage.completion_tokens_details.reasoning_tokens == 5
    assert texts(server.chat(extra_body={"thinking_token_budget": 0}, **LETTERS)) == ("", "a" * 12)
    server.service.reasoning_budget = 2
    assert texts(server.chat(**LETTERS)) == ("aa", "a" * 9)
    assert texts(server.chat(extra_body={"thinking_token_budget": -1}, **LETTERS)) == ("a" * 12, "")


@pytest.mark.parametrize("speculate", [True, False])
def test_a_budget_ends_the_reasoning_amid_drafts_which_the_metrics_count(serve, monkeypatch, speculate):
    drafts_are_free(monkeypatch)
    server = serve("nemotron_3", model=seeded_model("granite"), options={"speculate": speculate})
    response = server.chat(extra_body={"thinking_token_budget": 21}, **LETTERS | {"max_tokens": 40})
    assert texts(response) == ("a" * 21, "a" * 18)
    drafts, accepted = (metrics(server)[f"{name}_tokens_total",] for name in ("draft", "accepted"))
    assert (10 < accepted < drafts) if speculate else (drafts == accepted == 0)


def test_a_budget_cuts_neither_a_character_nor_a_call(serve):
    server, form = serve("nemotron_3"), FAMILIES["nemotron_3"]
    server.script = "中?ok<|end|>"  # the tag takes the place of the question mark
    assert texts(server.chat(extra_body={"thinking_token_budget": 1})) == ("中", "ok")
    server.script = form.calls.partition("</tool_call>")[0] + "</tool_call>?" + form.end
    message = server.chat(tools=TOOLS, extra_body={"thinking_token_budget": 3}).choices[0].message
    assert calls_of(message) == [("weather", {"city": "7 Zürich", "days": 3})]


def test_no_effort_also_stops_a_model_that_opens_its_own_reasoning(serve):
    server = serve("falcon_h1r")
    server.script = "<think>?Yes<|end|>"
    assert texts(server.chat(reasoning_effort="none")) == ("", "Yes")


def test_an_effort_uses_the_template_s_switch_or_else_a_budget(serve):
    server = serve("nemotron_3")
    assert texts(server.chat(reasoning_effort="minimal", **LETTERS | {"max_tokens": 130})) == ("a" * 128, "a")
    assert prompt_for(server, reasoning_effort="none").endswith("<think></think>")
    server.service.thinking = False
    assert prompt_for(server).endswith("</think>") and prompt_for(server, reasoning_effort="high").endswith("<think>\n")
    with_template(server, "{{ 'Briefly' if low_effort }}" + FAMILIES["nemotron_3"].template)
    assert [prompt_for(server, reasoning_effort=each)[:7] == "Briefly" for each in ("low", "high")] == [True, False]
    with_template(server, "{{ reasoning_effort }}" + FAMILIES["nemotron_3"].template)
    assert prompt_for(server, reasoning_effort="xhigh").startswith("xhigh")


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("family", ["nemotron_3", "falcon_h1r"])
def test_reasoning_that_is_asked_for_comes_before_a_constrained_answer(serve, family, special):
    server, form = serve(family, special=special), FAMILIES[family]
    server.script = form.reasoning + "true" + form.end
    assert texts(server.chat(response_format=BOOLEAN, reasoning_effort="high")) == ("Hmm.", "true")
    server.script = form.reasoning + '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>' + form.end
    response = server.chat(tools=TOOLS, tool_choice="required", reasoning_effort="high")
    assert (texts(response)[0], calls_of(response.choices[0].message)) == ("Hmm.", [("now", {})])
    server.script = None
    response = server.chat(response_format=BOOLEAN, extra_body={"thinking_token_budget": 3}, seed=0)
    assert isinstance(json.loads(texts(response)[1]), bool)


@pytest.mark.parametrize("family", ["default", "nemotron_nano_2", "nemotron_3"])
def test_the_last_message_can_be_continued(serve, family):
    server, fields = serve(family), {"extra_body": {"continue_final_message": True}}
    server.script = " is blue." + FAMILIES[family].end
    response = server.chat([*HELLO, {"role": "assistant", "content": "The sky"}], **fields)
    assert (
        server.tokenizer.decode(server.prompts[-1]).endswith("The sky") and texts(response)[1].rstrip() == " is blue."
    )
    server.script = " think.</think>Blue." + FAMILIES[family].end
    thought, answer = texts(server.chat([*HELLO, {"role": "assistant", "content": "<think>I"}], **fields))
    assert (thought, answer.rstrip()) == (" think.", "Blue.")
