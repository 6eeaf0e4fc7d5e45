"""What the commands that write a copy of a model share."""

from pathlib import Path
from typing import TYPE_CHECKING

from ..utils.atomic import HIDDEN, undo_killed_save

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


def checked_output(path: Path) -> Path:
    """A folder with files is refused, since it may hold the only float weights. A killed run's files do not count."""
    output = path.expanduser()
    if output.is_dir():
        undo_killed_save(output)
    if output.exists() and not (output.is_dir() and all(each.name.startswith(HIDDEN) for each in output.iterdir())):
        raise FileExistsError(f"{output} exists and is not an empty folder; give a new one")
    return output


def save_copy(model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase | None", output: Path) -> float:
    """Write both or neither. Returns the megabytes of the weights."""
    from ..hf.checkpoints.saving import save_over
    from ..hf.tokenizers.saving import save_tokenizer

    def write(staging: Path) -> None:
        model.save_pretrained(staging)
        if tokenizer is not None:
            save_tokenizer(tokenizer, staging)

    save_over(output, write, None)
    return sum(path.stat().st_size for path in output.glob("*.safetensors")) / 1e6
