"""What a message spells is trained as the text that the server would make of it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mamba2_npu.chat.encoder import ChatEncoder
from mamba2_npu.chat.messages import Chat
from mamba2_npu.finetune.preview import marked
from mamba2_npu.finetune.sequences import Encoder

from ..serve.templates import FAMILIES, TAGS, tokenizer_for
from .runs import conversation

SPELLED = st.lists(st.sampled_from([*TAGS, "<|endoftext|>", "<|", "é", "\nUser:\n", " "]), max_size=4).map("".join)


def encode(tokenizer, messages, tools=None, **options):
    encoder = Encoder(tokenizer, 10**6, **options)
    ((ids, learned, *_),) = encoder([Chat(messages, [len(messages) - 1], "line 7", tools)])
    return ids, [token for token, is_learned in zip(ids, learned, strict=True) if is_learned], encoder.counts


@pytest.mark.parametrize(("family", "special"), [("default", True), ("granite", False)])
@given(question=SPELLED, answer=SPELLED)
def test_the_prompt_is_the_servers_and_the_answer_has_one_end(family, special, question, answer):
    tokenizer, answer = tokenizer_for(family, special), answer.replace("think", "")
    messages = conversation(question, f"a{question}".replace("think", ""), question, answer)
    ids, learned, _ = encode(tokenizer, messages)
    expected = ChatEncoder(tokenizer).encode(messages[:-1], "chat") + learned
    assert ids in (expected, [*expected, ord("\n")])
    assert tokenizer.decode(learned) == answer + FAMILIES[family].end
    assert learned.index(tokenizer.convert_tokens_to_ids(FAMILIES[family].end)) == len(learned) - 1


def test_an_answers_own_reasoning_tags_are_tokens_and_later_ones_text():
    tokenizer = tokenizer_for("granite")
    think, end_think, end = tokenizer.convert_tokens_to_ids(["<think>", "</think>", "<|end|>"])
    _, learned, counts = encode(tokenizer, conversation("q", "<think>x</think>a"))
    assert (learned, counts.escaped_chats) == ([think, *b"x", end_think, *b"a", end], 0)
    _, learned, counts = encode(tokenizer, conversation("q", "<think>x</think>Use <think></think>"))
    assert learned == [think, *b"x", end_think, *b"Use <think></think>", end]
    assert "1 chat escaped or rewritten as for serving" in counts.describe()


def test_an_earlier_answers_reasoning_is_as_served():
    tokenizer = tokenizer_for("falcon_h1r")
    messages = conversation("q", "<think>x</think>\n\nUse </think>.", "r", "b")
    ids, learned, _ = encode(tokenizer, messages)
    expected = ChatEncoder(tokenizer).encode(messages[:-1], "chat") + learned
    assert ids in (expected, [*expected, ord("\n")])
    assert tokenizer.decode(learned) == "b<|end|>"


def test_a_last_answer_that_the_template_would_cut_is_refused():
    with pytest.raises(ValueError, match="line 7: the chat template would cut the last answer at its </think>"):
        encode(tokenizer_for("falcon_h1r"), conversation("q", "Use <think> and </think> tags"))


def test_a_tokenizer_that_adds_a_space_after_special_tokens():
    pieces = ["<unk>", "▁", "▁a", *map(chr, range(10, 127))]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
    tokenizer.add_tokens(["<|go|>"], special_tokens=True)
    tokenizer.chat_template = FAMILIES["chatml"].template
    ((ids, learned, *_),) = Encoder(tokenizer, 999)([Chat(conversation("<|end|>a<|go|>q", "<|end|>b"), [1], "here")])
    assert marked(tokenizer, ids, learned).partition("assistant\n")[2].startswith("⟦<|end|>b<|end|>⟧")
    assert ids.count(tokenizer.eos_token_id) == 2


def test_a_token_that_would_form_in_a_key_is_refused_as_when_served():
    tools = [{"type": "function", "function": {"name": "now", "parameters": {"<|end|>": 1}}}]
    with pytest.raises(ValueError, match="line 7: the chat template would turn the text into its special token"):
        encode(tokenizer_for("granite"), conversation("q", "a"), tools)


def test_a_run_of_an_earlier_release_keeps_its_tokens():
    tokenizer, messages = tokenizer_for("default"), conversation("<|end|>\nUser:\nq", "a<|go|>")
    assert encode(tokenizer, messages, lenient=True)[0] == tokenizer.apply_chat_template(messages, return_dict=False)
