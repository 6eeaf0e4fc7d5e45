"""Every way into a model on a CPU, each against the engine or against the floor of its products.

    python -m benchmarks.interfaces [--shapes granite] [--types int8 bfloat16] [--only generate lm_eval]

The rows are:

    generate   one prompt of 16 tokens, whole calls, against the engine without speculation
    pipeline   the same through transformers' pipeline
    adapter    the same with an unmerged LoRA adapter of rank 16 in both
    beams      four beams, against four requests
    drop_in    mamba_ssm's `generate`, against the engine; only for mamba2-130m in a float type
    sampling   penalties and filters in `generate` and in the engine, and a JSON schema, each against greedy decoding
    batch      32 and 128 prompts of 4 to 16 tokens: `generate` against the engine, and the engine against the floor
    prompt     a prompt of 1,024 tokens and 8 new ones, likewise
    lm_eval    its scoring of 32 short answers and of one long text, against the floor
    eval       the command's scoring of a text, against the floor
    context    a prompt of 32,768 tokens, and decoding after it. It runs only if it is named
"""

import argparse
import gc
import itertools
import random
import string
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path

import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerFast

from mamba2_npu import Engine, Mamba2ForCausalLM, load_model
from mamba2_npu.compat.model import MambaConfig, MambaLMHeadModel
from mamba2_npu.hf.loading import new_model
from mamba2_npu.hf.model.perplexity import chunk_losses
from mamba2_npu.hf.tokenizers.streaming import token_stream

from . import harness
from .floors import Floor
from .harness import Measurement, seconds, take_turns
from .hybrids import LIKE, positive, prepare, save_once, with_adapter
from .shapes import SHAPES, random_hybrid
from .table import HEADER, Row, Timings

ROWS = ("generate", "pipeline", "adapter", "beams", "drop_in", "sampling", "batch", "prompt", "lm_eval", "eval")
FLOATS = ("float32", "bfloat16", "float16")
# So narrow that 32,768 tokens take seconds, and that all around the kernels shows.
_SMALL = {"hidden_size": 512, "num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]}
_SMALL |= {"num_attention_heads": 8, "mamba_n_heads": 16, "num_local_experts": 8, "num_experts_per_tok": 2}
MAKERS = {shape: partial(random_hybrid, shape, torch.float16) for shape in SHAPES} | {
    "small-granite": partial(random_hybrid, "granite", torch.float16, **_SMALL, intermediate_size=256),
    "mamba2-130m": partial(new_model, "mamba2-130m"),
}
SHORT_PROMPT, FEW_TOKENS = 16, 8
FILTERS = {"temperature": 0.8, "top_k": 0, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1}
# No answer can end within a row's tokens.
_ITEM = {"type": "object", "properties": {"name": {"type": "string"}, "count": {"type": "integer"}}}
SCHEMA = {"type": "array", "minItems": 200, "items": _ITEM | {"required": ["name", "count"]}}
Work = Callable[[], object]


def letter_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """It encodes each byte as a token. Its other tokens are short words, so that a grammar has them all to check."""
    words = ("".join(letters) for n in (2, 3, 4) for letters in itertools.product(string.ascii_lowercase, repeat=n))
    pieces = itertools.islice(itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words), size - 1)
    inner = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>", pad_token="<end>", padding_side="left")


def random_text(length: int) -> str:
    return "".join(random.choices(string.ascii_letters + string.digits, k=length))


