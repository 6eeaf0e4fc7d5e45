import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from mamba2_npu.hf.loading import byte_tokenizer
from mamba2_npu.hf.tokenizers.streaming import Detokenizer


def byte_fallback():
    tokenizer = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.parametrize("make", [byte_tokenizer, byte_fallback])
@pytest.mark.parametrize("text", ["日本語の😀😀😀é!", "café \ufffd ok"])
def test_the_answer_has_every_character_that_the_prompt_did_not_finish(make, text):
    tokenizer, data = make(), text.encode()
    ids = tokenizer.encode(text, add_special_tokens=False)
    for cut in range(len(ids)):
        stream = Detokenizer(tokenizer, ids[:cut])
        answer = "".join(map(stream.add, ids[cut:])) + stream.flush()
        expected = text[len(data[:cut].decode(errors="ignore")) :]
        # A replacement character that is cut in two looks the same before and after it is whole.
        assert answer == expected or (data[cut] in b"\xbf\xbd" and answer == expected[1:]), cut


@pytest.mark.parametrize(
    ("answer", "expected"), [("本".encode()[1:] + b"!", "日本!"), (b"!", "日\ufffd!"), (b"", "日\ufffd")]
)
def test_an_echo_shows_the_character_that_its_prompt_left_open_once(server, answer, expected):
    by_byte = dict(zip("日本!".encode(), server.tokenizer.encode("日本!"), strict=True))
    prompt, server.script = ([by_byte[byte] for byte in part] for part in ("日本".encode()[:4], answer))
    fields = {"echo": True, "max_tokens": len(answer), "logprobs": 0}
    assert server.complete(prompt, **fields).choices[0].text == expected
    assert "".join(chunk.choices[0].text for chunk in server.complete(prompt, stream=True, **fields)) == expected
