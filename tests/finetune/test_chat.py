"""Templates with the traits of published ones, and runs that use them."""

import json

import pytest
import torch
import transformers

from mamba2_npu.chat.messages import Chat
from mamba2_npu.chat.template import DEFAULT_CHAT_TEMPLATE, read_template
from mamba2_npu.cli import main
from mamba2_npu.finetune.files import DataError
from mamba2_npu.finetune.preview import marked
from mamba2_npu.finetune.rows import RowParser
from mamba2_npu.finetune.sequences import Encoder
from mamba2_npu.finetune.tokenizer import set_default_thinking
from mamba2_npu.hf.loading import byte_tokenizer, load_model, load_tokenizer, new_model

from .runs import ARCHITECTURE, conversation, train, write_jsonl

PLAIN = (
    "{% for m in messages %}<|go|>{{ m.role + '\\n' + m.content }}<|end|>{{ '\\n' }}{% endfor %}"
    "{{ '<|go|>assistant\\n' if add_generation_prompt }}"
)
# Its prompt opens a reasoning block, it trims answers, and it keeps reasoning only after the last question.
THINKING = (
    "{% set ns = namespace(last=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}{% endfor %}"
    "{{ tools | tojson if tools }}{% for m in messages %}<|go|>{{ m.role + '\\n' }}"
    "{% if m.role == 'assistant' %}<think>"
    "{{ '\\n' + m.reasoning_content if m.reasoning_content and loop.index0 > ns.last }}</think>{{ m.content | trim }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{% for k, v in c.function.arguments | items %} {{ k }}={{ v }}"
    "{% endfor %}{% endfor %}{% else %}{{ m.content }}{% endif %}<|end|>{{ '\\n' }}{% endfor %}"
    "{{ '<|go|>assistant\\n<think>\\n' if add_generation_prompt }}"
)
# It has no generation prompt, moves the tools to the last question, and shows the system prompt only in a prompt.
BRACKETS = (
    "{% set questions = messages | selectattr('role', 'eq', 'user') | list %}{% for m in messages %}"
    "{% if m.role == 'user' %}{{ tools | tojson if tools and m == questions[-1] }}[Q]"
    "{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}[/Q]"
    "{% elif m.role == 'tool' %}[R]{{ m.content }} {{ m.tool_call_id }}[/R]"
    "{% elif m.tool_calls %}{{ m.tool_calls[0].function.name + eos_token }}"
    "{% elif m.role == 'assistant' %} {{ m.content | trim + eos_token }}{% endif %}{% endfor %}"
)
# A variable decides whether its prompt leaves the reasoning open.
SWITCHED = THINKING.replace(
    "{{ '<|go|>assistant\\n<think>\\n' if add_generation_prompt }}",
    "{% if add_generation_prompt %}<|go|>assistant{{ '\\n<think>' }}"
    "{{ '</think>' if enable_thinking is false else '\\n' }}{% endif %}",
)
# A switch in the messages decides that. Only the last answer follows that prompt, which continues it if asked.
SLASHED = (
    "{% set off = '/no_think' in messages | map(attribute='content') | join %}"
    "{% set prompt = '<|go|>assistant\\n<think>' + ('</think>' if off else '\\n') %}"
    "{% for m in messages %}{% set text = m.content.replace('/no_think', '').strip() %}"
    "{% if loop.last and m.role == 'assistant' %}{{ prompt + text }}{{ '<|end|>' if not add_generation_prompt }}"
    "{% elif text %}<|go|>{{ m.role + '\\n' + text }}<|end|>{{ '\\n' }}{% endif %}{% endfor %}"
    "{{ prompt if add_generation_prompt and messages[-1].role != 'assistant' }}"
)
TOOLS = [{"type": "function", "function": {"name": "add"}}]
CALL = {"role": "assistant", "tool_calls": [{"id": "c1", "function": {"name": "add", "arguments": '{"a": 2}'}}]}
RESULT = {"role": "tool", "content": "4", "tool_call_id": "c1"}
AGENT = [*conversation("Sum?"), CALL, RESULT, {"role": "assistant", "content": "4"}, *conversation("Sure?", "Yes ")]
EOS = "<|endoftext|>"


