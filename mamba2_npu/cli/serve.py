"""Serve a model over HTTP, with OpenAI's API."""

import argparse
import gc
import os
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from ..serve.limits import DEFAULT_CHAT_TOKENS, DEFAULT_MAX_LENGTH, Limits
from .chat_options import add_template_argument, set_template
from .model_options import add_model_arguments, load, number
from .sampling_options import (
    add_config_argument,
    add_kv_argument,
    add_setting_arguments,
    set_default_settings,
    set_generation_config,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from ..hf.checkpoints.adapters import Adapter

KEY_VARIABLE = "MAMBA2_NPU_API_KEY"
# The engine gives up the interpreter for each op, and waits this long to get it back from a thread that is parsing.
_SWITCH_SECONDS = 0.0005
_DEFAULT_PORTS = {"http": 80, "https": 443}


def _origin(text: str) -> str:
    """As a browser writes it in the Origin header."""
    url = urlsplit(text.lower())
    is_site = url.scheme and url.hostname and url.username is None and "*" not in text and text.isascii()
    if not is_site or url.path not in ("", "/") or url.query or url.fragment:
        raise argparse.ArgumentTypeError(f"{text} is not one site without a path, such as https://chat.example.com")
    host = url.netloc.rpartition(":")[0] if url.port and url.port == _DEFAULT_PORTS.get(url.scheme) else url.netloc
    return f"{url.scheme}://{host}"


def _adapter(text: str) -> tuple[str, str]:
    name, _, source = text.partition("=")
    if not name or not source:
        raise argparse.ArgumentTypeError(f"{text} is not a name and an adapter, such as legal=runs/legal")
    return name, source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_template_argument(parser)
    add_config_argument(parser)
    parser.add_argument("--served-model-name", help="the name that clients give (default: the model, as typed here)")
    parser.add_argument(
        "--adapter",
        type=_adapter,
        action="append",
        default=[],
        metavar="NAME=PATH",
        help="a LoRA adapter of the model, which clients choose by giving NAME as their model; repeatable",
    )
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=number(int, 0, 65535), default=8000, help="0 takes a free one (default: 8000)")
    access = parser.add_mutually_exclusive_group()
    access.add_argument(
        "--api-key",
        action="append",
        metavar="KEY",
        help=f"a key that clients may send; repeatable (default: each line of ${KEY_VARIABLE})",
    )
    access.add_argument("--no-api-key", action="store_true", help="let anyone who can reach the address use the model")
    parser.add_argument(
        "--allow-origin",
        type=_origin,
        action="append",
        default=[],
        metavar="URL",
        help="a web page that may call the server; repeatable",
    )
    defaults = parser.add_argument_group("defaults", "For a request that gives none, before the generation_config's.")
    add_setting_arguments(defaults, "0 is greedy (default: 1)")
    defaults.add_argument(
        "--thinking",
        action=argparse.BooleanOptionalAction,
        help="whether a model that can reason does (default: its template's choice)",
    )
    defaults.add_argument("--reasoning-budget", type=number(int, 0), help="the most tokens of reasoning")
    parser.add_argument(
        "--no-speculate",
        dest="speculate",
        action="store_false",
        help="never verify guessed tokens; the answers are the same",
    )
    group, limits = parser.add_argument_group("limits"), Limits()
    for flag, default, meaning in (
        ("--max-batch", 8, "how many choices run at once"),
        ("--max-queue", limits.max_queue, "how many more may wait"),
        (
            "--max-length",
            None,
            f"the most tokens of a prompt and its answer (default: {DEFAULT_MAX_LENGTH}, if they fit)",
        ),
        (
            "--max-new-tokens",
            None,
            f"a chat's default max_tokens (default: the generation_config's, or {DEFAULT_CHAT_TOKENS})",
        ),
        ("--max-body-bytes", limits.max_body_bytes, "the largest request"),
    ):
        text = f"{meaning} (default: %(default)s)" if default else meaning
        group.add_argument(flag, type=number(int, 1), default=default, help=text)
    add_kv_argument(group)
    group.add_argument("--cache-bytes", type=number(int, 0), help="the memory of the prefix cache; 0 turns it off")


