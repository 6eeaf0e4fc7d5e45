"""Checkpoints in the state-spaces layout, from a folder or the hub. Our loaders import transformers on first use."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

CONFIG_FILE, WEIGHTS_FILE = "config.json", "pytorch_model.bin"


def pinned_revision(model_name: str | os.PathLike) -> str | None:
    """With this, a hub model's config and weights come from one commit."""
    from ..hf.checkpoints.sources import checked_source, pinned

    return pinned(checked_source(model_name), {})


def load_config_hf(model_name: str | os.PathLike, *, revision: str | None = None) -> dict[str, Any]:
    """The content of the checkpoint's config.json."""
    from ..hf.checkpoints.sources import checked_source, first_file

    path = first_file(checked_source(model_name), (CONFIG_FILE,), {"revision": revision}, required=True)
    if path is None:
        raise FileNotFoundError(f"{model_name} has no {CONFIG_FILE}; expected a checkpoint's folder or hub id")
    return json.loads(Path(path).read_bytes())


def _stored_tensors(model_name: str | os.PathLike, revision: str | None = None) -> dict[str, Any]:
    """The checkpoint's tensors under their own names, not yet read."""
    from ..hf.checkpoints.sources import checked_source
    from ..hf.checkpoints.weights import open_weights, weight_files

    files = weight_files(checked_source(model_name), {"revision": revision})
    if not files:
        raise FileNotFoundError(f"{model_name} has no weights; expected {WEIGHTS_FILE} or safetensors")
    return {stored.name: stored for stored in open_weights(files).values()}


def load_state_dict_hf(
    model_name: str | os.PathLike, device: torch.device | str | None = None, dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """The checkpoint's tensors, on `device`, and the floating ones in `dtype`."""
    return {
        name: stored[...].to(device=device, dtype=dtype if stored.dtype.is_floating_point else None)
        for name, stored in _stored_tensors(model_name).items()
    }


def load_weights(model: nn.Module, model_name: str | os.PathLike, revision: str | None) -> None:
    """Fill the model one tensor at a time. Of tensors that it ties, the checkpoint needs only one."""
    from ..hf.checkpoints.weights import refuse_misfit

    stored, wanted = _stored_tensors(model_name, revision), model.state_dict(keep_vars=True)
    found = [name for name in wanted if name in stored]
    filled = {id(wanted[name]) for name in found}
    refuse_misfit(
        model_name,
        [name for name, tensor in wanted.items() if id(tensor) not in filled],
        stored.keys() - wanted.keys(),
        [(name, stored[name].shape, wanted[name].shape) for name in found if stored[name].shape != wanted[name].shape],
    )
    for name in found:
        wanted[name].detach().copy_(stored[name][...])


def save(model: nn.Module, config: dict[str, Any], folder: str | os.PathLike) -> None:
    """Save in place of any checkpoint that the folder holds, which stays whole if this fails."""
    from ..hf.checkpoints.saving import save_over

    def write(staging: Path) -> None:
        torch.save(model.state_dict(), staging / WEIGHTS_FILE)
        (staging / CONFIG_FILE).write_text(json.dumps(config, indent=4))

    save_over(Path(folder), write, variant=None)