def tokenizer_with(template):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|go|>", "<|end|>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def answers(template, messages, **columns):
    """The trained stretches and the counts, after checking that the tokens are those of the template."""
    tokenizer = tokenizer_with(template)
    (chat,) = RowParser()(("a.jsonl, line 7", {"messages": messages, **columns}.items()))
    encoder = Encoder(tokenizer, 10**6)
    ((ids, learned, *_),) = encoder([chat])
    set_default_thinking(tokenizer, bool(encoder.counts.answers_with_reasoning))
    assert ids == tokenizer.apply_chat_template(chat.messages, chat.tools, return_dict=False)
    return [part.partition("⟧")[0] for part in marked(tokenizer, ids, learned).split("⟦")[1:]], encoder.counts


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (THINKING, ["</think>add a=2<|end|>", "</think>4<|end|>", "</think>Yes<|end|>"]),
        (BRACKETS, [f"add{EOS}", f" 4{EOS}", f" Yes{EOS}"]),
        (
            DEFAULT_CHAT_TEMPLATE,
            [f'<tool_call>{{"name": "add", "arguments": {{"a": 2}}}}</tool_call>{EOS}', f"4{EOS}", f"Yes {EOS}"],
        ),
    ],
    ids=["thinking", "brackets", "default"],
)
def test_the_loss_covers_calls_and_answers_with_their_end_token(template, expected):
    assert answers(template, AGENT, tools=TOOLS)[0] == expected
    assert answers(template, [AGENT[0], CALL | {"weight": 0}, *AGENT[2:]], tools=TOOLS)[0] == expected[1:]


def test_answers_that_are_empty_repeat_the_question_or_follow_one_another():
    messages = [*conversation("assistant", "assistant", "q\n", ""), {"role": "assistant", "content": " b\n"}]
    assert answers(PLAIN, messages)[0] == ["assistant<|end|>", "<|end|>", " b\n<|end|>"]


def test_reasoning_is_trained_and_what_the_template_leaves_out_is_counted():
    messages = conversation("q", "a", "r", "b")
    messages[1]["reasoning"], messages[3]["reasoning"], messages[0]["name"], messages[2]["mood"] = "x", "y", "u1", "ok"
    trained, counts = answers(THINKING, messages)
    assert trained == ["</think>a<|end|>", "y</think>b<|end|>"]
    assert "leaves out the reasoning of 1 earlier turn; not used: mood, name" in counts.describe()


@pytest.mark.parametrize(
    ("template", "messages", "columns", "lost"),
    [
        (PLAIN, AGENT, {}, r"tool call 1 of message 2 \(assistant\)"),
        (PLAIN, conversation("q", "a"), {"tools": TOOLS}, "tool 1"),
        (PLAIN, [AGENT[0], AGENT[3] | {"reasoning": "x"}, *AGENT[4:]], {}, "the reasoning of message 2"),
        (
            BRACKETS,
            conversation("q", "a"),
            {"system": "Be brief."},
            r"the content of message 1 \(system\); move the system",
        ),
        (BRACKETS, [AGENT[0], CALL | {"content": "Let me see."}], {}, "the content of message 2"),
        (BRACKETS, [AGENT[0], CALL | {"tool_calls": CALL["tool_calls"] * 2}], {}, "tool call 2 of message 2"),
    ],
    ids=["call", "tools", "reasoning", "system", "text beside a call", "second call"],
)
def test_what_a_template_cannot_render_stops_the_run(template, messages, columns, lost):
    with pytest.raises(DataError, match=f"a.jsonl, line 7: the chat template cannot render {lost}"):
        answers(template, messages, **columns)


@pytest.mark.parametrize("template", [SWITCHED, SLASHED], ids=["variable", "message"])
def test_an_answer_without_reasoning_follows_the_prompt_with_thinking_off(template):
    for columns in ({}, {"system": "Be brief."}, {"system": "/no_think"} if template == SLASHED else {}):
        trained, counts = answers(template, conversation("q /no_think", "a"), **columns)
        assert (trained, counts.unprompted_answers) == (["a<|end|>"], 0)
    assert answers(template, conversation("q", "<b>", "r", "c"))[0] == ["<b><|end|>", "c<|end|>"]
    last = {"reasoning": "x", "content": "a"} if template == SWITCHED else {"content": "x</think>a"}
    assert answers(template, [AGENT[0], {"role": "assistant"} | last])[0] == ["x</think>a<|end|>"]


