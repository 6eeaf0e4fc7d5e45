import json

import openai
import pydantic
import pytest
import torch

from ..hf.tiny import uncached_greedy
from .conftest import HELLO, seeded_model
from .templates import CALLS, FAMILIES, TOOLS, VOCAB, WITH_TOOLS

ASCII = {str(token): -100 for token in (*range(33), *range(127, VOCAB))}
LONG = [{"role": "system", "content": "You answer in one short sentence."}, *HELLO]


def streamed(server, messages=HELLO, **fields):
    """The response that the client puts together from a stream."""
    with server.client.chat.completions.stream(model="tiny", messages=messages, **fields) as stream:
        return stream.until_done().current_completion_snapshot


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


@pytest.mark.parametrize("family", [None, "bamba", "granite", "nemotron_h", "falcon_h1", "zamba2"])
def test_an_answer_is_the_model_s_own(serve, family):
    server = serve(model=seeded_model(family))
    prompt = server.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    tokens = uncached_greedy(server.model, torch.tensor(prompt), 12)
    response = server.chat(temperature=0, max_completion_tokens=12)
    assert response.choices[0].message.content == server.tokenizer.decode(tokens, skip_special_tokens=True)
    assert (response.choices[0].finish_reason, response.model, response.object) == ("length", "tiny", "chat.completion")
    assert (response.usage.prompt_tokens, response.usage.total_tokens) == (len(prompt), len(prompt) + 12)


def test_a_stream_never_splits_a_character(server):
    server.script = "é中\u2028😀!<|end|>"
    first, *texts, last, usage = server.chat(stream=True, stream_options={"include_usage": True})
    assert first.choices[0].delta.role == "assistant" and last.choices[0].finish_reason == "stop"
    assert [chunk.choices[0].delta.content for chunk in texts] == list("é中\u2028😀!")
    assert (usage.choices, usage.usage.completion_tokens) == ([], 14)


def test_choices_differ_and_a_seed_repeats_them(server):
    def texts(ask, **fields):
        return [choice.message.content for choice in ask(max_tokens=12, logit_bias=ASCII, **fields).choices]

    three = texts(server.chat, n=3, seed=-5)
    assert len(set(three)) == 3 and three == texts(lambda **fields: streamed(server, **fields), n=3, seed=-5)
    assert texts(server.chat, seed=-5) == three[:1] and texts(server.chat) != texts(server.chat)
    assert server.chat(n=3, max_tokens=2, logit_bias=ASCII).usage.completion_tokens == 6


@pytest.mark.parametrize(
    "setting",
    [
        {"top_k": 2},
        {"top_p": 0.1},
        {"min_p": 0.5},
        {"temperature": 0.2},
        {"repetition_penalty": 3.0},
        {"presence_penalty": -2.0},
        {"frequency_penalty": -2.0},
    ],
    ids=str,
)
def test_each_sampling_field_reaches_the_engine(server, setting):
    plain, changed = (server.chat(seed=1, max_tokens=40, logit_bias=ASCII, extra_body=body) for body in ({}, setting))
    bias = {int(token): bias for token, bias in ASCII.items()}
    options = {"temperature": 1.0} | setting
    expected = server.engine.submit(server.prompts[-1], seed=1, max_new_tokens=40, logit_bias=bias, **options).result()
    assert plain.choices[0].message.content != changed.choices[0].message.content == bytes(expected).decode()


def test_a_stop_string_is_never_shown(server):
    server.script = "one, two; three<|end|>"
    for response in (server.chat(stop=["o; t", ", x"]), streamed(server, stop="o; t")):
        assert (response.choices[0].message.content, response.choices[0].finish_reason) == ("one, tw", "stop")


def test_logprobs_spell_the_content(server):
    server.script = "aé<|end|>"
    whole, stream = (
        ask(logprobs=True, top_logprobs=2).choices[0] for ask in (server.chat, lambda **f: streamed(server, **f))
    )
    assert [each.token for each in whole.logprobs.content] == ["a", "bytes:\\xc3", "bytes:\\xa9"]
    assert [each.bytes for each in stream.logprobs.content] == [[97], [0xC3], [0xA9]]
    expected = server.model(torch.tensor([server.prompts[-1]])).logits[0, -1].log_softmax(-1)
    first = whole.logprobs.content[0]
    assert first.logprob == pytest.approx(expected[97].item(), abs=1e-4)
    assert [top.logprob for top in first.top_logprobs] == pytest.approx(expected.topk(2).values.tolist(), abs=1e-4)


