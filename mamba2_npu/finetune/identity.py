"""What tells one run from another, so that a folder is resumed only with the recipe and data that started it."""

from pathlib import Path
from typing import Any

from ..hf.checkpoints.sources import gguf_files
from .data import digest_of_files
from .recipe import Recipe

# These may change when a run resumes. The last three may change if `rows_per_step` stays the same.
_FREE_KEYS = (
    "output_dir",
    "merge",
    "device",
    "activation_checkpointing",
    "fsdp",
    "eval_steps",
    "save_steps",
    "save_minutes",
    "keep_checkpoints",
    "report_to",
    "batch_size",
    "gradient_accumulation_steps",
    "context_parallel",
)
_MODEL_FILES = (".json", ".safetensors", ".bin", ".jinja", ".model")


def _by_content(value: Any) -> Any:
    """Replace a local path with a digest, so that its files may move but not change."""
    if not isinstance(value, str) or value in ("bytes", "default") or not (path := Path(value)).exists():
        return value
    files = [path] if path.is_file() else sorted(file for file in path.iterdir() if file.suffix in _MODEL_FILES)
    files = [Path(name) for name in gguf_files(value, {})] or files
    return f"files with digest {digest_of_files(files)}"


def run_identity(recipe: Recipe, digests: dict[str, str], processes: int) -> dict[str, Any]:
    """The settings and inputs that decide the final weights. `digests` are those of `Sources.digests`."""
    identity = recipe.model_dump(exclude=dict.fromkeys(_FREE_KEYS, True) | {"trainer": {"fsdp_config"}})
    identity |= {key: _by_content(identity[key]) for key in ("model", "tokenizer", "chat_template", "architecture")}
    for part, key in (("train", "data"), ("eval", "eval_data")):
        identity[key] = f"rows with digest {digests[part]}" if part in digests else None
    return identity | {"rows_per_step": recipe.batch_size * recipe.gradient_accumulation_steps * processes}
