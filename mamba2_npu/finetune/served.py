"""Gives a training chat the tokens that the server gives it, so that what a message spells stays text."""

import copy
import re
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from ..chat.answer_spans import Rendered
from ..chat.encoder import END_THINK, THINK, ChatEncoder
from ..chat.messages import Chat, Message
from ..chat.rewrites import reasoning_length
from ..chat.template import ADVICE, DEFAULT_CHAT_TEMPLATE, QUESTION
from ..utils.errors import DataError

# Private-use characters for a tag's brackets. They hide it from the escaping, and the template first puts them back.
_OPEN, _CLOSE = "\U000ffff5", "\U000ffff6"
_UNHIDE = (
    "{% set shown = namespace(messages=[]) %}{% for message in messages %}"
    "{% set content = message.content.replace('" + _OPEN + "', '<').replace('" + _CLOSE + "', '>') %}"
    "{% set shown.messages = shown.messages + [dict(message, content=content)] %}"
    "{% endfor %}{% set messages = shown.messages %}"
)
_OUTER_TAGS = re.compile(rf"\A\s*{THINK}|{END_THINK}\Z")


def _with_reasoning_hidden(answer: Message) -> Message:
    """The model must learn to write the tags around its own reasoning as tokens."""
    text, length = answer["content"], reasoning_length(answer)
    reasoning = _OUTER_TAGS.sub(lambda tag: tag[0].replace("<", _OPEN).replace(">", _CLOSE), text[:length])
    return answer | {"content": reasoning + text[length:]}


class TrainingEncoder(ChatEncoder):
    """Escapes a finished chat as the server does, but for what the model itself is to write."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not tokenizer.chat_template:
            tokenizer = copy.copy(tokenizer)
            tokenizer.chat_template = DEFAULT_CHAT_TEMPLATE
        super().__init__(tokenizer)
        answer = {"role": "assistant", "content": f"First{THINK}Thought{END_THINK}Answer"}
        self._cuts_last_answer = "First" not in self.render([QUESTION, answer], "a plain chat")

    def rewritten(self, chat: Chat) -> Chat:
        """With the server's changes to the text. The model must not learn to write their backslashes."""
        messages = list(self._rewritten(chat.messages))
        answers = [index - (len(chat.messages) - len(messages)) for index in chat.answers]  # system messages may join
        if answers[-1] == len(messages) - 1:
            if (
                self._cuts_last_answer
                and END_THINK in chat.messages[-1]["content"][reasoning_length(chat.messages[-1]) :]
            ):
                raise DataError(
                    chat.where, f"the chat template would cut the last answer at its {END_THINK}; remove that, {ADVICE}"
                )
            messages[-1] = chat.messages[-1]
        messages = [each if i in answers else self._headers.escape_message(each) for i, each in enumerate(messages)]
        return chat._replace(messages=messages, answers=answers)

    def served_tokens(self, rendered: Rendered) -> list[int] | None:
        """None if the chat has nothing that could spell a control token, as most have."""
        chat = rendered.chat
        messages = [_with_reasoning_hidden(m) if i in chat.answers else m for i, m in enumerate(chat.messages)]
        values = [messages, chat.tools]
        if self._escape_control_tokens(values) == values and not self._control_text.search(str(values)):
            return None
        source = rendered.source if messages == chat.messages else _UNHIDE + rendered.source
        return self._tokenize(messages, chat.where, chat.tools, source, {}, "after")

    def carry_over(self, learned: Sequence[bool], plain: list[int], served: list[int], where: str) -> list[bool]:
        """Which `served` tokens are learned, given which of the `plain` ones are, of the same text unescaped.

        transformers gives no offsets for escaped text, so this pairs the shortest stretches that spell the same.
        """

        def spelling(ids: list[int]) -> str:  # a tokenizer adds or drops white space beside a special token
            return "".join(str(self.tokenizer.decode(ids)).replace("\ufffd", "").split())

        result: list[bool] = []
        start = 0
        while len(result) < len(served):
            first, stop, last = len(result), start + 1, len(result) + 1
            while plain[start:stop] != served[first:last]:
                ours, theirs = spelling(plain[start:stop]), spelling(served[first:last])
                if ours == theirs:
                    break
                if theirs.startswith(ours) and stop < len(plain):
                    stop += 1
                elif ours.startswith(theirs) and last < len(served):
                    last += 1
                else:
                    raise DataError(
                        where, f"the chat template acts on a special token that a message spells; remove it, {ADVICE}"
                    )
            result += [any(learned[start:stop])] * (last - first)
            start = stop
        return result