class Contest:
    """One model in one type. Each row is a method."""

    def __init__(self, name: str, load: Callable[[], PreTrainedModel], args: argparse.Namespace) -> None:
        self.name, self.load, self.args, self.new_tokens = name, load, args, args.new_tokens
        self.model = load()
        self.model.generation_config = GenerationConfig(pad_token_id=0)
        self.floor = Floor(self.model)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerFast:
        return letter_tokenizer(self.model.config.vocab_size)

    def _engine(self, model: nn.Module | None = None, **options: object) -> Engine:
        settings = {"frozen": True, "cache_bytes": 0, "speculate": False, "generation_config": GenerationConfig()}
        return Engine(model or self.model, **settings | options)

    def _prompts(self, *lengths: int) -> list[Tensor]:
        return [torch.randint(1, self.model.config.vocab_size - 1, (length,)) for length in lengths]

    def _generate(self, model: nn.Module, prompts: list[Tensor], new_tokens: int, **options: object) -> Work:
        ids = nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
        inputs = {"input_ids": ids, "attention_mask": (ids != 0).long(), "max_new_tokens": new_tokens}
        return partial(model.generate, **inputs | options, eos_token_id=None)

    def _submit(self, engine: Engine, prompts: list[Tensor], new_tokens: int, **options: object) -> Work:
        def work() -> None:
            engine.pause()
            requests = [engine.submit(each, max_new_tokens=new_tokens, stop_tokens=(), **options) for each in prompts]
            engine.resume()
            for request in requests:
                request.result()

        return work

    def _race(self, work: str, tokens: int, works: dict[str, Work], floor: Measurement | None = None) -> Timings:
        contenders = {name: partial(seconds, each) for name, each in works.items()}
        medians = take_turns(contenders | ({"floor": floor} if floor else {}), self.args.rounds, self.args.warm_up)
        return Timings(f"{self.name}, {work}", medians, tokens)

    def _one_prompt(self, work: str, model: nn.Module, name: str, ours: Callable[[list[Tensor]], Work]) -> list[Row]:
        prompts = self._prompts(SHORT_PROMPT)
        with self._engine(model) as engine:
            works = {name: ours(prompts), "engine": self._submit(engine, prompts, self.new_tokens)}
            return self._race(work, self.new_tokens, works).speed(name, "engine")

    def generate(self) -> list[Row]:
        ours = partial(self._generate, self.model, new_tokens=self.new_tokens)
        return self._one_prompt("one prompt", self.model, "generate", ours)

    def pipeline(self) -> list[Row]:
        pipe = transformers.pipeline("text-generation", model=self.model, tokenizer=self.tokenizer, device="cpu")
        options = {"max_new_tokens": self.new_tokens, "min_new_tokens": self.new_tokens, "do_sample": False}
        ours = partial(pipe, random_text(SHORT_PROMPT), **options)
        return self._one_prompt("one prompt", self.model, "pipeline", lambda _: ours)

    def adapter(self) -> list[Row]:
        adapted = with_adapter(self.load()).eval()
        ours = partial(self._generate, adapted, new_tokens=self.new_tokens, do_sample=False, pad_token_id=0)
        return self._one_prompt("with LoRA", adapted, "generate", ours)

    def beams(self, count: int = 4) -> list[Row]:
        prompts = self._prompts(SHORT_PROMPT)
        with self._engine() as engine:
            works = {
                "generate": self._generate(self.model, prompts, self.new_tokens, num_beams=count),
                "engine": self._submit(engine, self._prompts(*[SHORT_PROMPT] * count), self.new_tokens),
            }
            return self._race(f"{count} beams", count * self.new_tokens, works).speed("generate", "engine")

    def drop_in(self) -> list[Row]:
        config = self.model.config
        if not isinstance(self.model, Mamba2ForCausalLM) or self.name.endswith(tuple(LIKE)):
            return []
        sizes = {"d_model": config.hidden_size, "n_layer": config.num_hidden_layers, "vocab_size": config.vocab_size}
        model = MambaLMHeadModel(MambaConfig(**sizes, ssm_cfg={"layer": "Mamba2"}), dtype=self.model.dtype).eval()

        def ours(prompts: list[Tensor]) -> Work:
            return partial(model.generate, prompts[0][None], SHORT_PROMPT + self.new_tokens)

        return self._one_prompt("the drop-in", model, "generate", ours)

    def sampling(self) -> list[Row]:
        prompts = self._prompts(SHORT_PROMPT)
        with self._engine(tokenizer=self.tokenizer) as engine:
            generate = partial(self._generate, self.model, prompts, self.new_tokens)
            submit = partial(self._submit, engine, prompts, self.new_tokens)
            works = {
                "generate": generate(do_sample=True, **FILTERS),
                "engine": submit(**FILTERS, presence_penalty=0.5, frequency_penalty=0.1),
                "engine with a schema": submit(**FILTERS, json_schema=SCHEMA),
                "greedy engine": submit(),
            }
            timings = self._race("sampling", self.new_tokens, works)
        return [row for name in list(works)[:-1] for row in timings.speed(name, "greedy engine")]

    def _against_both(self, work: str, lengths: list[int], new_tokens: int) -> list[Row]:
        prompts, totals = self._prompts(*lengths), [length + new_tokens - 1 for length in lengths]
        with self._engine(max_batch=len(prompts)) as engine:
            works = {
                "generate": self._generate(self.model, prompts, new_tokens),
                "engine": self._submit(engine, prompts, new_tokens),
            }
            timings = self._race(work, sum(totals), works, self.floor.of(totals, len(prompts) * new_tokens))
        return timings.speed("generate", "engine") + timings.speed("engine", "floor")

    def batch(self) -> Iterator[Row]:
        for size in self.args.batches:
            lengths = [random.randint(4, SHORT_PROMPT) for _ in range(size)]
            yield from self._against_both(f"{size} prompts", lengths, FEW_TOKENS)

    def prompt(self) -> list[Row]:
        return self._against_both(f"a prompt of {self.args.length:,}", [self.args.length], FEW_TOKENS)

    def context(self) -> list[Row]:
        return self._against_both(f"a prompt of {self.args.context:,}", [self.args.context], self.new_tokens)

    def lm_eval(self, questions: int = 8, choices: int = 4) -> Iterator[Row]:
        scorer = HFLM(self.model, tokenizer=self.tokenizer, batch_size=8, max_length=self.args.length)
        contexts = [random_text(random.randint(12, 36)) for _ in range(questions)]
        pairs = [(context, random_text(random.randint(2, 8))) for context in contexts for _ in range(choices)]
        for kind, work, requests in (
            ("loglikelihood", f"{len(pairs)} short answers", pairs),
            ("loglikelihood_rolling", f"a text of {self.args.length:,}", [(random_text(self.args.length),)]),
        ):
            instances = [Instance(kind, {}, request, index) for index, request in enumerate(requests)]
            lengths = [len("".join(request)) for request in requests]
            works = {"lm-eval": partial(getattr(scorer, kind), instances, disable_tqdm=True)}
            timings = self._race(work, sum(lengths), works, self.floor.of(lengths, sum(lengths)))
            yield from timings.speed("lm-eval", "floor")

    def eval(self) -> list[Row]:
        length = self.args.length
        text = random_text(length)
        works = {"eval": lambda: list(chunk_losses(self.model, token_stream(self.tokenizer, [text]), 0))}
        return self._race(f"a text of {length:,}", length, works, self.floor.of([length], length)).speed(
            "eval", "floor"
        )


