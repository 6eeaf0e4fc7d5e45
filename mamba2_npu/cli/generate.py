"""Continue a prompt. The text goes to standard output as it is made, and the speed to standard error."""

import argparse
import os
import sys
import time
from pathlib import Path
from typing import Any

from . import prompt_file
from .chat_options import add_template_argument, set_template
from .inputs import read_text
from .model_options import add_model_arguments, load, number
from .prompt_rows import Prompt, read_prompts
from .sampling_options import add_kv_argument, add_sampling_arguments, request_options, set_generation_config

_PREFILL_CHUNK = 2048  # tokens prefilled at once, which bounds a long prompt's memory
_DEFAULT_NEW_TOKENS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", help="the text to continue (default: standard input)")
    source.add_argument("--file", help="a UTF-8 file that is the prompt, less its last line break")
    source.add_argument("--prompts", type=Path, help="a file of many prompts, with or without their answers")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's message, in the chat template")
    parser.add_argument("--system", help="the system message of every prompt; it implies --chat")
    parser.add_argument("--columns", metavar="YAML", help="with --prompts, the rows' own column names, as in finetune")
    parser.add_argument("--encoding", help="with --prompts, the file's encoding (default: utf-8)")
    parser.add_argument("--echo", action="store_true", help="print the prompt before its continuation")
    parser.add_argument("--max-batch", type=number(int, 1), help="with --prompts, how many run at once (default: 8)")
    parser.add_argument(
        "--logprobs", type=number(int, 0), metavar="N", help="with --prompts, each token's, and the top N"
    )
    add_template_argument(parser)
    add_kv_argument(parser)
    add_sampling_arguments(parser, _DEFAULT_NEW_TOKENS)


def _read_prompt(args: argparse.Namespace) -> str:
    if args.prompt is not None:
        return args.prompt
    if args.file is None and sys.stdin.isatty():
        print("Type the prompt, then Ctrl-D.", file=sys.stderr)
    return read_text(args.file or "-").removesuffix("\n")


def _read_prompts(args: argparse.Namespace) -> list[Prompt]:
    columns = None
    if args.columns is not None:
        from ..finetune.recipe import load_recipe, parse_yaml  # it needs the packages for fine-tuning

        keys = {"model": args.model, "data": str(args.prompts), "output_dir": os.devnull}
        columns = load_recipe(None, keys | {"columns": parse_yaml(args.columns)}).columns
    return read_prompts(args.prompts, columns, args.encoding or "utf-8")


def _write(text: str) -> None:
    print(text, end="", flush=True)


def run(args: argparse.Namespace) -> None:
    for name in ("max_batch", "logprobs", "columns", "encoding"):
        if args.prompts is None and getattr(args, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} needs --prompts")
    if args.prompts is not None and args.echo:
        raise ValueError("--echo is for a single prompt; each row of --prompts already holds its prompt")
    args.chat = args.chat or args.system is not None
    # The input is read before the model, which can take minutes to load.
    given: Any = _read_prompt(args) if args.prompts is None else _read_prompts(args)
    has_chats = args.chat or (args.prompts is not None and any(row.messages for row in given))
    if args.chat_template is not None and not has_chats:
        raise ValueError("--chat-template needs --chat, or rows with messages")
    limits: dict[str, Any] = {"max_batch": 1, "cache_bytes": 0, "kv_cache_bytes": args.kv_cache_bytes}
    if args.prompts is not None:
        limits |= {"max_batch": prompt_file.batch_size(given, args), "cache_bytes": None}
    model, tokenizer = load(args, **limits)
    set_template(tokenizer, args)
    set_generation_config(model, args)

    from ..chat.encoder import ChatEncoder
    from ..engine import Engine
    from ..hf.tokenizers.streaming import Detokenizer

    template = ChatEncoder(tokenizer) if has_chats else None
    if args.prompts is not None:
        return prompt_file.run(model, tokenizer, template, given, args)
    prompt, end_tokens = prompt_file.encode(Prompt(1, given), tokenizer, template, args)
    if next(model.parameters()).is_cpu:  # a device's chunks follow its free memory
        limits["piece_length"] = _PREFILL_CHUNK
    with Engine(model, tokenizer=tokenizer, frozen=True, **limits) as engine:
        options = request_options(model, tokenizer, len(prompt), args, engine.max_length, end_tokens)
        text = Detokenizer(tokenizer, prompt, options["stop_tokens"], options["stop_strings"])
        times = [time.perf_counter()]
        request = engine.submit(prompt, **options)
        if args.echo:
            _write(given + "\n" if args.chat else given)
        for token in request:
            times.append(time.perf_counter())
            _write(text.add(token))
    _write(text.flush() + "\n")
    started, first, *later = times
    rate = len(later) / (later[-1] - first) if later else 1 / (first - started)
    print(
        f"prompt: {len(prompt)} tokens, {len(prompt) / (first - started):.1f} tokens/s; "
        f"generated: {1 + len(later)} tokens, {rate:.1f} tokens/s",
        file=sys.stderr,
    )
