import contextlib
import io
import json

import pytest
import torch

from mamba2_npu import cli
from mamba2_npu.cli import prompt_file
from mamba2_npu.cli.prompt_rows import Prompt, read_prompts
from mamba2_npu.hf.loading import byte_tokenizer

from ..hf.tiny import tiny_hybrid, uncached_greedy
from .support import tiny_model

PROMPTS = ["A first prompt that is longer than the others. " * 8, "é中\u2028x", 'say "hi"', " indented "]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), byte_tokenizer()
    model = tiny_model(torch.float32, vocab_size=257)
    with torch.no_grad():
        model.lm_head.weight[128:] = 0  # it writes ASCII, so that different tokens are different text
    model.save_pretrained(folder)
    tokenizer.chat_template = "{% for message in messages %}<{{ message.content }}>{% endfor %}"
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def generate(checkpoint, tmp_path, capsys):
    """Runs the command on a file of `lines`. Returns its exit status, its rows and its standard error."""

    def generate(lines, *flags, name="prompts.txt", model=checkpoint):
        (tmp_path / name).write_text("\n".join(lines), encoding="utf-8")
        status = cli.main(["generate", str(model), "--prompts", str(tmp_path / name), "--max-new-tokens=6", *flags])
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.split("\n")[:-1]], err

    return generate


@pytest.mark.parametrize("flags", [[], ["--chat"]])
def test_rows_come_in_input_order_with_the_text_of_lone_runs(generate, checkpoint, capsys, flags):
    status, rows, err = generate(PROMPTS, "--max-batch=2", *flags)
    assert status == 0 and "4/4" in err and "generated: 24 tokens" in err
    for line, (text, row) in enumerate(zip(PROMPTS, rows, strict=True), 1):
        assert cli.main(["generate", str(checkpoint), "--prompt", text, "--max-new-tokens=6", *flags]) == 0
        assert row == {
            "line": line,
            "prompt": text,
            "completion": capsys.readouterr().out.removesuffix("\n"),
            "finish_reason": "length",
            "prompt_tokens": len(text.encode()) + 2 * len(flags),
            "new_tokens": 6,
        }


def test_a_seed_repeats_the_run_at_any_batch_size_and_equal_prompts_differ(generate, monkeypatch):
    monkeypatch.setattr(prompt_file, "_ROUNDS_AHEAD", 1)
    lines = [json.dumps({"id": index, "prompt": "two\nlines"}) for index in range(5)]
    runs = [generate(lines, "--temperature=1", "--seed=3", f"--max-batch={n}", name="p.jsonl")[1] for n in (1, 3)]
    assert runs[0] == runs[1]
    assert [row["id"] for row in runs[0]] == list(range(5))
    assert len({row["completion"] for row in runs[0]}) == 5


@pytest.mark.parametrize("family", ["mamba2", "falcon_h1"])
def test_rows_of_messages_go_through_the_chat_template(generate, family, tmp_path):
    model = tiny_hybrid(family, vocab_size=257)
    model.save_pretrained(tmp_path / family)
    chat = [{"from": "system", "value": "Be brief."}, {"role": "user", "content": "Hi"}]
    tools = [{"type": "function", "function": {"name": "now"}}]
    given = [{"Messages": chat, "prompt": None}, "Hi", {"messages": chat[1:], "tools": tools}]
    texts = [
        "System:\nBe brief.\n\nUser:\nHi\n\nAssistant:\n",
        "Hi",
        f"Tools:\n{json.dumps(tools[0])}\n\nUser:\nHi\n\nAssistant:\n",
    ]
    flags = ("--tokenizer=bytes", "--chat-template=default", "--logprobs=2")
    status, rows, _ = generate(map(json.dumps, given), *flags, name="p.jsonl", model=tmp_path / family)
    assert status == 0 and rows[0]["messages"] == chat
    for row, text in zip(rows, texts, strict=True):
        tokens = uncached_greedy(model, torch.tensor([*text.encode()]), 6).tolist()
        assert (row["prompt_tokens"], row["completion"]) == (len(text), byte_tokenizer().decode(tokens))
        assert [each["token"] for each in row["logprobs"]] == tokens
        assert all(each["top"][0] == [each["token"], each["logprob"]] for each in row["logprobs"])


