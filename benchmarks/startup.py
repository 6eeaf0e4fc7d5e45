"""How long a model takes to start on a CPU: from a new process to the first token, and loading alone.

    python -m benchmarks.startup first-token MODEL [--tokenizer FOLDER] [--against CHECKOUT]
    python -m benchmarks.startup loading MODEL[:TYPE] ... [--against CHECKOUT]

`--against` also times another checkout of this project, in the same run. The files should be in the page cache.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

# Each program first imports what any user of transformers must, and notes when that is done. `report` notes the end.
_START = """
import sys, time, torch, transformers
getattr(transformers, sys.argv[1])
imported, model, tokenizer = time.time(), sys.argv[2], sys.argv[3]
def report():
    print("\\n", imported, time.time(), file=sys.__stdout__)
"""
WAYS = {
    "Engine": """
from mamba2_npu import Engine, load_model
with Engine(load_model(model)) as engine:
    next(iter(engine.submit(list(range(3, 11)), max_new_tokens=1)))
    report()
""",
    "generate": """
from mamba2_npu import load_model
load_model(model).generate(torch.arange(3, 11)[None], max_new_tokens=1)
report()
""",
    "the command, with its tokenizer": """
from mamba2_npu.cli import main
assert not main(["generate", model, "--tokenizer", tokenizer, "--prompt", "Once upon a time", "--max-new-tokens", "1"])
report()
""",
}
_LOADING = """
import gc, json, sys, time
from mamba2_npu import load_model
figures = []
for each in sys.argv[1:]:
    path, _, kind = each.partition(":")
    started = time.perf_counter()
    model = load_model(path, quantize=kind or None)
    figures.append((time.perf_counter() - started, sum(weight.numel() for weight in model.parameters())))
    del model
    gc.collect()
print(json.dumps(figures))
"""


def last_line(program: str, arguments: Sequence[str], checkout: Path, threads: int) -> str:
    settings = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": str(threads)}
    command = [sys.executable, "-P", "-c", program, *arguments]
    done = subprocess.run(command, env=settings, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout.splitlines()[-1]


def first_token(args: argparse.Namespace, checkouts: dict[str, Path]) -> None:
    print("| way | checkout | the imports | from there to the first token | as a share of the imports |")
    print("|---|---|---|---|---|")
    kind = json.loads((Path(args.model) / "config.json").read_bytes())["architectures"][0]
    arguments = kind, args.model, args.tokenizer or args.model
    for way, program in WAYS.items():
        times: dict[str, list[tuple[float, float]]] = {name: [] for name in checkouts}
        for name in [*checkouts] * args.rounds:
            started = time.time()
            imported, ended = map(float, last_line(_START + program, arguments, checkouts[name], args.threads).split())
            times[name].append((imported - started, ended - imported))
        for name, pairs in times.items():
            imports, rest = map(statistics.median, zip(*pairs, strict=True))
            print(f"| {way} | {name} | {imports:.2f} s | {rest:.2f} s | {rest / imports:.2f} |", flush=True)


def loading(args: argparse.Namespace, checkouts: dict[str, Path]) -> None:
    print("| model | checkout | seconds | per billion weights |\n|---|---|---|---|")
    for name, checkout in checkouts.items():
        figures = json.loads(last_line(_LOADING, args.models * args.rounds, checkout, args.threads))
        for index, model in enumerate(args.models):
            seconds, weights = map(statistics.median, zip(*figures[index :: len(args.models)], strict=True))
            print(f"| {model} | {name} | {seconds:.2f} | {seconds / weights * 1e9:.2f} |", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--against", type=Path, help="another checkout, with its extension built")
    shared.add_argument("--rounds", type=int, default=3)
    shared.add_argument("--threads", type=int, default=2)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parts = parser.add_subparsers(required=True)
    part = parts.add_parser("first-token", parents=[shared])
    part.add_argument("model", help="a folder")
    part.add_argument("--tokenizer", help="for the command, if the folder has none")
    part.set_defaults(run=first_token)
    part = parts.add_parser("loading", parents=[shared])
    part.add_argument("models", nargs="+", help="folders or GGUF files, each perhaps with :TYPE to quantise it on load")
    part.set_defaults(run=loading)
    args = parser.parse_args(argv)
    args.run(args, {"this": Path(__file__).parents[1]} | ({"other": args.against.resolve()} if args.against else {}))


if __name__ == "__main__":
    main()
