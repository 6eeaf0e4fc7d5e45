"""What a checkpoint holds beside the weights that we run, which a save must write again."""

import json
import os
import re
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers.utils import CONFIG_NAME

from .formats import format_of, quantization_config
from .hub import hub_options
from .scaled import with_scaled_weights
from .sources import first_file, read_config
from .streamed import as_floats, encoding_of
from .weights import weight_files

_NOT_RUN = "mtp."  # Nemotron's head for multi-token prediction
_FILE_NAME = re.compile(r"\w[\w.-]*\.(py|json|jinja|model|txt|yaml)")
_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.(?:\s+import\s+)?(\w+)", re.MULTILINE)


class _OpenFile:
    """Stays open, so that it can still be read after it has been replaced or removed."""

    def __init__(self, path: str, stamp: tuple[int, int] | None = None) -> None:
        self.path, self.lock, self.descriptor = os.path.abspath(path), threading.Lock(), None
        with suppress(FileNotFoundError):  # an unpickled model runs without it
            self.descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self.descriptor)
        self.stamp = stamp or self._stamp()

    def _stamp(self) -> tuple[int, int] | None:
        return None if self.descriptor is None else ((stat := os.fstat(self.descriptor)).st_size, stat.st_mtime_ns)

    def read(self, start: int, size: int) -> bytes:
        if self.descriptor is None or self._stamp() != self.stamp:
            raise OSError(
                f"{self.path} has changed since the model was loaded, and held its {_NOT_RUN}* tensors; "
                "to go on without them, call model.published.tensors.clear()"
            )
        with self.lock, open(self.descriptor, "rb", closefd=False) as file:
            file.seek(start)
            return file.read(size)

    def __reduce__(self) -> tuple:
        return _OpenFile, (self.path, self.stamp)

    def __deepcopy__(self, memo: dict) -> "_OpenFile":
        return self


@dataclass(frozen=True)
class UnreadTensor:
    """A tensor that stays in its safetensors file until it is indexed, as in `tensor[...]`."""

    file: _OpenFile
    start: int
    size: int
    stored_dtype: str
    shape: torch.Size

    def __getitem__(self, index: Any) -> Tensor:
        entry = {"dtype": self.stored_dtype, "shape": list(self.shape), "data_offsets": [0, self.size]}
        header = json.dumps({"tensor": entry}).encode()
        data = len(header).to_bytes(8, "little") + header + self.file.read(self.start, self.size)
        return safetensors.torch.load(data)["tensor"][index]


class _Read:
    """Stands for a `StoredTensor` that is in memory."""

    def __init__(self, name: str, values: Tensor) -> None:
        self.name, self.shape, self.dtype, self.part = name, values.shape, values.dtype, values.__getitem__

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        return self.part(index)


def _tensors_not_run(path: str) -> dict[str, UnreadTensor | Tensor]:
    if path.endswith(".bin"):
        tensors = torch.load(path, "meta", weights_only=True)
        names = [name for name in tensors if name.startswith(_NOT_RUN)]
        tensors = torch.load(path, "cpu", weights_only=True, mmap=True) if names else {}
        return {name: tensors[name].clone() for name in names}
    file = _OpenFile(path)
    length = int.from_bytes(file.read(0, 8), "little")
    found: dict[str, UnreadTensor | Tensor] = {}
    for name, entry in json.loads(file.read(8, length)).items():
        if name.startswith(_NOT_RUN):
            start, end = entry["data_offsets"]
            found[name] = UnreadTensor(
                file, 8 + length + start, end - start, entry["dtype"], torch.Size(entry["shape"])
            )
    return found


def code_file(reference: str) -> str | None:
    """The file of an `auto_map`'s class, unless it is in another repository."""
    return None if "--" in reference else f"{reference.rpartition('.')[0]}.py"


def named_files(source: str, config: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, bytes]:
    """The files that the config names, and those that their code imports. They are copied, and never run."""
    entries = (each if isinstance(each, list) else [each] for each in (config.get("auto_map") or {}).values())
    classes = [name for entry in entries for name in entry if name]  # a tokenizer has a slow and a fast one
    names: list[Any] = [
        *map(code_file, classes),
        *(value for key, value in config.items() if key != "transformers_weights"),
    ]
    files: dict[str, bytes] = {}
    for name in names:  # it grows
        is_new = isinstance(name, str) and _FILE_NAME.fullmatch(name) and name not in files
        if is_new and (path := first_file(source, (name,), options)):
            files[name] = Path(path).read_bytes()
            if name.endswith(".py"):
                names += [f"{module.decode()}.py" for module in _RELATIVE_IMPORT.findall(files[name])]
    return files


@dataclass
class Published:
    """A loaded model has this as `model.published`.

    config: config.json as it is spelled there. files: those that it names. tensors: those that the model does not run.
    quantization: the checkpoint's quantization_config, which describes those too.
    """

    config: dict[str, Any]
    files: dict[str, bytes]
    tensors: dict[str, UnreadTensor | Tensor]
    quantization: dict[str, Any] | None = None

    def float_tensors(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Reads the tensors. Those that the publisher has quantised become floats of `dtype`, as the model's do."""
        stored: dict[str, Any] = {name: _Read(name, tensor[...]) for name, tensor in self.tensors.items()}
        if (stored_as := format_of(self.quantization)) is not None:
            stored = with_scaled_weights(stored, stored_as, dtype)
        return {name: (as_floats(each) if encoding_of(each) else each)[...] for name, each in stored.items()}


def remember_published(model: nn.Module, source: str, options: Mapping[str, Any]) -> None:
    """Give the model its `published`, if the source is a checkpoint of the model's own type in transformers' layout."""
    path = first_file(source, (CONFIG_NAME,), options)
    config = json.loads(Path(path).read_bytes()) if path else {}
    if config.get("model_type") != model.config.to_dict()["model_type"]:  # type: ignore[union-attr, operator]
        return
    tensors: dict[str, UnreadTensor | Tensor] = {}
    if config["model_type"] == "nemotron_h":
        for file in weight_files(source, options):
            tensors |= _tensors_not_run(file)
    quantization = quantization_config(read_config(source, **hub_options(options))[0]) if tensors else None
    vars(model)["published"] = Published(config, named_files(source, config, options), tensors, quantization)


def recover_published(model: nn.Module) -> None:
    """`remember_published` for a model that transformers has loaded, from its folder or the hub's cache."""
    if "origin" not in vars(model) and (source := getattr(model, "name_or_path", None)):
        with suppress(OSError, ValueError):  # a model that was built from a config has a name too
            remember_published(model, source, {"local_files_only": True})
