"""Continue a prompt. The text goes to standard output as it is made, and the speed to standard error."""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

from .model_options import add_model_arguments, load, number, open_text

_PROMPT_PIECE = 2048  # tokens read at once, which bounds a long prompt's memory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", help="the text to continue (default: standard input)")
    source.add_argument("--file", help="a UTF-8 file that is the prompt, less its last line break")
    source.add_argument("--prompts", type=Path, help="a file of many prompts, which the engine runs together")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's message, in the chat template")
    parser.add_argument("--echo", action="store_true", help="print the prompt before its continuation")
    parser.add_argument("--max-new-tokens", type=number(int, 1), default=256, help="default: %(default)s")
    parser.add_argument("--temperature", type=number(float, 0), default=0.0, help="0, the default, is greedy")
    parser.add_argument("--top-k", type=number(int, 0), default=0, help="sample among the k likeliest (default: all)")
    parser.add_argument("--top-p", type=number(float, 1e-9, 1), default=1.0, help="sample within this probability mass")
    parser.add_argument("--seed", type=number(int, 0, 2**63 - 1), help="makes sampling repeatable")
    parser.add_argument("--max-batch", type=number(int, 1), default=8, help="with --prompts (default: %(default)s)")


def _read_prompt(args: argparse.Namespace) -> str:
    if args.prompt is not None:
        return args.prompt
    if args.file is None and sys.stdin.isatty():
        print("Type the prompt, then Ctrl-D.", file=sys.stderr)
    with open_text(args.file or "-") as pieces:
        return "".join(pieces).removesuffix("\n")


def _write(text: str) -> None:
    print(text, end="", flush=True)


class _Timed:
    """A streamer that notes when the prompt and each token arrived."""

    def __init__(self, streamer: Any) -> None:
        self.streamer, self.times = streamer, list[float]()

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())
        self.streamer.put(value)

    def end(self) -> None:
        self.streamer.end()

    def report(self, prompt_length: int) -> str:
        started, first, *later = self.times
        rate = len(later) / (later[-1] - first) if later else 1 / (first - started)
        return (
            f"prompt: {prompt_length} tokens, {prompt_length / (first - started):.1f} tokens/s; "
            f"generated: {1 + len(later)} tokens, {rate:.1f} tokens/s"
        )


def run(args: argparse.Namespace) -> None:
    if not args.temperature and (args.top_k or args.top_p < 1):
        raise ValueError("--top-k and --top-p shape sampling, but --temperature is 0 (greedy); give one above 0")
    if args.prompts is not None:
        from . import prompt_file

        args.prompts.open("rb").close()  # before the model, which can take minutes to load
        prompt_file.run(*load(args), args)
        return
    prompt = _read_prompt(args)
    model, tokenizer = load(args)

    import torch

    from ..hf.text import PieceStreamer
    from ..hf.tokenizer import encode_prompt, stop_token_ids

    ids = torch.tensor([encode_prompt(tokenizer, prompt, args.chat)], device=model.device)
    stops = stop_token_ids(model, tokenizer)
    sampling = {"temperature": args.temperature, "top_k": args.top_k, "top_p": args.top_p} if args.temperature else {}
    if args.seed is None:
        torch.seed()
    else:
        torch.manual_seed(args.seed)
    if args.echo:
        _write(prompt + "\n" if args.chat else prompt)
    streamer = _Timed(PieceStreamer(tokenizer, _write, stops))
    with torch.inference_mode():
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=args.max_new_tokens,
            do_sample=bool(sampling),
            num_beams=1,
            use_cache=True,  # a trainer may have saved it as off
            eos_token_id=stops or None,
            pad_token_id=stops[0] if stops else None,
            prefill_chunk_size=_PROMPT_PIECE,
            streamer=streamer,
            **sampling,
        )
    _write("\n")
    print(streamer.report(ids.shape[1]), file=sys.stderr)