QUESTION, SYSTEM = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Be brief."}
ANSWER = {"role": "assistant", "content": "Hello"}


@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"prompt": "Hi", "completion": "Hello"}, {"prompt": "Hi"}),
        ({"messages": [QUESTION, ANSWER] * 2}, {"messages": [QUESTION, ANSWER, QUESTION]}),
        ({"conversations": [QUESTION, ANSWER], "system": "Be brief."}, {"messages": [SYSTEM, QUESTION]}),
        ({"prompt": [QUESTION], "completion": [ANSWER]}, {"messages": [QUESTION]}),
        (
            {"instruction": "Hi", "input": "you", "output": "Hello", "history": [["Hi", "Hello"]]},
            {"messages": [QUESTION, ANSWER, QUESTION | {"content": "Hi\n\nyou"}]},
        ),
    ],
    ids=["completion", "messages", "conversations", "lists", "alpaca"],
)
def test_a_rows_answer_stands_beside_ours_and_is_not_in_the_prompt(generate, row, question):
    status, (answered, bare), _ = generate(map(json.dumps, [row, question]), name="p.jsonl")
    assert status == 0 and answered == bare | {"line": 1, "reference": "Hello"}
    assert "reference" not in bare


def test_a_reference_keeps_its_calls_and_reasoning(tmp_path):
    answer = {"role": "assistant", "reasoning": "Hm.", "tool_calls": [{"name": "now"}], "weight": 0}
    (tmp_path / "p.json").write_text(
        json.dumps([{"messages": [QUESTION, answer], "tools": [{"name": "now"}]}], indent=1)
    )
    (prompt,) = read_prompts(tmp_path / "p.json")
    call = {"type": "function", "function": {"name": "now", "arguments": {}}}
    assert prompt.reference == {"reference": "", "reference_reasoning": "Hm.", "reference_tool_calls": [call]}
    assert (prompt.messages, prompt.tools[0]["function"]) == ([QUESTION], {"name": "now"})


def test_a_table_of_prompts(tmp_path):
    (tmp_path / "p.csv").write_text('ID,Prompt,Response\nq1,"two\nlines",007\nq2,Hi,\n')
    first = Prompt(2, "two\nlines", "q1", reference={"reference": "007"})
    assert read_prompts(tmp_path / "p.csv") == [first, Prompt(4, "Hi", "q2")]


def test_a_table_with_its_own_names_and_encoding(checkpoint, tmp_path, capsys):
    (path := tmp_path / "p.csv").write_text("id;Question;answer;notes\n7;é;à;old\n", encoding="cp1252")
    command = ["generate", str(checkpoint), f"--prompts={path}", "--max-new-tokens=1", "--encoding=cp1252"]
    assert cli.main([*command, "--columns={prompt: question, completion: answer}"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out).items() >= {"id": "7", "prompt": "é", "reference": "à"}.items()
    assert "not used: notes\n" in err
    assert cli.main([*command, "--columns={prompt: question, completion: answr}"]) == 1
    assert "--columns names 'answr', but no row has that column" in capsys.readouterr().err


def test_a_system_message_goes_before_every_prompt(generate, checkpoint, capsys):
    _, (expected,), _ = generate([json.dumps({"messages": [SYSTEM, QUESTION]})], name="p.jsonl")
    _, rows, _ = generate(['"Hi"', json.dumps({"messages": [QUESTION]})], "--system=Be brief.", name="p.jsonl")
    assert [(row["prompt_tokens"], row["completion"]) for row in rows] == [(15, expected["completion"])] * 2
    assert cli.main(["generate", str(checkpoint), "--prompt=Hi", "--system=Be brief.", "--max-new-tokens=6"]) == 0
    assert capsys.readouterr().out == expected["completion"] + "\n"
    status, rows, err = generate([json.dumps({"prompt": "Hi", "system": "Own"})], "--system=Other", name="p.jsonl")
    assert (status, rows) == (1, []) and "line 1: this has a system message of its own" in err


def test_a_prompt_that_a_hybrid_cannot_hold_is_refused_before_any_output(generate, tmp_path):
    tiny_hybrid("bamba", vocab_size=257, max_position_embeddings=16).save_pretrained(tmp_path / "short")
    status, rows, err = generate(["a" * 10, "a" * 11], "--tokenizer=bytes", model=tmp_path / "short")
    assert (status, rows) == (1, []) and "line 2: the prompt has 11 tokens and max_new_tokens is 6" in err
    assert "at most 16 together, the limit of the model's context and --kv-cache-bytes" in err


def test_the_output_is_utf_8_in_any_locale(generate):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding="ascii")) as out:
        assert generate(["é中"])[0] == 0
    assert json.loads(out.buffer.getvalue())["prompt"] == "é中"


