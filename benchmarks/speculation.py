"""Speculative decoding on a CPU: against none, against llama.cpp without its own, and the cost of verifying.

    python -m benchmarks.speculation MODEL [--tokenizer FOLDER] [--gguf FILE --llama-cpp FOLDER] [--only quote ...]

The rows are:

    quote    the model repeats a passage of 500 tokens
    edit     it repeats the passage with one word changed throughout
    prose    it writes freely, with sampling
    batch    8 sequences do
    verify   a pass with drafts, all of which are then accepted, against one token's step

The first four need a model that chats. With --random they run on any: an answer is then sampled from random logits.
Rates count from the first token. The contenders take turns, each shows its median, and their answers must be the same.
"""

import argparse
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedTokenizerBase

from mamba2_npu import Engine, load_model
from mamba2_npu.decoder.batch import Chunk
from mamba2_npu.decoder.cache import PAGE_SIZE
from mamba2_npu.engine.runner import Runner
from mamba2_npu.hf.loading import load_tokenizer

from .harness import alternate, take_turns
from .llama_cpp import Build, FastestSetting
from .table import HEADER, Row, Timings

ROWS = ("quote", "edit", "prose", "batch", "verify")
PASSAGE, PROSE, SEQUENCES, DRAFTS = 500, 200, 8, (1, 4, 7, 15)
SUBJECTS = ("a lighthouse", "a lost dog", "two sisters", "a long winter", "a baker", "the sea", "a train", "a garden")


def passage(tokenizer: PreTrainedTokenizerBase, topic: str) -> str:
    """From Python's own manual, as running text."""
    return tokenizer.decode(tokenizer.encode(" ".join(topics[topic].split()[3:]), add_special_tokens=False)[:PASSAGE])


def chat(tokenizer: PreTrainedTokenizerBase, message: str, start: str = "") -> list[int]:
    """start: the answer's first words, without which a small model seldom does as it is told."""
    messages = [{"role": "user", "content": message}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text + start, add_special_tokens=False)


def prompts_of(name: str, tokenizer: PreTrainedTokenizerBase, topic: str) -> list[list[int]]:
    if name in ("prose", "batch"):
        subjects = SUBJECTS[: SEQUENCES if name == "batch" else 1]
        return [chat(tokenizer, f"Write a long story about {subject}.") for subject in subjects]
    text = passage(tokenizer, topic)
    start = " ".join(text.split()[:12])
    if name == "quote":
        return [chat(tokenizer, f"{text}\n\nRepeat the text above word for word.", start)]
    return [chat(tokenizer, f'{text}\n\nRepeat the text above, with "item" in place of "object".', start)]


def decode_seconds(engine: Engine, prompts: list[list[int]], settings: dict, answers: set) -> float:
    """From the moment every request has its first token. Adds what they gave to `answers`."""
    firsts: dict[int, float] = {}
    engine.pause()
    requests = [
        engine.submit(prompt, seed=at, on_token=lambda _, at=at: firsts.setdefault(at, time.perf_counter()), **settings)
        for at, prompt in enumerate(prompts)
    ]
    engine.resume()
    answers.add(tuple(tuple(request.result()) for request in requests))
    return time.perf_counter() - max(firsts.values())


def compare(name: str, model: nn.Module, prompts: list[list[int]], args: argparse.Namespace) -> Iterator[Row]:
    is_copy = name in ("quote", "edit")
    tokens = args.new_tokens or (PASSAGE - 20 if is_copy else PROSE)
    settings = {"max_new_tokens": 1 + tokens, "stop_tokens": (), "temperature": 0 if is_copy else 0.8}
    if args.random:
        settings["temperature"] = 100
    options, answers = {"frozen": True, "generation_config": GenerationConfig(), "piece_length": 1024}, set()
    with ExitStack() as stack:
        engines = {
            way: stack.enter_context(Engine(model, speculate=way == "speculating", **options))
            for way in ("speculating", "without")
        }
        turns = {way: partial(decode_seconds, engine, prompts, settings, answers) for way, engine in engines.items()}
        if is_copy and args.gguf:
            build = Build(args.llama_cpp) if args.llama_cpp else Build.on_path()
            turns["llama.cpp"] = FastestSetting(partial(build.seconds, args.gguf, 0, tokens, len(prompts[0])))
        seconds, status = take_turns(turns, args.rounds), engines["speculating"].status()
    if len(answers) != 1:
        raise SystemExit(f"{name}: the answers differ")
    shares = (f"{count / status.generated_tokens:.2f}" for count in (status.draft_tokens, status.accepted_tokens))
    timings = Timings("{}; for each token {} drafts, {} accepted".format(name, *shares), seconds, tokens * len(prompts))
    for other in list(seconds)[1:]:
        yield from timings.speed("speculating", other)


@torch.no_grad()
def verify(model: nn.Module, context: int, drafts: Sequence[int], rounds: int) -> Iterator[Row]:
    runner, pages = Runner(model, 1, True), list(range(context // PAGE_SIZE + 2))
    runner.cache.reserve(len(pages), len(pages))
    runner.prepare()
    ids, table = torch.randint(model.config.vocab_size, (context + 16,)).tolist(), pages * bool(runner.cache.page_bytes)
    runner.step([Chunk(ids[:context], 0, 0, table)], 0)
    verifier = runner.verifier(1 + max(drafts))

    def run(count: int) -> None:
        chunks = [Chunk(ids[context : context + 1 + count], 0, context, table)]
        if count:
            verifier.verify(chunks, partial(runner.step, decodes=1))
            verifier.keep([count])
        else:
            runner.step(chunks, 1)

    names = {f"{count} drafts" if count else "one token": count for count in (0, *drafts)}
    timings = Timings(
        f"verify, after {context} tokens",
        alternate({name: partial(run, count) for name, count in names.items()}, 10 * rounds),
    )
    for name in list(names)[1:]:
        yield from timings.time(name, "one token")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokenizer", help="by default the model's")
    parser.add_argument("--random", action="store_true", help="random prompts, for random weights")
    parser.add_argument("--gguf", type=Path, help="the same model, for llama.cpp")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of its programs (default: from PATH)")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--topic", choices=topics, default="objects", metavar="NAME", help="the passage, from pydoc")
    parser.add_argument("--new-tokens", type=int)
    parser.add_argument("--context", type=int, default=128, help="of the row verify")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    model = load_model(args.model, device="cpu")
    print(HEADER)
    for name in args.only:
        if name == "verify":
            rows = verify(model, args.context, DRAFTS, args.rounds)
        elif args.random:
            shape = SEQUENCES if name == "batch" else 1, 16
            rows = compare(name, model, torch.randint(model.config.vocab_size, shape).tolist(), args)
        else:
            rows = compare(
                name, model, prompts_of(name, load_tokenizer(args.tokenizer or args.model), args.topic), args
            )
        for row in rows:
            print(row, flush=True)


if __name__ == "__main__":
    main()
