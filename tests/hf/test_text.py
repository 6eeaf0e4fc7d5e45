"""Finding tokenizers, and text that is read or written a piece at a time."""

import io
from pydoc_data.topics import topics

import pytest
import sentencepiece
import transformers
from sentencepiece import sentencepiece_model_pb2

from mamba2_npu.chat.encoder import ChatEncoder
from mamba2_npu.hf.loading import byte_tokenizer, load_tokenizer, model_config, pick_device
from mamba2_npu.hf.tokenizers import tokenizer as tokenizers
from mamba2_npu.hf.tokenizers.streaming import Detokenizer, token_stream

from .tiny import MISTRAL_SIZES, save_mistral, save_state_spaces, tiny_model

TEXT = "".join(topics.values())[:40_000]


@pytest.fixture(scope="module")
def mistral_folder(tmp_path_factory):
    folder, proto = tmp_path_factory.mktemp("mistral"), io.BytesIO()
    save_mistral(tiny_model(**MISTRAL_SIZES), folder)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_writer=proto,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        control_symbols=["[INST]", "[/INST]"],
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        minloglevel=2,
    )
    model = sentencepiece_model_pb2.ModelProto.FromString(proto.getvalue())
    for piece in model.pieces:  # as in Mistral's files, runs of spaces have early ids but merge last
        if set(piece.piece) == {"\u2581"}:
            piece.score = -1e9
    (folder / "tokenizer.model.v3").write_bytes(model.SerializeToString())
    return folder


@pytest.fixture(scope="module", params=["bytes", "byte-level BPE", "SentencePiece"])
def tokenizer(request, mistral_folder):
    if request.param == "byte-level BPE":
        return transformers.GPTNeoXTokenizer().train_new_from_iterator([TEXT], 600, show_progress=False)
    return load_tokenizer("bytes" if request.param == "bytes" else mistral_folder)


def test_the_byte_tokenizer_gives_utf_8():
    tokenizer, text = byte_tokenizer(), "".join(map(chr, range(300))) + " 日本語 , 😀 's\r\n"
    assert tokenizer.encode(text) == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text


@pytest.mark.parametrize("text", ["Hello  wörld 12\n\tdef f(): 😀", " leading", "    indented", TEXT[:3000]], ids=len)
def test_mistral_s_tokenizer_file_is_read_as_sentencepiece_reads_it(mistral_folder, text):
    reference = sentencepiece.SentencePieceProcessor(model_file=str(mistral_folder / "tokenizer.model.v3"))
    tokenizer = load_tokenizer(mistral_folder)
    assert tokenizer.encode(text) == reference.encode(text, add_bos=True)
    assert tokenizer.eos_token_id == reference.eos_id()


def test_mistral_s_chat_format_survives_saving(mistral_folder, tmp_path):
    reference = sentencepiece.SentencePieceProcessor(model_file=str(mistral_folder / "tokenizer.model.v3"))
    start, end = reference.piece_to_id(["[INST]", "[/INST]"])
    load_tokenizer(mistral_folder).save_pretrained(tmp_path)
    for folder in (mistral_folder, tmp_path):
        ids = ChatEncoder(load_tokenizer(folder)).encode([{"role": "user", "content": "Sort a list"}], "a chat")
        assert ids == [reference.bos_id(), start, *reference.encode("Sort a list"), end]


def test_a_state_spaces_checkpoint_gets_its_published_tokenizer(tmp_path, monkeypatch):
    byte_tokenizer().save_pretrained(tmp_path / "stand-in")
    assert tokenizers.STATE_SPACES_TOKENIZER == "EleutherAI/gpt-neox-20b"
    monkeypatch.setattr(tokenizers, "STATE_SPACES_TOKENIZER", str(tmp_path / "stand-in"))
    save_state_spaces(tiny_model(), tmp_path, vocab_size=50277)
    assert len(load_tokenizer(tmp_path)) == 257
    save_state_spaces(tiny_model(), tmp_path)
    with pytest.raises(ValueError, match="ships no tokenizer"):
        load_tokenizer(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    assert len(load_tokenizer(tmp_path)) == 257


@pytest.mark.parametrize("size", [700, 4099])
def test_text_in_pieces_gives_the_tokens_of_the_whole(tokenizer, size):
    text = TEXT[:9000] + "日本語😀é" * 600 + " " * 300 + "\n" * 50 + TEXT[9000:14000]
    pieces = (text[start : start + size] for start in range(0, len(text), size))
    assert list(token_stream(tokenizer, pieces)) == tokenizer.encode(text, add_special_tokens=False)


def test_a_run_longer_than_the_margin_loses_no_text(tokenizer):
    text = "a" + "-" * 5001 + " " * 5003 + "b"
    pieces = (text[start : start + 777] for start in range(0, len(text), 777))
    assert tokenizer.decode(list(token_stream(tokenizer, pieces))) == text


def test_streamed_pieces_are_whole_characters_and_keep_their_spaces(tokenizer):
    prompt, continuation = "日本語の The", " value of é, 日本語😀\n  is set"
    start, whole = tokenizer.encode(prompt), tokenizer.encode(prompt + continuation)
    text = Detokenizer(tokenizer, start)
    pieces = [piece for token in [*whole[len(start) :], tokenizer.eos_token_id] if (piece := text.add(token))]
    assert "".join(pieces) == continuation and len(pieces) > 10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pick_device("npu:99"), "device is 'npu:99'"),
        (lambda: pick_device("gpu"), "device is 'gpu'"),
        (lambda: model_config("mamba2-7b"), "one of codestral-7b, mamba2-1.3b"),
        (lambda: model_config({"hidden_size": 64, "n_layers": 2}), "unknown key 'n_layers'"),
        (lambda: model_config({"hidden_size": 48}), "head_dim is 64"),
    ],
)
def test_bad_choices_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
