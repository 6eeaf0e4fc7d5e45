"""What a model's name stands for, a folder or a hub id, and the files that it has."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import CONFIG_NAME

from ...utils.atomic import undo_killed_save
from . import hub
from .layouts import MISTRAL_CONFIG


def checked_source(name_or_path: str | os.PathLike) -> str:
    """The folder or hub id. A path that cannot be a hub id is not sent to the hub."""
    source = os.path.expanduser(name_or_path)
    if os.path.isfile(source):
        raise ValueError(f"{source} is a file; expected the checkpoint's folder")
    hub_id = isinstance(name_or_path, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source)
    if os.path.isdir(source):
        undo_killed_save(Path(source))
    elif not hub_id:
        raise FileNotFoundError(f"{source} is not a folder; expected a checkpoint's folder or a hub id")
    return source


def pinned(source: str, options: Mapping[str, Any]) -> str | None:
    """The `revision` with which every later read of this source sees one commit. A folder's stays as it is.

    Pass it to transformers inside `hub_options`.
    """
    return options.get("revision") if os.path.exists(source) else hub.find_commit(source, options)


def first_file(source: str, names: tuple[str, ...], options: Mapping[str, Any], required: bool = False) -> str | None:
    """The local path of the first of these files that the source has. `options` may hold the hub's, among others.

    required: without the hub, it is an error if the cache has none of them and cannot tell that they are absent.
    """
    if os.path.isdir(source):
        paths = (os.path.join(source, options.get("subfolder") or "", name) for name in names)
        return next(filter(os.path.isfile, paths), None)
    options = {**options, "revision": pinned(source, options)}
    for strict in (False, True) if required else (False,):
        for name in names:
            if path := hub.download(source, name, options, strict):
                return path
    return None


def read_config(name_or_path: str | os.PathLike, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A checkpoint's config.json, or else Mistral's params.json, as it is; and the options that were not used."""
    path = os.fspath(name_or_path) if os.path.isfile(name_or_path) else None
    names = (CONFIG_NAME, MISTRAL_CONFIG)
    path = path or first_file(source := checked_source(name_or_path), names, options, required=True)
    if path is None:
        raise FileNotFoundError(
            f"{source} has neither {CONFIG_NAME} nor {MISTRAL_CONFIG}; expected a model's checkpoint"
        )
    return transformers.PreTrainedConfig.get_config_dict(path, **options | {"subfolder": ""})
