"""Finding a checkpoint's tokenizer, and turning prompts into token ids."""

import os
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from .config import read_config
from .sources import adapter_base, checked_source, first_file

END_OF_TEXT = "<|endoftext|>"
STATE_SPACES_TOKENIZER = "EleutherAI/gpt-neox-20b"
_STATE_SPACES_VOCABULARY = range(50277, 50305)  # its tokens, and those padded up to a multiple of 128
_SHIPPED = ("tokenizer_config.json", "tokenizer.json", "vocab.json")
_SENTENCEPIECE = (
    "tokenizer.model.v3",
    "tokenizer.model.v7",
    "tokenizer.model.v2",
    "tokenizer.model.v1",
    "tokenizer.model",
)


def byte_tokenizer() -> PreTrainedTokenizerBase:
    """Ids 0 to 255 are the bytes of UTF-8 text; 256 ends a text and pads."""
    backend = Tokenizer(models.BPE({symbol: byte for byte, symbol in bytes_to_unicode().items()}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=END_OF_TEXT, eos_token=END_OF_TEXT, pad_token=END_OF_TEXT
    )


def _sentencepiece_tokenizer(path: str) -> PreTrainedTokenizerBase:
    options = LlamaTokenizer.convert_to_native_format(vocab_file=path, add_bos_token=True, legacy=False)
    return LlamaTokenizer(**options)


def load_tokenizer(name_or_path: str | os.PathLike, *, revision: str | None = None) -> PreTrainedTokenizerBase:
    """The tokenizer that a checkpoint or adapter ships, or else the one it was trained with. "bytes" needs no files."""
    if name_or_path == "bytes":
        return byte_tokenizer()
    source = checked_source(name_or_path)
    if first_file(source, _SHIPPED, revision):
        return AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)
    if path := first_file(source, _SENTENCEPIECE, revision):
        return _sentencepiece_tokenizer(path)
    if base := adapter_base(source, revision):
        return load_tokenizer(base)
    vocab_size = read_config(source, revision=revision)[0].get("vocab_size")
    if vocab_size not in _STATE_SPACES_VOCABULARY:
        raise ValueError(
            f"{source} ships no tokenizer, and its vocabulary of {vocab_size} is not that of {STATE_SPACES_TOKENIZER}, "
            "which state-spaces' models use; name a tokenizer"
        )
    try:
        return AutoTokenizer.from_pretrained(STATE_SPACES_TOKENIZER)
    except OSError as error:
        raise OSError(f"{source} needs the tokenizer {STATE_SPACES_TOKENIZER}, which did not load: {error}") from error


def encode_prompt(tokenizer: Any, text: str, chat: bool = False) -> list[int]:
    """A prompt's token ids; with `chat`, as a user's message in the chat template. An empty one starts a new text."""
    if chat:
        if not tokenizer.chat_template:
            raise ValueError("the tokenizer has no chat template; leave out --chat, or name a tokenizer that has one")
        message = [{"role": "user", "content": text}]
        return tokenizer.apply_chat_template(message, add_generation_prompt=True, return_dict=False)
    return tokenizer.encode(text, verbose=False) or [start_token_id(tokenizer)]


def start_token_id(tokenizer: Any) -> int:
    """The token that comes before a text's first."""
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if start is None:
        raise ValueError("the tokenizer has neither a bos nor an eos token to start a text with")
    return start


def stop_token_ids(model: Any, tokenizer: Any) -> list[int]:
    """The tokens that end a generation: the model's and the tokenizer's."""
    stops = model.generation_config.eos_token_id
    stops = [*stops, tokenizer.eos_token_id] if isinstance(stops, (list, tuple)) else [stops, tokenizer.eos_token_id]
    return sorted({token for token in stops if token is not None})
