"""Finding a checkpoint's tokenizer, and turning prompts into token ids."""

import json
import os
from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..checkpoints.adapters import Adapter
from ..checkpoints.gguf.container import read_contents
from ..checkpoints.hub import hub_options
from ..checkpoints.sources import checked_source, first_file, gguf_files, pinned, read_config
from .pieces import pieces_tokenizer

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
_MISTRAL_CHAT = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'user' %}[INST]{{ message.content }}[/INST]"
    "{% elif message.role == 'assistant' %}{{ message.content }}{{ eos_token }}"
    "{% else %}{{ raise_exception('expected only user and assistant messages') }}{% endif %}{% endfor %}"
)


class NoTokenizer(ValueError):
    """A checkpoint ships none."""


def byte_tokenizer() -> PreTrainedTokenizerBase:
    """Ids 0 to 255 are the bytes of UTF-8 text; 256 ends a text and pads."""
    backend = Tokenizer(models.BPE({symbol: byte for byte, symbol in bytes_to_unicode().items()}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=END_OF_TEXT, eos_token=END_OF_TEXT, pad_token=END_OF_TEXT
    )


def turn_off_word_cache(tokenizer: Any) -> None:
    """BPE keeps thousands of the words that it has split, and without a pre-tokenizer's splits a whole text is one."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None and isinstance(backend.model, models.BPE):
        stored = json.loads(backend.to_str())["model"]
        options = {key: value for key, value in stored.items() if key != "type" and value is not None}
        options["merges"] = list(map(tuple, stored["merges"]))
        backend.model = models.BPE(**options, cache_capacity=0)


def _sentencepiece_tokenizer(path: str) -> PreTrainedTokenizerBase:
    """Mistral's."""
    import sentencepiece

    source = sentencepiece.SentencePieceProcessor(model_file=path)
    vocab = {source.id_to_piece(token): token for token in range(len(source))}
    special = [piece for piece, token in vocab.items() if source.is_control(token) or source.is_unknown(token)]
    backend = pieces_tokenizer(vocab, [source.get_score(token) for token in range(len(source))], special)
    backend.add_special_tokens(special)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", source.bos_id())])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    tokenizer.vocab_file = path
    if "[INST]" in tokenizer.get_added_vocab():
        tokenizer.chat_template = _MISTRAL_CHAT
    return tokenizer


def load_tokenizer(
    name_or_path: str | os.PathLike, *, revision: str | None = None, base: str | os.PathLike | None = None
) -> PreTrainedTokenizerBase:
    """The tokenizer that a checkpoint or adapter ships, or else the one it was trained with. "bytes" needs no files.

    base: as in `load_model`.
    """
    if name_or_path == "bytes":
        return byte_tokenizer()
    source = checked_source(name_or_path)
    revision = pinned(source, {"revision": revision})
    if first_file(source, _SHIPPED, {"revision": revision}):
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False, **hub_options({"revision": revision}))
    if path := first_file(source, _SENTENCEPIECE, {"revision": revision}):
        return _sentencepiece_tokenizer(path)
    if parts := gguf_files(source, {"revision": revision}):
        if (metadata := read_contents(parts[0]).metadata).get("tokenizer.ggml.model", "none") == "none":
            raise NoTokenizer(f"{source} ships no tokenizer; name one")
        from .gguf import gguf_tokenizer  # it imports the gguf package

        return gguf_tokenizer(metadata)
    if (adapter := Adapter.at(source, {"revision": revision}, base)) is not None:
        base_source, base_revision = adapter.base()
        return load_tokenizer(base_source, revision=base_revision)
    vocab_size = read_config(source, revision=revision)[0].get("vocab_size")
    if vocab_size not in _STATE_SPACES_VOCABULARY:
        first_file(source, _SHIPPED, {"revision": revision}, required=True)  # only the hub may know that it has none
        raise NoTokenizer(
            f"{source} ships no tokenizer, and its vocabulary of {vocab_size} is not that of {STATE_SPACES_TOKENIZER}, "
            "which state-spaces' models use; name a tokenizer"
        )
    try:
        options = hub_options({"revision": pinned(STATE_SPACES_TOKENIZER, {})})
        return AutoTokenizer.from_pretrained(STATE_SPACES_TOKENIZER, **options)
    except OSError as error:
        raise OSError(f"{source} needs the tokenizer {STATE_SPACES_TOKENIZER}, which did not load: {error}") from error


def encode_prompt(tokenizer: Any, text: str) -> list[int]:
    """A prompt's token ids. An empty one starts a new text."""
    return tokenizer.encode(text, verbose=False) or [start_token_id(tokenizer)]


def start_token_id(tokenizer: Any) -> int:
    """The token that comes before a text's first."""
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if start is None:
        raise ValueError("the tokenizer has neither a bos nor an eos token to start a text with")
    return start


def stop_token_ids(model: PreTrainedModel, tokenizer: Any, end_tokens: Iterable[int] = ()) -> list[int]:
    """The tokens that end a generation: the model's, the tokenizer's and a chat template's `end_tokens`."""
    stops = model.generation_config.eos_token_id
    stops = [*(stops if isinstance(stops, (list, tuple)) else [stops]), tokenizer.eos_token_id, *end_tokens]
    return sorted({token for token in stops if token is not None and token < model.config.vocab_size})


def stop_strings(generation_config: Any, given: list[str] | None) -> list[str]:
    """The texts that end a generation: those given, or else the model's."""
    strings = (generation_config.stop_strings or []) if given is None else given
    return [strings] if isinstance(strings, str) else list(strings)
