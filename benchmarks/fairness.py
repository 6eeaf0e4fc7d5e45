"""How long a one-token request waits beside each worst case that the server's default limits allow.

python -m benchmarks.fairness [--only NAME ...] [--seconds 1.5]

The model is a tiny hybrid with random weights. Once a case has been sent, one-token chats follow each other until it
has been answered, or for --seconds if it would not end. The longest of their waits counts. All are of one user.
"""

import argparse
import json
import select
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

from transformers import AutoModelForCausalLM, FalconH1Config

from mamba2_npu.hf.loading import byte_tokenizer
from mamba2_npu.serve.body import MAX_KEYS
from mamba2_npu.serve.fields import MAX_CHOICES, MAX_MESSAGES, MAX_TOOLS
from mamba2_npu.serve.limits import DEFAULT_MAX_LENGTH, Limits
from mamba2_npu.serve.service import MAX_LOGPROBS

from .serve_process import our_server, send

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
BODY, QUEUE, LENGTH, VOCABULARY = Limits().max_body_bytes - 1000, Limits().max_queue, DEFAULT_MAX_LENGTH, 257
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"max_tokens": LENGTH - 200, "ignore_eos": True}
WIDE = ENDLESS | {"prompt": "a", "n": MAX_CHOICES}
SCORED = MAX_LOGPROBS // 21 // MAX_CHOICES


class Case(NamedTuple):
    """is_endless: it is not waited for."""

    path: str
    make: Callable[[], dict[str, object]]
    count: int = 1
    is_endless: bool = False


def _schema(schema: object) -> dict[str, object]:
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def _properties(count: int, salt: int = 0) -> dict[str, object]:
    strings = {f"p{at}": {"type": "string", "pattern": f"^[a-z]{{1,{at + salt + 1}}}@\\w+$"} for at in range(count)}
    return {"type": "object", "properties": strings}


def _tools() -> dict[str, object]:
    functions = ({"name": f"f{at}", "parameters": _properties(1, 1000 * at)} for at in range(MAX_TOOLS))
    tools = [{"type": "function", "function": function} for function in functions]
    return {"messages": HELLO, "tools": tools, "tool_choice": "required", "max_tokens": 1}


def _messages(count: int, length: int) -> dict[str, object]:
    turns = [{"role": ("assistant", "user")[at % 2], "content": "a" * length} for at in range(count)]
    return {"messages": turns, "max_tokens": 1}


