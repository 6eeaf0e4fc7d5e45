"""mamba2-130m in fp32, int8 and int4: against llama.cpp's like types, against streaming the weights, and in memory.

    python -m benchmarks.quantized [--llama-cpp FOLDER ...] [--only decode]

Given several builds of llama.cpp, each row takes the fastest. The model has random weights, and is made once.
"""

import argparse
import shutil
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers

from mamba2_npu import Engine, load_model, quantize
from mamba2_npu.backends.cpu import extension
from mamba2_npu.hf.loading import new_model

from . import streaming
from .engine import decode_rate
from .gguf_file import write_gguf
from .harness import Measurement, in_fresh_process, resident_mib, seconds, take_turns
from .llama_cpp import Build
from .model import MODEL, SEQUENCES, decode_seconds
from .table import HEADER, Row, Timings

PROMPT, NEW_TOKENS = 512, 32
FOUR_BIT = ("Q4_0", "Q4_K_M", "IQ4_NL")
LIKE = {"fp32": ("F32",), "int8": ("Q8_0",), "int4": FOUR_BIT}


def prepare(folder: Path, build: Build) -> None:
    """Saves the model in our types and in llama.cpp's."""
    if not folder.exists():
        unfinished, model = folder.with_name("unfinished"), new_model(MODEL)
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        write_gguf(model, unfinished / "model.gguf")
        model.save_pretrained(unfinished / "fp32")
        for kind in ("int8", "int4"):
            load_model(unfinished / "fp32", device="cpu", quantize=kind).save_pretrained(unfinished / kind)
        unfinished.rename(folder)
    for peer in (peer for peers in LIKE.values() for peer in peers):
        build.quantized(folder / "model.gguf", peer)


def _memory_after_loading(small: Path, folder: Path) -> tuple[float, float]:
    """The growth of resident memory, and the weights' size, in MiB. Loading `small` first makes the late imports."""
    load_model(small, device="cpu")
    before = resident_mib("VmRSS")
    model = load_model(folder, device="cpu")
    return resident_mib("VmRSS") - before, sum(map(streaming.stored_bytes, model.parameters())) / 2**20


class Contest:
    def __init__(self, folder: Path, builds: list[Build], rounds: int) -> None:
        self.folder, self.builds, self.rounds = folder, builds, rounds
        self.model = cache(lambda kind: load_model(folder / kind, device="cpu"))
        # llama.cpp's benchmarks keep no prompts either.
        # Random weights repeat themselves, so drafts would flatter us.
        self.engine = cache(lambda kind: Engine(self.model(kind), frozen=True, cache_bytes=0, speculate=False))

    def timings(
        self, work: str, tokens: int, ours: Mapping[str, Measurement], peer: Callable[[Build, Path], float]
    ) -> Timings:
        """Ours and the like types of every build. `fastest` then names the best peer for each of ours."""
        theirs: dict[str, dict[str, Measurement]] = {}
        for kind in [kind for kind in ours if kind in LIKE]:
            theirs[kind] = {
                f"llama.cpp {like} (build {number})": partial(
                    peer, build, build.quantized(self.folder / "model.gguf", like)
                )
                for like in LIKE[kind]
                for number, build in enumerate(self.builds, 1)
            }
        for measure in ours.values():  # llama.cpp warms itself up in each call
            measure()
        contenders = dict(ours) | {key: measure for each in theirs.values() for key, measure in each.items()}
        timings = Timings(work, take_turns(contenders, self.rounds, warm_up=0), tokens)
        self.fastest = {kind: min(each, key=timings.seconds.__getitem__) for kind, each in theirs.items()}
        return timings

    def against_like(self, timings: Timings) -> list[Row]:
        return [row for kind, peer in self.fastest.items() for row in timings.speed(kind, peer)]

    def _prefill(self, model: Any) -> Measurement:
        ids = torch.randint(1, 30000, (1, PROMPT))
        return partial(seconds, torch.no_grad()(lambda: model(ids, logits_to_keep=1)))

    def prefill(self) -> Iterator[Row]:
        ours = {kind: self._prefill(self.model(kind)) for kind in LIKE}
        timings = self.timings(f"prefill of {PROMPT}", PROMPT, ours, partial(Build.seconds, prompt=PROMPT))
        yield from self.against_like(timings) + timings.speed("int8", "fp32")
        yield from timings.speed("int8", min(self.fastest.values(), key=timings.seconds.__getitem__))

    def _decode(self, kind: str, sequences: int, count: int) -> Measurement:
        """Through `Engine`, as the commands and the server decode."""
        prompts = torch.randint(1, 30000, (sequences, 8)).tolist()
        return lambda: sequences * count / decode_rate(self.engine(kind), prompts, count + 1)

    def decode(self) -> Iterator[Row]:
        readers = streaming.readers()
        ours = dict(readers)
        for kind in LIKE:
            ours[kind] = self._decode(kind, 1, NEW_TOKENS)
            ours[f"{kind} by generate"] = partial(decode_seconds, self.model(kind), NEW_TOKENS)
        timings = self.timings("decode", NEW_TOKENS, ours, partial(Build.seconds, generated=NEW_TOKENS))
        per_byte = min(timings.seconds[name] for name in readers)
        for kind, peer in self.fastest.items():
            timings.seconds[f"streaming {kind}"] = NEW_TOKENS * streaming.active_bytes(self.model(kind)) * per_byte
            for way in (kind, f"{kind} by generate"):
                yield from timings.speed(way, peer) + timings.time(way, f"streaming {kind}")

    def batch(self) -> Iterator[Row]:
        count = NEW_TOKENS // 2
        ours = {kind: self._decode(kind, SEQUENCES, count) for kind in LIKE}
        peer = partial(Build.batched_decode_seconds, sequences=SEQUENCES, generated=count)
        yield from self.against_like(self.timings(f"decode of {SEQUENCES} sequences", SEQUENCES * count, ours, peer))

    def memory(self) -> Iterator[Row]:
        small = self.folder / "small"
        quantize(new_model({"hidden_size": 64, "num_hidden_layers": 1, "vocab_size": 64}), "int8").save_pretrained(
            small
        )
        for kind in ("int8", "int4"):
            grown, held = in_fresh_process(_memory_after_loading, small, self.folder / kind)
            stored = (self.folder / kind / "model.safetensors").stat().st_size / 2**20
            against = f"weights of {held:.0f} MiB, from a file of {stored:.0f} MiB"
            yield Row("memory after loading", f"{kind} {grown:.0f} MiB", against, grown / held, "x the weights")


def main() -> None:
    parts = ("prefill", "decode", "batch", "memory")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", nargs="+", type=Path, help="folders of its programs (default: from PATH)")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark-models"), help="keeps 2 GB between runs")
    parser.add_argument("--only", nargs="*", choices=parts, default=parts)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    transformers.logging.disable_progress_bar()
    builds = [Build(folder) for folder in args.llama_cpp] if args.llama_cpp else [Build.on_path()]
    prepare(args.work / MODEL, builds[0])
    print(f"ours: {extension.instruction_set}, {args.threads} threads")
    for number, build in enumerate(builds, 1):
        print(f"llama.cpp, build {number}: {build.instruction_sets(args.work / MODEL / 'model.Q8_0.gguf')}")
    print(HEADER)
    contest = Contest(args.work / MODEL, builds, args.rounds)
    for part in args.only:
        for row in getattr(contest, part)():
            print(row, flush=True)


if __name__ == "__main__":
    main()
