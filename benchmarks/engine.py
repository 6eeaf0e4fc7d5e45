"""The engine's batching, overhead and prefix cache, on a model with random weights.

python -m benchmarks.engine [--device npu:0] [--model falcon-h1-0.5b]
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterator

import torch

from mamba2_npu import Engine, convert
from mamba2_npu.hf.loading import new_model
from mamba2_npu.utils.dtypes import NAMES, torch_name

from .harness import alternate
from .shapes import SHAPES, random_hybrid

PROMPT_LENGTH = 16


def decode_rate(engine: Engine, prompts: list[list[int]], new_tokens: int) -> float:
    """Tokens per second from the moment every request has its first token."""
    arrivals: list[list[float]] = [[] for _ in prompts]
    engine.pause()
    requests = [
        engine.submit(
            prompt,
            max_new_tokens=new_tokens,
            stop_tokens=(),
            on_token=lambda _, times=times: times.append(time.perf_counter()),
        )
        for prompt, times in zip(prompts, arrivals, strict=True)
    ]
    engine.resume()
    for request in requests:
        request.result()
    finished, started = time.perf_counter(), max(times[0] for times in arrivals)
    return sum(moment > started for times in arrivals for moment in times) / (finished - started)


def compare_batch_sizes(engine: Engine, fresh: Iterator[list[int]], args: argparse.Namespace) -> None:
    turns = [
        [decode_rate(engine, list(itertools.islice(fresh, size)), args.new_tokens) for size in (1, args.batch)]
        for _ in range(args.rounds + 1)
    ]
    one, many = (statistics.median(rates) for rates in zip(*turns[1:], strict=True))
    print(f"decoding, tokens/s: 1 request {one:.1f}, {args.batch} requests {many:.1f}: {many / one:.2f} x")


def compare_with_generate(
    engine: Engine, model: torch.nn.Module, fresh: Iterator[list[int]], args: argparse.Namespace
) -> None:
    def generate() -> list[int]:
        prompt = torch.tensor([next(fresh)], device=args.device)
        return model.generate(prompt, max_new_tokens=args.new_tokens, do_sample=False, eos_token_id=None)[0].tolist()

    def submit() -> list[int]:
        return engine.submit(next(fresh), max_new_tokens=args.new_tokens, stop_tokens=()).result()

    seconds = alternate({"generate": generate, "engine": submit}, args.rounds)  # by the clock: both wait for tokens
    print(
        f"one request, s: generate {seconds['generate']:.3f}, engine {seconds['engine']:.3f}: "
        f"{seconds['generate'] / seconds['engine']:.2f} x"
    )


def compare_first_tokens(engine: Engine, tokens: Callable[[int], list[int]], args: argparse.Namespace) -> None:
    """Three prompts with one prefix and different questions. The cache is told nothing about where the prefix ends."""
    prefix: list[int] = []

    def ask() -> None:
        engine.submit(prefix + tokens(PROMPT_LENGTH), max_new_tokens=1).result()

    def ask_with_a_new_prefix() -> None:
        prefix[:] = tokens(args.prefix)
        ask()

    seconds = alternate({"first": ask_with_a_new_prefix, "second": ask, "third": ask}, args.rounds)
    for name in ("second", "third"):
        print(
            f"first token after a prefix of {args.prefix}, s: first prompt {seconds['first']:.3f}, "
            f"{name} {seconds[name]:.3f}: {seconds['first'] / seconds[name]:.1f} x"
        )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=[name for name in NAMES if name != "auto"])
    parser.add_argument(
        "--model", default="mamba2-130m", help=f"a name in configs/models, a config file, or {' or '.join(SHAPES)}"
    )
    parser.add_argument("--layers", type=int, help="fewer than the model has, for a quick look")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--prefix", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    dtype = getattr(torch, torch_name(args.dtype))
    if args.model not in SHAPES:
        model = new_model(args.model, **({} if args.layers is None else {"num_hidden_layers": args.layers}))
    elif args.layers is None:
        model = convert(random_hybrid(args.model, dtype))
    else:
        parser.error("--layers does not apply to a hybrid")
    model.to(args.device, dtype)

    def tokens(count: int) -> list[int]:
        return torch.randint(1, model.config.vocab_size, (count,)).tolist()

    fresh = (tokens(PROMPT_LENGTH) for _ in itertools.count())  # no two alike, so that the cache never helps
    layers, threads = model.config.num_hidden_layers, torch.get_num_threads()
    print(f"{args.model}, {layers} layers, {args.dtype}, {args.device}, {threads} threads, medians of {args.rounds}")
    with Engine(model, frozen=True, max_batch=args.batch, speculate=False) as engine:
        compare_batch_sizes(engine, fresh, args)
        compare_with_generate(engine, model, fresh, args)
        compare_first_tokens(engine, tokens, args)


if __name__ == "__main__":
    main()
