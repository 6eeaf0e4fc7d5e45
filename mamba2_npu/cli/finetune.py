"""Train or fine-tune a model. Flags override the recipe's keys. Running the same command again resumes the run."""

import argparse
from typing import Any

from ..finetune.recipe import Recipe, load_recipe, parse_yaml, shipped_recipes

_MAPPINGS = ("architecture", "lora", "columns", "trainer")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", help=f"a YAML file, or one of: {', '.join(shipped_recipes())}")
    for key, field in Recipe.model_fields.items():
        options: dict[str, Any] = {"metavar": "YAML" if key in _MAPPINGS else "VALUE"}
        if field.annotation is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif field.annotation == list[str]:
            options |= {"nargs": "+", "action": "extend"}
        parser.add_argument(f"--{key.replace('_', '-')}", default=argparse.SUPPRESS, help=field.description, **options)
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
