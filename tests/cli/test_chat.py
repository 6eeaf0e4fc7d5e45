import re
import sys

import pytest
import torch

from mamba2_npu import Engine, cli
from mamba2_npu.cli import chat

from ..hf.tiny import tiny_hybrid, uncached_greedy
from ..serve.conftest import scripted, seeded_model
from ..serve.templates import FAMILIES, VOCAB, tokenizer_for


@pytest.fixture
def talk(command, tmp_path, monkeypatch):
    """Runs the command. Returns its result and the text of each prompt."""

    def talk(family, lines, *flags, script=None, model=None):
        tokenizer, prompts, submit = tokenizer_for(family), [], Engine.submit
        (model or seeded_model()).save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)

        def recording(engine, ids, **options):
            prompts.append(ids)
            forced = script and scripted(tokenizer.encode(script), len(ids))
            return submit(engine, ids, logits_processor=forced, **options)

        monkeypatch.setattr(Engine, "submit", recording)
        return command("chat", tmp_path, "--verbose", *flags, stdin=lines.encode()), prompts

    return talk


def counts(err):
    return [
        tuple(map(int, each)) for each in re.findall(r"kept: (\d+) tokens; prefilled: (\d+); generated: (\d+)", err)
    ]


@pytest.mark.parametrize("family", ["default", "granite"])
def test_a_template_that_keeps_earlier_turns_gives_its_own_tokens(talk, family):
    lines = "\ufeffOne\r\n\r\nTwo\\\nlines\n/clear\nThree\n/exit\nFour"
    result, prompts = talk(family, lines, "--system", "Be brief.", script="Yes." + FAMILIES[family].end)
    turns = [("system", "Be brief."), ("user", "One"), ("assistant", "Yes."), ("user", "Two\nlines")]
    chats = [
        [{"role": role, "content": text} for role, text in each]
        for each in (turns[:2], turns, [turns[0], ("user", "Three")])
    ]
    assert prompts == tokenizer_for(family).apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    assert (result.status, result.out) == (0, "Yes.\n" * 3)


@pytest.mark.parametrize("family", ["nemotron_nano_2", "nemotron_3"])
def test_a_turn_costs_only_its_own_tokens_though_the_template_drops_reasoning(talk, family):
    form = FAMILIES[family]
    result, prompts = talk(family, "First question\nTwo\nSix\n", script=f"{form.reasoning}Yes.{form.end}")
    turn = f"<|end|>\n<|go|>user\nTwo{form.end}\n<|go|>assistant\n<think>\n"
    tokenizer = tokenizer_for(family)
    assert tokenizer.decode(prompts[1]) == f"{tokenizer.decode(prompts[0])}{form.reasoning}Yes.{form.end[:-7]}{turn}"
    assert [prefilled for _, prefilled, _ in counts(result.err)[1:]] == [len(tokenizer.encode(turn))] * 2
    assert result.out.split() == ["Yes."] * 3 and result.err.count("Hmm.") == 3


@pytest.mark.parametrize("hybrid", [None, "nemotron_h"])
def test_answers_that_are_cut_short_or_are_not_text_are_kept_as_written(talk, hybrid):
    model = seeded_model(hybrid)
    result, prompts = talk("granite", "First question\nTwo\nSix\n", "--max-new-tokens", 6, model=model)
    tokenizer = tokenizer_for("granite")
    answers = [uncached_greedy(model, torch.tensor(prompt), 6).tolist() for prompt in prompts]
    texts = tokenizer.decode(answers, skip_special_tokens=True)
    assert result.out == "".join(text + "\n" for text in texts) and tokenizer.encode(texts[0]) != answers[0]
    turn = tokenizer.encode("<|end|>\n<|go|>user\nTwo<|end|>\n<|go|>assistant\n")
    assert prompts[1] == prompts[0] + answers[0] + turn and "reached its limit" in result.err
    assert [prefilled for _, prefilled, _ in counts(result.err)[1:]] == [len(turn) + 1] * 2


def test_a_hybrid_s_chat_is_kept_when_it_outgrows_the_engine_s_default_cache(talk, monkeypatch):
    monkeypatch.setattr("mamba2_npu.engine.memory._CACHE_BYTES", range(1, 8192))
    result, prompts = talk("granite", "long " * 20 + "\nTwo\n", script="Yes.<|end|>", model=seeded_model("zamba2"))
    assert counts(result.err)[1][0] == len(prompts[0]) + len("Yes.")


def test_in_a_terminal_the_chat_outlives_ctrl_c_and_a_refused_message(tmp_path, monkeypatch, capsys):
    tiny_hybrid("bamba", vocab_size=VOCAB, max_position_embeddings=100).save_pretrained(tmp_path)
    tokenizer_for("granite").save_pretrained(tmp_path)
    typed, show, shown = iter(["One", "long " * 50, "Two", "/exit"]), chat._Printer.show, []

    def interrupt_once(printer, parts):
        shown.append(parts)
        if len(shown) == 3:
            raise KeyboardInterrupt
        show(printer, parts)

    monkeypatch.setattr(chat._Printer, "show", interrupt_once)
    monkeypatch.setattr("builtins.input", lambda _: next(typed))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    assert cli.main(["chat", str(tmp_path), "--device=cpu", "--logit-bias=97=100", "--max-new-tokens=8"]) == 0
    out, err = capsys.readouterr()
    assert out == "aa\naaaaaaaa\n" and "That message was not sent" in err


def test_a_template_is_needed_and_must_fit_the_tokenizer(command, checkpoint, tmp_path):
    assert "no chat template; give --chat-template" in command("chat", checkpoint[1]).err
    (tmp_path / "chat.jinja").write_text(FAMILIES["granite"].template)
    assert "which the tokenizer lacks" in command("chat", checkpoint[1], "--chat-template", tmp_path / "chat.jinja").err


@pytest.mark.parametrize("hybrid", [None, "nemotron_h"])
def test_earlier_turns_leave_no_states_behind(talk, monkeypatch, hybrid):
    held, clear = [], Engine.clear_cache

    def recording(engine, **options):
        clear(engine, **options)
        held.append(len(engine._worker.cache._keys))

    monkeypatch.setattr(Engine, "clear_cache", recording)
    lines = "A question\n" * 4 + "/clear\nAnother one\n"
    result, _ = talk("granite", lines, "--max-new-tokens", 2, model=seeded_model(hybrid))
    assert held == [0, 1, 1, 1, 0]
    assert [kept > 0 for kept, _, _ in counts(result.err)] == [False, True, True, True, False]
