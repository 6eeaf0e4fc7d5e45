"""Saving over a folder so that it ends up with the whole new checkpoint or the whole old one."""

import inspect
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME
from transformers.utils.hub import create_and_tag_model_card

from ...upstream import has_added_adapter
from ...utils.atomic import commit, files_under, staged
from .base_record import BASE_RECORD, record_base
from .compressing import compressed_state_dict
from .multimodal import TEXT_CONFIGS
from .published import Published
from .spelling import as_published, without_published

_SHARD = r"(-\d{5}-of-\d{5})?"
_ADAPTER_FILES = rf"{re.escape(ADAPTER_CONFIG_NAME)}|{re.escape(BASE_RECORD)}|adapter_model{_SHARD}\.(safetensors|bin)"
_MODEL_CARD = "README.md"
_DROP_MTP = "to drop them, call model.published.tensors.clear() and set model.config.num_nextn_predict_layers to 0"


def _write_config(folder: Path, published: Published | None, quantization_config: dict[str, Any] | None) -> None:
    """Rewrite the config that transformers has saved, and add the files that it names."""
    config = json.loads((folder / CONFIG_NAME).read_bytes())
    quantization_config = config.pop("quantization_config", quantization_config)  # that of another tool
    if published is None:
        config = without_published(config)
    else:
        config = as_published(config, published)
        for name, content in published.files.items():
            if not (folder / name).exists():
                (folder / name).write_bytes(content)
    if quantization_config is not None:
        config["quantization_config"] = quantization_config
    (folder / CONFIG_NAME).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _write_model(save: Callable[..., None], model: Any, folder: Path, options: dict[str, Any]) -> None:
    unmerged = next((name for name, module in model.named_modules() if hasattr(module, "base_layer")), None)
    if unmerged and options.get("state_dict") is None:
        raise ValueError(
            f"{unmerged} holds an adapter, so this checkpoint could not be loaded; "
            "save the PeftModel, or the result of its merge_and_unload()"
        )
    published = getattr(model, "published", None)
    state_dict, quantization_config = compressed_state_dict(model, options.get("state_dict"))
    if published is not None and published.tensors:
        if getattr(model, "hf_quantizer", None) is not None:  # transformers would ignore our state_dict
            raise ValueError(f"a model that another tool has quantised cannot keep its mtp.* tensors; {_DROP_MTP}")
        kept = published.float_tensors(model.dtype)
        state_dict = kept | dict(model.state_dict() if state_dict is None else state_dict)
    save(model, folder, **options | {"state_dict": state_dict})
    if (folder / CONFIG_NAME).exists():  # of a distributed model's ranks, only one writes
        _write_config(folder, published, quantization_config)


def _refuse_to_replace_multimodal(folder: Path) -> None:
    """We open only the text model of such a checkpoint, so a save over it would lose the rest."""
    with suppress(FileNotFoundError, json.JSONDecodeError):
        if any(map(json.loads((folder / CONFIG_NAME).read_bytes()).get, TEXT_CONFIGS)):
            raise ValueError(f"{folder} holds a multimodal model, and this one is for text; save it in another folder")


def save_pretrained(save: Callable[..., None], model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    """transformers' `save(model, ...)`, with all its options, through `save_over`."""
    options = dict(inspect.signature(save).bind(model, *args, **kwargs).arguments)
    if options.get("distributed_checkpoint"):  # every rank writes its own part into this folder
        return save(model, *args, **kwargs)
    del options["self"]
    folder = Path(options.pop("save_directory"))
    push, hub_options = options.pop("push_to_hub", False), options.pop("kwargs", {})

    def write(staging: Path) -> None:
        if has_added_adapter(model):
            save(model, staging, **options | hub_options)
            record_base(staging, folder, model)
        else:
            _refuse_to_replace_multimodal(folder)
            _write_model(save, model, staging, options | hub_options)

    if not options.get("is_main_process", True):  # it writes nothing, but may help to gather the weights
        save(model, folder, **options, **hub_options)
    elif (names := save_over(folder, write, options.get("variant"))) and push:
        upload(folder, names, model.model_tags, token=options.get("token"), **hub_options)
    if (distributed := getattr(model.config, "distributed_config", None)) is not None:
        model.barrier_after_gathered_checkpoint_save(distributed)  # the other ranks must wait for the renames too


def _save_peft_model(model: Any, *args: Any, **kwargs: Any) -> None:
    """PEFT's `save_pretrained` through `save_over`, with a record of the base beside each adapter."""
    save = type(model).save_pretrained
    options = dict(inspect.signature(save).bind(model, *args, **kwargs).arguments)
    if not options.get("is_main_process", True):
        return save(model, *args, **kwargs)
    del options["self"]
    folder = Path(options.pop("save_directory"))
    options |= options.pop("kwargs", {})

    def write(staging: Path) -> None:
        if (folder / _MODEL_CARD).is_file():  # PEFT updates the one that it finds
            shutil.copyfile(folder / _MODEL_CARD, staging / _MODEL_CARD)
        save(model, str(staging), **options)
        for config in list(staging.rglob(ADAPTER_CONFIG_NAME)):
            record_base(config.parent, folder / config.parent.relative_to(staging), model.get_base_model())

    save_over(folder, write, None)


def _on_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name not in ("model", "base_model") or child is None or (peft := sys.modules.get("peft")) is None:
        return
    if isinstance(parent, peft.tuners.tuners_utils.BaseTuner) and "origin" in vars(child):
        child.origin.note_edits(child)  # type: ignore[union-attr, operator]
    elif isinstance(parent, peft.PeftModel) and hasattr(child, "origin"):
        vars(parent)["save_pretrained"] = partial(_save_peft_model, parent)


@cache
def watch_peft_models() -> None:
    """From now on, a `PeftModel` around a model that we loaded saves through us. Any other is left alone.

    PEFT calls nothing of the base's when it saves, so the moment at which it wraps the base is the only one to act in.
    """
    nn.modules.module.register_module_module_registration_hook(_on_submodule)


def save_over(folder: Path, write: Callable[[Path], object], variant: str | None) -> list[str]:
    """Have `write` fill an empty folder, then move its files into `folder`. Returns their names."""
    with staged(folder) as staging:
        write(staging)
        names = files_under(staging)
        weights = (Path(name) for name in names if name.endswith((".safetensors", ".bin")))
        parts = {path.parent for path in weights}  # PEFT gives each further adapter a folder
        commit(
            staging, [(part / name).as_posix() for part in parts for name in _rivals(staging, folder, part, variant)]
        )
    return names


def _rivals(staging: Path, folder: Path, part: Path, variant: str | None) -> list[str]:
    """The files in a part of the folder that a loader could use in place of the new weights, or apply to them."""
    patterns = [_ADAPTER_FILES]
    if not (staging / part / ADAPTER_CONFIG_NAME).exists():  # an adapter may need the model that lies beside it
        tag = "" if variant is None else re.escape(f".{variant}")
        patterns += [r"hf_quant_config\.json"] if variant is None else []
        for stem, extension in (("model", "safetensors"), ("pytorch_model", "bin")):
            patterns += [rf"{stem}{tag}{_SHARD}\.{extension}", rf"{stem}\.{extension}\.index{tag}\.json"]
    return [path.name for path in (folder / part).glob("*") if re.fullmatch("|".join(patterns), path.name)]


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
    files.append(CommitOperationAdd(_MODEL_CARD, str(card).encode()))
    api.create_commit(repo_id, files, commit_message=commit_message or "Upload model", create_pr=create_pr)
