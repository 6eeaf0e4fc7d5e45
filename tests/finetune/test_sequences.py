import datasets
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from mamba2_npu.chat.messages import Chat
from mamba2_npu.finetune import sequences as sequences_module
from mamba2_npu.finetune.files import DataError
from mamba2_npu.finetune.packing import BatchRows, collate
from mamba2_npu.finetune.rows import Completion, Empty, Text, text_blocks
from mamba2_npu.finetune.sequences import Counts, Encoder, write_sequences
from mamba2_npu.hf.loading import byte_tokenizer

from .runs import WORDS, conversation, sentences

BYTES = byte_tokenizer()
EOS = 256
CHATML = (
    "{{ bos_token }}{% for m in messages %}{{ '<im>' + m.role + '\\n' + m.content + '</s>\\n' }}{% endfor %}"
    "{{ '<im>assistant\\n' if add_generation_prompt }}"
)
MARKED = (
    "{% for m in messages %}{{ m.role + ':\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content + '</s>' }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt }}"
)


@pytest.fixture
def subwords():
    """A tokenizer that merges bytes and starts every text with a token of its own."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>", "<im>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(sentences(50), trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def whole_and_learned(tokenizer, row):
    ((ids, learned, *_),) = Encoder(tokenizer, 1000)([row])
    return tokenizer.decode(ids), tokenizer.decode(np.array(ids)[learned])


def stored(folder, rows, max_length=32):
    write_sequences(Encoder(BYTES, max_length)(rows), folder / "data.arrow")
    return datasets.Dataset.from_file(str(folder / "data.arrow"))


@given(st.lists(st.text("abé", min_size=1, max_size=30), min_size=1, max_size=4), st.integers(2, 20))
def test_every_token_of_a_long_text_is_predicted_once(blocks, max_length):
    encoder = Encoder(BYTES, max_length)
    rows = [*(Text(block, ends=False) for block in blocks), Text("")]
    sequences = [ids for ids, *_ in encoder(rows)]
    expected = [*"".join(blocks).encode(), EOS]
    assert [sequences[0][0], *(token for sequence in sequences for token in sequence[1:])] == expected
    assert all(len(sequence) == max_length for sequence in sequences[:-1])
    assert 2 <= len(sequences[-1]) <= max_length
    assert encoder.counts == Counts(documents=1, tokens=len(expected))


def test_only_the_completion_and_its_end_are_learned(subwords):
    assert whole_and_learned(subwords, Completion("state", " space")) == ("<s>state space</s>", " space</s>")
    assert whole_and_learned(subwords, Text("state</s>"))[0] == "<s>state</s>"


@pytest.mark.parametrize(
    ("template", "both", "last"),
    [
        (None, "scan é</s>gate</s>", "gate</s>"),
        (CHATML, "scan é</s>gate</s>", "gate</s>"),
        (MARKED, "scan é</s>gate</s>", "gate</s>"),
    ],
    ids=["default", "chatml", "marked"],
)
def test_only_the_answers_of_a_chat_are_learned(subwords, template, both, last):
    subwords.chat_template = template
    messages = conversation("scan é", "scan é", "token", "gate")
    whole, learned = whole_and_learned(subwords, Chat(messages, [1, 3], "here"))
    assert learned == both
    assert template is None or whole == subwords.apply_chat_template(messages, tokenize=False)
    assert whole_and_learned(subwords, Chat(messages, [3], "here"))[1] == last


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('no') }}", "refuses these messages: no"),
        ("{{ messages[-1].content }}", "cannot render the content of message 1"),
    ],
)
def test_a_template_that_cannot_be_used_names_the_row(subwords, template, message):
    subwords.chat_template = template
    with pytest.raises(DataError, match=f"a.jsonl, line 7: the chat template {message}"):
        whole_and_learned(subwords, Chat(conversation("q", "a"), [1], "a.jsonl, line 7"))


def test_whatever_is_dropped_is_counted():
    encoder = Encoder(BYTES, 8)
    rows = [Completion("ab", "cd"), Completion("abcd", "efghij"), Completion("abcdefgh", "i"), Text(" ")]
    kept = [len(ids) for ids, *_ in encoder(rows)]
    assert kept == [5, 8]
    assert encoder.counts.describe() == (
        "3 documents, 26 tokens, 13 dropped (past max_length: 1 document cut short, 1 left with no answer);"
        " 1 empty document skipped"
    )


def test_rows_with_nothing_to_learn_are_counted_and_the_first_named():
    encoder = Encoder(BYTES, 8)
    assert not list(encoder(Empty(f"line {n}") for n in range(1, 11)))
    named = "; ".join(f"line {n}" for n in range(1, 9))
    assert encoder.counts.describe().endswith(f"10 empty documents skipped (nothing to learn in {named} and 2 more)")


def test_tokens_stay_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(sequences_module, "TOKENS_PER_WRITE", 2000)
    monkeypatch.setattr(sequences_module, "CHARACTERS_PER_BATCH", 1000)
    path, written = tmp_path / "data.arrow", []

    def rows():
        for _ in range(100):
            yield Text("a" * 1999)
            written.append(path.stat().st_size)

    before = pa.total_allocated_bytes()
    data = BatchRows(stored(tmp_path, rows(), 2000), np.arange(100), pack_to=2000, rows_per_step=1, seed=0)
    assert written == sorted(set(written))
    assert pa.total_allocated_bytes() - before < path.stat().st_size / 20
    assert data.tokens == 200_000


@pytest.mark.parametrize("pack_to", [None, 32])
def test_an_epoch_holds_every_sequence_once(tmp_path, pack_to):
    sequences = stored(tmp_path, map(Text, sentences(1100)))
    rows = BatchRows(sequences, np.arange(len(sequences)), pack_to=pack_to, rows_per_step=7, seed=0)
    first = [[tuple(sequence["input_ids"]) for sequence in row] for row in rows]
    assert len(first) == 7 * rows.steps
    assert sorted(ids for row in first for ids in row) == sorted(map(tuple, sequences["input_ids"]))
    filled = [sum(map(len, row)) for row in first if row]
    assert max(filled) == 32
    assert np.mean(filled) > 0.95 * 32 if pack_to else len(filled) == len(sequences)
    rows.shuffle(epoch=1)
    assert [[tuple(sequence["input_ids"]) for sequence in rows[i]] for i in range(20)] != first[:20]


def test_a_batch_marks_its_documents_and_its_padding(tmp_path):
    a, b, c = stored(tmp_path, [Text("a"), Completion("bc", "d"), Text("ef")])
    batch = {name: value.tolist() for name, value in collate([[a, b], [], [c]]).items()}
    assert batch == {
        "input_ids": [[97, EOS, 98, 99, 100, EOS], [101, 102, EOS, 0, 0, 0]],
        "labels": [[-100, EOS, -100, -100, 100, EOS], [-100, 102, EOS, -100, -100, -100]],
        "position_ids": [[0, 1, 0, 1, 2, 3], [0, 1, 2, 0, 1, 2]],
        "seq_idx": [[0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 1, 1]],
    }


def test_a_tokenizer_that_starts_each_text_with_a_space_adds_none_inside_a_row():
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("_"), normalizers.Replace(" ", "_")])
    backend.train_from_iterator(WORDS, trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    ((ids, learned, *_),) = Encoder(tokenizer, 100)([Completion("state", " space")])
    assert (tokenizer.convert_ids_to_tokens(ids), learned) == (["_state", "_space", "</s>"], [False, True, True])
    text = "state space " * 6000
    ((ids, *_),) = Encoder(tokenizer, 10**6)(text_blocks([text[:70001], text[70001:]]))
    assert ids[:-1] == tokenizer.encode(text)
