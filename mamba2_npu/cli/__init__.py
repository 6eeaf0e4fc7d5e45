"""The `mamba2-npu` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from ..utils.model_libraries import require_model_libraries

COMMANDS = {
    "info": "show versions, devices and which back ends can run",
    "finetune": "train or fine-tune a model from a recipe",
    "generate": "continue a prompt, or a file of prompts",
    "chat": "chat with a model in the terminal",
    "serve": "serve a model over HTTP, with OpenAI's API",
    "eval": "measure a model's perplexity on a text file, or on chats",
    "quantize": "save a copy of a model with int8 or int4 weights",
    "merge": "merge an adapter into its base, and save that model",
    "build-ascend": "build the Ascend kernels and check them on the device",
}
_WITHOUT_MODELS = ("info", "build-ascend")
# The packages of the `finetune` extra. A missing one is reported with what to install.
_EXTRA_PACKAGES = ("accelerate", "datasets", "matplotlib", "openpyxl", "peft", "pyarrow", "pydantic", "yaml")
_SERVE_PACKAGES = ("fastapi", "llguidance", "prometheus_client", "pydantic", "starlette", "uvicorn")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"mamba2-npu {import_module('importlib.metadata').version('mamba2-npu')}")
        parser.exit()


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("mamba2-npu", description="Mamba2 on Ascend NPUs and on CPUs.", allow_abbrev=False)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, allow_abbrev=False)
        if name in argv[:1]:  # the others' imports would only slow the start
            if name not in _WITHOUT_MODELS:
                require_model_libraries()
            module = import_module(f".{name.replace('-', '_')}", __name__)
            command.description = module.__doc__
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. MAMBA2_NPU_DEBUG=1 shows a failure's traceback."""
    argv = sys.argv[1:] if argv is None else argv
    try:
        args = _parse(argv)
        return args.run(args) or 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has all it wants; keep the exit's flush quiet too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get("MAMBA2_NPU_DEBUG"):
            raise
        message = " ".join(str(error).split()) or type(error).__name__
        if isinstance(error, ModuleNotFoundError) and error.name in _EXTRA_PACKAGES:
            extra = "adapters" if argv[0] != "finetune" and error.name in ("accelerate", "peft") else "finetune"
            message = f"{error.name} is not installed; in the checkout, run: pip install '.[{extra}]'"
        if isinstance(error, ModuleNotFoundError) and argv[0] == "serve" and error.name in _SERVE_PACKAGES:
            message = f"{error.name} is not installed; in the checkout, run: pip install '.[serve]'"
        print(f"mamba2-npu {argv[0]}: {message}", file=sys.stderr)
        return 1
