"""Train or fine-tune a model. Flags override the recipe's keys. Running the same command again resumes the run."""

import argparse
import os
from typing import Any

from ..finetune.files import ROW_FORMATS, SAMPLE_CHATS, TEXT_FORMATS
from ..finetune.recipe import Recipe, load_recipe, parse_yaml, shipped_recipes

_MAPPINGS = ("architecture", "lora", "columns", "trainer")
_EPILOG = f"""\
The defaults apply where the recipe does not set a key.

files:
  documents  {" ".join(TEXT_FORMATS)} and source code
  rows       {" ".join(ROW_FORMATS)}

rows:
  {{"messages": [{{"role": "user", "content": ...}}, ...], "tools": [...]}}  OpenAI
  {{"conversations": [{{"from": "human", "value": ...}}, ...]}}              ShareGPT
  {{"instruction": ..., "input": ..., "output": ...}}                      Alpaca
  {{"prompt": ..., "completion": ...}}
  {{"text": ...}}
  {{"text": ..., "label": ...}}                                            a classifier

example:
  mamba2-npu finetune lora-chat --data {SAMPLE_CHATS} --preview
  mamba2-npu finetune lora-chat --data {SAMPLE_CHATS} --output-dir runs/chat
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _EPILOG, argparse.RawDescriptionHelpFormatter
    parser.add_argument("recipe", nargs="?", help=f"a YAML file, or one of: {', '.join(shipped_recipes())}")
    for key, field in Recipe.model_fields.items():
        options: dict[str, Any] = {"metavar": "YAML" if key in _MAPPINGS else "VALUE"}
        if field.annotation is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif field.annotation == list[str]:
            options |= {"nargs": "+", "action": "extend"}
        shown = not field.is_required() and field.default not in (None, [], {})
        options["help"] = f"{field.description} (default: {str(field.default).lower()})" if shown else field.description
        parser.add_argument(f"--{key.replace('_', '-')}", default=argparse.SUPPRESS, **options)
    parser.add_argument(
        "--preview", action="store_true", help="print a few rows, the counts and each device's memory; do not train"
    )
    parser.add_argument(
        "--processes", type=int, metavar="N", help="for --preview: how many the run will have (default: the launcher's)"
    )
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=YAML", help="set one key inside a mapping, as lora.r=8"
    )


def run(args: argparse.Namespace) -> int:
    flags = {key: value for key, value in vars(args).items() if key in Recipe.model_fields}
    overrides = {key: parse_yaml(value) if key in _MAPPINGS else value for key, value in flags.items()}
    for setting in args.set:
        key, equals, value = setting.partition("=")
        if not equals:
            raise ValueError(f"--set {setting}: expected KEY=VALUE")
        overrides[key] = parse_yaml(value)
    if args.processes is not None and not (args.preview and args.processes > 0):
        raise ValueError("--processes takes a positive number, and needs --preview; start a run's with torchrun")
    if args.preview:
        from ..finetune.arguments import launched_processes
        from ..finetune.preview import preview

        recipe = load_recipe(args.recipe, {"output_dir": os.devnull} | overrides)  # which a preview does not need
        if os.environ.get("RANK", "0") == "0":
            preview(recipe, args.processes or launched_processes())
        return 0
    recipe = load_recipe(args.recipe, overrides)

    import torch.distributed

    from ..finetune.job import Interrupted, finetune

    try:
        finetune(recipe)
    except Interrupted as interruption:
        return 128 + interruption.signal_number
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
    return 0
