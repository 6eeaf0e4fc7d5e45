"""A hybrid in the engine against itself and against transformers, with random weights in the shape of Falcon-H1-0.5B.

python -m benchmarks.hybrid_engine [--device npu:0] [--config config.json]
"""

import argparse
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from mamba2_npu import Engine
from mamba2_npu.utils.dtypes import NAMES, torch_name

from .engine import PROMPT_LENGTH, decode_rate
from .harness import alternate, seconds, take_turns

FALCON_H1_05B = {
    "vocab_size": 32784,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 16384,
    "mamba_d_ssm": 1536,
    "mamba_n_heads": 24,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
    "mamba_n_groups": 1,
    "mamba_chunk_size": 128,
    "mamba_rms_norm": False,
    "tie_word_embeddings": False,
}
Tokens = Callable[[int], list[int]]


def stock_step_times(model: Any, prompts: list[list[int]], new_tokens: int) -> list[float]:
    """When `generate` had each token's logits, for the prompts as one left-padded batch."""
    rows, times = [torch.tensor(prompt, device=model.device) for prompt in prompts], []
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")

    def note_time(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores[0, 0].item()  # waits for the device
        times.append(time.perf_counter())
        return scores

    options = {"max_new_tokens": new_tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    model.generate(ids, attention_mask=(ids != 0).long(), logits_processor=[note_time], **options)
    return times


def stock_decode_rate(model: Any, prompts: list[list[int]], new_tokens: int) -> float:
    times = stock_step_times(model, prompts, new_tokens)
    return len(prompts) * (len(times) - 1) / (times[-1] - times[0])


def compare_batches(engine: Engine, model: Any, tokens: Tokens, args: argparse.Namespace) -> None:
    def prompts(count: int) -> list[list[int]]:
        return [tokens(length) for length in itertools.islice(itertools.cycle(range(PROMPT_LENGTH, 8, -1)), count)]

    rates = take_turns(
        {
            "one": lambda: decode_rate(engine, prompts(1), args.new_tokens),
            "many": lambda: decode_rate(engine, prompts(args.batch), args.new_tokens),
            "stock": lambda: stock_decode_rate(model, prompts(args.batch), args.new_tokens),
        },
        args.rounds,
    )
    print(f"decoding, tokens/s: {args.batch} requests {rates['many']:.1f}")
    print(f"  1 request {rates['one']:.1f}: {rates['many'] / rates['one']:.2f} x")
    print(f"  transformers' padded batch {rates['stock']:.1f}: {rates['many'] / rates['stock']:.2f} x")


def compare_whole_jobs(engine: Engine, model: Any, tokens: Tokens, args: argparse.Namespace) -> None:
    """Prompts of 16, 32, 48... tokens, from the first prefill to the last token. It runs once, since it is long."""
    prompts, count = [tokens(PROMPT_LENGTH * (row + 1)) for row in range(args.batch)], 2 * args.new_tokens
    ours = seconds(lambda: decode_rate(engine, prompts, count))
    stock = seconds(lambda: stock_step_times(model, prompts, count))
    print(f"prefill and {count} tokens each, s: engine {ours:.1f}, transformers {stock:.1f}: {stock / ours:.2f} x")


def compare_turns(engine: Engine, tokens: Tokens, args: argparse.Namespace) -> None:
    """The time to the first token of a long prompt, and of a second turn that adds a question to its answer."""
    history, arrivals, started = tokens(args.prefix), [], time.perf_counter()
    first = engine.submit(
        history, max_new_tokens=4, stop_tokens=(), on_token=lambda _: arrivals.append(time.perf_counter())
    )
    history += first.result()
    uncached = arrivals[0] - started
    turn = {"cached": lambda: engine.submit(history + tokens(PROMPT_LENGTH), max_new_tokens=1).result()}
    cached = alternate(turn, args.rounds)["cached"]
    print(
        f"first token after {args.prefix}, s: uncached {uncached:.2f}, cached {cached:.2f}: {uncached / cached:.1f} x"
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=[name for name in NAMES if name != "auto"])
    parser.add_argument("--config", help="another hybrid's config.json")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=8)
    parser.add_argument("--prefix", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    config = (
        AutoConfig.from_pretrained(args.config) if args.config else AutoConfig.for_model("falcon_h1", **FALCON_H1_05B)
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch_name(args.dtype)).to(args.device).eval()

    def tokens(count: int) -> list[int]:
        return torch.randint(1, config.vocab_size, (count,)).tolist()

    size, threads = model.num_parameters() / 1e9, torch.get_num_threads()
    print(f"{config.model_type}, {size:.2f}B, {args.dtype}, {args.device}, {threads} threads, medians of {args.rounds}")
    with Engine(model, frozen=True, max_batch=args.batch) as engine:  # it leaves `model` stock
        compare_batches(engine, model, tokens, args)
        compare_turns(engine, tokens, args)
        compare_whole_jobs(engine, model, tokens, args)


if __name__ == "__main__":
    main()
