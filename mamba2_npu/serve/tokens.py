"""/tokenize and /detokenize, with vLLM's fields."""

# ruff: noqa: RUF012  (it cannot see that these are pydantic models, which copy their defaults)

from typing import Annotated

from pydantic import Field

from .completion import Json
from .errors import ApiError
from .fields import MAX_MESSAGES, CallerFields, ChatFields
from .prompt import chat_prompt
from .service import Service

_MOST_CONTEXTS = 8  # the most tokens to turn into text, in lengths of the context


class TokenizeFields(ChatFields):
    """A `prompt`, or the body of a chat request, which gives the very tokens that the chat would."""

    neutral = {key: value for key, value in ChatFields.neutral.items() if key != "add_special_tokens"}
    messages: Annotated[list[Json], Field(max_length=MAX_MESSAGES, fail_fast=True)] = []
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeFields(CallerFields):
    tokens: Annotated[list[int], Field(fail_fast=True)]


def tokenize(service: Service, fields: TokenizeFields) -> Json:
    if (fields.prompt is None) != bool(fields.messages):
        raise ApiError(400, "expected either prompt or messages", "prompt")
    if fields.prompt is not None:
        service.check_length(fields.prompt, "prompt")
        adds = fields.add_special_tokens is not False
        ids = service.tokenizer.encode(fields.prompt, add_special_tokens=adds, verbose=False)
    elif fields.add_special_tokens:
        raise ApiError(400, "add_special_tokens is for a prompt; a chat template adds its own", "add_special_tokens")
    else:
        ids = chat_prompt(service, fields).ids
    names = service.tokenizer.convert_ids_to_tokens(ids) if fields.return_token_strs else None
    return {"count": len(ids), "max_model_len": service.max_length, "tokens": ids, "token_strs": names}


def detokenize(service: Service, fields: DetokenizeFields) -> Json:
    if len(fields.tokens) > (most := _MOST_CONTEXTS * service.max_length):
        raise ApiError(400, f"there are {len(fields.tokens):,} tokens; the limit is {most:,}", "tokens")
    return {"prompt": service.tokenizer.decode(service.checked_ids(fields.tokens), clean_up_tokenization_spaces=False)}
