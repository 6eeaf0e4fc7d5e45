"""Speculative decoding on a CPU: against none, against llama.cpp without its own, and the cost of verifying.

    python -m benchmarks.speculation MODEL [--tokenizer FOLDER] [--gguf FILE --llama-cpp FOLDER] [--only quote ...]

The rows are:

    quote    the model is asked to repeat a passage of 500 tokens, and answers greedily until it stops
    edit     it is asked to repeat the passage with one word changed throughout
    prose    it writes freely, with sampling
    batch    8 sequences do
    verify   a pass with drafts, all of which are then accepted, against one token's step

A small model skips sentences and wanders off. With --exact, a processor makes it quote and edit without a mistake, as a
large one would. With --random, prose and batch run on any model, and sample all tokens about evenly.
Rates count from the first token. The contenders take turns, each shows its median, and their answers must be the same.
"""

import argparse
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from mamba2_npu import Engine, load_model
from mamba2_npu.decoder.batch import Chunk
from mamba2_npu.decoder.cache import PAGE_SIZE
from mamba2_npu.engine.processors import LogitsProcessor
from mamba2_npu.engine.runner import Runner
from mamba2_npu.hf.loading import load_tokenizer

from .harness import alternate, take_turns
from .llama_cpp import Build, FastestSetting
from .table import HEADER, Row, Timings

ROWS = ("quote", "edit", "prose", "batch", "verify")
PASSAGE, SEQUENCES, DRAFTS = 500, 8, (1, 3, 4, 7, 15)
SUBJECTS = ("a lighthouse", "a lost dog", "two sisters", "a long winter", "a baker", "the sea", "a train", "a garden")


def passage(tokenizer: PreTrainedTokenizerBase, topic: str) -> str:
    """From Python's own manual, as running text without its heading."""
    text = " ".join(topics[topic].split("\n", 2)[2].split())
    return tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)[:PASSAGE])


def chat(tokenizer: PreTrainedTokenizerBase, message: str, start: str = "") -> list[int]:
    """start: the answer's first words, without which a small model seldom does as it is told."""
    messages = [{"role": "user", "content": message}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text + start, add_special_tokens=False)


def writing(answer: Sequence[int], prompt_length: int) -> LogitsProcessor:
    def process(input_ids: Tensor, scores: Tensor) -> Tensor:
        scores[0, answer[input_ids.shape[1] - prompt_length]] = 1e4
        return scores

    return process


def work(name: str, model: PreTrainedModel, args: argparse.Namespace) -> tuple[list[list[int]], dict]:
    """A row's prompts, and the settings of their requests."""
    count, prose = SEQUENCES if name == "batch" else 1, {"max_new_tokens": args.prose_tokens, "stop_tokens": ()}
    if args.random:
        return torch.randint(model.config.vocab_size, (count, 16)).tolist(), prose | {"temperature": 100}
    tokenizer = load_tokenizer(args.tokenizer or args.model)
    if name in ("prose", "batch"):
        prompts = [chat(tokenizer, f"Write a long story about {subject}.") for subject in SUBJECTS[:count]]
        return prompts, prose | {"temperature": 0.8}
    text = wanted = passage(tokenizer, args.topic)
    order = "Repeat the text above word for word."
    if name == "edit":
        order, wanted = 'Repeat the text above, with "item" in place of "object".', text.replace("object", "item")
    start = " ".join(wanted.split()[:12])
    prompt = chat(tokenizer, f"{text}\n\n{order}", start)
    answer = tokenizer.encode(wanted.removeprefix(start), add_special_tokens=False)
    settings = {"max_new_tokens": len(answer), "logits_processor": writing(answer, len(prompt)) if args.exact else None}
    return [prompt], settings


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


def compare(name: str, model: PreTrainedModel, args: argparse.Namespace) -> Iterator[Row]:
    (prompts, settings), answers = work(name, model, args), set()
    options = {"frozen": True, "generation_config": GenerationConfig(), "piece_length": 1024}
    with Engine(model, **options) as engine, Engine(model, speculate=False, **options) as plain:
        turns = {
            way: partial(decode_seconds, each, prompts, settings, answers)
            for way, each in (("speculating", engine), ("without", plain))
        }
        first = turns["speculating"]()  # which captures the graphs
        turns["without"]()
        tokens = sum(len(answer) - 1 for answer in next(iter(answers)))
        if name in ("quote", "edit") and args.gguf:
            build = Build(args.llama_cpp) if args.llama_cpp else Build.on_path()
            turns["llama.cpp"] = FastestSetting(partial(build.seconds, args.gguf, 0, tokens, len(prompts[0])))
        seconds, status = take_turns(turns, args.rounds, warm_up=0), engine.status()
    if len(answers) != 1:
        raise SystemExit(f"{name}: the answers differ")
    drafts, accepted = (count / status.generated_tokens for count in (status.draft_tokens, status.accepted_tokens))
    title = f"{name}, {tokens} tokens; for each, {drafts:.2f} drafts and {accepted:.2f} accepted"
    timings = Timings(title, seconds | {"a first request": first}, tokens)
    for other in list(seconds)[1:]:
        yield from timings.speed("speculating", other)
    yield from timings.speed("a first request", "without")


@torch.no_grad()
def verify(model: PreTrainedModel, context: int, drafts: Sequence[int], rounds: int) -> Iterator[Row]:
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
    parser.add_argument("--exact", action="store_true", help="force the right quotation and the right edit")
    parser.add_argument("--gguf", type=Path, help="the same model, for llama.cpp")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of its programs (default: from PATH)")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--topic", choices=topics, default="objects", metavar="NAME", help="the passage, from pydoc")
    parser.add_argument("--prose-tokens", type=int, default=200)
    parser.add_argument("--context", type=int, default=128, help="of the row verify")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    if args.random and {"quote", "edit"} & set(args.only):
        parser.error("with --random, give --only some of prose, batch and verify")

    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    model = load_model(args.model, device="cpu")
    print(HEADER)
    for name in args.only:
        rows = verify(model, args.context, DRAFTS, args.rounds) if name == "verify" else compare(name, model, args)
        for row in rows:
            print(row, flush=True)


if __name__ == "__main__":
    main()
