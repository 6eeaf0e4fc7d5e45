"""What a checkpoint holds beside the weights that we run, which a save must write again."""

import json
import logging
import os
import re
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers.utils import CONFIG_NAME

from .formats import format_of, quantization_config
from .gguf.container import Stamp, read_contents, stamp_of
from .gguf.names import SUFFIX
from .gguf.tensors import model_tensors
from .hub import hub_options
from .multimodal import text_config, text_name, with_single_experts
from .scaled import with_scaled_weights
from .sources import first_file, read_config
from .streamed import Stored, StoredWeight, as_floats, encoding_of
from .weights import read_header, weight_files

logger = logging.getLogger(__name__)
HEAD_PREFIX = "mtp."  # Nemotron's head for multi-token prediction
_FILE_NAME = re.compile(r"\w[\w.-]*\.(py|json|jinja|model|txt|yaml)")
_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.(?:\s+import\s+)?(\w+)", re.MULTILINE)


def _has_changed(path: str) -> OSError:
    return OSError(
        f"{path} has changed since the model was loaded, and held its {HEAD_PREFIX}* tensors; "
        "to go on without them, call model.published.tensors.clear()"
    )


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
            raise _has_changed(self.path)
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

    def _rows(self, first: int, count: int) -> Tensor:
        size = self.size // max(self.shape[0], 1) if self.shape else self.size
        shape = [count, *self.shape[1:]] if self.shape else []
        header = json.dumps({"rows": {"dtype": self.stored_dtype, "shape": shape, "data_offsets": [0, count * size]}})
        data = self.file.read(self.start + first * size, count * size)
        return safetensors.torch.load(len(header).to_bytes(8, "little") + header.encode() + data)["rows"]

    @property
    def dtype(self) -> torch.dtype:
        return self._rows(0, int(not self.shape)).dtype

    def __getitem__(self, index: Any) -> Tensor:
        first, *rest = index if isinstance(index, tuple) else (index,)
        if isinstance(first, slice) and first.step is None:  # only these rows are read
            rows = range(self.shape[0])[first]
            return self._rows(rows.start, len(rows))[(slice(None), *rest)]
        return self._rows(0, self.shape[0] if self.shape else 1)[index]


@dataclass(frozen=True)
class GGUFTensor:
    """One that stays in a GGUF file likewise. Indexing gives floats. stamp: of the file when the model was loaded."""

    path: str
    stamp: Stamp
    name: str

    def stored(self, dtype: torch.dtype) -> StoredWeight | Tensor:
        if stamp_of(self.path) != self.stamp:
            raise _has_changed(self.path)
        tensor = _gguf_head(self.path, self.stamp)[self.name]
        return tensor.clone() if isinstance(tensor, Tensor) else replace(tensor, dtype=dtype)

    def __getitem__(self, index: Any) -> Tensor:
        stored = self.stored(torch.float32)
        return (stored if isinstance(stored, Tensor) else as_floats(stored))[index]


@lru_cache(maxsize=1)
def _gguf_head(path: str, _stamp: Stamp) -> dict[str, Tensor | StoredWeight]:
    return model_tensors(read_contents(path), torch.float32, of_head=True)


HeadTensor = UnreadTensor | GGUFTensor | Tensor


class _Named:
    """Stands for a `StoredTensor`."""

    def __init__(self, name: str, values: UnreadTensor | Tensor) -> None:
        self.name, self.shape, self.dtype, self.part = name, values.shape, values.dtype, values.__getitem__

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        return self.part(index).to(self.dtype)


def _head_in(path: str) -> dict[str, HeadTensor]:
    """The head's tensors in one file, which may be a multimodal model's."""

    def in_head(names: Iterable[str]) -> dict[str, str]:
        found = {name: text_name(name) or "" for name in names if HEAD_PREFIX in name}
        return {ours: name for name, ours in found.items() if ours.startswith(HEAD_PREFIX)}

    if path.endswith(".bin"):
        names = in_head(torch.load(path, "meta", weights_only=True))
        tensors = torch.load(path, "cpu", weights_only=True, mmap=True) if names else {}
        return {ours: tensors[name].clone() for ours, name in names.items()}
    kept = _OpenFile(path)
    with open(path, "rb") as file:
        places = read_header(file)
    return {ours: UnreadTensor(kept, *places[name]) for ours, name in in_head(places).items()}


def _head_of(files: Sequence[str]) -> dict[str, HeadTensor]:
    if files and files[0].endswith(SUFFIX):
        path, stamp = files[0], stamp_of(files[0])
        try:
            return {name: GGUFTensor(path, stamp, name) for name in _gguf_head(path, stamp)}
        except ValueError as error:  # such as a type that we do not read, which the model itself may not have
            logger.warning("The file's head for multi-token prediction is left out: %s", error)
            return {}
    return {name: tensor for file in files for name, tensor in _head_in(file).items()}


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

    config: config.json as it is spelled there. files: those that it names. tensors: those of Nemotron's head.
    quantization: the checkpoint's quantization_config, which describes those too.
    """

    config: dict[str, Any]
    files: dict[str, bytes]
    tensors: dict[str, HeadTensor]
    quantization: dict[str, Any] | None = None

    def stored_tensors(self, dtype: torch.dtype) -> dict[str, Stored]:
        """The tensors, with the parts of each quantised weight as one, whose dtype is `dtype`."""
        stored: dict[str, Any] = {}
        for name, tensor in self.tensors.items():
            each = tensor.stored(dtype) if isinstance(tensor, GGUFTensor) else tensor
            stored[name] = each if isinstance(each, StoredWeight) else _Named(name, each)
        stored_as = format_of(self.quantization)
        return stored if stored_as is None else with_scaled_weights(stored, stored_as, dtype)

    def float_tensors(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Reads the tensors. Those that the publisher has quantised become floats of `dtype`, as the model's do."""
        stored = with_single_experts(self.stored_tensors(dtype))
        return {name: (as_floats(each) if encoding_of(each) else each)[...] for name, each in stored.items()}


def remember_published(model: nn.Module, source: str, options: Mapping[str, Any]) -> None:
    """Give the model its `published`, if the source is a checkpoint of the model's own type in transformers' layout.

    So too if it is a GGUF file or a multimodal checkpoint that holds Nemotron's head.
    """
    path = first_file(source, (CONFIG_NAME,), options)
    config = json.loads(Path(path).read_bytes()) if path else {}
    kind = model.config.to_dict()["model_type"]  # type: ignore[union-attr, operator]
    tensors = _head_of(weight_files(source, options)) if kind == "nemotron_h" else {}
    values = read_config(source, **hub_options(options))[0] if tensors else {}
    text = text_config(values) or values
    if config.get("model_type") == kind:
        files = named_files(source, config, options)
    elif text.get("model_type") == kind:
        config, files = text, {}
    else:
        return
    vars(model)["published"] = Published(config, files, tensors, quantization_config(text))


def recover_published(model: nn.Module) -> None:
    """`remember_published` for a model that transformers has loaded, from its folder or the hub's cache."""
    if "origin" not in vars(model) and (source := getattr(model, "name_or_path", None)):
        with suppress(OSError, ValueError):  # a model that was built from a config has a name too
            remember_published(model, source, {"local_files_only": True})
