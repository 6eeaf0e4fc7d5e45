"""Changes to a chat that a client may send, but of which its template would drop a part."""

import re
from itertools import takewhile

from ..utils.errors import DataError
from .messages import Message
from .template import QUESTION, ChatTemplate

_SYSTEM = ("system", "developer")
# Clients may leave an answer's reasoning at its start. The opening tag is missing if it was in the prompt.
_REASONING = re.compile(r"\s*<think>(?:.*?</think>)?|(?:(?!<think>).)*?</think>|", re.DOTALL)
_TAG_END = re.compile("(</?think)>")


def _shows(template: ChatTemplate, chat: list[Message]) -> bool:
    try:
        text = template.render(chat, "a plain chat")
    except DataError:
        return False
    return "First" in text and "Second" in text


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """Agents often open a chat with several, and add more as it goes on."""
    texts = [each["content"] for each in takewhile(lambda each: each["role"] in _SYSTEM, messages)]
    later = [each | {"role": "user"} if each["role"] in _SYSTEM else each for each in messages[len(texts) :]]
    return [messages[0] | {"content": "\n\n".join(texts)}, *later] if texts else later


def reasoning_length(answer: Message) -> int:
    """How much of the answer's content is its reasoning, with the tags."""
    found = None if "reasoning_content" in answer else _REASONING.match(answer["content"])
    return found.end() if found else 0


def _with_mentions_escaped(answer: Message) -> Message:
    """Puts a backslash in the reasoning tags that the answer only speaks of."""
    text, start = answer["content"], reasoning_length(answer)
    return answer | {"content": text[:start] + _TAG_END.sub(r"\1\\>", text[start:])}


class Rewrites:
    """Makes only those that `template` needs."""

    def __init__(self, template: ChatTemplate) -> None:
        systems = [{"role": "system", "content": text} for text in ("First", "Second")]
        answer = {"role": "assistant", "content": "<think>Thought</think>First</think>Second"}
        self._has_one_system_message = not _shows(template, [*systems, QUESTION])
        self._cuts_at_tags = not _shows(template, [QUESTION, answer, QUESTION])

    def __call__(self, messages: list[Message]) -> list[Message]:
        if self._cuts_at_tags:
            messages = [_with_mentions_escaped(each) if each["role"] == "assistant" else each for each in messages]
        return _with_one_system_message(messages) if self._has_one_system_message else messages
