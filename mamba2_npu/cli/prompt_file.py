"""`generate --prompts`: a file of prompts in, JSON Lines out in the same order."""

import argparse
import io
import json
import math
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from .prompt_rows import Prompt
from .sampling_options import request_options

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from ..chat.encoder import ChatEncoder
    from ..engine import Request

_ROUNDS_AHEAD = 64  # batches that may finish, and wait in memory, behind one slow prompt


def encode(
    prompt: Prompt, tokenizer: Any, template: "ChatEncoder | None", args: argparse.Namespace
) -> tuple[list[int], set[int]]:
    """A prompt's token ids, and for a chat the tokens with which its template ends an answer."""
    from ..hf.tokenizers.tokenizer import encode_prompt

    if template is None or not (args.chat or prompt.messages):
        return encode_prompt(tokenizer, prompt.text or ""), set()
    messages = prompt.messages or [{"role": "user", "content": prompt.text}]
    if args.system is not None:
        if messages[0]["role"] in ("system", "developer"):
            raise ValueError("this has a system message of its own; remove it, or leave out --system")
        messages = [{"role": "system", "content": args.system}, *messages]
    return template.encode(messages, "the chat", prompt.tools, reasoning=args.json_schema is None), template.end_tokens


def _in_order(requests: Iterable["Request"], ahead: int) -> Iterator["Request"]:
    """Each request once it has ended, with at most `ahead` drawn from `requests` and not yet handed on."""
    pending: deque[Request] = deque()
    requests = iter(requests)
    while True:
        while len(pending) < ahead and (request := next(requests, None)) is not None:
            pending.append(request)
        if not pending:
            return
        pending[0].exception()
        yield pending.popleft()


def _row(prompt: Prompt, ids: list[int], request: "Request", tokenizer: Any, options: dict[str, Any]) -> dict[str, Any]:
    from ..hf.tokenizers.streaming import Detokenizer

    text = Detokenizer(tokenizer, ids, options["stop_tokens"], options["stop_strings"])
    row: dict[str, Any] = {"line": prompt.line} | ({} if prompt.id is None else {"id": prompt.id})
    row |= {"messages": prompt.given or prompt.messages} if prompt.messages else {"prompt": prompt.text}
    row |= {
        "completion": "".join(map(text.add, request.tokens)) + text.flush(),
        **(prompt.reference or {}),
        "finish_reason": request.finish_reason,
        "prompt_tokens": len(ids),
        "new_tokens": len(request.tokens),
    }
    if options["logprobs"] is not None:
        row["logprobs"] = [
            {
                "token": each.token,
                "logprob": each.logprob,
                "top": [top for top in each.top.items() if top[1] > -math.inf],
            }
            for each in request.logprobs
        ]
    if (error := request.exception()) is not None:
        row["error"] = str(error) or type(error).__name__
    return row


def batch_size(prompts: list[Prompt], args: argparse.Namespace) -> int:
    return min(args.max_batch or 8, len(prompts))


def run(
    model: "PreTrainedModel",
    tokenizer: Any,
    template: "ChatEncoder | None",
    prompts: list[Prompt],
    args: argparse.Namespace,
) -> None:
    import torch
    from tqdm import tqdm

    from ..engine import Engine

    max_batch = batch_size(prompts, args)
    ahead = _ROUNDS_AHEAD * max_batch
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON Lines is UTF-8 in any locale

    with ExitStack() as stack:
        engine = stack.enter_context(
            Engine(
                model,
                tokenizer=tokenizer,
                frozen=True,
                max_batch=max_batch,
                max_queue=ahead,
                kv_cache_bytes=args.kv_cache_bytes,
            )
        )
        encoded, options = [], []
        for index, prompt in enumerate(prompts):
            try:
                tokens, end_tokens = encode(prompt, tokenizer, template, args)
                if max(tokens) >= (vocab_size := model.config.vocab_size):
                    raise ValueError(
                        f"the tokenizer gives token {max(tokens)}, but the model has only {vocab_size}; "
                        "name the model's own tokenizer"
                    )
                settings = request_options(model, tokenizer, len(tokens), args, engine.max_length, end_tokens)
            except ValueError as error:
                raise ValueError(f"{args.prompts}, line {prompt.line}: {error}") from None
            encoded.append(torch.tensor(tokens, dtype=torch.int32))
            options.append(settings | {"seed": settings["seed"] + index, "logprobs": args.logprobs})
        bar = stack.enter_context(tqdm(total=len(prompts), unit="prompt"))
        started = time.perf_counter()

        def count(_: "Request") -> None:
            with bar.get_lock():
                bar.update()

        requests = (
            engine.submit(ids, on_done=count, **settings) for ids, settings in zip(encoded, options, strict=True)
        )
        failures = []
        for prompt, ids, settings, request in zip(prompts, encoded, options, _in_order(requests, ahead), strict=True):
            row = _row(prompt, ids.tolist(), request, tokenizer, settings)
            if "error" in row:
                failures.append(f"line {prompt.line}: {row['error']}")
            _write(json.dumps(row, ensure_ascii=False), bar)
        seconds = time.perf_counter() - started
    new = engine.status().generated_tokens
    print(f"prompts: {len(prompts)}; generated: {new} tokens, {new / seconds:.1f} tokens/s", file=sys.stderr)
    if failures:
        raise RuntimeError(f"{len(failures)} of {len(prompts)} prompts failed, the first at {failures[0]}")


def _write(line: str, bar: Any) -> None:
    if sys.stdout.isatty():
        bar.write(line)  # above the bar, not through it
    else:
        print(line, flush=True)