CASES = {
    "choices": Case(TEXT, lambda: WIDE, is_endless=True),
    "streamed choices": Case(TEXT, lambda: WIDE | {"stream": True}, 2, True),
    "full queue": Case(TEXT, lambda: WIDE | {"n": 1}, QUEUE, True),
    "long prompts": Case(TEXT, lambda: {"prompt": [[at] * (BODY // 640) for at in range(MAX_CHOICES)]}, 1, True),
    "longest prompts": Case(
        TEXT, lambda: {"prompt": [f"{at} " * (LENGTH // 4) for at in range(100, 120)], "max_tokens": 0}, 8, True
    ),
    "stop strings": Case(
        TEXT, lambda: WIDE | {"logit_bias": {"97": 100}, "stop": ["a" * 253 + f"b{at:02}" for at in range(32)]}, 1, True
    ),
    "penalties": Case(
        TEXT,
        lambda: (
            WIDE
            | {
                "logit_bias": dict.fromkeys(range(VOCABULARY), 1),
                "repetition_penalty": 2,
                "frequency_penalty": 1,
                "top_p": 0.9,
            }
        ),
        1,
        True,
    ),
    "scored prompts": Case(
        TEXT, lambda: {"prompt": ["a" * SCORED] * MAX_CHOICES, "echo": True, "logprobs": 20, "max_tokens": 0}
    ),
    "scored answers": Case(
        CHAT,
        lambda: (
            ENDLESS | {"messages": HELLO, "n": MAX_CHOICES, "max_tokens": SCORED, "logprobs": True, "top_logprobs": 20}
        ),
    ),
    "wide schema": Case(
        CHAT, lambda: {"messages": HELLO, "n": MAX_CHOICES, "max_tokens": 8} | _schema(_properties(450))
    ),
    "costly pattern": Case(
        CHAT,
        lambda: (
            {"messages": HELLO, "n": 8, "max_tokens": 2000, "logit_bias": {"97": 100}}
            | _schema({"type": "string", "pattern": r"^((\w{1,100}){1,100}){1,100}$"})
        ),
    ),
    "costly schemas": Case(
        CHAT,
        lambda: (
            {"messages": HELLO}
            | _schema({"allOf": [{"type": "string", "pattern": f"^[ab]*{each}[ab]{{40}}$"} for each in "ab"]})
        ),
        8,
    ),
    "tools": Case(CHAT, _tools, 4),
    "messages that fit": Case(CHAT, lambda: _messages(3000, 0), 8),
    "4 MiB of messages": Case(CHAT, lambda: _messages(MAX_MESSAGES, BODY // MAX_MESSAGES - 40), 8),
    "4 MiB of parts": Case(
        CHAT, lambda: {"messages": [{"role": "user", "content": [{"type": "text", "text": ""}] * (BODY // 30)}]}, 4
    ),
    "4 MiB of text": Case(TEXT, lambda: {"prompt": "a" * BODY}, 8),
    "4 MiB of ids": Case(TEXT, lambda: {"prompt": [1] * (BODY // 2)}, 4),
    "4 MiB of lists": Case(
        CHAT, lambda: {"messages": HELLO, "max_tokens": 1, "chat_template_kwargs": {"a": [[]] * (BODY // 3)}}, 4
    ),
    "unknown keys": Case(TEXT, lambda: {"prompt": "a"} | dict.fromkeys(map(str, range(MAX_KEYS - 1)), 0), 4),
    "wrong biases": Case(TEXT, lambda: WIDE | {"logit_bias": dict.fromkeys(range(MAX_KEYS), 1000)}, 4),
    "4 MiB to tokenize": Case("/tokenize", lambda: {"prompt": "a" * BODY}, 4),
}


def save_tiny_hybrid(folder: Path) -> None:
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": LENGTH}
    sizes |= {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8}
    AutoModelForCausalLM.from_config(FalconH1Config(**sizes, eos_token_id=256)).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)


def status_of(connection: HTTPConnection) -> int:
    response = connection.getresponse()
    response.read()
    return response.status


def one_token(url: str) -> float:
    started = time.perf_counter()
    with closing(send(url, CHAT, {"messages": HELLO, "max_tokens": 1})) as connection:
        if (status := status_of(connection)) != 200:
            raise SystemExit(f"a one-token request got the status {status}")
    return time.perf_counter() - started


def waits_beside(url: str, case: Case, seconds: float) -> tuple[list[float], set[int]]:
    """The one-token requests' seconds, and the statuses of those of the case that were answered."""
    body, waits = json.dumps(case.make(), separators=(",", ":")).encode(), []
    with ThreadPoolExecutor(case.count) as clients, ExitStack() as stack:
        connections = [stack.enter_context(closing(send(url, case.path, body))) for _ in range(case.count)]
        answers = [] if case.is_endless else [clients.submit(status_of, each) for each in connections]
        end = time.perf_counter() + seconds * case.is_endless
        while not waits or time.perf_counter() < end or not all(answer.done() for answer in answers):
            waits.append(one_token(url))
            time.sleep(0.02)
        if case.is_endless:
            answered = (each for each in connections if select.select([each.sock], [], [], 0)[0])
            return waits, {each.getresponse().status for each in answered}
        return waits, {answer.result() for answer in answers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    parser.add_argument("--seconds", type=float, default=1.5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_hybrid(Path(folder))
        with our_server(Path(folder), "--device=cpu", "--chat-template=default") as url:
            print(f"alone: {statistics.median(one_token(url) for _ in range(9)):.3f} s", flush=True)
            print(
                "| case | requests | their status | lasted, s | median wait, s | longest wait, s |\n" + "|---" * 6 + "|"
            )
            for name in args.only:
                started = time.perf_counter()
                waits, statuses = waits_beside(url, CASES[name], args.seconds)
                outcome = f"{', '.join(map(str, sorted(statuses))) or 'running'} | {time.perf_counter() - started:.1f}"
                times = f"{statistics.median(waits):.2f} | {max(waits):.2f}"
                print(f"| {name} | {CASES[name].count} | {outcome} | {times} |", flush=True)


if __name__ == "__main__":
    main()
