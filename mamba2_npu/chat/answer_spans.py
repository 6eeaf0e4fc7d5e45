"""Renders a chat, and finds its answers in the text.

Templates rewrite earlier turns, so a chat's text need not start with the text of its first turns. The chat is instead
rendered a second time with a mark at the end of each field. The marks show where each field went, or that it was lost.
"""

import re
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from ..utils.errors import DataError
from .encoder import END_THINK, THINK
from .marks import Field, describe, mark_chat, marked_fields, share_marks, unmarked
from .messages import Chat, Message
from .template import ADVICE, QUESTION, ChatTemplate
from .thinking import with_thinking

_CHECKED_KEYS = {"role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name"}
_SYSTEM_ADVICE = "move the system prompt into the first question"


class Answer(NamedTuple):
    """The offsets [start, stop) in the text, which include the end token."""

    start: int
    stop: int
    has_reasoning: bool
    thinking_off: bool  # the template was told not to open any reasoning
    is_prompted: bool  # the text before it is the whole generation prompt


class Rendered(NamedTuple):
    text: str
    answers: list[Answer]
    lost_reasoning: int  # the earlier turns whose reasoning the template leaves out
    unused: set[str]  # the keys of messages that the template does not read
    chat: Chat  # what was rendered,
    source: str  # and with which template


def _shared_length(prompt: str, text: str) -> int:
    """How much of the prompt the text starts with, in whole words and tags: "<b>" shares nothing with "<think>"."""
    if text.startswith(prompt):
        return len(prompt)
    same = next((i for i, (x, y) in enumerate(zip(prompt, text, strict=False)) if x != y), len(text))
    return max(prompt.rfind(edge, 0, same) for edge in " \n>]") + 1


