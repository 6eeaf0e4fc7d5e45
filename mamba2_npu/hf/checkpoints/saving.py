"""Saving over a folder so that it ends up with the whole new checkpoint or the whole old one."""

import inspect
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME
from transformers.utils.hub import create_and_tag_model_card

from ...utils.atomic import move_model, old_files
from .adapters import BASE_RECORD, base_digest, record_base
from .compressed import compressed_state_dict, record_config

_SHARD = r"(-\d{5}-of-\d{5})?"
_ADAPTER_FILES = rf"{re.escape(ADAPTER_CONFIG_NAME)}|{re.escape(BASE_RECORD)}|adapter_model{_SHARD}\.(safetensors|bin)"


def save_pretrained(save: Callable[..., None], model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    """transformers' `save(model, ...)`, with all its options, through `save_over`."""
    options = dict(inspect.signature(save).bind(model, *args, **kwargs).arguments)
    if options.get("distributed_checkpoint"):  # every rank writes its own part into this folder
        return save(model, *args, **kwargs)
    del options["self"]
    folder = Path(options.pop("save_directory"))
    push, hub_options = options.pop("push_to_hub", False), options.pop("kwargs", {})

    def write(staging: Path) -> None:
        state_dict, quantization_config = compressed_state_dict(model, options.get("state_dict"))
        save(model, staging, **options | {"state_dict": state_dict}, **hub_options)
        record_config(staging / CONFIG_NAME, quantization_config)
        record_base(staging, folder, model, lambda: base_digest(model))
        unmerged = next((name for name, module in model.named_modules() if hasattr(module, "base_layer")), None)
        if unmerged and options.get("state_dict") is None and (staging / CONFIG_NAME).exists():
            raise ValueError(
                f"{unmerged} holds an adapter, so this checkpoint could not be loaded; "
                "save the PeftModel, or the result of its merge_and_unload()"
            )

    if not options.get("is_main_process", True):  # it writes nothing, but may help to gather the weights
        save(model, folder, **options, **hub_options)
    elif (names := save_over(folder, write, options.get("variant"))) and push:
        upload(folder, names, model.model_tags, token=options.get("token"), **hub_options)
    if (distributed := getattr(model.config, "distributed_config", None)) is not None:
        model.barrier_after_gathered_checkpoint_save(distributed)  # the other ranks must wait for the renames too


def save_over(folder: Path, write: Callable[[Path], object], variant: str | None) -> list[str]:
    """Have `write` fill an empty folder, then move its files into `folder`. Returns their names."""
    folder.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))  # renames work only within one file system
    new = work / "new"
    try:
        new.mkdir()
        write(new)
        names = sorted(os.listdir(new))
        move_model(new, folder, _replaced(folder, names, variant))
    except BaseException:
        if not any(old_files(new).glob("*")):  # otherwise moving back failed too, and these are the only copies
            shutil.rmtree(work, ignore_errors=True)
        raise
    shutil.rmtree(work, ignore_errors=True)
    return names


def _replaced(folder: Path, names: Sequence[str], variant: str | None) -> list[str]:
    """The folder's files that have one of the new names, or that a loader could use in place of the new weights."""
    patterns = [re.escape(name) for name in names]
    if any(name.endswith((".safetensors", ".bin")) for name in names):
        patterns.append(_ADAPTER_FILES)
        if ADAPTER_CONFIG_NAME not in names:  # an adapter may need the model that lies beside it
            tag = "" if variant is None else re.escape(f".{variant}")
            for stem, extension in (("model", "safetensors"), ("pytorch_model", "bin")):
                patterns += [rf"{stem}{tag}{_SHARD}\.{extension}", rf"{stem}\.{extension}\.index{tag}\.json"]
    pattern = re.compile("|".join(patterns))
    return [path.name for path in folder.iterdir() if pattern.fullmatch(path.name) and not path.is_dir()]


def upload(
    folder: Path,
    names: Sequence[str],
    tags: list[str] | None,
    *,
    repo_id: str | None = None,
    token: str | bool | None = None,
    commit_message: str | None = None,
    create_pr: bool = False,
    **repo_options: Any,
) -> None:
    """Commit these files of the folder and a model card to the hub. The options are those of `save_pretrained`."""
    api = HfApi(token=token)
    repo_id = api.create_repo(repo_id or Path(os.path.abspath(folder)).name, exist_ok=True, **repo_options).repo_id
    card = create_and_tag_model_card(repo_id, tags, token=token)  # type: ignore[arg-type]
    files = [CommitOperationAdd(name, folder / name) for name in names]
    files.append(CommitOperationAdd("README.md", str(card).encode()))
    api.create_commit(repo_id, files, commit_message=commit_message or "Upload model", create_pr=create_pr)
