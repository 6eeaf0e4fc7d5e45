"""What a model's name stands for, a folder, a GGUF file or a hub id, and the files that it has."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from ...utils.atomic import undo_killed_save
from . import hub
from .formats import MODELOPT_CONFIG, quantization_config
from .gguf.config import model_config
from .gguf.container import read_contents
from .gguf.names import SUFFIX, chosen_model, models_among, on_hub, part_names
from .layouts import MISTRAL_CONFIG

_CONFIGS = (CONFIG_NAME, MISTRAL_CONFIG)


def _gguf_on_hub(source: str) -> tuple[str, str] | None:
    """A path that starts with a local folder is not one on the hub."""
    return None if os.path.isdir(source.partition("/")[0]) and source.endswith(SUFFIX) else on_hub(source)


def _names_gguf(source: str) -> bool:
    return not os.path.isdir(source) and (source.endswith(SUFFIX) or _gguf_on_hub(source) is not None)


def checked_source(name_or_path: str | os.PathLike) -> str:
    """The folder, GGUF file or hub id. A path that cannot be a hub id is not sent to the hub."""
    source = os.path.expanduser(name_or_path)
    if _names_gguf(source):
        if not (os.path.isfile(source) or (isinstance(name_or_path, str) and _gguf_on_hub(source))):
            raise FileNotFoundError(f"{source} is not a file, nor a name on the hub such as owner/name/file{SUFFIX}")
        return source
    if os.path.isfile(source):
        raise ValueError(f"{source} is a file; expected the checkpoint's folder, or a {SUFFIX} file")
    hub_id = isinstance(name_or_path, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source)
    if os.path.isdir(source):
        undo_killed_save(Path(source))
    elif not hub_id:
        raise FileNotFoundError(f"{source} is not a folder; expected a checkpoint's folder or a hub id")
    return source


def repository(hub_id: str) -> str:
    """Without the file or type that names a GGUF model in it."""
    return named[0] if (named := _gguf_on_hub(hub_id)) else hub_id


def pinned(source: str, options: Mapping[str, Any]) -> str | None:
    """The `revision` with which every later read of this source sees one commit. A folder's stays as it is.

    Pass it to transformers inside `hub_options`.
    """
    return options.get("revision") if os.path.exists(source) else hub.find_commit(repository(source), options)


def first_file(source: str, names: tuple[str, ...], options: Mapping[str, Any], required: bool = False) -> str | None:
    """The local path of the first of these files that the source has. `options` may hold the hub's, among others.

    required: without the hub, it is an error if the cache has none of them and cannot tell that they are absent.
    """
    if _names_gguf(source):  # what lies beside it may be another model's
        return None
    if os.path.isdir(source):
        paths = (os.path.join(source, options.get("subfolder") or "", name) for name in names)
        return next(filter(os.path.isfile, paths), None)
    options = {**options, "revision": pinned(source, options)}
    for strict in (False, True) if required else (False,):
        for name in names:
            if path := hub.download(source, name, options, strict):
                return path
    return None


def _listed_model(source: str, kind: str | None, options: Mapping[str, Any]) -> str | None:
    """A folder's or repository's only GGUF model, or its only one of this type."""
    prefix = f"{subfolder.strip('/')}/" if (subfolder := options.get("subfolder")) else ""
    if os.path.isdir(source):
        names = [path.name for path in Path(source, prefix).glob(f"*{SUFFIX}")]
    else:
        names = [name.removeprefix(prefix) for name in hub.list_files(source, options) if name.startswith(prefix)]
    if not (models := models_among(names)) and kind is None:
        return None
    try:
        return chosen_model(source, models, kind)
    except FileNotFoundError:
        if failure := getattr(options["revision"], "failure", None):  # only the cache was listed
            raise hub.explained(source, failure, f"a file of the type {kind}") from failure
        raise


def gguf_files(source: str, options: Mapping[str, Any]) -> list[str]:
    """The local files of the GGUF model that the source names, or is the only one of. Empty for any other source."""
    if os.path.isfile(source):
        return [os.path.abspath(name) for name in part_names(source)] if source.endswith(SUFFIX) else []
    options = {**options, "revision": pinned(source, options)}
    if first_file(source, (*_CONFIGS, ADAPTER_CONFIG_NAME), options):
        return []
    place, wanted = (None if os.path.isdir(source) else _gguf_on_hub(source)) or (source, None)
    if not (wanted or "").endswith(SUFFIX):
        wanted = _listed_model(place, wanted, options)
    if wanted is None:
        return []
    files = []
    for name in part_names(wanted):
        if (path := first_file(place, (name,), options, required=True)) is None:
            raise FileNotFoundError(f"{place} has no file {name}")
        files.append(path)
    return files


def read_config(name_or_path: str | os.PathLike, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A checkpoint's config, and the options that were not used.

    That is config.json with any settings that ModelOpt keeps beside it, Mistral's params.json, or a GGUF file's.
    """
    if os.path.isfile(name_or_path) and not os.fspath(name_or_path).endswith(SUFFIX):
        return transformers.PreTrainedConfig.get_config_dict(name_or_path, **options | {"subfolder": ""})
    source = checked_source(name_or_path)
    found = options | {"revision": pinned(source, options)}
    if parts := gguf_files(source, found):
        return model_config(read_contents(parts[0])), options
    if (path := first_file(source, _CONFIGS, found, required=True)) is None:
        raise FileNotFoundError(
            f"{source} has neither {CONFIG_NAME} nor {MISTRAL_CONFIG} nor a {SUFFIX} file; expected a checkpoint"
        )
    values, unused = read_config(path, **options)
    if not quantization_config(values) and (beside := first_file(source, (MODELOPT_CONFIG,), found)):
        values["quantization_config"] = json.loads(Path(beside).read_bytes())
    return values, unused