def test_an_answer_that_does_not_follow_the_prompt_is_counted():
    assert "opens 1 answer differently from its generation" in answers(THINKING, conversation("q", "a"))[1].describe()


def test_an_answer_inside_an_unclosed_thought_is_refused():
    with pytest.raises(DataError, match="line 7: the chat template opens <think> for message 2"):
        answers(SLASHED.replace("/no_think", "/other"), conversation("q", "a"))


@pytest.mark.parametrize(("thought", "expected"), [("\nx", "<think>\n⟦x</think>a"), ("\n", "<think></think>⟦a")])
def test_reasoning_is_opened_once(thought, expected):
    tokenizer = tokenizer_with(SLASHED)
    ((ids, learned, *_),) = Encoder(tokenizer, 99)([Chat(conversation("q", f"<think>{thought}</think>a"), [1], "here")])
    assert marked(tokenizer, ids, learned).endswith(f"assistant\n{expected}<|end|>⟧")


@pytest.mark.parametrize("template", [PLAIN, SLASHED], ids=["plain", "continuing"])
def test_nothing_of_an_unweighted_answer_is_trained_with_the_next(template):
    messages = [AGENT[0], AGENT[3] | {"weight": 0}, {"role": "assistant", "content": "b"}]
    assert answers(template, messages)[0] == ["b<|end|>"]


def test_a_template_that_compares_messages_takes_a_repeated_question():
    assert answers(BRACKETS, conversation("q", "a", "q", "b"), tools=TOOLS)[0] == [f" a{EOS}", f" b{EOS}"]


def test_a_template_that_refuses_a_system_prompt_says_where_to_put_it():
    template = "{{ raise_exception('no') if messages[0].role == 'system' }}" + PLAIN
    with pytest.raises(ValueError, match="no; move the system prompt into the first question"):
        answers(template, conversation("q", "a"), system="Be brief.")


def test_a_key_counts_as_used_only_if_it_changes_the_text():
    messages = [AGENT[0] | {"mood": "ok"}, AGENT[3] | {"think": "x", "tool_call": {"name": "f"}, "function": "g"}]
    template = DEFAULT_CHAT_TEMPLATE.replace("{{ message.content }}", "{{ message.mood }}{{ message.content }}")
    assert answers(template, messages)[1].unused == ["function", "think", "tool_call"]


def test_a_template_file_that_is_missing_or_broken_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"x\.jinja"):
        read_template("x.jinja")
    (tmp_path / "x.jinja").write_text("{% for m in messages %}\n{{ m.content }")
    with pytest.raises(DataError, match=r"x\.jinja, line 2: this is not valid Jinja"):
        read_template("x.jinja")


def test_the_messages_rendered_grow_linearly_with_the_turns(monkeypatch):
    rendered, kind = [], type(byte_tokenizer())
    apply = kind.apply_chat_template
    monkeypatch.setattr(
        kind, "apply_chat_template", lambda s, m, *a, **k: (rendered.extend(m), apply(s, m, *a, **k))[1]
    )
    assert len(answers(THINKING, AGENT * 100)[0]) == 300
    assert len(rendered) < 5 * len(AGENT) * 100


