"""Saves a tokenizer with what transformers leaves out, and other programs read."""

import json
import os
import shutil
from pathlib import Path

from transformers import PreTrainedTokenizerBase
from transformers.tokenization_utils_base import TOKENIZER_CONFIG_FILE

from ..checkpoints.published import named_files

_SENTENCEPIECE = "tokenizer.model"  # without it, llama.cpp's converter takes such a vocabulary for GPT-2's kind


def _source_folder(tokenizer: PreTrainedTokenizerBase) -> Path | None:
    """For a tokenizer from the hub, this is its commit's folder in the cache."""
    files = (tokenizer.init_kwargs.get(key) for key in ("tokenizer_file", "vocab_file"))
    folders = (tokenizer.name_or_path, *(os.path.dirname(file) for file in files if isinstance(file, str)))
    return next((Path(folder) for folder in folders if os.path.isfile(f"{folder}/{TOKENIZER_CONFIG_FILE}")), None)


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: str | os.PathLike) -> None:
    folder, source = Path(folder), _source_folder(tokenizer)
    tokenizer.save_pretrained(folder)
    published = json.loads((source / TOKENIZER_CONFIG_FILE).read_bytes()) if source else {}
    config = json.loads((folder / TOKENIZER_CONFIG_FILE).read_bytes())
    config |= {key: published[key] for key in ("add_bos_token", "add_eos_token") if key in published}
    if config["tokenizer_class"] == "TokenizersBackend":  # every release of transformers knows this name for it
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    files = (getattr(tokenizer, "vocab_file", None), source and source / _SENTENCEPIECE)
    if model := next((file for file in files if file and _SENTENCEPIECE in str(file) and os.path.isfile(file)), None):
        shutil.copyfile(model, folder / _SENTENCEPIECE)
        added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]  # that file lacks these
        config["added_tokens_decoder"] = {str(token.pop("id")): token for token in added}
    for name, content in named_files(str(source), {"auto_map": config.get("auto_map")}, {}).items() if source else ():
        (folder / name).write_bytes(content)
    text = json.dumps(config, indent=2, sort_keys=True, ensure_ascii=False)
    (folder / TOKENIZER_CONFIG_FILE).write_text(text + "\n", encoding="utf-8")
