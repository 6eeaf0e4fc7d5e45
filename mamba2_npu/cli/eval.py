"""Measure a model's perplexity on a text file of any length, or on a file of chats or other rows."""

import argparse
import dataclasses
import json
import math
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..finetune.files import ROW_FORMATS, data_path, file_format
from .inputs import open_text
from .model_options import add_model_arguments, load, number

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_HYBRID_CONTEXT = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("file", help=f"text, - for standard input, or rows in {', '.join(ROW_FORMATS)}")
    parser.add_argument(
        "--context",
        type=number(int, 1),
        help=f"forget the history after every so many tokens (default: never; {_HYBRID_CONTEXT} for a hybrid, "
        "whose attention cache grows); for rows, finetune's --max-length",
    )
    parser.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="for rows: make a chat of each prompt and completion (default: as in the run that trained the model)",
    )
    parser.add_argument("--columns", metavar="YAML", help="for rows: their own column names, as in finetune")
    parser.add_argument("--encoding", default="utf-8", help="the file's encoding (default: utf-8)")
    parser.add_argument("--json", action="store_true", help="print the figures as one JSON object")


class _Counted:
    """Chunks of text, and the bytes of those that have passed."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self.chunks, self.size = chunks, 0

    def __iter__(self) -> Iterator[str]:
        for chunk in self.chunks:
            self.size += len(chunk.encode())
            yield chunk


def _context(args: argparse.Namespace, model: "PreTrainedModel") -> int | None:
    import transformers

    from ..hf import Mamba2ForCausalLM

    if not isinstance(model, transformers.PreTrainedModel):
        raise ValueError(
            f"{args.model} is a state-spaces checkpoint with attention or MLP layers, which eval cannot run"
        )
    if args.context is None and not isinstance(model, Mamba2ForCausalLM):
        return min(_HYBRID_CONTEXT, model.config.max_position_embeddings)
    return args.context


def _perplexity(loss: float, model: "PreTrainedModel") -> float:
    if not loss < math.log(1e308):
        raise ValueError(f"the loss is {loss}; the weights are damaged, or overflow {model.dtype}")
    return math.exp(loss)


def _score_rows(args: argparse.Namespace) -> None:
    from ..finetune.folder import manifest_of_model
    from ..finetune.recipe import load_recipe, parse_yaml
    from ..finetune.scoring import score_rows

    model, tokenizer = load(args)
    context = _context(args, model)
    chat = manifest_of_model(args.model).get("recipe", {}).get("chat", False) if args.chat is None else args.chat
    keys = {"model": args.model, "data": args.file, "output_dir": os.devnull, "chat": chat}
    keys |= {"columns": parse_yaml(args.columns or "{}"), "encoding": args.encoding}
    tokens, nats, counts = score_rows(model, tokenizer, load_recipe(None, keys), context)
    perplexity = _perplexity(nats / tokens, model)
    if args.json:
        figures = {"perplexity": perplexity, "loss": nats / tokens, "tokens": tokens, "context": context}
        print(json.dumps(figures | {"counts": dataclasses.asdict(counts)}))
    else:
        print(f"perplexity {perplexity:.4f}, loss {nats / tokens:.4f} ({tokens} tokens scored; {counts.describe()})")


def run(args: argparse.Namespace) -> None:
    if file_format(data_path(args.file)) in ROW_FORMATS:
        _score_rows(args)
    elif given := [name for name in ("chat", "columns") if getattr(args, name)]:
        raise ValueError(f"--{given[0]} is for a file of rows ({', '.join(ROW_FORMATS)}), and {args.file} is text")
    else:
        _score_text(args)


def _score_text(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from ..hf.model.perplexity import chunk_losses
    from ..hf.tokenizers.streaming import token_stream
    from ..hf.tokenizers.tokenizer import start_token_id

    with open_text(args.file, args.encoding) as text:
        model, tokenizer = load(args)
        context = _context(args, model)
        chunks, tokens, nats = _Counted(text), 0, 0.0
        with tqdm(unit=" tokens", disable=None, leave=False) as progress:
            for count, loss in chunk_losses(model, token_stream(tokenizer, chunks), start_token_id(tokenizer), context):
                tokens, nats = tokens + count, nats + loss
                progress.update(count)
    if not tokens:
        raise ValueError(f"{args.file} holds no text; expected at least one token")
    perplexity, bits_per_byte = _perplexity(nats / tokens, model), nats / math.log(2) / chunks.size
    if args.json:
        figures = {"perplexity": perplexity, "bits_per_byte": bits_per_byte, "tokens": tokens, "bytes": chunks.size}
        print(json.dumps(figures | {"context": context}))
    else:
        limit = "" if context is None else f", history dropped every {context} tokens"
        extent = f"{tokens} tokens, {chunks.size} bytes{limit}"
        print(f"perplexity {perplexity:.4f}, {bits_per_byte:.4f} bits per byte ({extent})")