class AnswerFinder(ChatTemplate):
    def __init__(self, tokenizer: PreTrainedTokenizerBase, where: str) -> None:
        super().__init__(tokenizer, where)
        self._ending = re.compile("|".join(map(re.escape, self.endings)))
        thought = [QUESTION, {"role": "assistant", "content": f"{THINK}Thought{END_THINK}Answer"}]
        text = self.render(thought, where, chat_template=with_thinking(self.sources[0], True))
        self._opens_last_answer = re.search(rf"{THINK}\s*{THINK}Thought", text) is not None

    def _opened_once(self, chat: Chat) -> Chat:
        """Nemotron Nano 2's template opens the last answer's reasoning even if the answer does."""
        *earlier, last = chat.messages
        content = last["content"].lstrip()
        if not (self._opens_last_answer and last["role"] == "assistant" and content.startswith(THINK)):
            return chat
        thought, closed, answer = content.removeprefix(THINK).partition(END_THINK)
        content = answer if closed and not thought.strip() else thought + closed + answer
        return chat._replace(messages=[*earlier, last | {"content": content.lstrip()}])

    def __call__(self, chat: Chat) -> Rendered:
        chat = self._opened_once(chat)
        marked, tools = mark_chat(chat.messages, chat.tools)
        fields = [list(marked_fields(each)) for each in (*marked, tools)]
        last = chat.answers[-1]
        source = with_thinking(self.sources[bool(tools)], (last, "reasoning") in fields[last])
        text = self._text(chat, source)
        shared, copies = share_marks(chat.messages, marked)
        plain, places = unmarked(self.render(shared, chat.where, tools, chat_template=source), copies)
        lost = [field for each in fields for field in each if field not in places]
        self._check_lost(chat, lost)
        if plain != text:
            raise DataError(chat.where, f"the chat template rewrites messages, so it cannot show the answers; {ADVICE}")

        # Each message's last mark. One that has none is an empty system message.
        ends = [max((places[f] for f in each if f in places and f[1] != "name"), default=0) for each in fields[:-1]]
        answers = [self._answer(chat, marked, i, text, ends, (i, "reasoning") in places) for i in chat.answers]
        unused = self._unused_keys(chat, source, text) | ({"name"} & {what for _, what in lost})
        return Rendered(text, answers, sum(what == "reasoning" for _, what in lost), unused, chat, source)

    def _text(self, chat: Chat, source: str) -> str:
        try:
            return self.render(chat.messages, chat.where, chat.tools, chat_template=source)
        except DataError as error:
            if chat.messages[0]["role"] not in ("system", "developer"):
                raise
            self.render(chat.messages[1:], chat.where, chat.tools, chat_template=source)  # raises for another cause
            raise ValueError(f"{error}; {_SYSTEM_ADVICE}") from error

    def _check_lost(self, chat: Chat, lost: list[Field]) -> None:
        messages = chat.messages
        last_question = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)
        shows_reasoning = self.reasoning_key in self.sources[bool(chat.tools)]
        for index, what in lost:
            is_history = what == "reasoning" and index < last_question
            if what == "name" or (is_history and (shows_reasoning or "reasoning_content" not in messages[index])):
                continue
            is_system = what == "content" and messages[index]["role"] in ("system", "developer")
            advice = f"{_SYSTEM_ADVICE}, {ADVICE}" if is_system else ADVICE
            raise DataError(
                chat.where, f"the chat template cannot render {describe((index, what), messages)}; {advice}"
            )

    def _unused_keys(self, chat: Chat, source: str, text: str) -> set[str]:
        """The unknown keys of messages without which the text is the same."""

        def without(key: str) -> str:
            messages = [{name: message[name] for name in message if name != key} for message in chat.messages]
            return self.render(messages, chat.where, chat.tools, chat_template=source)

        keys = {key for message in chat.messages for key in message.keys() - _CHECKED_KEYS}
        return {key for key in keys if key not in source or without(key) == text}

    def _opening(self, chat: Chat, marked: list[Message], index: int, source: str) -> str:
        """The generation prompt from the end of the previous message, which the nearest messages are enough for."""
        first = index - 1
        while first and marked[first]["role"] not in ("user", "assistant"):
            first -= 1
        window = [QUESTION, *marked[first:index]] if marked[first]["role"] == "assistant" else marked[first:index]
        prompt, places = unmarked(self.render(window, chat.where, add_generation_prompt=True, chat_template=source))
        previous = [place for (owner, what), place in places.items() if owner == index - 1 and what != "name"]
        return prompt[max(previous, default=0) :]

    def _header(self, where: str, source: str) -> str:
        """What `add_generation_prompt` adds to a chat."""
        bare, prompt = (
            self.render([QUESTION], where, add_generation_prompt=add, chat_template=source) for add in (False, True)
        )
        return prompt[_shared_length(bare, prompt) :].lstrip()

    def _answer(
        self, chat: Chat, marked: list[Message], index: int, text: str, ends: list[int], has_reasoning: bool
    ) -> Answer:
        """An answer starts where the text leaves the generation prompt."""
        source, after = with_thinking(self.sources[bool(chat.tools)], has_reasoning), ends[index - 1]
        if marked[index - 1]["role"] == "assistant":  # asked for a prompt here, a template may continue that answer
            opening, closed = self._header(chat.where, source), self._ending.search(text, after, ends[index])
            after = closed.end() if closed else after
            after = ends[index] - len(text[after : ends[index]].lstrip()) if opening else after
        else:
            opening = self._opening(chat, marked, index, source)
        shared = _shared_length(opening, text[after : ends[index]])
        start, is_last = after + shared, index + 1 == len(ends)
        ending = self._ending.search(text, ends[index], len(text) if is_last else ends[index + 1] or len(text))
        is_ended = ending and (ending[0] or "tool_calls" not in marked[index])
        if after > ends[index] or not (is_ended or is_last):
            raise DataError(chat.where, f"the chat template does not show where message {index + 1} ends; {ADVICE}")
        stop = ending.end() if ending and is_ended else len(text)
        if opening[:shared].rstrip().endswith(THINK) and END_THINK not in text[start:stop]:
            raise DataError(
                chat.where,
                f"the chat template opens {THINK} for message {index + 1}, so its content must be reasoning, then"
                f" {END_THINK}, then the answer; or give --chat-template default",
            )
        return Answer(start, stop, has_reasoning, source != with_thinking(source, True), shared == len(opening))
