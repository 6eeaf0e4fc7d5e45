"""Streaming over HTTP, against the bare engine, `generate` and llama.cpp's server, with random weights on a CPU.

python -m benchmarks.serve [--weights int8] [--llama-cpp FOLDER] [--clients 8] [--rounds 5]

Every contender gets new prompts of 16 tokens and decodes greedily. A rate is all new tokens over the whole time,
prefill included. The clients run on the same cores as the servers. llama.cpp gets the same weights in its like
type, and is left out unless it is on PATH or in FOLDER. No prompt repeats, so all prefix caches are off.
"""

import argparse
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from mamba2_npu import Engine, load_model
from mamba2_npu.backends.cpu import extension
from mamba2_npu.hf.loading import new_model

from .gguf_file import write_gguf
from .harness import alternate
from .llama_cpp import Build
from .quantized import LIKE
from .serve_process import events, llama_server, our_server, send

PROMPT_LENGTH = 16


def over_http(url: str, prompts: list[list[int]], new_tokens: int) -> None:
    def client(prompt: list[int]) -> None:
        fields = {"model": "model", "prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "stream": True}
        with closing(send(url, "/v1/completions", fields)) as connection:
            words = "".join(chunk["choices"][0]["text"] for chunk in events(connection.getresponse())).split()
        if len(words) != new_tokens:
            raise SystemExit(f"{url} sent {len(words)} tokens, not {new_tokens}")

    with ThreadPoolExecutor(len(prompts)) as clients:
        list(clients.map(client, prompts))


def compare(
    contenders: dict[str, Callable[..., object]], clients: int, vocab_size: int, args: argparse.Namespace
) -> None:
    def with_new_prompts(work: Callable[..., object]) -> None:
        work(torch.randint(1, vocab_size, (clients, PROMPT_LENGTH)).tolist(), args.new_tokens)

    seconds = alternate({name: partial(with_new_prompts, work) for name, work in contenders.items()}, args.rounds)
    ours = seconds.pop("serve")
    for name, theirs in seconds.items():
        rates = f"serve {clients * args.new_tokens / ours:.1f}, {name} {clients * args.new_tokens / theirs:.1f}"
        print(f"{clients} at once, tokens/s: {rates}: {theirs / ours:.2f} x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="mamba2-130m", help="a name in configs/models, or a config file")
    parser.add_argument("--weights", choices=("fp32", "int8"), default="fp32")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of its programs (default: from PATH)")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    torch.manual_seed(0)
    threads = torch.get_num_threads()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        new_model(args.model, eos_token_id=None).save_pretrained(folder)
        scheme = None if args.weights == "fp32" else args.weights
        model = load_model(folder, device="cpu", quantize=scheme)
        words = [f"w{token}" for token in range(model.config.vocab_size)]  # so that each token is a chunk of its own
        vocabulary = models.WordLevel({word: token for token, word in enumerate(words)}, unk_token=words[0])
        PreTrainedTokenizerFast(tokenizer_object=Tokenizer(vocabulary)).save_pretrained(folder)

        options = ["--device=cpu", f"--max-batch={args.clients}", "--cache-bytes=0"]
        options += [f"--quantize={scheme}"] if scheme else []
        url = stack.enter_context(our_server(folder, *options))
        servers = {"serve": partial(over_http, url)}
        if args.llama_cpp or shutil.which("llama-server"):
            build, (like,) = Build(args.llama_cpp) if args.llama_cpp else Build.on_path(), LIKE[args.weights]
            pieces = [f" {word}".encode() for word in words]
            path = build.quantized(write_gguf(load_model(folder, device="cpu"), folder / "model.gguf", pieces), like)
            print(f"llama.cpp, {like}: {build.instruction_sets(path)}")
            flags = ("-t", threads, "-tb", threads, "-np", args.clients, "-c", 512 * args.clients)
            flags += ("--cache-ram", 0, "--ctx-checkpoints", 0)
            servers["llama-server"] = partial(over_http, stack.enter_context(llama_server(build.folder, path, *flags)))
        engine = stack.enter_context(Engine(model, frozen=True, max_batch=args.clients, cache_bytes=0, speculate=False))

        def bare(prompts: list[list[int]], new_tokens: int) -> None:
            for request in [engine.submit(prompt, max_new_tokens=new_tokens) for prompt in prompts]:
                request.result()

        def generate(prompts: list[list[int]], new_tokens: int) -> None:
            model.generate(torch.tensor(prompts), max_new_tokens=new_tokens, do_sample=False)

        print(
            f"{args.model}, {args.weights}, {extension.instruction_set}, {threads} threads, medians of {args.rounds}",
            flush=True,
        )
        compare(servers | {"Engine": bare}, args.clients, len(words), args)
        compare({"serve": servers["serve"], "generate": generate}, 1, len(words), args)


if __name__ == "__main__":
    main()
