"""Chat with a model in the terminal. /clear starts again, and /exit or Ctrl-D leaves; Ctrl-C stops an answer."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .chat_options import add_template_argument, set_template
from .inputs import standard_input_lines
from .model_options import add_model_arguments, load
from .sampling_options import add_kv_argument, add_sampling_arguments, request_options, set_generation_config

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from ..chat.answers import Part
    from ..chat.encoder import ChatEncoder
    from ..engine import Engine, Request

_DEFAULT_NEW_TOKENS = 4096
_STATE_BYTES = 2**30  # more than any published model's state


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_template_argument(parser)
    parser.add_argument("--system", help="the system message")
    parser.add_argument("--verbose", action="store_true", help="after each answer, show how many tokens it took")
    add_kv_argument(parser)
    add_sampling_arguments(parser, _DEFAULT_NEW_TOKENS)


class Conversation:
    """Keeps the tokens that the model read and wrote, and only ever adds to them.

    Rendering the whole chat again could give other tokens for earlier turns, and a state cannot be wound back. This
    way each prompt starts with the last answer, whose state is in the engine's prefix cache.
    """

    def __init__(
        self, engine: "Engine", model: "PreTrainedModel", template: "ChatEncoder", args: argparse.Namespace
    ) -> None:
        self._engine, self._model, self._template, self._args = engine, model, template, args
        self.clear()

    def clear(self) -> None:
        self._messages = [] if self._args.system is None else [{"role": "system", "content": self._args.system}]
        self._tokens: list[int] = []
        self._ended = False

    def ask(self, text: str) -> None:
        """Print the answer. One that is interrupted stays in the chat as far as it got."""
        from ..chat.answers import AnswerParser

        template, args, question = self._template, self._args, {"role": "user", "content": text}
        reasoning = args.json_schema is None
        if self._tokens:
            prompt = self._tokens + template.next_turn(self._messages, question, self._ended, reasoning)
            messages = [*self._messages, {"role": "assistant", "content": "Answer"}, question]
        else:
            messages = [*self._messages, question]
            prompt = template.encode(messages, "the chat", reasoning=reasoning)
        options = request_options(
            self._model, template.tokenizer, len(prompt), args, self._engine.max_length, template.end_tokens
        )
        options["seed"] += sum(message["role"] == "assistant" for message in messages)
        parser, printer = AnswerParser(template, prompt, options["stop_tokens"], options["stop_strings"]), _Printer()
        self._engine.clear_cache(keep=prompt)  # the chat never goes back to an earlier turn
        request, answer = self._engine.submit(prompt, **options), []
        try:
            for token in request:
                answer.append(token)
                printer.show(parser.add(token))
            printer.show(parser.finish(cut=request.finish_reason == "length"))
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
        finally:
            request.cancel()
            printer.end()
        self._ended = bool(answer) and answer[-1] in options["stop_tokens"]
        self._messages, self._tokens = messages, prompt + answer[: len(answer) - self._ended]
        self._report(request, len(prompt))

    def _report(self, request: "Request", prompt_length: int) -> None:
        if request.finish_reason == "length":
            print(f"The answer reached its limit of {len(request.tokens)} tokens.", file=sys.stderr)
        if self._args.verbose:
            cached, new = request.cached_tokens, len(request.tokens)
            print(f"kept: {cached} tokens; prefilled: {prompt_length - cached}; generated: {new}", file=sys.stderr)


class _Printer:
    """The answer goes to standard output, and the reasoning before it to standard error."""

    def __init__(self) -> None:
        self._in_reasoning = False

    def show(self, parts: list["Part"]) -> None:
        for kind, text in parts:
            if self._in_reasoning and kind == "content":
                print("\n", file=sys.stderr, flush=True)
            self._in_reasoning = kind != "content"
            print(text, end="", file=sys.stderr if self._in_reasoning else sys.stdout, flush=True)

    def end(self) -> None:
        if self._in_reasoning:
            print(file=sys.stderr, flush=True)
        print(flush=True)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import_module("readline")  # gives `input` editing and a history
    print("/clear starts again, and /exit leaves. End a line with \\ to go on in the next.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if not sys.stdout.isatty():  # the prompt does not belong among the answers
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if sys.stdout.isatty() else "")
    print(file=sys.stderr)


def _questions() -> Iterator[str]:
    text = ""
    for line in _typed_lines() if sys.stdin.isatty() else standard_input_lines():
        text += line.removesuffix("\\") + "\n"
        if not line.endswith("\\"):
            yield text[:-1]
            text = ""
    yield text[:-1]


def run(args: argparse.Namespace) -> None:
    from ..chat.encoder import ChatEncoder
    from ..engine import Engine
    from ..engine.memory import DEFAULT_KV_CACHE_BYTES
    from ..hf import Mamba2ForCausalLM

    limits: dict[str, Any] = {"max_batch": 1, "kv_cache_bytes": args.kv_cache_bytes}
    model, tokenizer = load(args, **limits)
    set_template(tokenizer, args)
    set_generation_config(model, args)
    template = ChatEncoder(tokenizer)
    # The cache must be able to hold the longest chat that the engine can. On a device it does, if there is room.
    if next(model.parameters()).is_cpu and not isinstance(model, Mamba2ForCausalLM):
        limits["cache_bytes"] = (args.kv_cache_bytes or DEFAULT_KV_CACHE_BYTES) + _STATE_BYTES
    with Engine(model, tokenizer=tokenizer, frozen=True, **limits) as engine:
        conversation = Conversation(engine, model, template, args)
        for text in _questions():
            if text.strip() == "/exit":
                break
            if text.strip() == "/clear":
                conversation.clear()
            elif text.strip():
                try:
                    conversation.ask(text)
                except ValueError as error:
                    if not sys.stdin.isatty():
                        raise
                    print(f"{error}. That message was not sent; /clear starts again.", file=sys.stderr)
