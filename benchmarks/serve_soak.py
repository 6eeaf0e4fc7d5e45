"""Many requests to a small model's server, with disconnects and bad bodies among them. Linux only.

python -m benchmarks.serve_soak [--requests 5000]

Each answer is compared with the text that the engine gives for that request alone. The command fails if one is lost or
wrong, if a slot stays taken, or if the server's memory grows after the first fifth of the requests.
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from prometheus_client.parser import text_string_to_metric_families

from mamba2_npu import Engine
from mamba2_npu.chat.template import DEFAULT_CHAT_TEMPLATE
from mamba2_npu.hf.loading import byte_tokenizer, new_model

from .serve_process import events, our_server, send

CLIENTS = 16
QUESTIONS = 32
NEW_TOKENS = 12
MOST_GROWTH_MIB = 5
CHAT = "/v1/chat/completions"
BAD_BODIES = (b"", b'{"messages": [', b"\xff\xfe", b"[" * 5000, b'{"messages": 1}', b'{"messages": [{}], "x": 1}')


class Soak:
    def __init__(self, url: str, name: str, model: torch.nn.Module, tokenizer: Any) -> None:
        self._url = url
        self._questions: list[tuple[dict[str, Any], str]] = []
        no_tags = dict.fromkeys(range(256, model.config.vocab_size), -100)
        with Engine(model, max_batch=1, cache_bytes=0) as engine:
            for seed in range(QUESTIONS):
                messages = [{"role": "user", "content": "A start that is shared. " * (seed % 4) + f"Question {seed}"}]
                ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
                settings = {"seed": seed, "temperature": 1.0, "logit_bias": no_tags}
                text = tokenizer.decode(engine.submit(ids, max_new_tokens=NEW_TOKENS, **settings).result())
                self._questions.append(
                    ({"model": name, "messages": messages, "max_tokens": NEW_TOKENS} | settings, text)
                )

    def _one(self, number: int) -> str:
        draw = random.Random(number)
        (fields, expected), stream, kind = draw.choice(self._questions), draw.random() < 0.5, draw.random()
        fields = fields | {"stream": stream}
        if kind < 0.15:
            with closing(send(self._url, CHAT, draw.choice(BAD_BODIES))) as connection:
                return "refused" if connection.getresponse().status == 400 else "wrong"
        if kind < 0.2:
            send(self._url, CHAT, b'{"messages"', length=100).close()
            return "left"
        if kind < 0.4:  # this would run for minutes if it were not cancelled
            unique = [{"role": "user", "content": f"{number} " * 20}]
            fields |= {"messages": unique, "max_tokens": 30000, "n": 2}
            with closing(send(self._url, CHAT, fields)) as connection:
                if stream:
                    with connection.getresponse() as response:
                        next(events(response))
            return "left"
        try:
            with closing(send(self._url, CHAT, fields)) as connection:
                choices = [chunk["choices"][0] for chunk in events(connection.getresponse())]
        except (OSError, KeyError):
            return "lost"
        text = "".join(choice["delta" if stream else "message"].get("content", "") for choice in choices)
        return "right" if (text, choices[-1]["finish_reason"]) == (expected, "length") else "wrong"

    def run(self, numbers: Iterable[int]) -> Counter[str]:
        with ThreadPoolExecutor(CLIENTS) as clients:
            return Counter(clients.map(self._one, numbers))


def _idle_memory(url: str) -> float:
    """The server's resident MiB, once it has nothing left to do."""
    for _ in range(100):
        time.sleep(0.1)
        with closing(send(url, "/metrics")) as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        values = {sample.name: sample.value for family in families for sample in family.samples}
        if not (values["mamba2_npu_requests_running"] or values["mamba2_npu_requests_queued"]):
            return values["process_resident_memory_bytes"] / 2**20
    raise SystemExit("Requests are still running, though their clients have left.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    args = parser.parse_args()

    torch.manual_seed(0)
    model, tokenizer = new_model({"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 257}), byte_tokenizer()
    tokenizer.chat_template = DEFAULT_CHAT_TEMPLATE
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        with our_server(Path(folder), "--device=cpu") as url:
            soak, outcomes, memory = Soak(url, "model", model, tokenizer), Counter[str](), []
            for part in range(5):
                outcomes += soak.run(range(part, args.requests, 5))
                memory.append(_idle_memory(url))
                print(
                    f"{outcomes.total()} requests: {dict(sorted(outcomes.items()))}; {memory[-1]:.1f} MiB", flush=True
                )
    if outcomes["lost"] or outcomes["wrong"] or memory[-1] - memory[0] > MOST_GROWTH_MIB:
        raise SystemExit("Answers were lost or wrong, or memory grew.")


if __name__ == "__main__":
    main()
