"""Chooses a run's tokenizer and chat template, and makes the model stop where the template ends an answer."""

from typing import Any

from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..chat.template import ChatTemplate, read_template
from ..chat.thinking import with_thinking
from ..hf.loading import load_tokenizer
from .recipe import Recipe


def _own_tokenizer(recipe: Recipe) -> PreTrainedTokenizerBase | None:
    try:
        return load_tokenizer(recipe.model, revision=recipe.revision) if recipe.model else None
    except ValueError:  # the model ships none
        if recipe.tokenizer is None:
            raise
        return None


def _borrow_template(tokenizer: PreTrainedTokenizerBase, source: str) -> None:
    """Take the template, and add the special tokens that it writes."""
    tokenizer.chat_template, special = read_template(source)
    tokenizer.add_tokens(sorted(special - tokenizer.get_added_vocab().keys()), special_tokens=True)
    if (ending := ChatTemplate(tokenizer).endings[0]).strip() and ending not in tokenizer.get_added_vocab():
        tokenizer.add_tokens([ending], special_tokens=True)


def build_tokenizer(recipe: Recipe) -> tuple[PreTrainedTokenizerBase, list[int]]:
    """The tokenizer, and the ids of the tokens that it adds to the model's own."""
    own = _own_tokenizer(recipe)
    tokenizer: Any = own if recipe.tokenizer is None else load_tokenizer(recipe.tokenizer)
    known, vocabulary = (tokenizer if own is None else own).get_vocab(), tokenizer.get_vocab()
    if moved := [token for token in known if vocabulary.get(token) != known[token]]:
        raise ValueError(
            f"the tokenizer {recipe.tokenizer} has another vocabulary than {recipe.model}: {len(moved):,} of the"
            f" model's {len(known):,} tokens are missing or have other ids. To borrow its chat template, give"
            f" --chat-template {recipe.tokenizer}"
        )
    if recipe.chat_template is not None:
        _borrow_template(tokenizer, recipe.chat_template)
    return tokenizer, sorted(set(tokenizer.get_vocab().values()) - set(known.values()))


def set_default_thinking(tokenizer: Any, thinking: bool) -> None:
    template = tokenizer.chat_template
    if isinstance(template, dict):
        tokenizer.chat_template = {name: with_thinking(source, thinking) for name, source in template.items()}
    else:
        tokenizer.chat_template = with_thinking(template, thinking)


def end_of_turn(tokenizer: PreTrainedTokenizerBase) -> int:
    """The token with which the chat template ends an answer."""
    ending, added = ChatTemplate(tokenizer).endings[0], tokenizer.get_added_vocab()
    if ending not in added:
        or_add = ", or the model's name to add that token" if ending.strip() else ""
        raise ValueError(
            f"the chat template ends an answer with {ending!r}, which is not a special token, so the model would not"
            f" stop; give --chat-template default{or_add}"
        )
    return added[ending]


def stop_at(model: PreTrainedModel | PeftModel, token: int) -> None:
    stops = model.generation_config.eos_token_id
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    if token not in stops:
        model.generation_config.eos_token_id = [*stops, token]
