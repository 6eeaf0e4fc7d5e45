"""Resumes a run whose run.json has format 1, with the files, rows, held-out split and adapters that it started on."""

from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from ..utils.atomic import CONFIGS, move_into_place
from .checkpoints import file_sizes, read_inventory, write_inventory
from .data import SPLIT, Sources, digest_of_files, open_sequences, split_sequences
from .files import ROW_FORMATS, TEXT_FORMATS, file_format
from .folder import MERGED, RunFolder
from .held_out import MAX_HELD_OUT
from .identity import run_identity
from .recipe import Recipe
from .rows import RowParser
from .tokenizer import build_tokenizer

NOTICE = "This run was started by an earlier release, and keeps that release's rows, held-out split and adapters"
_COLUMNS = {name: name for name in ("text", "prompt", "completion", "messages")}
# Its checkpoints list no files. Each needs a file of every one of the first kinds, and may have the others.
_NEEDED = ("*.safetensors", "optimizer.pt", "scheduler.pt", "rng_state*.pth", "trainer_state.json")
_OPTIONAL = (
    "*config.json",
    "*.index.json",
    "tokenizer*",
    "*.jinja",
    "base_model.json",
    "scaler.pt",
    "training_args.bin",
)


def is_needed(folder: RunFolder) -> bool:
    return folder.started_run().get("mamba2_npu_run") == 1


def original_tokenizer(recipe: Recipe) -> tuple[PreTrainedTokenizerBase, list[int]]:
    """As `build_tokenizer`, but one that the recipe names is not compared with the model's."""
    return build_tokenizer(recipe if recipe.tokenizer is None else recipe.model_copy(update={"model": None}))


def original_recipe(recipe: Recipe) -> Recipe:
    """The recipe that asks today for the run's adapters, which did not reach routed experts by default."""
    if recipe.lora is None or recipe.lora.get("target_parameters") is not None:
        return recipe
    return recipe.model_copy(update={"lora": recipe.lora | {"target_parameters": []}})


def _texts_and_tables(files: list[Path], pattern: str) -> set[Path]:
    return {file for file in files if file_format(file) in TEXT_FORMATS + ROW_FORMATS}


def _identity(recipe: Recipe, sources: Sources, processes: int) -> dict[str, Any]:
    digests = {part: digest_of_files(files) for part, files in sources.parts.items() if isinstance(files, list)}
    not_compared = {
        # It knew a hub data set only by its name.
        "data": "train" not in digests,
        "eval_data": "eval" in sources.parts and "eval" not in digests,
        # Its recipe could hold these where they had no effect, which is now refused.
        "held_out": "eval" in sources.parts,
        "dataset_split": bool(recipe.data),
    }
    return {key: value for key, value in run_identity(recipe, digests, processes).items() if not not_compared.get(key)}


def _hold_out_by_sequence(sequences: Dataset, share: float, seed: int) -> np.ndarray:
    digests = sequences.data["digest"].to_numpy()
    distinct = np.unique(digests)
    count = min(int(np.ceil(share * len(distinct))), MAX_HELD_OUT, len(distinct) - 1)
    return np.isin(digests, np.random.default_rng(seed).choice(distinct, count, replace=False))


def _add_split(recipe: Recipe, folder: RunFolder) -> None:
    trained, held = split_sequences(*open_sequences(folder.tokens), recipe, _hold_out_by_sequence)
    np.savez(draft := folder.fresh_staging() / SPLIT, trained, held, np.zeros_like(held))
    move_into_place(draft, folder.tokens / SPLIT)


def _add_inventories(folder: RunFolder) -> None:
    """List each whole checkpoint's own files. What the user has added stays off the list, and so is never pruned."""
    checkpoints = list(folder.checkpoints().values())
    for checkpoint in checkpoints:
        if read_inventory(checkpoint) is not None:
            continue
        names = file_sizes(checkpoint)
        missing = [kind for kind in _NEEDED if not any(fnmatch(name, kind) for name in names)]
        if not missing:
            kinds = [*_NEEDED, *_OPTIONAL]
            if "adapter_config.json" in names:
                kinds.append("README.md")
            write_inventory(checkpoint, only=[name for name in names if any(fnmatch(name, kind) for kind in kinds)])
        elif checkpoint == checkpoints[-1]:
            raise folder.cannot_resume(f"{missing[0]} is missing")


def migrate(
    recipe: Recipe, revision: str | None, folder: RunFolder, tokenizer: PreTrainedTokenizerBase, processes: int
) -> dict[str, Any]:
    """Check that the recipe is the run's, add the files that today's runs have, and return the manifest."""
    if recipe.chat_template or recipe.encoding != "utf-8" or revision:
        raise ValueError(f"{folder.path} holds a run that started without chat_template, encoding and revision")
    sources = Sources(recipe.model_copy(update={"columns": {}}), _texts_and_tables)  # it ignored columns beside text
    manifest = folder.claim(_identity(recipe, sources, processes), recipe.model_dump())
    if manifest["status"] != "finished":
        if not folder.tokens.exists():
            parser = RowParser(recipe.columns or _COLUMNS, False, recipe.max_length, lenient=True)
            sources.encode(tokenizer, parser, folder.fresh_staging())
            move_into_place(folder.staging, folder.tokens)
        if not (folder.tokens / SPLIT).exists():
            _add_split(recipe, folder)
        _add_inventories(folder)
    elif "merged" not in manifest and (folder.path / MERGED / CONFIGS[0]).exists():
        folder.record_merged()
    return manifest
