"""Turns a chat into the prompt for its next answer. What the messages say stays text, whatever it looks like."""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from transformers import PreTrainedTokenizerBase

from ..utils.errors import DataError
from .headers import PlainHeaders
from .marks import MARK_START, describe, mark_chat, marked_fields, unmarked
from .messages import Message, Tool
from .rewrites import Rewrites
from .template import ADVICE, ChatTemplate, template_variables
from .thinking import with_thinking
from .tool_calls import call_format

THINK, END_THINK = "<think>", "</think>"
_PROMPT_TAIL = 16  # tokens, which is enough to spell a tag and the space after it
_CHAT_KEYS = {"role", "content", "name", "tool_calls", "type", "function", "arguments", "parameters", "properties"}
_BLANK = "\U000ffff2"  # a private-use character, which is in no token
_THINK_TAG = re.compile(f"({THINK}|{END_THINK})")
_QUOTE, _END_QUOTE = "\U000ffff3", "\U000ffff4"
_QUOTED_TAG = re.compile(_QUOTE + _THINK_TAG.pattern + _END_QUOTE)

Ending = Literal["prompt", "inside", "after"]


class ChatEncoder(ChatTemplate):
    """A chat template for generation.

    end_tokens: the ids with which it ends an answer.
    calls: how its model writes tool calls, if we can read them.
    has_reasoning: whether its model may start an answer with reasoning, between `THINK` and `END_THINK`.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not tokenizer.chat_template:
            raise ValueError(
                "the tokenizer has no chat template; give --chat-template a Jinja file, a model or 'default'"
            )
        super().__init__(tokenizer)
        added, source = tokenizer.get_added_vocab(), "".join(self.sources)
        self.end_tokens = {added[text] for text in self.endings if text in added}
        self.calls = call_format(self)
        self.has_reasoning = THINK in source or END_THINK in source
        self.special = {
            token.content: index for index, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        self._control = {
            index: text for text, index in added.items() if text in self.special or (text.strip() and text in source)
        }
        texts = sorted(self._control.values(), key=len, reverse=True)
        self._control_text = re.compile("|".join(map(re.escape, texts)) or "(?!)")
        self._brackets = {ord(edge): _BLANK for text in texts for edge in (text[0], text[-1]) if not edge.isalnum()}
        self._brackets |= dict.fromkeys(map(ord, (MARK_START, _QUOTE, _END_QUOTE)), _BLANK)
        self._tag_names = {text[1:-1].lstrip("/") for text in texts} - _CHAT_KEYS
        self._headers = PlainHeaders(self, self._control_text)
        self._rewritten = Rewrites(self)

    def encode(
        self,
        messages: list[Message],
        where: str,
        tools: list[Tool] | None = None,
        variables: Mapping[str, object] | None = None,
        reasoning: bool = True,
        ending: Ending = "prompt",
        check_length: Callable[[str], None] = lambda text: None,
    ) -> list[int]:
        """The messages and tools come from `read_messages` and `read_tools`.

        variables: the template's own, such as `enable_thinking`. One that it does not read is left out.
        reasoning: False turns thinking off, and leaves no reasoning open.
        ending: whether the tokens end with the "prompt" for a new answer, "inside" the last message or "after" it.
        check_length: is given the text before it is tokenized, to refuse one that would take too long.
        """
        if not messages:
            raise DataError(where, "there are no messages")
        source = self.sources[bool(tools)] if reasoning else with_thinking(self.sources[bool(tools)], False)
        variables = {**(variables or {}), **({} if reasoning else {"enable_thinking": False})}
        variables = {name: self._headers.escape(value) for name, value in self._read(variables, source, where).items()}
        messages = list(map(self._headers.escape_message, self._rewritten(messages)))
        ids = self._tokenize(messages, where, tools, source, variables, ending, check_length)
        if not reasoning and ending == "prompt" and self.starts_in_reasoning(ids):
            ids += self.tokenizer.encode(END_THINK, add_special_tokens=False)
        return ids

    def _tokenize(
        self,
        messages: list[Message],
        where: str,
        tools: list[Tool] | None,
        source: str,
        variables: Mapping[str, object],
        ending: Ending,
        check_length: Callable[[str], None] = lambda text: None,
    ) -> list[int]:
        """The control tokens that the values spell become text. Their headers have been escaped already."""
        options = {"add_generation_prompt": ending == "prompt", "continue_final_message": ending == "inside"}

        def render(messages: list[Message], tools: list[Tool] | None, variables: Mapping[str, object]) -> Any:
            return self.render(messages, where, tools, chat_template=source, **options, **variables)

        check_length(render(messages, tools, variables))
        ids: list[int] = render(
            messages, tools, {**variables, "tokenize": True, "return_dict": False, "sanitize_control_tokens": True}
        )
        # transformers escapes the special tokens that stand whole in a value. One can also hide in a key, or form when
        # the template joins or edits text, so compare with a chat that is too plain to spell any.
        plain, plain_tools = mark_chat(list(map(self._escape_message, messages)), self._escape_control_tokens(tools))
        plain_variables = {name: self._escape_control_tokens(value) for name, value in variables.items()}
        text, places = unmarked(render(plain, plain_tools, plain_variables))
        for field in marked_fields([plain, plain_tools]):
            if field not in places and field[1] not in ("name", "reasoning"):
                raise DataError(where, f"the chat template cannot render {describe(field, messages)}; {ADVICE}")
        ends_inside = messages[-1]["role"] == "assistant" and places.get((len(messages) - 1, "content")) == len(text)
        if ending == "prompt" and ends_inside:
            raise DataError(where, "the chat template would continue the last message; end with one to answer")
        found = Counter(self._control[token] for token in ids if token in self._control)
        if forged := found - Counter(self._control_text.findall(_QUOTED_TAG.sub(_BLANK, text))):
            raise DataError(where, f"the chat template would turn the text into its special token {min(forged)}")
        if self._headers.markers and self._headers.count(str(self.tokenizer.decode(ids))) > self._headers.count(text):
            raise DataError(where, "the chat template or the tokenizer would turn the text into the start of a turn")
        return ids

    def starts_in_reasoning(self, prompt: Sequence[int], begun: str | None = None) -> bool:
        """Whether the reasoning is open at the prompt's end. begun: the text of the message that it ends inside."""
        if not self.has_reasoning or END_THINK in (begun or ""):
            return False
        tail = str(self.tokenizer.decode(list(prompt if begun else prompt[-_PROMPT_TAIL:]))).rstrip()
        begun = (begun or "").strip()
        return begun.startswith(THINK) or tail.removesuffix(begun).rstrip().endswith(THINK)

    def has_closed_reasoning(self, prompt: Sequence[int]) -> bool:
        return str(self.tokenizer.decode(list(prompt[-_PROMPT_TAIL:]))).rstrip().endswith(END_THINK)

    def _read(self, variables: Mapping[str, object], source: str, where: str) -> dict[str, object]:
        """The variables that the template reads."""
        read = template_variables(source)
        taken = {*inspect.signature(self.tokenizer.apply_chat_template).parameters, *self.tokenizer.special_tokens_map}
        taken |= {*inspect.signature(ChatTemplate.render).parameters, "conversations"}
        if "documents" in read or not variables.get("documents"):  # to leave them out would lose the user's text
            taken.remove("documents")
        if refused := variables.keys() & taken:
            raise DataError(where, f"the chat template has no variable {min(refused)!r} that can be set")
        return {name: value for name, value in variables.items() if name in read}

    def _escape_message(self, message: Message) -> Message:
        """Templates treat an answer by its reasoning tags, so these stay, quoted to tell them from the template's."""
        escaped: Message = self._escape_control_tokens(message)
        if message["role"] == "assistant":
            pieces = enumerate(_THINK_TAG.split(message["content"]))
            escaped["content"] = "".join(
                _QUOTE + piece + _END_QUOTE if at % 2 else self._escape_control_tokens(piece) for at, piece in pieces
            )
        return escaped

    def _escape_control_tokens(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escape_key(key): self._escape_control_tokens(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape_control_tokens(item) for item in value]
        return value.translate(self._brackets) if isinstance(value, str) else value

    def _escape_key(self, key: str) -> str:
        """Nemotron 3's template writes a schema's keys as tags."""
        return _BLANK + key if key.lstrip("/") in self._tag_names else self._escape_control_tokens(key)

    def next_turn(self, earlier: list[Message], question: Message, ended: bool, reasoning: bool = True) -> list[int]:
        """The tokens from the end of the text of the answer to `earlier` up to the start of the answer to `question`.

        ended: the model ended that answer itself, so it has written what comes before the end token.
        """
        first, second = (
            self.encode([*earlier, {"role": "assistant", "content": answer}, question], "the chat", reasoning=reasoning)
            for answer in "01"
        )
        pairs = enumerate(zip(reversed(first), reversed(second), strict=False))
        tokens = first[len(first) - next((count for count, (a, b) in pairs if a != b), len(first)) :]
        end = next((at for at, token in enumerate(tokens) if token in self.end_tokens), 0)
        return tokens[end:] if ended and not str(self.tokenizer.decode(tokens[:end])).strip() else tokens
