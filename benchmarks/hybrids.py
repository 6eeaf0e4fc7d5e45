"""Quantised hybrids in `Engine` on a CPU: against llama.cpp, against streaming their weights, and with an adapter.

    python -m benchmarks.hybrids --llama-cpp FOLDER [--checkpoint FOLDER]
    python -m benchmarks.hybrids --no-llama-cpp --shapes granite --types int4 --only decode

The rows are:

    prefill   a prompt of 512 tokens
    decode    one sequence, and the most that the memory's rate would allow against llama.cpp
    batch     8 sequences; by default only for models with experts
    long      one sequence after 4,096 tokens; by default only for the others
    adapter   one sequence with an unmerged LoRA adapter of rank 16, against none
    mixed     8 requests on four such adapters, against 8 on none, with their prefill

The programs take turns, and each shows its median. llama.cpp tries its settings in the first turn, and keeps the best.
"""

import argparse
import gc
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path

import peft
import torch
import transformers
from torch import nn
from transformers import GenerationConfig, PreTrainedModel

from mamba2_npu import Engine, load_model

from . import streaming
from .engine import decode_rate
from .gguf_file import write_gguf
from .harness import Measurement, seconds, take_turns
from .llama_cpp import Build, FastestSetting
from .shapes import SHAPES, random_hybrid
from .table import HEADER, Row, Timings

ROWS = ("prefill", "decode", "batch", "long", "adapter", "mixed")
LIKE = {"int8": "Q8_0", "int4": "Q4_0"}
PROMPT, SHORT_PROMPT, LONG_PROMPT, SEQUENCES, RANK = 512, 8, 4096, 8, 16
# llama.cpp prefills the long prompt again in every turn, so that row has few turns, which each decode several times.
LONG_ROUNDS, LONG_REPEATS = 2, 3