def _api_keys(args: argparse.Namespace) -> list[str]:
    keys = args.api_key or []
    if not keys and not args.no_api_key and (lines := os.environ.get(KEY_VARIABLE)) is not None:
        keys = [line for line in lines.splitlines() if line] or [""]
    if not all(key and key.isascii() and key.isprintable() and key == key.strip() for key in keys):
        raise ValueError("an API key must be printable ASCII, not empty, and without spaces at its ends")
    return keys


def _own_tokenizers(
    adapters: Mapping[str, "Adapter"], tokenizer: "PreTrainedTokenizerBase"
) -> dict[str, "PreTrainedTokenizerBase"]:
    """Those of the adapters that were trained with another chat template than the server's."""
    from ..hf.loading import load_tokenizer

    tokenizers = {}
    for name, adapter in adapters.items():
        if adapter.file("tokenizer_config.json"):
            own = load_tokenizer(adapter.source, revision=adapter.hub_options.get("revision"))
            if own.get_vocab() != tokenizer.get_vocab():
                raise ValueError(
                    f"the tokenizer of {adapter.source} has other tokens than the server's; give it as --tokenizer, "
                    "or serve that adapter as a model of its own"
                )
            if own.chat_template and own.chat_template != tokenizer.chat_template:
                tokenizers[name] = own
    return tokenizers


def run(args: argparse.Namespace) -> None:
    from ..serve.guard import is_loopback
    from ..serve.listening import bind, http_server, url

    api_keys = _api_keys(args)
    name, adapters = args.served_model_name or args.model, dict(args.adapter)
    if name in adapters or len(adapters) < len(args.adapter):
        raise ValueError("the model and each --adapter need a name of their own")
    # The address and the adapters are checked before the model is loaded, which can take minutes.
    with bind(args.host, args.port) as listener:
        is_keyless = not api_keys and not args.no_api_key
        if is_keyless and not is_loopback(listener.getsockname()[0]):
            raise ValueError(
                f"other machines can reach --host {args.host}; give --api-key, or --no-api-key to let anyone in"
            )
        import llguidance  # noqa: F401  (or its absence would show only at the first response_format)

        from ..engine.adapters import open_adapters
        from ..serve.app import create_app
        from ..serve.service import Service

        opened = open_adapters(adapters)
        sizes = {"max_batch": args.max_batch, "cache_bytes": args.cache_bytes, "kv_cache_bytes": args.kv_cache_bytes}
        model, tokenizer = load(args, **sizes)
        set_template(tokenizer, args)
        set_generation_config(model, args)
        set_default_settings(model.generation_config, args)
        service = Service(
            model,
            tokenizer,
            name,
            Limits(*(getattr(args, name) for name in Limits._fields)),
            thinking=args.thinking,
            reasoning_budget=args.reasoning_budget,
            adapters=adapters,
            tokenizers=_own_tokenizers(opened, tokenizer),
            speculate=args.speculate,
            **sizes,
        )
        try:
            service.health.check_ready(adapters)
            # The first schema builds llguidance's vocabulary, which would stall every stream.
            with suppress(ValueError):  # with a tokenizer that it cannot use, only requests with a schema are refused
                service.engine.compile_schema({})
            app = create_app(service, api_keys, local_only=is_keyless, origins=args.allow_origin)
            server = http_server(app, service.capacity, service.metrics.count_response)
            sys.setswitchinterval(_SWITCH_SECONDS)
            gc.freeze()  # a full collection of the libraries' objects would stall every stream
            # uvicorn finishes the running requests and then raises the signal again, which must not kill the process.
            signal.signal(signal.SIGTERM, server.handle_exit)
            listener.listen()
            print(f"Serving {service.name} at {url(listener)}/v1", file=sys.stderr, flush=True)
            server.run([listener])
        finally:
            service.engine.close(cancel=True)