@pytest.mark.parametrize("family", ["granite", "nemotron_3"])
def test_a_later_turn_does_not_pay_for_the_whole_chat(serve, family):
    server, messages, lengths = serve(family), list(LONG), [0, 0]
    server.script = FAMILIES[family].reasoning + "An answer.<|end|>"
    for _ in range(4):
        response = server.chat(messages)
        cached, previous = response.usage.prompt_tokens_details.cached_tokens, lengths[-1]
        if family == "granite":
            assert cached == previous + len("An answer.") * bool(previous)
        else:  # its template rewrites the last token of the previous prompt
            assert cached >= lengths[-2] - 1
        lengths.append(response.usage.prompt_tokens)
        messages += response.choices[0].message, {"role": "user", "content": [{"type": "text", "text": "Go on."}]}
    assert cached > lengths[2] and server.chat(HELLO, n=2).usage.prompt_tokens_details.cached_tokens == 0


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_calls_come_back_and_can_be_answered(serve, family):
    server, form = serve(family), FAMILIES[family]
    server.script = form.reasoning + form.calls + form.end
    whole, stream = server.chat(tools=TOOLS).choices[0], streamed(server, tools=TOOLS).choices[0]
    for choice in (whole, stream):
        assert (calls_of(choice.message), choice.finish_reason) == (CALLS, "tool_calls") and not choice.message.content
        assert getattr(choice.message, "reasoning_content", "") == "Hmm." * bool(form.reasoning)
    assert calls_of(server.chat(tools=TOOLS, parallel_tool_calls=False).choices[0].message) == CALLS[:1]
    server.script = f"{form.reasoning}Sunny.{form.end}"
    for message in (whole.message, stream.message):
        results = [{"role": "tool", "tool_call_id": call.id, "content": "sun"} for call in message.tool_calls]
        assert server.chat([*HELLO, message, *results], tools=TOOLS).choices[0].message.content.strip() == "Sunny."
        assert server.tokenizer.decode(server.prompts[-1]).count("weather") == 2
    assert server.prompts[-1] == server.prompts[-2] and len({result["tool_call_id"] for result in results}) == 2


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("family", ["granite", "falcon_h1", "nemotron_3"])
def test_without_parallel_calls_the_answer_ends_after_one_whole_call(serve, family, special):
    server, form = serve(family, special=special), FAMILIES[family]
    first, tag, rest = form.calls.partition("</tool_call>")
    wanted = form.reasoning + first.replace("7 Zürich", tag) + tag
    server.script = wanted + rest + form.end
    response = server.chat(tools=TOOLS, parallel_tool_calls=False, n=2)
    for choice in response.choices:
        assert (calls_of(choice.message), choice.finish_reason) == (
            [("weather", {"city": tag, "days": 3})],
            "tool_calls",
        )
    wanted += "\n<tool_call>" if family == "nemotron_3" else ""  # which shows that the last tags were not a value's
    assert response.usage.completion_tokens == 2 * len(server.tokenizer.encode(wanted))


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=5)


class Trip(pydantic.BaseModel):
    to: Place
    booked: bool


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_a_demanded_call_fits_its_tool_whatever_the_model(serve, family):
    server, tools = serve(family), [TOOLS[1], openai.pydantic_function_tool(Trip)]
    named = server.chat(tools=tools, tool_choice={"type": "function", "function": {"name": "Trip"}}, seed=0).choices[0]
    ((name, arguments),) = calls_of(named.message)
    assert (name, named.finish_reason) == ("Trip", "tool_calls") and Trip(**arguments)
    required = server.chat(tools=tools, tool_choice="required", n=8, seed=0).choices
    assert {name for choice in required for name, _ in calls_of(choice.message)} == {"now", "Trip"}


def test_tool_choice_none_offers_no_tool(server):
    assert server.chat(tools=TOOLS, tool_choice="none", max_tokens=1).choices[0].message.tool_calls is None
    assert "weather" not in server.tokenizer.decode(server.prompts[-1])


@pytest.mark.parametrize("family", ["granite", "nemotron_nano_2", "nemotron_3"])
def test_a_response_format_is_enforced_and_is_not_taken_for_reasoning(serve, family):
    server = serve(family)
    response = server.client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Trip, seed=0)
    assert isinstance(response.choices[0].message.parsed, Trip)
    closing = {"logit_bias": {str(ord("}")): 100}, "response_format": {"type": "json_object"}}
    assert (
        json.loads(server.chat([*HELLO, response.choices[0].message, *HELLO], **closing).choices[0].message.content)
        == {}
    )


def test_thinking_can_be_turned_off(serve):
    server = serve("nemotron_3")
    server.script = "Yes.<|end|>"
    response = server.chat(extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert response.choices[0].message.content == "Yes."


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [(None, {}, "no chat template"), ("chatml", {"tools": TOOLS, "tool_choice": "required"}, "no tool calls")],
)
def test_what_the_model_s_template_lacks_is_refused(serve, family, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        serve(family).chat(**fields)