def save_once(folder: Path, make: Callable[[], PreTrainedModel]) -> Path:
    if not folder.exists():
        unfinished = folder.with_name("unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        make().save_pretrained(unfinished, max_shard_size="1GB")
        unfinished.rename(folder)
        gc.collect()  # a model has cycles, and would stay in memory beside the next
    return folder


def prepare(folder: Path, checkpoint: Path | None, kinds: list[str], build: Build | None) -> None:
    """Makes the files that `folder` lacks, from the checkpoint or else in the shape that the folder is named after."""
    source = checkpoint or save_once(folder / "fp16", partial(random_hybrid, folder.name, torch.float16))
    for kind in kinds:
        save_once(folder / kind, partial(load_model, source, device="cpu", quantize=kind))
    missing = [LIKE[kind] for kind in kinds if not (folder / f"model.{LIKE[kind]}.gguf").exists()]
    if build is not None and missing:
        unquantized = write_gguf(load_model(source, device="cpu", dtype=torch.float16), folder / "model.gguf")
        for like in missing:
            build.quantized(unquantized, like)
        unquantized.unlink()
        gc.collect()


def with_adapter(model: PreTrainedModel, new_tokens: int = 4) -> peft.PeftModel:
    """Adapts what the recipe lora-chat does: the linear layers, the experts, and the rows of some new tokens."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    vocabulary = [embeddings] if head.weight is embeddings.weight else [embeddings, head]
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear) and module is not head]
    if model.config.model_type in ("falcon_h1", "nemotron_h"):  # PEFT refuses their out_proj
        linear = [name for name in linear if not name.endswith(".out_proj")]
    tokens = list(range(model.config.vocab_size - new_tokens, model.config.vocab_size))
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=RANK,
        lora_alpha=2 * RANK,
        target_modules=linear,
        target_parameters=list(streaming.routed_experts(model)) or None,
        trainable_token_indices={
            name: tokens for name, module in model.named_modules() if module in vocabulary and tokens
        }
        or None,
    )
    adapted = peft.get_peft_model(model, config)
    for name, weight in adapted.named_parameters():
        if ".lora_B." in name:
            nn.init.normal_(weight, std=0.01)  # PEFT's zeros would be an adapter that does nothing
    return adapted


def open_engine(model: nn.Module, cache_bytes: int = 0, adapters: dict[str, str] | None = None) -> Engine:
    """It decodes greedily. By default it keeps no prompts, as llama.cpp's benchmarks keep none.

    Random weights repeat themselves, so drafts would flatter it.
    """
    return Engine(
        model,
        adapters=adapters,
        frozen=True,
        cache_bytes=cache_bytes,
        generation_config=GenerationConfig(),
        speculate=False,
    )


@dataclass
class Contest:
    """One model in one type. Each row opens its own engine, so that no idle one takes time from it."""

    folder: Path
    kind: str
    build: Build | None
    readers: dict[str, Measurement]
    rounds: int
    new_tokens: int

    def __post_init__(self) -> None:
        self.model = load_model(self.folder / self.kind, device="cpu")

    def rows(self, names: list[str] | None) -> Iterator[Row]:
        usual = ["prefill", "decode", "batch" if streaming.routed_experts(self.model) else "long", "adapter", "mixed"]
        for name in names or usual:
            gc.collect()
            yield from getattr(self, name)()

    def _prompts(self, count: int, length: int) -> list[list[int]]:
        return torch.randint(self.model.config.vocab_size, (count, length)).tolist()

    def _decode_seconds(self, engine: Engine, prompts: list[list[int]]) -> float:
        return len(prompts) * self.new_tokens / decode_rate(engine, prompts, self.new_tokens + 1)

    def _short_decode(self, engine: Engine, sequences: int = 1) -> Measurement:
        return lambda: self._decode_seconds(engine, self._prompts(sequences, SHORT_PROMPT))

    def _race(
        self, work: str, tokens: int, ours: dict[str, Measurement], theirs: Callable[..., float] | None, rounds: int
    ) -> tuple[Timings, str | None]:
        """The timings, and the name of llama.cpp's among them if it ran. `theirs` is a method of `Build`."""
        work = f"{self.folder.name}, {work}"
        for measure in ours.values():  # llama.cpp warms itself up in each call
            measure()
        if self.build is None or theirs is None:
            return Timings(work, take_turns(ours, rounds, warm_up=0), tokens), None
        peer = FastestSetting(partial(theirs, self.build, self.folder / f"model.{LIKE[self.kind]}.gguf"))
        medians = take_turns(ours | {"peer": peer}, rounds, warm_up=0)
        name = f"llama.cpp {LIKE[self.kind]} ({peer.setting})"
        medians[name] = medians.pop("peer")
        return Timings(work, medians, tokens), name

    def _against(self, timings: Timings, peer: str | None) -> list[Row]:
        return timings.rate(self.kind) if peer is None else timings.speed(self.kind, peer)

    def prefill(self) -> list[Row]:
        with open_engine(self.model) as engine:
            ours = partial(seconds, lambda: engine.submit(*self._prompts(1, PROMPT), max_new_tokens=1).result())
            theirs = partial(Build.seconds, prompt=PROMPT)
            return self._against(*self._race(f"prefill of {PROMPT}", PROMPT, {self.kind: ours}, theirs, self.rounds))

    def decode(self) -> list[Row]:
        with open_engine(self.model) as engine:
            ours = {self.kind: self._short_decode(engine)} | self.readers
            theirs = partial(Build.seconds, generated=self.new_tokens)
            timings, peer = self._race("decode", self.new_tokens, ours, theirs, self.rounds)
        per_byte, size = min(timings.seconds[name] for name in self.readers), streaming.active_bytes(self.model)
        floor = f"streaming {size / 1e6:.0f} MB at {1e-9 / per_byte:.1f} GB/s,"
        timings.seconds[floor] = self.new_tokens * size * per_byte
        rows = timings.time(self.kind, floor)
        if peer is not None:
            ceiling = Timings(f"{timings.work}, the most that memory allows", timings.seconds, self.new_tokens)
            rows += timings.speed(self.kind, peer) + ceiling.speed(floor, peer)
        return rows

    def batch(self) -> list[Row]:
        """Both programs get different tokens in every sequence, so that they reach as many experts."""
        work, tokens = f"decode of {SEQUENCES} sequences", SEQUENCES * self.new_tokens
        with open_engine(self.model) as engine:
            ours = {self.kind: self._short_decode(engine, SEQUENCES)}
            theirs = partial(Build.batched_decode_seconds, sequences=SEQUENCES, generated=self.new_tokens)
            return self._against(*self._race(work, tokens, ours, theirs, self.rounds))

    def long(self) -> list[Row]:
        work, prompts = f"decode after {LONG_PROMPT:,} tokens", self._prompts(1, LONG_PROMPT)
        with open_engine(self.model, cache_bytes=2**30) as engine:

            def ours() -> float:
                return statistics.median(self._decode_seconds(engine, prompts) for _ in range(LONG_REPEATS))

            theirs = partial(Build.seconds, generated=self.new_tokens, depth=LONG_PROMPT, repeats=LONG_REPEATS)
            rounds = min(self.rounds, LONG_ROUNDS)
            return self._against(*self._race(work, self.new_tokens, {self.kind: ours}, theirs, rounds))

    def adapter(self) -> list[Row]:
        adapted, name = with_adapter(load_model(self.folder / self.kind, device="cpu")), f"{self.kind} with LoRA"
        with open_engine(self.model) as plain, open_engine(adapted) as tuned:
            ours = {name: self._short_decode(tuned), self.kind: self._short_decode(plain)}
            timings, _ = self._race("decode with an adapter", self.new_tokens, ours, None, self.rounds)
        return timings.speed(name, self.kind)

    def _answer(self, engine: Engine, adapters: list[str | None]) -> None:
        engine.pause()
        requests = [
            engine.submit(prompt, max_new_tokens=self.new_tokens, stop_tokens=(), adapter=adapter)
            for prompt, adapter in zip(self._prompts(SEQUENCES, SHORT_PROMPT), cycle(adapters))
        ]
        engine.resume()
        for request in requests:
            request.result()

    def mixed(self) -> list[Row]:
        """Each adapter is a copy of one file, in memory of its own."""
        name = f"{self.kind} on four adapters"
        with tempfile.TemporaryDirectory() as folder:
            adapted = with_adapter(load_model(self.folder / self.kind, device="cpu"))
            adapted.save_pretrained(folder, save_embedding_layers=False)
            del adapted
            tuned = open_engine(self.model, adapters=dict.fromkeys("abcd", folder))
        with open_engine(self.model) as plain, tuned:
            ours = {
                name: partial(seconds, partial(self._answer, tuned, [*"abcd"])),
                self.kind: partial(seconds, partial(self._answer, plain, [None])),
            }
            timings, _ = self._race(f"{SEQUENCES} requests", SEQUENCES * self.new_tokens, ours, None, self.rounds)
        return timings.speed(name, self.kind)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=list(SHAPES), help="alone, it picks none")
    parser.add_argument("--checkpoint", nargs="+", type=Path, default=[], help="folders of float models, to run too")
    parser.add_argument("--types", nargs="+", choices=LIKE, default=list(LIKE))
    parser.add_argument("--only", nargs="+", choices=ROWS, help="the rows")
    parser.add_argument("--rounds", type=positive, default=3, help=f"turns; `long` takes at most {LONG_ROUNDS}")
    parser.add_argument("--new-tokens", type=positive, default=32, help="decoded for each sequence in a turn")
    parser.add_argument("--threads", type=positive, default=2)
    peer = parser.add_mutually_exclusive_group()
    peer.add_argument("--llama-cpp", type=Path, help="the folder of its programs (default: from PATH)")
    peer.add_argument("--no-llama-cpp", action="store_true")
    parser.add_argument(
        "--work",
        type=Path,
        default=Path("runs/benchmark-models"),
        help="keeps each model's files under its name between runs, 22 GB in all; delete them if a checkpoint changes",
    )
    args = parser.parse_args(argv)

    models: dict[Path, Path | None] = {args.work / shape: None for shape in args.shapes}
    for checkpoint in map(Path.resolve, args.checkpoint):
        folder = args.work / "checkpoints" / checkpoint.name
        if not (checkpoint / "config.json").is_file():
            parser.error(f"{checkpoint} has no config.json")
        if folder in models:
            parser.error(f"two checkpoints are named {checkpoint.name}")
        models[folder] = checkpoint

    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    transformers.logging.disable_progress_bar()
    build = None if args.no_llama_cpp else Build(args.llama_cpp) if args.llama_cpp else Build.on_path()
    for folder, checkpoint in models.items():
        prepare(folder, checkpoint, args.types, build)
    print(f"{args.threads} threads, medians of {args.rounds}; torch {torch.__version__}")
    if build is not None and models:
        print(f"llama.cpp: {build.instruction_sets(next(iter(models)) / f'model.{LIKE[args.types[0]]}.gguf')}")
    print(HEADER, flush=True)
    readers = streaming.readers()
    for folder in models:
        for kind in args.types:
            for row in Contest(folder, kind, build, readers, args.rounds, args.new_tokens).rows(args.only):
                print(row, flush=True)


if __name__ == "__main__":
    main()
