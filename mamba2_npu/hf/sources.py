"""What a model's name stands for: a folder or a hub id, holding a model or an adapter."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.utils import ADAPTER_CONFIG_NAME, cached_file

_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")


def checked_source(name_or_path: str | os.PathLike) -> str:
    """The folder or hub id. A path that is not there is an error, and is not sent to the hub."""
    source = os.path.expanduser(name_or_path)
    if os.path.isfile(source):
        raise ValueError(f"{source} is a file; expected the checkpoint's folder")
    hub_id = isinstance(name_or_path, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source)
    if not hub_id and not os.path.isdir(source):
        raise FileNotFoundError(f"{source} is not a folder; expected a checkpoint's folder or a hub id")
    return source


def first_file(source: str | os.PathLike, names: tuple[str, ...], options: Mapping[str, Any]) -> str | None:
    """The local path of the first of these files that the source has. `options` may hold the hub's, among others."""
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    found = (cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub) for name in names)
    return next((path for path in found if path is not None), None)


def adapter_base(source: str, revision: str | None = None) -> str | None:
    """The model that a PEFT adapter belongs on, or None if the source is no adapter."""
    path = first_file(source, (ADAPTER_CONFIG_NAME,), {"revision": revision})
    if path is None:
        return None
    base = json.loads(Path(path).read_bytes()).get("base_model_name_or_path")
    if not base:
        raise ValueError(f"{path} has no base_model_name_or_path; expected the folder or hub id of the adapter's model")
    return base