def test_a_prompt_that_fails_keeps_its_row_and_fails_the_command(generate, tmp_path):
    model = tiny_model(torch.float32, vocab_size=257)
    with torch.no_grad():
        model.backbone.embeddings.weight[ord("!")] = torch.nan
    model.save_pretrained(tmp_path / "spoiled")
    status, rows, err = generate(["a", "b!", "c"], "--tokenizer=bytes", model=tmp_path / "spoiled")
    assert [row["finish_reason"] for row in rows] == ["length", "error", "length"]
    assert "not finite" in rows[1]["error"]
    assert status == 1 and "1 of 3 prompts failed, the first at line 2" in err


def test_the_wrong_tokenizer_is_refused_before_any_output(generate, tmp_path):
    tiny_model(torch.float32).save_pretrained(tmp_path / "small")
    status, rows, err = generate(["12", "z"], "--tokenizer=bytes", model=tmp_path / "small")
    assert (status, rows) == (1, []) and "line 2: the tokenizer gives token 122" in err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "é one\n\ntwo\n"),
        ("p", "\ufeffé one\r\n \t\r\ntwo"),
        ("p.txt", "é one\r\rtwo\r\r"),
        ("p.jsonl", '{"prompt": "é one"}\n\n"two"\n'),
        ("P.JSONL", '\ufeff{" Prompt": "\\u00e9 one", "other": 1}\r\n\r\n {"PROMPT": "two"} '),
    ],
)
def test_files_as_people_save_them_give_the_same_prompts(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_prompts(tmp_path / name) == [Prompt(1, "é one"), Prompt(3, "two")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", b"\n \n", "holds no prompts"),
        ("p.txt", "ok\né".encode("cp1252"), "line 2: this is not UTF-8"),
        ("p.txt", "ok".encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("p.txt", b'{"prompt": "a"}', "line 1: this looks like JSON Lines"),
        ("p.txt", b"prompt\tcompletion\nq\ta", "starts with a table's header"),
        ("p.csv", b"prompt,completion\nq,a\n,b", 'line 3: the prompt is ""'),
        ("p.docx", b"PK", "is a .docx file"),
        ("p.csv", b"prompt,completion\na,b,c", "line 2: 3 cells under 2 columns"),
        ("p.jsonl", b'{"prompt": "a", "Prompt": "b"}', "line 1: two columns have the same name"),
        ("p.jsonl", b'{"instruction": "q", "output": "a", "response": "b"}', "line 1: .* two answers"),
        ("p.jsonl", b'"a"\n{"prompt": ', "line 2: expected one JSON object a line"),
        ("p.json", b'["a", "b"]', "row 1: expected a JSON object, found a str"),
        ("p.jsonl", b'{"text": "a"}', r"line 1: the keys are \['text'\]"),
        ("p.jsonl", b'{"messages": "Hi"}', "line 1: .*messages is not JSON"),
        (
            "p.jsonl",
            b'{"messages": [{"role": "assistant", "content": "a"}]}',
            "line 1: the chat has no message to answer",
        ),
        ("p.jsonl", b'{"prompt": null}', "line 1: the prompt is null"),
        ("p.jsonl", b'{"prompt": "\\ud83d"}', "line 1: .*surrogate"),
    ],
)
def test_a_bad_file_is_named_by_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / name)
