"""Which weights a model was loaded from, so that an adapter can record them."""

import hashlib
import os
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME, CONFIG_NAME

from .formats import quantization_config
from .hub import hub_options
from .sources import first_file, read_config
from .weights import weight_files

ADAPTER_WEIGHTS = (ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME)
_PROBED = 16
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "orthogonal", "eva")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _weight_paths(path: str, is_adapter: bool) -> list[str]:
    if is_adapter:
        return [file] if (file := first_file(path, ADAPTER_WEIGHTS, {})) else []
    return weight_files(path, {})


def holds_adapter(path: str) -> bool:
    return os.path.isfile(os.path.join(path, ADAPTER_CONFIG_NAME))


def _file_digest(path: str) -> bytes:
    link = os.readlink(path) if os.path.islink(path) else ""
    if blob := re.search(r"(?:^|/)blobs/([0-9a-f]{64})$", link):  # the hub's cache names a large file by its SHA-256
        return bytes.fromhex(blob[1])
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def weights_digest(path: str, is_adapter: bool) -> str:
    """Identifies the model or the adapter at a local path by its weight files, whatever else is edited there."""
    return hashlib.sha256(b"".join(map(_file_digest, _weight_paths(path, is_adapter)))).hexdigest()


def plain_name(name: str) -> str:
    """A parameter's name without PEFT's layers."""
    return name.removeprefix("base_model.model.").replace(".base_layer", "")


def _probes(model: nn.Module) -> dict[str, Tensor]:
    """The first values of each float weight. A classifier's head is new, and a merged layer can still be unmerged."""
    merged = (f"{path}." for path, module in model.named_modules() if getattr(module, "merged_adapters", None))
    skipped = ("score.", *merged)
    return {
        plain_name(name): weight.detach()[(0,) * (weight.dim() - 1)][:_PROBED].to("cpu", copy=True)
        for name, weight in model.named_parameters()
        if type(weight) is nn.Parameter and weight.dim() and weight.numel() and not weight.is_meta
        if weight.is_floating_point() and not name.startswith(skipped)
    }


def is_packed(source: str, options: Mapping[str, Any]) -> bool:
    """Whether the source is a model whose files are quantised."""
    has_no_model = holds_adapter(source) and not os.path.isfile(os.path.join(source, CONFIG_NAME))
    return not has_no_model and bool(quantization_config(read_config(source, **hub_options(options))[0]))


class Origin:
    """A loaded model has this as `model.origin`.

    name: a local path or a hub id. path: where its files are, or None for a variant. commit: the hub id's.
    is_adapter: those files are an adapter's. edited: the weights in which `note_edits` has found other values since.
    """

    def __init__(self, model: nn.Module, name: str, path: str | None, commit: str | None, is_adapter: bool) -> None:
        self.name, self.path, self.commit, self.is_adapter = name, path, commit, is_adapter
        self.edited: set[str] = set()
        self._probes, self._stamps_at_load = _probes(model), self._stamps()
        self._digest: str | None = None

    def note_edits(self, model: nn.Module) -> None:
        """Look for weights that have been trained or merged into. Another dtype is no edit.

        A weight that can no longer be compared, such as one that has been quantised, keeps its last verdict.
        """
        inits = (getattr(config, "init_lora_weights", None) for config in getattr(model, "peft_config", {}).values())
        if not all(init in _INITS_THAT_KEEP_THE_BASE for init in inits):  # loading the adapter repeats its changes
            return
        now = {name: values.float() for name, values in _probes(model).items() if name in self._probes}
        self.edited = (self.edited - now.keys()) | {
            name
            for name, values in now.items()
            if not any(torch.equal(values, self._probes[name].to(dtype).float()) for dtype in _DTYPES)
        }

    def _stamps(self) -> list[tuple[int, int]]:
        paths = _weight_paths(self.path, self.is_adapter) if self.path and os.path.exists(self.path) else []
        return [(stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, paths)]

    def digest(self) -> str | None:
        """That of the files that were loaded, or None if they had changed before it was first asked for."""
        if self._digest is None and self.path and self._stamps_at_load and self._stamps() == self._stamps_at_load:
            self._digest = weights_digest(self.path, self.is_adapter)
        return self._digest


def set_origin(model: PreTrainedModel, source: str, path: str, options: Mapping[str, Any], is_adapter: bool) -> None:
    """Give the model its `origin`, and the name that PEFT and TRL will record and reload.

    They keep no revision, subfolder or working folder, so with any of those the name is `path`, made absolute.
    """
    revision = options.get("revision")
    is_hub_id = not os.path.exists(source) and revision in (None, "main") and not options.get("subfolder")
    name = source if is_hub_id else os.path.abspath(path)
    if variant := options.get("variant"):  # no name leads to a variant, and this one makes that an error
        name = f"{name} ({variant})"
    model.name_or_path = model.config.name_or_path = name
    commit = getattr(revision, "resolved", None) if is_hub_id else None
    vars(model)["origin"] = Origin(model, name, None if variant else os.path.abspath(path), commit, is_adapter)