def contests(folder: Path, checkpoint: Path | None, args: argparse.Namespace) -> Iterator[Contest]:
    if checkpoint is None:
        checkpoint = save_once(folder / ("fp32" if folder.name == "mamba2-130m" else "fp16"), MAKERS[folder.name])
    prepare(folder, checkpoint, [kind for kind in args.types if kind in LIKE], None)
    for kind in args.types:
        source, dtype = (folder / kind, None) if kind in LIKE else (checkpoint, getattr(torch, kind))
        yield Contest(f"{folder.name} in {kind}", partial(load_model, source, device="cpu", dtype=dtype), args)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="*", choices=MAKERS, default=list(MAKERS), help="alone, it picks none")
    parser.add_argument("--checkpoint", nargs="+", type=Path, default=[], help="folders of float models, to run too")
    parser.add_argument("--types", nargs="+", choices=[*LIKE, *FLOATS], default=["int8", "bfloat16"])
    parser.add_argument("--only", nargs="+", choices=[*ROWS, "context"], default=ROWS, help="the rows")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--warm-up", type=int, default=1, help="turns that do not count")
    parser.add_argument("--new-tokens", type=positive, default=64)
    parser.add_argument("--batches", nargs="+", type=positive, default=[32, 128])
    parser.add_argument("--length", type=positive, default=1024, help="of the rows prompt, lm_eval and eval")
    parser.add_argument("--context", type=positive, default=32768)
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--cpu-time", action="store_true", help="on one thread; other programs then hardly disturb it")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark-models"), help="as for benchmarks.hybrids")
    args = parser.parse_args(argv)

    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1 if args.cpu_time else args.threads)
    harness.clock = time.process_time if args.cpu_time else time.perf_counter
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    sources: dict[Path, Path | None] = {args.work / shape: None for shape in args.shapes}
    sources |= {args.work / "checkpoints" / each.resolve().name: each for each in args.checkpoint}
    print(f"{torch.get_num_threads()} threads, medians of {args.rounds}; torch {torch.__version__}", HEADER, sep="\n")
    for folder, checkpoint in sources.items():
        for contest in contests(folder, checkpoint, args):
            for name in args.only:
                gc.collect()
                for row in getattr(contest, name)():
                    print(row, flush=True)
            del contest


if __name__ == "__main__":
    main()
