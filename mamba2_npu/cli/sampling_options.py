"""The flags that shape generation, and the engine request that they make."""

import argparse
import json
import secrets
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from .inputs import read_text
from .model_options import number

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedModel

_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text} is not a token id and a number, such as 50256=-100") from None


def _schema(path: str) -> Any:
    try:
        return json.loads(read_text(path))
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{path} is not a JSON file: {error}") from None


def add_config_argument(parser: Any) -> None:
    parser.add_argument(
        "--no-generation-config", action="store_true", help="of the model's generation_config, keep only the end tokens"
    )


def add_kv_argument(parser: Any) -> None:
    parser.add_argument(
        "--kv-cache-bytes",
        type=number(int, 1),
        help="for a hybrid, the memory for keys and values (default: 4 GiB on a CPU, else what is free)",
    )


def set_generation_config(model: "PreTrainedModel", args: argparse.Namespace) -> None:
    if args.no_generation_config:
        model.generation_config = type(model.generation_config)(eos_token_id=model.generation_config.eos_token_id)


def add_setting_arguments(group: Any, temperature_help: str) -> None:
    group.add_argument("--temperature", type=number(float, 0), help=temperature_help)
    group.add_argument("--top-k", type=number(int, 0), help="sample among the k likeliest (default: all)")
    group.add_argument("--top-p", type=number(float, 1e-9, 1), help="sample within this probability mass")
    group.add_argument("--min-p", type=number(float, 0, 1), help="drop tokens below this share of the top probability")
    group.add_argument("--repetition-penalty", type=number(float, 1e-9), help="above 1, discourages earlier tokens")
    group.add_argument("--presence-penalty", type=float, help="taken from the logit of each token in the answer")
    group.add_argument("--frequency-penalty", type=float, help="the same, for each time that it was used")


def set_default_settings(config: "GenerationConfig", args: argparse.Namespace) -> None:
    """For a server, which samples at temperature 1 where a config does not sample."""
    if args.temperature is not None:
        config.do_sample = True
    for name in _SETTINGS:
        if (value := getattr(args, name)) is not None:
            setattr(config, name, value)


def add_sampling_arguments(parser: argparse.ArgumentParser, default_new_tokens: int) -> None:
    parser.set_defaults(default_new_tokens=default_new_tokens)
    group = parser.add_argument_group("sampling", "A flag that is left out follows the model's generation_config.")
    group.add_argument("--max-new-tokens", type=number(int, 1), help=f"default: {default_new_tokens}")
    add_setting_arguments(group, "0, the default, is greedy")
    group.add_argument("--seed", type=number(int, 0, 2**63 - 1), help="makes sampling repeatable")
    group.add_argument("--logit-bias", type=_bias, action="append", metavar="ID=BIAS", help="added to a token's logit")
    group.add_argument("--stop", action="append", metavar="TEXT", help="end the answer before this text; repeatable")
    group.add_argument("--json-schema", type=_schema, metavar="FILE", help="make the answer JSON of this schema")
    add_config_argument(group)


def request_options(
    model: "PreTrainedModel",
    tokenizer: Any,
    prompt_length: int,
    args: argparse.Namespace,
    max_length: int | None,
    end_tokens: Collection[int] = (),
) -> dict[str, Any]:
    """The arguments of `Engine.submit` for one prompt. max_length: the engine's. end_tokens: a chat template's."""
    from ..engine.params import MaxLength, token_limit
    from ..hf.tokenizers.tokenizer import stop_strings, stop_token_ids

    config = model.generation_config
    is_greedy = not config.do_sample if args.temperature is None else args.temperature == 0
    if is_greedy and (args.top_k or args.top_p not in (None, 1) or args.min_p):
        raise ValueError(
            "--top-k, --top-p and --min-p shape sampling, but --temperature is 0 (greedy); give one above 0"
        )
    most = None if max_length is None else MaxLength(max_length, "the model's context and --kv-cache-bytes")
    new_tokens = token_limit(config, prompt_length, args.max_new_tokens, args.default_new_tokens, most)
    return {name: getattr(args, name) for name in _SETTINGS} | {
        "max_new_tokens": new_tokens,
        "stop_tokens": stop_token_ids(model, tokenizer, end_tokens),
        "stop_strings": stop_strings(config, args.stop),
        "seed": secrets.randbits(62) if args.seed is None else args.seed,
        "logit_bias": dict(args.logit_bias) if args.logit_bias else None,
        "json_schema": args.json_schema,
    }