def test_a_preview_shows_the_sample_and_writes_nothing(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = ["finetune", "lora-chat", "--model", str(trained), "--held-out", "0", "--preview", "--data"]
    assert main([*command, "builtin:sample-chats", "--output-dir", "run"]) == 0
    shown = capsys.readouterr().out
    assert f"Assistant:\n48.{EOS}User:\nCheck that again.\n\nAssistant:\n⟦6 times 7 is 42.{EOS}⟧" in shown
    assert "Data: 20 documents" in shown
    assert not list(tmp_path.iterdir())
    assert main([*command, write_jsonl(tmp_path / "a.jsonl", [{"prompt": "q", "completion": "a"}])]) == 0
    assert f"User:\nq\n\nAssistant:\n⟦a{EOS}⟧" in capsys.readouterr().out


def save_base(folder, tokenizer, **keys):
    torch.manual_seed(0)
    spec = ARCHITECTURE | {"hidden_size": 32, "initializer_range": 0.2} | keys
    new_model(spec, vocab_size=len(tokenizer), eos_token_id=256).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def chats(tmp_path):
    return write_jsonl(tmp_path / "chats.jsonl", [{"messages": conversation(f"{i}?", "ok")} for i in range(20)])


@pytest.mark.parametrize(
    ("lora", "tied", "lender"),
    [
        pytest.param(None, True, "lender", marks=pytest.mark.slow),
        ({"r": 8}, True, "lender/chat_template.jinja"),
        pytest.param({"r": 8}, False, "lender", marks=pytest.mark.slow),
    ],
)
def test_a_borrowed_templates_tokens_are_trained_and_the_result_stops(chats, tmp_path, capsys, lora, tied, lender):
    tokenizer_with(PLAIN).save_pretrained(tmp_path / "lender")
    base, run = save_base(tmp_path / "base", byte_tokenizer(), tie_word_embeddings=tied), tmp_path / "run"
    options = {"chat_template": tmp_path / lender, "lora": lora, "merge": bool(lora), "learning_rate": 0.03}
    results = train(
        chats,
        run,
        model=base,
        eval_data=write_jsonl(tmp_path / "new.jsonl", [{"messages": conversation("x?", "ko")}]),
        max_steps=30,
        **options,
    )
    for folder in map(str, [run, run / "merged"] if lora else [run]):
        capsys.readouterr()
        assert (
            main(["generate", folder, "--chat", "--prompt", "7?", "--temperature", "0", "--max-new-tokens", "9"]) == 0
        )
        assert capsys.readouterr().out.strip() == "ok"
        assert main(["eval", folder, str(tmp_path / "new.jsonl"), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(results["loss_after"], rel=1e-4)
    ids = load_tokenizer(run).apply_chat_template(conversation("q", "a"), return_tensors="pt")["input_ids"]
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(stock(ids).logits, load_model(run)(ids).logits, atol=1e-3, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("template", [SWITCHED, SLASHED], ids=["variable", "message"])
def test_a_result_thinks_by_default_only_if_its_answers_did(template, tmp_path, capsys):
    def prompt(folder, **options):
        chat = conversation("q")
        return load_tokenizer(folder).apply_chat_template(chat, add_generation_prompt=True, tokenize=False, **options)

    base, run = save_base(tmp_path / "base", tokenizer_with(template)), tmp_path / "run"
    pairs = write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"{i}?", "completion": "ok"} for i in range(20)])
    new = write_jsonl(tmp_path / "new.jsonl", [{"prompt": "x?", "completion": "ko"}])
    results = train(pairs, run, model=base, eval_data=new, chat=True, max_steps=30, learning_rate=0.03, max_length=64)
    assert (prompt(run), prompt(run, enable_thinking=True)) == (prompt(base).rstrip() + "</think>", prompt(base))
    capsys.readouterr()
    assert main(["generate", str(run), "--chat", "--prompt", "7?", "--temperature", "0", "--max-new-tokens", "9"]) == 0
    assert capsys.readouterr().out.strip() == "ok"
    assert main(["eval", str(run), new, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(results["loss_after"], rel=1e-4)
    thoughts = write_jsonl(tmp_path / "b.jsonl", [{"messages": conversation("q", "x</think>a")}])
    train([pairs, thoughts], tmp_path / "further", model=run, chat=True, max_steps=1, max_length=64)
    assert prompt(tmp_path / "further") == prompt(base)


def test_a_template_that_ends_an_answer_with_no_token_is_refused_until_it_is_added(chats, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = PLAIN.replace("<|end|>", "[END]")
    base = save_base(tmp_path / "base", tokenizer)
    with pytest.raises(ValueError, match=r"ends an answer with '\[END\]', which is not a special token"):
        train(chats, tmp_path / "run", model=base)
    train(chats, tmp_path / "run", model=base, chat_template=base, max_steps=1)
    assert load_model(tmp_path / "run").generation_config.eos_token_id == [256, 257]


def test_another_vocabulary_is_refused(chats, tmp_path):
    base = save_base(tmp_path / "base", tokenizer_with(PLAIN))
    with pytest.raises(ValueError, match=r"another vocabulary .* 2 of the model's 259 .* --chat-template bytes"):
        train(chats, tmp_path / "run", model=base, tokenizer="bytes")
    with pytest.raises(ValueError, match="bytes has no chat template to borrow"):
        train(chats, tmp_path / "run", model=base, chat_template="bytes")
    assert not (tmp_path / "run").exists()
