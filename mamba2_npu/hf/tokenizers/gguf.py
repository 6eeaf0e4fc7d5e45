"""The tokenizer and chat template in a GGUF file's metadata.

transformers' reader splits Nemotron's text by another vocabulary's rule, and passes over a rule that it does not know.
"""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from .pieces import pieces_tokenizer

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGN, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ENDINGS, _SYMBOLS = "'s|'t|'re|'ve|'m|'ll|'d", r" ?[^\s\p{L}\p{N}]+"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_GPT4 = rf"(?i:{_ENDINGS})|{_SIGN}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_SIGN}{_UPPER}*{_LOWER}+|{_SIGN}{_UPPER}+{_LOWER}*|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
# Files only name the rule by which text is split before its bytes are merged.
_LIKE_LLAMA3, _LIKE_TEKKEN = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1"), ("tekken", "pixtral")
_LIKE_NEOX = ("mpt", "olmo")
_SPLITS = {
    **dict.fromkeys(("gpt-2", "granite-docling", *_LIKE_NEOX), (_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), (r"\p{N}", _GPT2)),
    **dict.fromkeys(("dbrx", *_LIKE_LLAMA3), (_GPT4,)),
    **dict.fromkeys(_LIKE_TEKKEN, (_TEKKEN,)),
    "qwen2": (_GPT4.replace("{1,3}", ""),),
}
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_ADVICE = "name the tokenizer of the model's float checkpoint (--tokenizer)"


def _byte_level(keys: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    if (rule := keys.get("ggml.pre")) not in _SPLITS:
        raise ValueError(f"the GGUF file splits text by the rule {rule!r}, which is not supported; {_ADVICE}")
    pairs = (merge.split(" ") for merge in keys.get("ggml.merges", ()))
    merges = [(left, right) for left, right in pairs if vocabulary.keys() >= {left, right, left + right}]
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=rule in (*_LIKE_LLAMA3, *_LIKE_TEKKEN)))
    if keys.get("ggml.normalizer.nfc", rule in (*_LIKE_NEOX, "qwen2")):
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[rule]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    return backend


def _chat_template(keys: Mapping[str, Any]) -> str | dict[str, str] | None:
    named = {name: keys[f"chat_template.{name}"] for name in keys.get("chat_templates", ())}
    default = keys.get("chat_template")
    return named | ({"default": default} if default else {}) if named else default


def gguf_tokenizer(metadata: Mapping[str, Any]) -> PreTrainedTokenizerBase:
    keys = {key.removeprefix("tokenizer."): value for key, value in metadata.items()}
    if (kind := keys.get("ggml.model")) not in ("gpt2", "llama"):
        raise ValueError(f"the GGUF file's tokenizer is {kind!r}; expected 'gpt2' or 'llama', or else {_ADVICE}")
    tokens = keys["ggml.tokens"]
    types = keys.get("ggml.token_type") or [TokenType.NORMAL] * len(tokens)
    size = 1 + max(index for index, each in enumerate(types) if each != TokenType.UNUSED)  # the rest pad the embeddings
    vocabulary = {token: index for index, token in enumerate(tokens[:size])}
    added = {
        token: AddedToken(token, special=each != TokenType.USER_DEFINED, normalized=False)
        for token, each in zip(tokens, types, strict=True)
        if each in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    }
    if kind == "gpt2":
        backend = _byte_level(keys, vocabulary)
    else:
        backend = pieces_tokenizer(vocabulary, keys["ggml.scores"], added, keys.get("ggml.add_space_prefix", True))
    backend.add_tokens(list(added.values()))

    ids = {name: keys.get(f"ggml.{key}_token_id") for name, key in _SPECIAL.items()}
    special = {name: tokens[index] for name, index in ids.items() if index is not None and index < size}
    starts = keys.get("ggml.add_bos_token", kind == "llama" or keys["ggml.pre"] in (*_LIKE_LLAMA3, *_LIKE_TEKKEN))
    first = ["bos_token"] if starts and "bos_token" in special else []
    last = ["eos_token"] if keys.get("ggml.add_eos_token") and "eos_token" in special else []
    marks = [{"id": name, "ids": [ids[name]], "tokens": [special[name]]} for name in first + last]
    backend.post_processor = processors.TemplateProcessing(
        single=[*first, "$A", *last], pair=[*first, "$A", *last, *first, "$B", *last], special_tokens=marks
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_chat_template(keys), **special)
