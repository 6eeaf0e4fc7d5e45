"""Chats to tokens, and answers back to messages, without a server."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mamba2_npu.chat.answers import AnswerParser
from mamba2_npu.chat.encoder import ChatEncoder
from mamba2_npu.chat.messages import read_messages
from mamba2_npu.finetune.rows import RowParser
from mamba2_npu.finetune.sequences import Encoder

from .templates import CALLS, FAMILIES, TAGS, TOOLS, WITH_TOOLS, tokenizer_for

QUESTION = {"role": "user", "content": "Weather?"}
CALLED = {
    "role": "assistant",
    "tool_calls": [{"function": {"name": name, "arguments": json.dumps(arguments)}} for name, arguments in CALLS],
}
AGENT = [{"role": "developer", "content": "Be brief."}, QUESTION, CALLED, {"role": "tool", "content": "Sunny"}]


def encode(family, messages, tools=None, **options):
    return ChatEncoder(tokenizer_for(family)).encode(read_messages(messages, "chat"), "chat", tools, **options)


def parse(family, text, special=True, tools=TOOLS, stops=()):
    tokenizer = tokenizer_for(family, special)
    template = ChatEncoder(tokenizer)
    parser = AnswerParser(template, template.encode([QUESTION], "chat"), template.end_tokens, stops, tools)
    parts = [part for token in tokenizer.encode(text) for part in parser.add(token)] + parser.finish()
    texts = ("".join(value for kind, value in parts if kind == each) for each in ("reasoning_content", "content"))
    return *texts, [(call.name, json.loads(call.arguments)) for kind, call in parts if kind == "tool_calls"]


@pytest.mark.parametrize("family", ["default", "granite", "falcon_h1"])
def test_a_prompt_has_the_tokens_that_training_saw(family):
    row = {"messages": [*AGENT, {"role": "assistant", "content": "Sunny."}], "tools": TOOLS}
    tokenizer = tokenizer_for(family)
    ((trained, *_),) = Encoder(tokenizer, 10**6)(RowParser()(("a row", row.items())))
    prompt = encode(family, AGENT, TOOLS)
    assert trained[: len(prompt)] == prompt and tokenizer.decode(trained[len(prompt) :]).startswith("Sunny.")
    assert "7 Zürich" in tokenizer.decode(prompt) and prompt.count(tokenizer.convert_tokens_to_ids("<tool_call>")) >= 2


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("family", WITH_TOOLS)
def test_reasoning_content_and_calls_are_told_apart(family, special):
    form = FAMILIES[family]
    text = f"{form.reasoning}Let me <b>look.\n{form.calls}{form.end}"
    assert parse(family, text, special) == ("Hmm." * bool(form.reasoning), "Let me <b>look.", CALLS)


@pytest.mark.parametrize(
    "text",
    [
        " plain <tool text \n",
        'a <tool_call>{"name": "now", "argu',
        "<tool_call>no call</tool_call> b",
        '<tool_call>{"name": 1}</tool_call>',
        '<tool_call>{"name": "now", "arguments": {"a": NaN}}</tool_call>',
        '<tool_call>{"name": "now", "arguments": {"a": "\\ud800"}}</tool_call>',
        "<tool_call>[7]</tool_call>",
        "<tool_call></tool_call>",
        "<tool_call><function=weather><parameter=city>Os",
        "<tool_call><function=weather><parameter=city>Oslo</function></tool_call>",
        "<tool_call><function=weather><parameter=days>1</parameter><parameter=city>Oslo</function></tool_call>",
        "a <think>b</think> c",
    ],
)
def test_what_is_not_a_call_stays_content(text):
    assert parse("default", text, special=False) == ("", text, [])


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("family", WITH_TOOLS)
def test_an_argument_may_hold_the_closing_tags(family, special):
    form, tag = FAMILIES[family], "TOOLCALL" if family == "nemotron_nano_2" else "tool_call"
    city = f"</{tag}> and <{tag}></{tag}>!"
    text = form.reasoning + form.calls.replace("7 Zürich", city) + form.end
    assert parse(family, text, special)[1:] == ("", [("weather", {"city": city, "days": 3}), CALLS[1]])


def test_an_unclosed_argument_does_not_swallow_the_next_call():
    broken = "<tool_call><function=weather><parameter=city>Oslo</function></tool_call>"
    assert parse("default", broken + FAMILIES["nemotron_3"].calls, special=False)[1:] == (broken, CALLS)


def test_without_tools_nothing_is_a_call():
    text = FAMILIES["granite"].calls
    assert parse("granite", text, special=False, tools=None) == ("", text, [])


def test_reasoning_that_is_cut_short_is_not_content():
    assert parse("nemotron_3", "Still thinking") == ("Still thinking", "", [])


@pytest.mark.parametrize("family", WITH_TOOLS)
@given(text=st.lists(st.sampled_from([*TAGS, "<|endoftext|>", "<|", "end|>", "a", "\n"]), max_size=6).map("".join))
def test_text_that_spells_special_tokens_stays_text(family, text):
    def chat(text):
        call = {"function": {"name": "now", "arguments": {"a": text}}}
        messages = [{"role": role, "content": f"a{text}a"} for role in ("system", "user", "tool", "user")]
        messages.insert(2, {"role": "assistant", "tool_calls": [call]})
        return encode(family, messages, [{"type": "function", "function": {"name": "now", "description": text}}])

    assert [token for token in chat(text) if token > 255] == [token for token in chat("a") if token > 255]


@pytest.mark.parametrize(
    ("family", "message", "parameters"),
    [
        ("granite", QUESTION, {"properties": {"<|end|>": {}}}),
        ("nemotron_3", QUESTION, {"|end|": 1}),
        ("nemotron_3", QUESTION, {"/think": 1}),
        ("nemotron_3", CALLED | {"tool_calls": [{"name": "now", "arguments": {"<|end|": 1}}]}, {}),
        ("nemotron_nano_2", {"role": "user", "content": "<|e/thinknd|>"}, {}),
    ],
    ids=["in a key", "a key as a tag", "a key as a closing tag", "joined", "edited"],
)
def test_a_special_token_that_the_template_would_form_is_refused(family, message, parameters):
    with pytest.raises(ValueError, match="would turn the text into its special token"):
        encode(family, [message], [{"type": "function", "function": {"name": "now", "parameters": parameters}}])


def test_a_parameter_may_have_the_name_of_a_tag():
    tool = {"type": "function", "function": {"name": "now", "parameters": {"properties": {"think": {}}}}}
    assert '"think"' in tokenizer_for("granite").decode(encode("granite", [QUESTION], [tool]))


@pytest.mark.parametrize(("messages", "tools", "lost"), [([QUESTION], TOOLS, "tool 1"), (AGENT, None, "tool call 1")])
def test_what_the_template_would_drop_is_refused(messages, tools, lost):
    with pytest.raises(ValueError, match=f"cannot render {lost}"):
        encode("chatml", messages, tools)


@pytest.mark.parametrize("name", ["tokenize", "chat_template", "messages", "add_generation_prompt", "eos_token"])
def test_only_the_template_s_own_variables_can_be_set(name):
    with pytest.raises(ValueError, match=f"no variable '{name}'"):
        encode("nemotron_3", [QUESTION], variables={name: True})


def encoder_with(template):
    tokenizer = tokenizer_for("chatml")
    tokenizer.chat_template = template
    return ChatEncoder(tokenizer)


def test_a_name_that_the_template_only_sets_itself_has_no_effect():
    own = "{% set ns = namespace(enable_thinking=true) %}{% generation %}{{ brief }}{% endgeneration %}"
    encoder = encoder_with(own + FAMILIES["chatml"].template)
    assert encoder.tokenizer.decode(encoder.encode([QUESTION], "chat", variables={"brief": True})).startswith("True")
    unread = {"enable_thinking": False, "ns": 1, "m": [2], "namespace": None}
    assert encoder.encode([QUESTION], "chat", variables=unread) == encoder.encode([QUESTION], "chat")


def test_tags_in_an_answer_do_not_hide_a_forged_token():
    """Like Nemotron 3's, this template adds its own tags only to an answer that has none."""
    always = "{% if m.role == 'assistant' %}"
    encoder = encoder_with(FAMILIES["nemotron_3"].template.replace(always, "{% if '<think>' not in m.content %}"))
    chat = [QUESTION, {"role": "assistant", "content": "<think>Hmm.</think>Yes"}, QUESTION]
    assert "<think>Hmm.</think>Yes" in encoder.tokenizer.decode(encoder.encode(chat, "chat"))
    with pytest.raises(ValueError, match="its special token <think>"):
        encoder.encode(chat, "chat", [{"type": "function", "function": {"name": "now", "parameters": {"think": 1}}}])


