"""llama.cpp as a peer, with our model's weights.

    python -m benchmarks.llama_cpp runs/demo

checks that it continues some prompts with the same greedy tokens as we do, on a byte-level model such as the demo's.
Its programs must be on PATH.
"""

import argparse
import json
import re
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

from mamba2_npu import Mamba2ForCausalLM
from mamba2_npu.hf.loading import load_tokenizer

from .gguf_file import write_gguf

PROMPTS = ("The for statement", "class ", "When an exception is raised", "A dictionary", "x = 1\n")
# Its other defaults are its fastest on a CPU. Which of these wins depends on the model and on the work.
SETTINGS = ("-fa on", "-fa off")


def byte_vocabulary(tokenizer: Any, size: int) -> list[bytes]:
    """For `write_gguf`, from a byte-level model's tokenizer."""
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    vocabulary = [bytes(byte_of[character] for character in token) for token in tokens]
    return vocabulary + [f"<unused {index}>".encode() for index in range(len(vocabulary), size)]


@dataclass(frozen=True)
class Build:
    """The folder of one build's programs. Times are by llama.cpp's own clock, after its own warm-up."""

    folder: Path

    @classmethod
    def on_path(cls) -> "Build":
        if (program := shutil.which("llama-bench")) is None:
            raise SystemExit("llama-bench is not on PATH")
        return cls(Path(program).parent)

    def run(self, program: str, *arguments: object) -> subprocess.CompletedProcess:
        return subprocess.run([self.folder / program, *map(str, arguments)], check=True, capture_output=True)

    def instruction_sets(self, path: Path) -> str:
        """What its CPU kernels were compiled for. Some packaged builds have no AVX, and are several times slower."""
        # It prints them, and then stops for want of a text.
        done = subprocess.run([self.folder / "llama-perplexity", "-m", path, "--no-warmup"], capture_output=True)
        line = re.search(r"system_info:.*", (done.stdout + done.stderr).decode(errors="replace"))
        return ", ".join(re.findall(r"(\w+) = 1 \|", line[0].partition("CPU :")[2])) if line else "not reported"

    def quantized(self, path: Path, kind: str) -> Path:
        result = path if kind == "F32" else path.with_suffix(f".{kind}.gguf")
        if not result.exists():
            self.run("llama-quantize", path, path.with_suffix(".unfinished"), kind)
            path.with_suffix(".unfinished").rename(result)
        return result

    def seconds(
        self, path: Path, prompt: int = 0, generated: int = 0, depth: int = 0, repeats: int = 1, setting: str = ""
    ) -> float:
        """The median of `repeats` times, each after the same `depth` tokens."""
        options = ("-t", torch.get_num_threads(), "-p", prompt, "-n", generated, "-d", depth, "-r", repeats)
        report = json.loads(self.run("llama-bench", "-m", path, *options, *setting.split(), "-o", "jsonl").stdout)
        return statistics.median(report["samples_ns"]) / 1e9

    def batched_decode_seconds(self, path: Path, sequences: int, generated: int, setting: str = "") -> float:
        """Every sequence gets random tokens of its own."""
        threads = ("-t", torch.get_num_threads(), "-tb", torch.get_num_threads())
        # By default it would set aside memory for the model's whole context.
        sizes = ("-npp", 8, "-ntg", generated, "-npl", sequences, "-c", sequences * (16 + generated))
        options = (*threads, *sizes, *setting.split(), "--output-format", "jsonl")
        return json.loads(self.run("llama-batched-bench", "-m", path, *options).stdout)["t_tg"]


@dataclass
class FastestSetting:
    """A measurement that tries each of `SETTINGS` in its first turn, and keeps the fastest for the others."""

    seconds: Callable[..., float]
    setting: str | None = None

    def __call__(self) -> float:
        if self.setting is not None:
            return self.seconds(setting=self.setting)
        fastest, self.setting = min((self.seconds(setting=setting), setting) for setting in SETTINGS)
        return fastest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the folder of a byte-level model")
    parser.add_argument("--new-tokens", type=int, default=200)
    args = parser.parse_args()

    model, tokenizer = Mamba2ForCausalLM.from_pretrained(args.model), load_tokenizer(args.model)
    vocabulary = byte_vocabulary(tokenizer, model.config.vocab_size)
    with tempfile.TemporaryDirectory() as folder:
        path = write_gguf(model, Path(folder, "model.gguf"), vocabulary)
        for prompt in PROMPTS:
            ids = torch.tensor([tokenizer.encode(prompt, add_special_tokens=False)])
            ids = model.generate(ids, max_new_tokens=args.new_tokens, do_sample=False)[0]
            ours = b"".join(vocabulary[index] for index in ids if index != tokenizer.eos_token_id)
            theirs = Build.on_path().run("llama-simple", "-m", path, "-n", args.new_tokens, prompt).stdout
            if not theirs.startswith(ours):
                raise SystemExit(f"The continuations differ.\nours: {ours!r}\nllama.cpp's: {theirs!r}")
            print(f"{prompt!r}: the same {len(ids)} tokens")


if __name__ == "__main__":
    main()