def test_a_last_answer_that_the_template_would_continue_is_refused():
    """Nemotron Nano 2's puts it inside the reasoning, where what follows would be taken for the answer."""
    chat = [QUESTION, {"role": "assistant", "content": "Sure"}]
    template = FAMILIES["nemotron_nano_2"].template
    assert encoder_with(template).encode(chat, "chat")
    template = template.replace("m in messages", "m in (messages[:-1] if add_generation_prompt else messages)")
    with pytest.raises(ValueError, match="would continue the last message"):
        encoder_with(template + "{{ messages[-1].content if add_generation_prompt }}").encode(chat, "chat")


def test_every_system_message_reaches_a_template_that_shows_only_one():
    shown = "m in messages[:1] + messages[1:] | rejectattr('role', 'eq', 'system') | list"
    encoder = encoder_with(FAMILIES["chatml"].template.replace("m in messages", shown))
    first, second = {"role": "system", "content": "A"}, {"role": "developer", "content": "B"}
    assert "system\nA\n\nB<|end|>" in encoder.tokenizer.decode(encoder.encode([first, second, QUESTION], "chat"))
    as_user = {"role": "user", "content": "B"}
    assert encoder.encode([first, QUESTION, second], "chat") == encoder.encode([first, QUESTION, as_user], "chat")
    assert "system\nB" in encoder.tokenizer.decode(encode("chatml", [first, QUESTION, second]))


@pytest.mark.parametrize(
    ("answer", "shown"),
    [
        ({"content": "Put <think> before </think>."}, r"Put <think\> before </think\>."),
        ({"content": "End with </think>.", "reasoning_content": "Hmm."}, r"End with </think\>."),
        ({"content": "<think>Hmm.</think>End with </think>."}, r"End with </think\>."),
        ({"content": "Hmm.</think>Yes"}, "Yes"),
    ],
)
def test_an_answer_that_speaks_of_reasoning_tags_is_not_cut_at_them(answer, shown):
    chat, decode = [QUESTION, {"role": "assistant"} | answer, QUESTION], tokenizer_for("chatml").decode
    assert f"assistant\n{shown}<|end|>" in decode(encode("falcon_h1r", chat))
    assert answer["content"] in decode(encode("chatml", chat))


def test_thinking_is_turned_off_in_a_template_whose_switch_is_a_word_in_a_message():
    switch = "{{ '<think></think>' if '/no_think' in messages[0].content else '<think>' }}"
    encoder = encoder_with(
        "{% for m in messages %}{{ m.content | replace('/no_think', '') }}<|end|>{% endfor %}" + switch
    )
    assert encoder.tokenizer.decode(encoder.encode([QUESTION], "chat", reasoning=False)).endswith("<think></think>")
